"""Dropout without a stored mask. `xkern/parallel/dropout.py` says what a draw is."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

_GOLDEN = tl.constexpr(0x9E3779B9 - 2**32)
_FIRST_FACTOR, _SECOND_FACTOR = tl.constexpr(0x85EBCA6B - 2**32), tl.constexpr(0xC2B2AE35 - 2**32)


class Dropout(NamedTuple):
    outer: Any  # the draws of the rows that the program keeps
    inner: Any  # points at those of the other side
    threshold: Any
    boost: Any  # 1 / (1 - rate)


@triton.jit
def _load_draws(first, tokens, OF_QUERIES: tl.constexpr, cfg: tl.constexpr):
    return tl.load(first + tokens.position.to(tl.int64) * (cfg.heads if OF_QUERIES else 1), tokens.real, 0)


@triton.jit
def dropout_of(q_draws, k_draws, threshold, boost, batch, head, q_size, k_size, outer, cfg: tl.constexpr):
    queries, keys = q_draws + batch * q_size * cfg.heads + head, k_draws + batch * k_size
    kept = _load_draws(keys if cfg.by_keys else queries, outer, not cfg.by_keys, cfg) if cfg.dropped else 0
    return Dropout(kept, queries if cfg.by_keys else keys, threshold, boost)


@triton.jit
def survivors(dropout, inner, cfg: tl.constexpr):
    """Which of a tile's pairs are not dropped."""
    survives = True
    if cfg.dropped:
        theirs = _load_draws(dropout.inner, inner, cfg.by_keys, cfg)
        survives = _times(dropout.outer[:, None], theirs[None, :]) >= dropout.threshold
    return survives


@triton.jit
def dropped(weights, survives, cfg: tl.constexpr):
    """Without the boost, which is applied once, at the end."""
    if cfg.dropped:
        weights = tl.where(survives, weights, 0.0)
    return weights


@triton.jit
def boosted(values, boost, cfg: tl.constexpr):
    if cfg.dropped:
        values *= boost
    return values


@triton.jit
def _times(a, b):
    return tl.mul(a, b, sanitize_overflow=False)


@triton.jit
def _mix(x):
    x = _times(x ^ ((x >> 16) & 0xFFFF), _FIRST_FACTOR)
    x = _times(x ^ ((x >> 13) & 0x7FFFF), _SECOND_FACTOR)
    return x ^ ((x >> 16) & 0xFFFF)


@triton.jit
def draw(
    seed,
    count, size, heads, first_head, half, shard, first, second, pitch, text,
    draws,
    ELEMENTS: tl.constexpr,
):  # fmt: skip
    """One program fills ELEMENTS of `draws` [B, size, heads].

    A shard's two halves start at the indices `first` and `second`, and the rows after the shard at `text`.
    """
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    head, row = (at % heads).to(tl.int32) + first_head, (at // heads % size).to(tl.int32)
    index = tl.where(row < half, first + row * pitch, second + (row - half) * pitch)
    index = tl.where(row < shard, index, text + row - shard)
    state = _mix(_mix(tl.load(seed) ^ _GOLDEN) ^ tl.load(seed + 1))
    state = _mix(state ^ _times((at // heads // size).to(tl.int32), _GOLDEN))
    stream = _mix(state ^ _times(head, _GOLDEN))
    tl.store(draws + at, _mix(_mix(index ^ stream) ^ state) | 1, at < count)

"""`mask` and `bias`, which have an entry for each pair of a query and a key. They are read in place, a tile at a time.

Each has a unit in `cfg`. It is 0 without the array. Above 1, the keys are adjacent, and the other strides count in it.
The strides of queries and keys come negated, since a 1 would give JAX another layout than PyTorch, and so other bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.attention.masks import tokens_from
from xkern.kernels.attention.scores import logit_scale, power, weights_again, with_bias
from xkern.kernels.attention.traversal import Band
from xkern.kernels.numerics import widen

_COARSE_LSE = tl.constexpr(2.0**12)


class Matrix(NamedTuple):
    """Of one head."""

    first: Any
    query_stride: Any
    key_stride: Any


class Pairs(NamedTuple):
    mask: Any
    bias: Any


@triton.jit
def matrix_of(array, strides, batch, head, UNIT: tl.constexpr):
    return Matrix(array + (batch * strides[0] + head * strides[1]) * UNIT, -strides[2], -strides[3])


@triton.jit
def pairs_of(mask, mask_strides, bias, bias_strides, batch, head, cfg: tl.constexpr):
    return Pairs(
        matrix_of(mask, mask_strides, batch, head, cfg.mask_unit),
        matrix_of(bias, bias_strides, batch, head, cfg.bias_unit),
    )


@triton.jit
def _load(matrix, outer, inner, band, OUTSIDE: tl.constexpr, UNIT: tl.constexpr, cfg: tl.constexpr):
    if cfg.by_keys:
        query, key = inner.position[None, :], outer.position[:, None]
        queries, keys = band.inner_length, band.outer_length
    else:
        query, key = outer.position[:, None], inner.position[None, :]
        queries, keys = band.outer_length, band.inner_length
    along = key if UNIT > 1 else key.to(tl.int64) * matrix.key_stride
    inside = (query < queries) & (key < keys // UNIT * UNIT)  # a bound that is known to be aligned allows wide loads
    return tl.load(matrix.first + query.to(tl.int64) * matrix.query_stride * UNIT + along, inside, OUTSIDE)


@triton.jit
def with_pair_mask(values, FILL: tl.constexpr, pairs, outer, inner, band, cfg: tl.constexpr):
    if cfg.mask_unit:
        values = tl.where(_load(pairs.mask, outer, inner, band, 0, cfg.mask_unit, cfg) != 0, values, FILL)
    return values


@triton.jit
def logits_of(scores, pairs, outer, inner, band, scaling, cfg: tl.constexpr):
    logits = scores * logit_scale(scaling, cfg)
    if cfg.bias_unit:
        logits += widen(_load(pairs.bias, outer, inner, band, 0, cfg.bias_unit, cfg))
    return logits


@triton.jit
def recomputed_weights(scores, shift, key_bias, pairs, outer, inner, band, scaling, cfg: tl.constexpr):
    """`shift` is minus the LSE. A huge bias rounds the logits, and must do so as it did in the forward pass."""
    if cfg.bias_unit:
        logits = logits_of(scores, pairs, outer, inner, band, scaling, cfg)
        weights = power(logits + with_bias(shift, key_bias, cfg), cfg)
    else:
        weights = weights_again(scores, shift, key_bias, scaling, cfg)
    return weights


@triton.jit
def correction(total, shift):
    """The factor that makes a row's weights add up to 1. Where all its bias is -1e9, an fp32 LSE has lost their sum."""
    return tl.where((tl.abs(shift) > _COARSE_LSE) & (total > 0), tl.div_rn(1.0, total), 1.0)


@triton.jit
def summarize_mask(
    mask,
    mask_b, mask_h, mask_q, mask_k, heads, outer_tiles, inner_tiles, outer_length, inner_length,
    words_b, words_h, words_outer, words_inner,
    states, words,
    PACKS: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program fills an entry of `states` [B, heads, outer_tiles, inner_tiles], for `list_tiles`.

    It is 0 if the mask hides that tile, 2 if it hides none of it, and else 1. If it PACKS the tile for Gluon, each row
    becomes four words, and a word has two adjacent columns of every eight. A broadcast axis keeps its first tile.
    """
    program = tl.program_id(0).to(tl.int64)
    row, place = program // inner_tiles, (program % inner_tiles).to(tl.int32)
    tile, head, batch = (row % outer_tiles).to(tl.int32), row // outer_tiles % heads, row // outer_tiles // heads
    outer = tokens_from(None, tile * cfg.block_m, tl.arange(0, cfg.block_m), outer_length, cfg)
    inner = tokens_from(None, place * cfg.block_n, tl.arange(0, cfg.block_n), inner_length, cfg)
    matrix = matrix_of(mask, (mask_b, mask_h, mask_q, mask_k), batch, head, cfg.mask_unit)
    seen = _load(matrix, outer, inner, Band(outer_length, inner_length, 0, 0), 0, cfg.mask_unit, cfg) != 0
    count = tl.sum(seen.to(tl.int32))
    size = tl.sum(outer.real.to(tl.int32)) * tl.sum(inner.real.to(tl.int32))
    tl.store(states + program, (count > 0).to(tl.uint8) + (count == size).to(tl.uint8))
    if PACKS:
        column = tl.arange(0, cfg.block_n)
        bits = tl.reshape(seen.to(tl.int32) << (column // 8 * 2 + column % 2), [cfg.block_m, cfg.block_n // 8, 4, 2])
        first = (batch * words_b + head * words_h + tile * words_outer + place * words_inner) * (4 * cfg.block_m)
        is_kept = ((tile == 0) | (words_outer != 0)) & ((place == 0) | (words_inner != 0))
        tl.store(words + first + outer.offset[:, None] * 4 + tl.arange(0, 4), tl.sum(tl.sum(bits, 3), 1), is_kept)

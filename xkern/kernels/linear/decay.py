"""The decay between the tokens of a chunk."""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import RESET, dense_rows
from xkern.kernels.numerics import LOG2_E, dot, load_wide, narrow, where_below, widen


@triton.jit
def _with_resets(logs, starts):
    forgets = starts | (logs < RESET)
    return tl.where(forgets, RESET, logs), forgets


@triton.jit
def scalar_logs(g, chunk, head, cfg: tl.constexpr):
    """[chunk] for one head or for each of a column, and where the state is forgotten. Padding has 0."""
    at = chunk.at * cfg.heads + head
    return _with_resets(load_wide(g + at, chunk.real) if cfg.decays else tl.zeros(at.shape, tl.float32), chunk.starts)


@triton.jit
def channel_logs(g, chunk, head, channel, cfg: tl.constexpr):
    """The same for some channels."""
    mask = chunk.real[:, None] & (channel < cfg.dim)[None, :]
    logs = load_wide(dense_rows(g, chunk, head, channel, cfg.heads, cfg.dim), mask)
    return _with_resets(logs, chunk.starts[:, None])


@triton.jit
def in_two_terms(logs):
    """The first has so few bits that its sums are exact. So their differences are precise after any decay."""
    high = tl.ceil(logs * 256.0) * (1.0 / 256.0)
    return high, logs - high


@triton.jit
def decay_between(later_high, later_low, earlier_high, earlier_low):
    return tl.exp2(((later_high - earlier_high) + (later_low - earlier_low)) * LOG2_E)


@triton.jit
def chosen_sums(chosen, x):
    """Row i is the sum of the rows t of `x` where `chosen[i, t]`. Three bf16 terms hold an fp32 number."""
    ones, high = narrow(chosen.to(tl.float32), tl.bfloat16), narrow(x, tl.bfloat16)
    middle = narrow(x - widen(high), tl.bfloat16)
    total = dot(ones, narrow(x - widen(high) - widen(middle), tl.bfloat16), None, "tf32")
    return dot(ones, high, dot(ones, middle, total, "tf32"), "tf32")


@triton.jit
def _decay_over(first, count, logs, cfg: tl.constexpr):
    """Over a run of tokens for each row. Nothing cancels in its sum, so beside bf16 inputs one fp16 term is enough."""
    chosen = where_below(tl.arange(0, cfg.chunk)[None, :] - first, count, tl.full([1, 1], 1.0, tl.float32), 0.0)
    if cfg.bf16:
        sums = dot(chosen.to(tl.float16), logs.to(tl.float16), None, "tf32")
    else:
        sums = chosen_sums(chosen, logs)
    return tl.exp2(sums * LOG2_E)


@triton.jit
def decay_from_the_start(logs, cfg: tl.constexpr):
    return _decay_over(0, tl.arange(0, cfg.chunk)[:, None] + 1, logs, cfg)


@triton.jit
def decay_to_the_end(logs, cfg: tl.constexpr):
    return _decay_over(tl.arange(0, cfg.chunk)[:, None] + 1, cfg.chunk, logs, cfg)


@triton.jit
def halves(level, later, earlier):
    """Whether one token is in the second half of a block, and the other in its first. A half has 2^level tokens."""
    return tl.where((later >> level) % 2 == 1, (later >> level) - 1, -1) == earlier >> level


@triton.jit
def level_factor(logs, level, cfg: tl.constexpr):
    """The decay between a token and the middle of its block, so that no exponent is positive.

    A channel's decay from token j to a later i is `factor[i] * factor[j]`, at the level where they are in two `halves`.
    """
    row = tl.arange(0, cfg.chunk)[:, None]
    middle = (row >> level | 1) << level
    return _decay_over(tl.minimum(middle, row + 1), tl.abs(row + 1 - middle), logs, cfg)

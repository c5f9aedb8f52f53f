"""Masks the pairs of an edge tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import where_below


class Tokens(NamedTuple):
    """The rows of one side of a tile."""

    start: Any
    position: Any
    segment: Any
    real: Any  # and not padding


@triton.jit
def tokens_at(ids, start, length, ROWS: tl.constexpr, cfg: tl.constexpr):
    position = start + tl.arange(0, ROWS)
    real = position < length
    segment = position
    if cfg.segmented:
        segment = tl.load(ids + position, real, -1)
        real = segment >= 0
    return Tokens(start, position, segment, real)


@triton.jit
def masked(values, FILL: tl.constexpr, outer, inner, band, cfg: tl.constexpr):
    column = tl.arange(0, cfg.block_n)[None, :]
    if cfg.banded:
        first = outer.position + band.low
        width = tl.maximum(tl.minimum(outer.position + band.high + 1, band.inner_length) - first, 0)
        values = where_below(column + (inner.start - first)[:, None], width[:, None], values, FILL)
    elif not cfg.segmented:
        values = where_below(column, band.inner_length - inner.start, values, FILL)
    if cfg.segmented:
        # Padding rows of the outer side may match, but their results are dropped.
        values = tl.where(outer.segment[:, None] == inner.segment[None, :], values, FILL)
    return values

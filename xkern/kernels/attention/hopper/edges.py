"""The producer stores mask flags beside each inner tile, and the consumer warpgroups mask by them.

They are -1 for a tile without a mask, and otherwise its first row, with `_MIXED` and `kept_blocks` in the low bits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from xkern.kernels.attention.masks import (
    BlockMask,
    ids_match,
    kept_blocks,
    masked_by_blocks,
    masked_by_ids,
    seen_span,
    tokens_from,
)
from xkern.kernels.hopper.instructions import opaque, run_of_bits, where_set
from xkern.kernels.hopper.pipes import spread
from xkern.kernels.hopper.tiles import columns_of, rows_of

_MIXED = gl.constexpr(16)  # its rows do not all have the same segment id


class Side(NamedTuple):
    """The queries or the keys."""

    ids: Any
    size: Any


class Sides(NamedTuple):
    outer: Any
    inner: Any


class BlockMasks(NamedTuple):
    """Of all batches and heads."""

    first: Any
    batch_stride: Any
    head_stride: Any
    outer_stride: Any
    inner_stride: Any


@gluon.jit
def _ids(side, batch):
    return side.ids + batch.to(gl.int64) * side.size


@gluon.jit
def tokens(side, batch, start, length, ROWS: gl.constexpr, LAYOUT: gl.constexpr, cfg: gl.constexpr):
    return tokens_from(_ids(side, batch), start, gl.arange(0, ROWS, LAYOUT), length, cfg)


@gluon.jit
def inspect(is_edge, side, job, start, masks, band, cfg: gl.constexpr):
    """An inner tile's mask flags, and its rows with a negative id. This also brings its ids into the L1 cache."""
    batch = job.batch.to(gl.int64)
    flags, length = gl.where(is_edge, start, -1), gl.where(is_edge, band.inner_length, 0)
    rows = tokens(side, batch, start, length, cfg.block_n, spread(1), cfg)
    if cfg.segmented:
        first = gl.load(_ids(side, batch) + start, start < length, -1)
        flags |= gl.max(gl.where((rows.segment == first) & rows.real, 0, _MIXED), 0)
    if cfg.straddles:
        blocks = masks.first + batch * masks.batch_stride + job.head.to(gl.int64) * masks.head_stride
        mask = BlockMask(blocks, masks.outer_stride, masks.inner_stride)
        flags |= kept_blocks(mask, job.tile * cfg.block_m, start, is_edge, band, cfg)
    return flags, ~rows.real & (rows.position < length)


@gluon.jit
def _bits_before(column):
    """A thread has two adjacent columns in every eight, and a bit for each. `column` counts from its first."""
    return gl.maximum((column >> 3) * 2 + gl.minimum(column & 7, 2), 0)


@gluon.jit
def masked_edge(values, FILL: gl.constexpr, flags, words, sides, batch, outer_start, band, cfg: gl.constexpr):
    """`words` are the dense mask's. The rest is worked out afresh, since full tiles have no registers to keep it in."""
    outer = tokens(sides.outer, batch, opaque(outer_start), band.outer_length, 64, rows_of(cfg.block_n), cfg)
    # Two bits of a column depend on the thread. The rest are constants, which need no registers.
    start, column = flags & -32, gl.arange(0, cfg.block_n, columns_of(cfg.block_n))
    own, common, sees = (column & 6) + opaque(gl.to_tensor(0)), column & ~6, outer.real
    if cfg.segmented:
        ids = _ids(sides.inner, batch)
        if flags & _MIXED:
            inner = tokens_from(ids, start, own + common, band.inner_length, cfg)
            values = masked_by_ids(values, FILL, outer, inner, cfg)
        else:
            sees &= ids_match(outer.segment, gl.load(ids + start), cfg)
    if cfg.straddles:
        values = masked_by_blocks(values, FILL, flags, outer.position, common, cfg)
    first, width = seen_span(outer.position, band, cfg)
    first = (first - start)[:, None] - own[None, :]
    first, end = _bits_before(first), _bits_before(first + gl.where(sees, width, 0)[:, None])
    return where_set(run_of_bits(first, end - first) & words, _bits_before(common)[None, :], values, FILL)

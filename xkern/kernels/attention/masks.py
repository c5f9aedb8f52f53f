"""Masks the pairs of an edge tile."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import where_below


class BlockMask(NamedTuple):
    first: Any  # points at one head's first block
    outer_stride: Any
    inner_stride: Any


class Tokens(NamedTuple):
    """The rows of one side of a tile."""

    start: Any
    offset: Any  # from the start
    position: Any
    segment: Any
    real: Any  # and not padding


@triton.jit
def tokens_at(ids, start, length, ROWS: tl.constexpr, cfg: tl.constexpr):
    return tokens_from(ids, start, tl.arange(0, ROWS), length, cfg)


@triton.jit
def whole_tile(start, ROWS: tl.constexpr):
    """Of a full tile, which has no padding."""
    position = start + tl.arange(0, ROWS)
    return Tokens(start, tl.arange(0, ROWS), position, position, tl.full([ROWS], True, tl.int1))


@triton.jit
def tokens_from(ids, start, offset, length, cfg: tl.constexpr):
    position = start + offset
    real = position < length
    segment = position
    if cfg.segmented:
        segment = tl.load(ids + position, real, -1)
        real = segment >= 0
    return Tokens(start, offset, position, segment, real)


@triton.jit
def masked(values, FILL: tl.constexpr, outer, inner, band, choosers, cfg: tl.constexpr):
    """`choosers` is from `tile_choosers`. A selection always comes with a band."""
    if cfg.banded:
        first, width = seen_span(outer.position, band, cfg)
        if cfg.selected and cfg.by_keys:
            values = tl.where(_chose(choosers, inner, cfg)[None, :], values, FILL)
        elif cfg.selected:
            width = tl.where(_chose(choosers, outer, cfg), width, 0)
        values = where_below(inner.offset[None, :] + (inner.start - first)[:, None], width[:, None], values, FILL)
    elif not cfg.segmented:
        values = where_below(inner.offset[None, :], band.inner_length - inner.start, values, FILL)
    if cfg.segmented:
        values = masked_by_ids(values, FILL, outer, inner, cfg)
    return values


@triton.jit
def _chose(choosers, queries, cfg: tl.constexpr):
    return (choosers >> (queries.offset // cfg.pack)) & 1 != 0


@triton.jit
def seen_span(position, band, cfg: tl.constexpr):
    """The first inner row that the band leaves to each outer row, and how many."""
    if cfg.by_keys:
        first, end = (position + band.low) * cfg.pack, (position + band.high + 1) * cfg.pack
    else:
        first, end = position // cfg.pack + band.low, position // cfg.pack + band.high + 1
    return first, tl.maximum(tl.minimum(end, band.inner_length) - first, 0)


@triton.jit
def lowest_seen(own, cfg: tl.constexpr):
    """A row sees the ids from this one up to its own. In a cache, ids are positions."""
    if cfg.positions and cfg.lookback >= 0:
        own = tl.maximum(own, cfg.lookback) - cfg.lookback
    elif cfg.positions:
        own *= 0
    return own


@triton.jit
def ids_match(outer_id, inner_id, cfg: tl.constexpr):
    if cfg.positions:
        match = (lowest_seen(outer_id, cfg) <= inner_id) & (inner_id <= outer_id)
    else:
        match = outer_id == inner_id
    return match


@triton.jit
def masked_by_ids(values, FILL: tl.constexpr, outer, inner, cfg: tl.constexpr):
    """Padding rows of the outer side may match, so their results must be dropped."""
    return tl.where(ids_match(outer.segment[:, None], inner.segment[None, :], cfg), values, FILL)


@triton.constexpr_function
def blocks_across(rows, block_size):
    return max(rows // block_size, 1)


@triton.jit
def kept_blocks(mask, outer_start, inner_start, wanted, band, cfg: tl.constexpr):
    """Which of the blocks that a tile covers the block mask keeps: one bit for each, row by row."""
    columns: tl.constexpr = blocks_across(cfg.block_n, cfg.block_size)
    bits = inner_start * 0
    outer_start += bits  # the interpreter cannot broadcast a comparison
    for bit in tl.static_range(blocks_across(cfg.block_m, cfg.block_size) * columns):
        row, column = outer_start // cfg.block_size + bit // columns, inner_start // cfg.block_size + bit % columns
        inside = wanted & (row * cfg.block_size < band.outer_length) & (column * cfg.block_size < band.inner_length)
        at = mask.first + row.to(tl.int64) * mask.outer_stride + column.to(tl.int64) * mask.inner_stride
        bits |= (tl.load(at, inside, 0) != 0).to(tl.int32) << bit
    return bits


@triton.jit
def masked_by_blocks(values, FILL: tl.constexpr, bits, outer_position, inner_offset, cfg: tl.constexpr):
    """For a tile that is larger than a block. `bits` is from `kept_blocks`."""
    row = outer_position % cfg.block_m // cfg.block_size * blocks_across(cfg.block_n, cfg.block_size)
    bit = row[:, None] + (inner_offset // cfg.block_size)[None, :]
    return tl.where((bits >> bit) & 1 != 0, values, FILL)

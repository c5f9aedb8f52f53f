"""The loader notes beside each inner tile whether it is an edge, and the warpgroups mask by that note.

A note is -1 for a full tile. For an edge it is the first row, with `kept_blocks` in the low bits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from xkern.kernels.attention.hopper.instructions import opaque
from xkern.kernels.attention.hopper.pipes import spread
from xkern.kernels.attention.hopper.tiles import columns_of, rows_of
from xkern.kernels.attention.masks import Tokens, kept_blocks, masked, masked_by_blocks, tokens_from


class Side(NamedTuple):
    """The queries or the keys."""

    ids: Any
    size: Any


@gluon.jit
def note_for(is_edge, tile, start, block_mask, band, cfg: gl.constexpr):
    note = gl.where(is_edge, start, -1)
    if cfg.straddles:
        note |= kept_blocks(block_mask, tile * cfg.block_m, start, is_edge, band, cfg)
    return note


@gluon.jit
def tokens(side, batch, start, length, ROWS: gl.constexpr, LAYOUT: gl.constexpr, cfg: gl.constexpr):
    return tokens_from(side.ids + batch.to(gl.int64) * side.size, start, gl.arange(0, ROWS, LAYOUT), length, cfg)


@gluon.jit
def padding_in(side, batch, start, length, is_edge, ROWS: gl.constexpr, cfg: gl.constexpr):
    """For the loader: the rows with a negative id. This also brings the ids into the L1 cache for the warpgroups."""
    length = gl.where(is_edge, length, 0)
    rows = tokens(side, batch, start, length, ROWS, spread(1), cfg)
    return ~rows.real & (rows.position < length)


@gluon.jit
def masked_edge(values, FILL: gl.constexpr, note, sides, batch, outer_start, band, cfg: gl.constexpr):
    """All of this is worked out afresh for each edge, since the full tiles have no registers to keep it in."""
    rows = tokens(sides[0], batch, opaque(outer_start), band.outer_length, 64, rows_of(cfg.block_n), cfg)
    # Two bits of a column depend on the thread. Apart from them, the rest are constants and need no registers.
    column = gl.arange(0, cfg.block_n, columns_of(cfg.block_n))
    column = (column & 6) + opaque(gl.to_tensor(0)) + (column & ~6)
    inner = tokens_from(sides[1].ids + batch.to(gl.int64) * sides[1].size, note & ~15, column, band.inner_length, cfg)
    # Outer padding matches nothing, so that what it holds cannot change the other rows' bits.
    position = gl.where(rows.real, rows.position, band.inner_length - band.low)
    outer = Tokens(rows.start, rows.offset, position, gl.where(rows.real, rows.segment, -1), rows.real)
    inner = Tokens(inner.start, inner.offset, inner.position, gl.where(inner.real, inner.segment, -2), inner.real)
    values = masked(values, FILL, outer, inner, band, cfg)
    if cfg.straddles:
        values = masked_by_blocks(values, FILL, note, outer, inner, cfg)
    return values

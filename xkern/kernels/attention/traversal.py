"""Which tiles an attention program visits.

A program keeps `block_m` rows of the outer side (queries, or keys in the key-gradient kernel), and loops over the inner
side `block_n` rows at a time. A tile is "full" if no pair in it is masked, else an "edge". `cfg` is a `WalkConfig`.

A query may take `cfg.pack` adjacent rows, one for each of as many heads. The band still speaks of queries.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import INTERPRETING, limit_registers


class Band(NamedTuple):
    """Outer row i sees inner row j where `low <= j - i <= high`. Rows from each length on are padding."""

    outer_length: Any
    inner_length: Any
    low: Any
    high: Any


class Walk(NamedTuple):
    """The tiles to visit, edges first. `full` and `edge` say where each kind starts: in a list, or as a tile number."""

    full: Any
    edge: Any
    full_count: Any
    edge_count: Any


@triton.jit
def claim_registers(cfg: tl.constexpr):
    if cfg.registers > 0 and not INTERPRETING:
        limit_registers(cfg.registers)


@triton.jit
def locate(job, outer_tiles, heads, swizzle, LAST_FIRST: tl.constexpr):
    """The batch, head and tile of the job with this number.

    Under a causal mask the longest walks start first, among `swizzle` heads that share the L2 cache.
    """
    rank = job // swizzle % outer_tiles
    batch_head = job // (swizzle * outer_tiles) * swizzle + job % swizzle
    tile = outer_tiles - 1 - rank if LAST_FIRST else rank
    return (batch_head // heads).to(tl.int64), (batch_head % heads).to(tl.int64), tile


@triton.jit
def band_span(tile, band, cfg: tl.constexpr):
    """Tiles `first <= t < end` meet the band, and those in `full_first <= t < full_end` lie inside it."""
    top = tile * cfg.block_m
    bottom = tl.minimum(top + cfg.block_m, band.outer_length)
    if cfg.pack > 1:
        top, bottom = top // cfg.pack, bottom // cfg.pack
    first = tl.maximum(top + band.low, 0) // cfg.block_n
    end = tl.cdiv(tl.maximum(tl.minimum(bottom + band.high, band.inner_length), 0), cfg.block_n)
    end = tl.where(top < bottom, tl.maximum(end, first), first)
    full_first = tl.minimum(tl.maximum(tl.cdiv(tl.maximum(bottom - 1 + band.low, 0), cfg.block_n), first), end)
    full_end = tl.maximum(tl.minimum(top + band.high + 1, band.inner_length), 0) // cfg.block_n
    return first, full_first, tl.minimum(tl.maximum(full_end, full_first), end), end


@triton.jit
def plan_walk(lists, list_index, list_width, tile, band, cfg: tl.constexpr):
    """`list_index` is the list of the head's first tile."""
    if cfg.selected and cfg.by_keys:
        bounds = lists + list_index + tile * cfg.block_m // cfg.block_size
        first, end = tl.load(bounds), tl.load(bounds + 1)
        walk = Walk(lists, lists + end - 2, first * 0, (end - first) // 2)
    elif cfg.listed:
        row = lists + (list_index + tile) * list_width
        full_count, edge_count = tl.load(row), tl.load(row + 1)
        walk = Walk(row + 2, row + list_width - (2 if cfg.selected else 1), full_count, edge_count)
    else:
        first, full_first, full_end, end = band_span(tile, band, cfg)
        walk = Walk(full_first, first, full_end - full_first, end - first - (full_end - full_first))
    return walk


@triton.jit
def _place(walk, index, EDGE: tl.constexpr, cfg: tl.constexpr):
    WORDS: tl.constexpr = 2 if cfg.selected else 1  # of an entry in a list
    place = walk.full + (index - walk.edge_count) * WORDS
    if EDGE and cfg.listed:
        place = tl.where(index < walk.edge_count, walk.edge - index * WORDS, place)
    elif EDGE:
        edge = walk.edge + index
        place = tl.where(index < walk.edge_count, edge + tl.where(edge < walk.full, 0, walk.full_count), place)
    return place


@triton.jit
def tile_choosers(walk, index, cfg: tl.constexpr):
    """Under a selection, a bit for each query of the tile that chose its keys."""
    return tl.load(_place(walk, index, True, cfg) + 1) if cfg.selected else 0


@triton.jit
def tile_start(walk, index, EDGE: tl.constexpr, cfg: tl.constexpr):
    """The first row of the walk's tile `index`. Unless EDGE, that is a full tile.

    Loops ask one step ahead: the compiler would pay for a lookup in a list with one stage of prefetching.
    """
    place = _place(walk, index, EDGE, cfg)
    if cfg.listed:
        place = tl.load(place, index < walk.edge_count + walk.full_count, 0)
    return place * cfg.block_n


@triton.jit
def tile_from_end(walk, index, cfg: tl.constexpr):
    """The walk backwards: the first row of a tile, and whether it is an edge. Without lists, the tiles descend."""
    place = tl.maximum(walk.edge_count + walk.full_count - 1 - index, 0)
    if cfg.listed:
        start, is_edge = tile_start(walk, place, True, cfg), place < walk.edge_count
    else:
        tile = walk.edge + place
        start, is_edge = tile * cfg.block_n, (tile < walk.full) | (tile >= walk.full + walk.full_count)
    return start, is_edge


@triton.jit
def earlier_visitors(tile, start, band, cfg: tl.constexpr):
    """Without lists: how many outer tiles before `tile` also visit the inner tile at row `start`."""
    return tile - tl.maximum(start - band.high, 0) // cfg.block_m

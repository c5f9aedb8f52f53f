"""Lists the tiles that segment ids, a block mask or a dense mask leave to visit."""

import triton
import triton.language as tl

from xkern.kernels.attention.masks import BlockMask, blocks_across, kept_blocks, lowest_seen
from xkern.kernels.attention.traversal import Band, band_span


@triton.jit
def segment_ranges(ids, length, tiles, ranges, ROWS: tl.constexpr):
    """One program sums up ROWS ids of [B, length]: the lowest real id, the highest, and the lowest of all."""
    program = tl.program_id(0).to(tl.int64)
    index = program % tiles * ROWS + tl.arange(0, ROWS)
    inside = index < length
    segment = tl.load(ids + program // tiles * length + index, inside, -1)
    highest = tl.max(segment)
    tl.store(ranges + program * 3, tl.maximum(tl.min(tl.where(segment >= 0, segment, highest)), 0))
    tl.store(ranges + program * 3 + 1, highest)
    tl.store(ranges + program * 3 + 2, tl.min(tl.where(inside, segment, highest)))


@triton.jit
def list_tiles(
    outer_ranges, inner_ranges, block_mask, mask_states,
    heads, outer_tiles, inner_tiles, outer_length, inner_length, low, high,
    mask_b, mask_h, mask_outer, mask_inner, states_b, states_h,
    lists,
    CHUNK: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program lists the tiles that one outer tile must visit.

    A row of `lists` [B, heads, outer_tiles, 2 + inner_tiles] holds the two counts, then full tiles from
    the front and edge tiles from the back. What lies between is never read.
    """
    program = tl.program_id(0).to(tl.int64)
    tile = (program % outer_tiles).to(tl.int32)
    head, batch = program // outer_tiles % heads, program // outer_tiles // heads
    band = Band(outer_length, inner_length, low, high)
    first, full_first, full_end, end = band_span(tile, band, cfg)
    row = lists + program * (inner_tiles + 2)
    full_count, edge_count = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for chunk in range(first, end, CHUNK):
        inner = chunk + tl.arange(0, CHUNK)
        needed = inner < end
        full = (inner >= full_first) & (inner < full_end)
        if cfg.block_size:
            mask = BlockMask(block_mask + batch * mask_b + head * mask_h, mask_outer, mask_inner)
            kept = kept_blocks(mask, tile * cfg.block_m, inner * cfg.block_n, needed, band, cfg)
            bits: tl.constexpr = blocks_across(cfg.block_m, cfg.block_size) * blocks_across(cfg.block_n, cfg.block_size)
            needed, full = kept != 0, full & (kept == (1 << bits) - 1)
        if cfg.mask_unit:
            states = mask_states + batch * states_b + head * states_h + tile.to(tl.int64) * inner_tiles
            state = tl.load(states + inner, needed, 0)
            needed, full = state != 0, full & (state == 2)
        if cfg.segmented:
            ours = outer_ranges + (batch * outer_tiles + tile) * 3
            theirs = inner_ranges + (batch * inner_tiles + inner) * 3
            our_high, their_high = tl.load(ours + 1), tl.load(theirs + 1, needed, -1)
            needed = needed & (tl.load(theirs, needed, 0) <= our_high) & (lowest_seen(tl.load(ours), cfg) <= their_high)
            their_least = tl.load(theirs + 2, needed, -1)
            full = full & (their_high <= tl.load(ours + 2)) & (lowest_seen(our_high, cfg) <= their_least)
        is_full, is_edge = (needed & full).to(tl.int32), (needed & ~full).to(tl.int32)
        tl.store(row + 1 + full_count + tl.cumsum(is_full), inner, is_full != 0)
        tl.store(row + inner_tiles + 2 - edge_count - tl.cumsum(is_edge), inner, is_edge != 0)
        full_count += tl.sum(is_full)
        edge_count += tl.sum(is_edge)
    tl.store(row, full_count)
    tl.store(row + 1, edge_count)

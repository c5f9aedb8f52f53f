"""Which tiles an attention program visits, and how it loads and masks them.

A program owns a tile of one side (queries, or keys in the key-gradient kernel) and walks over
tiles of the other. Own row i sees the other side's row j where `low <= j - i <= high`. A visited
tile is "full" if no pair in it is masked, else an "edge". `cfg` is a `KernelConfig`.
"""

import triton
import triton.language as tl

from xkern.kernels.numerics import INTERPRETING, LOG2_E, dot, limit_registers, narrow, store_narrow, tanh, where_below

FP16_ROOM = tl.constexpr(2.0**14)  # what the largest of some faint values is scaled to, before they become fp16


@triton.jit
def claim_registers(cfg: tl.constexpr):
    if cfg.registers > 0 and not INTERPRETING:
        limit_registers(cfg.registers)


@triton.jit
def locate(own_tiles, heads, swizzle, LAST_FIRST: tl.constexpr):
    """This program's batch, head and tile.

    Under a causal mask the longest walks start first, among `swizzle` heads that share the L2 cache.
    """
    program = tl.program_id(0)
    rank = program // swizzle % own_tiles
    batch_head = program // (swizzle * own_tiles) * swizzle + program % swizzle
    tile = own_tiles - 1 - rank if LAST_FIRST else rank
    return (batch_head // heads).to(tl.int64), (batch_head % heads).to(tl.int64), tile


@triton.jit
def band_span(tile, band, cfg: tl.constexpr):
    """Tiles `first <= t < end` meet the band, and those in `full_first <= t < full_end` lie inside it."""
    own_length, other_length, low, high = band
    top = tile * cfg.own
    bottom = tl.minimum(top + cfg.own, own_length)
    first = tl.maximum(top + low, 0) // cfg.step
    end = tl.cdiv(tl.maximum(tl.minimum(bottom + high, other_length), 0), cfg.step)
    end = tl.where(top < bottom, tl.maximum(end, first), first)
    full_first = tl.minimum(tl.maximum(tl.cdiv(tl.maximum(bottom - 1 + low, 0), cfg.step), first), end)
    full_end = tl.maximum(tl.minimum(top + high + 1, other_length), 0) // cfg.step
    return first, full_first, tl.minimum(tl.maximum(full_end, full_first), end), end


@triton.jit
def plan_walk(lists, list_index, list_width, tile, band, cfg: tl.constexpr):
    """A walk takes the edge tiles first. Returns their number, that of all, and what `tile_start` needs."""
    if cfg.listed:
        row = lists + list_index * list_width
        full_count, edge_count = tl.load(row), tl.load(row + 1)
        walk = (row + 2, row + list_width - 1, full_count, edge_count)
    else:
        first, full_first, full_end, end = band_span(tile, band, cfg)
        full_count = full_end - full_first
        edge_count = end - first - full_count
        walk = (full_first, first, full_count, edge_count)
    return edge_count, edge_count + full_count, walk


@triton.jit
def tile_start(walk, index, EDGE: tl.constexpr, cfg: tl.constexpr):
    """The first row of the walk's tile `index`. Unless EDGE, that is a full tile.

    Loops ask one step ahead: the compiler would pay for a lookup in a list with one stage of prefetching.
    """
    full, edge, full_count, edge_count = walk
    place = full + (index - edge_count)
    if EDGE and cfg.listed:
        place = tl.where(index < edge_count, edge - index, place)
    elif EDGE:
        place = tl.where(index < edge_count, edge + index + tl.where(edge + index < full, 0, full_count), place)
    if cfg.listed:
        place = tl.load(place, index < edge_count + full_count, 0)
    return place * cfg.step


@triton.jit
def describe_rows(ids, start, length, ROWS: tl.constexpr, cfg: tl.constexpr):
    """The rows' indices, their segment ids, and which of them are real tokens."""
    index = start + tl.arange(0, ROWS)
    real = index < length
    segment = index
    if cfg.segmented:
        segment = tl.load(ids + index, real, -1)
        real = segment >= 0
    return index, segment, real


@triton.jit
def masked(values, FILL: tl.constexpr, own, other, start, band, cfg: tl.constexpr):
    """An edge tile with FILL for its masked pairs. `own` and `other` come from `describe_rows`."""
    column = tl.arange(0, cfg.step)[None, :]
    if cfg.banded:
        first = own[0] + band[2]
        width = tl.maximum(tl.minimum(own[0] + band[3] + 1, band[1]) - first, 0)
        values = where_below(column + (start - first)[:, None], width[:, None], values, FILL)
    elif not cfg.segmented:
        values = where_below(column, band[1] - start, values, FILL)
    if cfg.segmented:
        # Padding rows of the own side may match, but their results are dropped.
        values = tl.where(own[1][:, None] == other[1][None, :], values, FILL)
    return values


@triton.jit
def _row_pointers(head, start, ROW_STRIDE: tl.constexpr, ROWS: tl.constexpr, cfg: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, cfg.padded_dim)[None, :]
    if ROWS * ROW_STRIDE >= 2**30:
        row = row.to(tl.int64)
    first = head + tl.cast(start, tl.int64) * ROW_STRIDE
    if cfg.sweep:
        # The second term is a constant for each of a thread's loads, so it takes no registers between steps.
        pointers = first + (row % cfg.sweep * ROW_STRIDE + column)
        pointers += (row // cfg.sweep).to(tl.int64) * (cfg.sweep * ROW_STRIDE)
    else:
        pointers = first + (row * ROW_STRIDE + column)
    return pointers


@triton.jit
def load_rows(head, start, real, ROW_STRIDE: tl.constexpr, ROWS: tl.constexpr, cfg: tl.constexpr):
    """[ROWS, padded_dim] of one head. Rows that are not `real` read as zeros; None means that all are."""
    pointers = _row_pointers(head, start, ROW_STRIDE, ROWS, cfg)
    in_head = tl.arange(0, cfg.padded_dim)[None, :] < cfg.dim
    if real is not None:
        rows = tl.load(pointers, real[:, None] & in_head, 0.0)
    elif cfg.dim < cfg.padded_dim:
        rows = tl.load(pointers, in_head, 0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def store_rows(array, batch, head, start, size, rows, real, HEADS: tl.constexpr, cfg: tl.constexpr):
    """Writes a tile of a dense [B, size, HEADS, dim] array, with zeros in the rows that are not `real`."""
    base = array + (batch * size * HEADS + head) * cfg.dim
    pointers = _row_pointers(base, start, HEADS * cfg.dim, cfg.own, cfg)
    in_head = tl.arange(0, cfg.padded_dim)[None, :] < cfg.dim
    inside = (start + tl.arange(0, cfg.own)[:, None] < size) & in_head
    store_narrow(pointers, tl.where(real[:, None], rows, 0.0), inside)


@triton.jit
def score_scale(scale, softcap, cfg: tl.constexpr):
    """What turns the result of `capped` into a logit."""
    return (softcap if cfg.capped else scale) * (1.0 if cfg.precise else LOG2_E)


@triton.jit
def power(logits, cfg: tl.constexpr):
    """Logits are in base 2, which saves a multiplication, except in fp32, where converting them would show."""
    return tl.exp(logits) if cfg.precise else tl.exp2(logits)


@triton.jit
def capped(products, scale, softcap, cfg: tl.constexpr):
    if cfg.capped:
        products = tanh(products * (scale / softcap), cfg.exact_tanh)
    return products


@triton.jit
def held(rows, cfg: tl.constexpr):
    """The same values. With `cfg.in_registers`, later products need not read them from shared memory.

    Triton keeps an operand in registers only if it is itself a product.
    """
    if cfg.in_registers:
        channel = tl.arange(0, cfg.padded_dim)
        identity = narrow(tl.where(channel[:, None] == channel[None, :], 1.0, 0.0), rows.dtype)
        rows = narrow(dot(rows, identity, None, False), rows.dtype)
    return rows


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
    own_ranges, other_ranges, block_mask,
    heads, own_tiles, other_tiles, own_length, other_length, low, high, mask_b, mask_h, mask_own, mask_other,
    lists,
    BLOCK_SIZE: tl.constexpr, CHUNK: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program lists the tiles that one own tile must visit.

    A row of `lists` [B, heads, own_tiles, 2 + other_tiles] holds the two counts, then full tiles from
    the front and edge tiles from the back. What lies between is never read.
    """
    program = tl.program_id(0).to(tl.int64)
    tile = (program % own_tiles).to(tl.int32)
    head, batch = program // own_tiles % heads, program // own_tiles // heads
    first, full_first, full_end, end = band_span(tile, (own_length, other_length, low, high), cfg)
    row = lists + program * (other_tiles + 2)
    full_count, edge_count = tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for chunk in range(first, end, CHUNK):
        other = chunk + tl.arange(0, CHUNK)
        needed = other < end
        full = (other >= full_first) & (other < full_end)
        if BLOCK_SIZE:
            own_block = (tile * cfg.own // BLOCK_SIZE).to(tl.int64)
            other_block = (other * cfg.step // BLOCK_SIZE).to(tl.int64)
            at = batch * mask_b + head * mask_h + own_block * mask_own + other_block * mask_other
            needed = tl.load(block_mask + at, needed, 0) != 0
        if cfg.segmented:
            ours = own_ranges + (batch * own_tiles + tile) * 3
            theirs = other_ranges + (batch * other_tiles + other) * 3
            our_high, their_high = tl.load(ours + 1), tl.load(theirs + 1, needed, -1)
            needed = needed & (tl.load(theirs, needed, 0) <= our_high) & (tl.load(ours) <= their_high)
            one_id = (tl.load(ours + 2) == their_high) & (tl.load(theirs + 2, needed, -1) == our_high)
            full = full & one_id & (our_high == their_high)
        is_full, is_edge = (needed & full).to(tl.int32), (needed & ~full).to(tl.int32)
        tl.store(row + 1 + full_count + tl.cumsum(is_full), other, is_full != 0)
        tl.store(row + other_tiles + 2 - edge_count - tl.cumsum(is_edge), other, is_edge != 0)
        full_count += tl.sum(is_full)
        edge_count += tl.sum(is_edge)
    tl.store(row, full_count)
    tl.store(row + 1, edge_count)

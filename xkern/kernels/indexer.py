"""DeepSeek's indexer: the scores of some queries, and each one's best keys by a radix select.

A score is stored as a rank: a uint32 in the floats' order, with NaN on top. No rank is 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import dot, load_wide


@triton.jit
def _rank(score):
    bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True)
    return tl.where(score != score, -1, bits ^ ((bits >> 31) | -0x80000000))


@triton.jit
def score_keys(
    q, k, weights, first, last, start,
    q_b, q_s, q_h, k_b, k_s, size, keys, rows, tiles,
    ranks,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program scores a tile of keys for a tile of the `rows` queries from `start`, unless none of them sees it."""
    program, row_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(rows, cfg.block_m)
    batch, first_key = program // tiles // row_tiles, program % tiles * cfg.block_n
    row = program // tiles % row_tiles * cfg.block_m + tl.arange(0, cfg.block_m)
    token = tl.load(start) + row
    present, query = (row < rows) & (token < size), batch * size + token
    low, high = tl.load(first + query, present, 0), tl.load(last + query, present, 0)
    if tl.max(((low < first_key + cfg.block_n) & (high > first_key)).to(tl.int32)) > 0:
        key, channel = first_key + tl.arange(0, cfg.block_n), tl.arange(0, cfg.width)[None, :]
        at = k + ((batch * k_b + key * k_s) * cfg.unit)[:, None] + channel
        tile, total = (
            tl.load(at, (key < keys)[:, None] & (channel < cfg.dim), 0),
            tl.zeros([cfg.block_m, cfg.block_n], tl.float32),
        )
        for head in range(cfg.heads):
            offset = (batch * q_b + token * q_s + tl.cast(head, tl.int64) * q_h) * cfg.unit
            queries = tl.load(q + offset[:, None] + channel, present[:, None] & (channel < cfg.dim), 0)
            product = dot(queries, tl.trans(tile), None, cfg.products)
            weight = load_wide(weights + query * cfg.heads + head, present)[:, None]
            total = tl.fma(tl.maximum(product, 0.0, propagate_nan=tl.PropagateNan.ALL), weight, total)
        tl.store(ranks + ((batch * rows + row) * tiles * cfg.block_n)[:, None] + key, _rank(total), present[:, None])


class Ranks(NamedTuple):
    """Those from `low` to `high` count, and all before `end` may be read."""

    first: Any
    low: Any
    high: Any
    end: Any


@triton.jit
def _ranks_from(ranks, offset, COUNT: tl.constexpr):
    """0 outside the range."""
    key = tl.multiple_of(offset, 16) + tl.arange(0, COUNT)
    found = tl.load(ranks.first + key, key < ranks.end // 16 * 16, 0).to(tl.uint32, bitcast=True)
    return key, tl.where((key >= ranks.low) & (key < ranks.high), found, 0)


@triton.jit
def _threshold(ranks, top_k, enough, cfg: tl.constexpr):
    """One that at least `top_k` ranks reach, and unless they tie at most `enough`. Also how many ties to take.

    Each sweep finds two bits of it.
    """
    # `reach` keys have at least the threshold, and `above` exceed all that starts with its bits so far.
    threshold, step = tl.zeros([], tl.uint32), tl.full([], 1 << 30, tl.uint32)
    reach, above = ranks.high - ranks.low, tl.zeros([], tl.int32)
    while (reach > enough) & (step > 0):
        tallies = (tl.zeros([cfg.sweep], tl.int32),) * 3
        for offset in range(ranks.low // 16 * 16, ranks.high, cfg.sweep):
            rank, counted = _ranks_from(ranks, offset, cfg.sweep)[1], ()
            for digit in tl.static_range(3):
                counted += (tallies[digit] + (rank >= threshold + (digit + 1) * step).to(tl.int32),)
            tallies = counted
        for digit in tl.static_range(3):
            count = tl.sum(tallies[digit])
            threshold += tl.where(count >= top_k, step, 0)
            reach, above = tl.where(count >= top_k, count, reach), tl.maximum(above, tl.where(count >= top_k, 0, count))
        step >>= 2
    return threshold, tl.where(reach > top_k, top_k - above, top_k)


@triton.jit
def _shortlist(ranks, top_k, scratch, cfg: tl.constexpr):
    """Writes the ranks and then the keys of some that include the best, and gives their number, which may not fit.

    The keys take turns in `cfg.lanes` lanes. At least `top_k` keys reach what `top_k` of the lanes' maxima reach.
    """
    maxima = tl.zeros([cfg.lanes], tl.uint32)
    for offset in range(ranks.low // 16 * 16, ranks.high, cfg.lanes):
        maxima = tl.maximum(maxima, _ranks_from(ranks, offset, cfg.lanes)[1])
    tl.store(scratch + tl.arange(0, cfg.lanes), maxima.to(tl.int32, bitcast=True))
    tl.debug_barrier()
    zero = tl.zeros([], tl.int32)
    least, count = (
        _threshold(Ranks(scratch, zero, zero + cfg.lanes, zero + cfg.lanes), top_k, top_k + cfg.lanes // 16, cfg)[0],
        zero,
    )
    tl.debug_barrier()
    for offset in range(ranks.low // 16 * 16, ranks.high, cfg.sweep):
        key, rank = _ranks_from(ranks, offset, cfg.sweep)
        taken = ((rank >= least) & (rank != 0)).to(tl.int32)
        slot = count + tl.cumsum(taken, 0) - 1
        tl.store(scratch + slot, rank.to(tl.int32, bitcast=True), (taken > 0) & (slot < cfg.lanes))
        tl.store(scratch + cfg.lanes + slot, key, (taken > 0) & (slot < cfg.lanes))
        count += tl.sum(taken)
    tl.debug_barrier()
    return count


@triton.jit
def choose_keys(
    ranks, first, last, start,
    size, rows, tiles, top_k,
    indices, scratch,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program lists one query's best keys. A long row is read twice, and only its shortlist more often."""
    program = tl.program_id(0).to(tl.int64)
    token, end = tl.load(start) + program % rows, tiles * cfg.block_n
    query = program // rows * size + token
    low, high = tl.load(first + query, token < size, 0), tl.load(last + query, token < size, 0)
    ranks, indices, scratch = ranks + program * end, indices + program * top_k, scratch + program * (2 * cfg.lanes)
    count = tl.full([], cfg.lanes + 1, tl.int32)
    if (high - low > cfg.lanes) & (top_k < cfg.lanes):
        count = _shortlist(Ranks(ranks, low, high, end), top_k, scratch, cfg)
    is_short = count <= cfg.lanes
    if is_short:
        ranks, low, high, end = scratch, count * 0, count, count * 0 + cfg.lanes
    chosen, written = Ranks(ranks, low, high, end), tl.zeros([], tl.int32)
    threshold, ties = _threshold(chosen, top_k, top_k, cfg)

    # Ties go to the lower keys.
    for offset in range(low // 16 * 16, high, cfg.sweep):
        key, rank = _ranks_from(chosen, offset, cfg.sweep)
        if is_short:
            key = tl.load(scratch + cfg.lanes + key)
        is_tie = ((rank == threshold) & (rank != 0)).to(tl.int32)
        taken = ((rank > threshold) | ((is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties))).to(tl.int32)
        tl.store(indices + written + tl.cumsum(taken, 0) - 1, key, taken > 0)
        ties, written = ties - tl.sum(is_tie), written + tl.sum(taken)
    for offset in range(written, top_k, cfg.sweep):
        slot = offset + tl.arange(0, cfg.sweep)
        tl.store(indices + slot, -1, slot < top_k)

"""DeepSeek's indexer: the scores of some queries, and each one's best keys by a radix select.

A score is stored as a rank: a uint32 in the floats' order, with NaN on top. No rank is 0.
"""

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


@triton.jit
def _ranks_from(ranks, offset, low, high, end, cfg: tl.constexpr):
    """0 outside the query's range."""
    key = offset + tl.arange(0, cfg.sweep)
    found = tl.load(ranks + key, key < end, 0).to(tl.uint32, bitcast=True)
    return key, tl.where((key >= low) & (key < high), found, 0)


@triton.jit
def choose_keys(
    ranks, first, last, start,
    size, rows, tiles, top_k,
    indices,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program finds one query's threshold, `cfg.bits` bits in each sweep, and then lists the keys that reach it."""
    program = tl.program_id(0).to(tl.int64)
    token, end = tl.load(start) + program % rows, tiles * cfg.block_n
    query = program // rows * size + token
    low, high = tl.load(first + query, token < size, 0), tl.load(last + query, token < size, 0)
    ranks, indices, aligned = ranks + program * end, indices + program * top_k, low // 16 * 16

    # `reach` keys have at least the threshold, and `above` exceed all that starts with its bits so far.
    threshold, digit = tl.zeros([], tl.uint32), tl.arange(0, 1 << cfg.bits)
    reach, above, shift = high - low, tl.zeros([], tl.int32), tl.full([], 32, tl.int32)
    while (reach > top_k) & (shift > 0):
        shift -= cfg.bits
        candidates = threshold + (digit.to(tl.uint32) << shift.to(tl.uint32))
        tally = tl.zeros([1 << cfg.bits, cfg.sweep], tl.int32)
        for offset in range(aligned, high, cfg.sweep):
            _, rank = _ranks_from(ranks, offset, low, high, end, cfg)
            tally += (rank[None, :] >= candidates[:, None]).to(tl.int32)
        counts = tl.where(digit == 0, reach, tl.sum(tally, 1))
        best = tl.max(tl.where(counts >= top_k, digit, 0))
        threshold += best.to(tl.uint32) << shift.to(tl.uint32)
        reach, above = tl.sum(tl.where(digit == best, counts, 0)), tl.max(tl.where(digit > best, counts, above))

    # Ties go to the lower keys.
    ties, written = tl.where(reach > top_k, top_k - above, top_k), tl.zeros([], tl.int32)
    for offset in range(aligned, high, cfg.sweep):
        key, rank = _ranks_from(ranks, offset, low, high, end, cfg)
        is_tie = ((rank == threshold) & (rank != 0)).to(tl.int32)
        taken = ((rank > threshold) | ((is_tie > 0) & (tl.cumsum(is_tie, 0) <= ties))).to(tl.int32)
        tl.store(indices + written + tl.cumsum(taken, 0) - 1, key, taken > 0)
        ties, written = ties - tl.sum(is_tie), written + tl.sum(taken)
    for offset in range(written, top_k, cfg.sweep):
        slot = offset + tl.arange(0, cfg.sweep)
        tl.store(indices + slot, -1, slot < top_k)

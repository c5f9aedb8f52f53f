"""Scores blocks of attention cheaply, picks the heaviest, and counts what a mask selects."""

import triton
import triton.language as tl

from xkern.kernels.attention.rows import Head
from xkern.kernels.numerics import INF, INTERPRETING, as_bits, as_float, dot, limit_registers

_NOTES_AT_ONCE = tl.constexpr(32)


@triton.jit
def _load_tokens(head, token, channel, size, cfg: tl.constexpr):
    at = head.first + token.to(tl.int64) * head.stride * cfg.unit + channel
    return tl.load(at, (token < size) & (channel < cfg.dim), 0.0)


@triton.jit
def _cell_logits(q_head, k_head, row, column, q_size, k_size, to_logit, cfg: tl.constexpr):
    """[tile, tile] base-2 logits. A cell's logit sums one antidiagonal of its tokens."""
    chunks: tl.constexpr = (cfg.dim + cfg.depth - 1) // cfg.depth
    acc = tl.zeros([cfg.tile, cfg.tile], tl.float32)
    for step in range(cfg.stride * chunks):
        channel = step % chunks * cfg.depth + tl.arange(0, cfg.depth)[None, :]
        q_token = (row * cfg.stride + cfg.stride - 1 - step // chunks)[:, None]
        k_token = (column * cfg.stride + step // chunks)[:, None]
        query = _load_tokens(q_head, q_token, channel, q_size, cfg)
        key = _load_tokens(k_head, k_token, channel, k_size, cfg)
        acc = dot(query, tl.trans(key), acc, "ieee")
    return acc * to_logit


@triton.jit
def _last_visible(row, q_length, k_length, SPAN: tl.constexpr, CAUSAL: tl.constexpr):
    """The last key that any query of a row of SPAN queries sees; negative if none."""
    last = tl.minimum(row * SPAN + SPAN, q_length) - 1 + k_length - q_length if CAUSAL else row * 0 + k_length - 1
    return tl.where(row * SPAN < q_length, last, -1)


@triton.jit
def _score_strip(q_head, k_head, labels, scores, notes, tile, sizes, lengths, to_logit, cfg: tl.constexpr):
    """Scores one strip of `cfg.tile` rows of cells.

    The products are bound by the L2 cache, so they run once. Each row's log-weight in each block waits in
    `notes` [Kb, tile] until the row's normalizer is known.
    """
    blocks: tl.constexpr = cfg.tile // cfg.pool
    q_blocks, k_blocks = tl.cdiv(lengths[0], cfg.span * cfg.pool), tl.cdiv(lengths[1], cfg.span * cfg.pool)
    row = tile * cfg.tile + tl.arange(0, cfg.tile)
    notes += tl.arange(0, cfg.tile)[:, None]
    last = _last_visible(row, lengths[0], lengths[1], cfg.span, cfg.causal)[:, None]
    if cfg.segmented:
        own = tl.load(labels[0] + row // cfg.pool, row // cfg.pool < q_blocks, -1)[:, None]
    peak, total = tl.full([cfg.tile], -INF, tl.float32), tl.zeros([cfg.tile], tl.float32)
    for index in range(tl.cdiv(tl.maximum(tl.max(last) + 1, 0), cfg.tile * cfg.span)):
        column = index * cfg.tile + tl.arange(0, cfg.tile)
        logits = _cell_logits(q_head, k_head, row, column, sizes[0], sizes[1], to_logit, cfg)
        logits = tl.where(column[None, :] * cfg.span <= last, logits, -INF)
        if cfg.segmented:
            theirs = tl.load(labels[1] + column // cfg.pool, column // cfg.pool < k_blocks, -1)[None, :]
            logits = tl.where(own == theirs, logits, -INF)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(new_peak == -INF, 0.0, new_peak)
        by_block = tl.sum(tl.reshape(tl.exp2(logits - base[:, None]), [cfg.tile, blocks, cfg.pool]), 2)
        total = total * tl.exp2(peak - base) + tl.sum(by_block, 1)
        peak = new_peak
        noted = index * blocks + tl.arange(0, blocks)[None, :]
        tl.store(notes + noted * cfg.tile, tl.log2(by_block) + base[:, None], noted < k_blocks)
    normalizer = (peak + tl.log2(total))[:, None]
    tl.debug_barrier()

    q_block = (tile * blocks + tl.arange(0, blocks)[:, None]).to(tl.int64)
    for first in range(0, k_blocks, _NOTES_AT_ONCE):
        k_block = first + tl.arange(0, _NOTES_AT_ONCE)[None, :]
        seen = k_block * (cfg.span * cfg.pool) <= last
        if cfg.segmented:
            seen = seen & (own >= 0) & (own == tl.load(labels[1] + k_block, k_block < k_blocks, -1))
        weights = tl.where(seen, tl.exp2(tl.load(notes + k_block * cfg.tile, seen, 0.0) - normalizer), 0.0)
        sums = tl.sum(tl.reshape(weights, [blocks, cfg.pool, _NOTES_AT_ONCE]), 1)
        tl.store(scores + q_block * k_blocks + k_block, sums, (q_block < q_blocks) & (k_block < k_blocks))
    tl.debug_barrier()


@triton.jit
def score_blocks(
    q, k, q_labels, k_labels,
    q_b, q_s, q_h, k_b, k_s, k_h, q_size, k_size, q_length, k_length, batch_heads, to_logit,
    scores, scratch,
    cfg: tl.constexpr,
):  # fmt: skip
    """The programs share out the strips of `scores` [B, H, Qb, Kb]. Each has its own part of `scratch`.

    A cell is `cfg.stride` rows of q or k and stands for `cfg.span` tokens; a block is `cfg.pool` cells.
    With `cfg.segmented`, only blocks with equal labels that are not negative get weight.
    """
    q_blocks, k_blocks = tl.cdiv(q_length, cfg.span * cfg.pool), tl.cdiv(k_length, cfg.span * cfg.pool)
    strips = tl.cdiv(q_blocks, cfg.tile // cfg.pool)
    program, programs = tl.program_id(0), tl.num_programs(0)
    notes = scratch + program.to(tl.int64) * k_blocks * cfg.tile
    for turn in range(tl.cdiv(strips * batch_heads, programs)):
        # Dealing the strips out back and forth, longest first, evens out a causal mask's work.
        job = turn * programs + tl.where(turn % 2 == 0, program, programs - 1 - program)
        if job < strips * batch_heads:
            batch_head = (job % batch_heads).to(tl.int64)
            batch, head = batch_head // cfg.heads, batch_head % cfg.heads
            _score_strip(
                Head(q + (batch * q_b + head * q_h) * cfg.unit, q_s),
                Head(k + (batch * k_b + head // cfg.group * k_h) * cfg.unit, k_s),
                (q_labels + batch * q_blocks, k_labels + batch * k_blocks),
                scores + batch_head * q_blocks * k_blocks,
                notes, strips - 1 - job // batch_heads, (q_size, k_size), (q_length, k_length), to_logit, cfg,
            )  # fmt: skip


@triton.jit
def _load_chunk(row, first, span, CHUNK: tl.constexpr):
    """Some blocks of a row, their scores, and whether each is kept in any case. `span` counts in blocks."""
    visible_end, diagonal_first, diagonal_end = span
    block = first + tl.arange(0, CHUNK)
    score = tl.load(row + block, block < visible_end, 0.0)
    forced = (block == 0) | ((block >= diagonal_first) & (block < diagonal_end)) | (as_bits(score) < 0)
    return block, tl.abs(score), forced


@triton.jit
def _optional_weight(row, first_chunk, span, cut, CHUNK: tl.constexpr):
    """The sum of the scores that are not forced, and whose bits are at least `cut`. Most rows have just one chunk."""
    total = tl.where(as_bits(first_chunk) >= cut, first_chunk, 0.0)
    for first in range(CHUNK, span[0], CHUNK):
        _block, score, forced = _load_chunk(row, first, span, CHUNK)
        total += tl.where(~forced & (as_bits(score) >= cut), score, 0.0)
    return tl.sum(total)


@triton.jit
def _bisect(row, first_chunk, span, missing, CHUNK: tl.constexpr):
    """The bits of the largest score from which on the blocks that are not forced weigh `missing`."""
    cut = tl.zeros([], tl.int32)
    for bit in range(31):
        trial = cut | (1 << (30 - bit))
        cut = tl.where(_optional_weight(row, first_chunk, span, trial, CHUNK) >= missing, trial, cut)
    return cut


@triton.jit
def select_blocks(
    scores,
    q_length, k_length, threshold,
    mask,
    BLOCK_SIZE: tl.constexpr, CAUSAL: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One program selects within one row of `scores`. Bisection finds the lightest block to keep, without a sort.

    A score's sign bit says that its block is kept in any case.
    """
    if not INTERPRETING:
        limit_registers(64)  # so that 32 programs fit a multiprocessor
    program = tl.program_id(0)
    q_block, k_blocks = program % tl.cdiv(q_length, BLOCK_SIZE), tl.cdiv(k_length, BLOCK_SIZE)
    row = scores + program.to(tl.int64) * k_blocks
    visible_end = tl.cdiv(tl.maximum(_last_visible(q_block, q_length, k_length, BLOCK_SIZE, CAUSAL) + 1, 0), BLOCK_SIZE)
    diagonal_end = tl.cdiv(tl.maximum(_last_visible(q_block, q_length, k_length, BLOCK_SIZE, True) + 1, 0), BLOCK_SIZE)
    span = (visible_end, tl.maximum(q_block * BLOCK_SIZE + k_length - q_length, 0) // BLOCK_SIZE, diagonal_end)
    every, kept = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for start in range(0, visible_end, CHUNK):
        _block, weight, is_forced = _load_chunk(row, start, span, CHUNK)
        every, kept = every + weight, kept + tl.where(is_forced, weight, 0.0)
    missing = threshold * tl.sum(every) - tl.sum(kept)
    _first_blocks, first_scores, first_forced = _load_chunk(row, 0, span, CHUNK)
    first_chunk = tl.where(first_forced, 0.0, first_scores)
    if visible_end <= CHUNK:  # the compiler then drops the loop over chunks
        cut = _bisect(row, first_chunk, (0, 0, 0), missing, CHUNK)
    else:
        cut = _bisect(row, first_chunk, span, missing, CHUNK)
    heavier, ties = _optional_weight(row, first_chunk, span, cut.to(tl.int64) + 1, CHUNK), tl.zeros([], tl.int32)
    for first in range(0, k_blocks, CHUNK):
        block, score, forced = _load_chunk(row, first, span, CHUNK)
        tied = ((as_bits(score) == cut) & ~forced).to(tl.int32)
        before = heavier + (ties + tl.cumsum(tied) - 1) * as_float(cut)
        ties += tl.sum(tied)
        keep, visible = forced | (as_bits(score) > cut) | ((tied != 0) & (before < missing)), block < visible_end
        # Scores that are not finite say nothing, and dropping blocks would hide the NaN from the caller.
        keep = tl.where(missing != missing, visible, tl.where(threshold >= 1.0, visible, keep & visible))
        tl.store(mask + program.to(tl.int64) * k_blocks + block, keep.to(tl.uint8), block < k_blocks)


@triton.jit
def count_blocks(mask, q_blocks, k_blocks, q_offset, counts, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """One program counts the selected blocks with `j <= i + q_offset` in ROWS rows of dense [B * H, Qb, Kb]."""
    program, strips = tl.program_id(0).to(tl.int64), tl.cdiv(q_blocks, ROWS)
    row = program % strips * ROWS + tl.arange(0, ROWS)[:, None]
    total = tl.zeros([ROWS, COLUMNS], tl.int32)
    for first in range(0, k_blocks, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        counted = (row < q_blocks) & (column < k_blocks) & (column <= row + q_offset)
        total += (tl.load(mask + (program // strips * q_blocks + row) * k_blocks + column, counted, 0) != 0).to(
            tl.int32
        )
    tl.store(counts + program, tl.sum(total))

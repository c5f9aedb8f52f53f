"""Attention of a few queries over many keys.

The keys are split over programs, so that all multiprocessors read them. A tile's rows are `cfg.pack` heads of a group
for each of some queries, so that a key head is read once.
"""

import triton
import triton.language as tl

from xkern.kernels.attention.masks import Tokens, lowest_seen, masked, tokens_at
from xkern.kernels.attention.paged import load_keys, pages_of
from xkern.kernels.attention.rows import padded, strided_head
from xkern.kernels.attention.scores import (
    FP16_ROOM,
    add_product,
    logit_scale,
    power,
    read_key_bias,
    read_scaling,
    scores_of,
)
from xkern.kernels.attention.sinks import with_sink
from xkern.kernels.attention.softmax import against_maximum, merged, natural_lse
from xkern.kernels.attention.traversal import (
    Band,
    Walk,
    band_span,
    claim_registers,
    plan_walk,
    tile_choosers,
    tile_start,
)
from xkern.kernels.numerics import INF, load_wide, store_narrow

_SCANNED_TILES = tl.constexpr(16)


@triton.jit
def _needed_tiles(ids, first, end, outer, band, cfg: tl.constexpr):
    """Narrows a range of tiles to those from the first to the last whose ids some query may see."""
    highest = tl.max(outer.segment)
    lowest = tl.maximum(lowest_seen(tl.min(tl.where(outer.real, outer.segment, highest)), cfg), 0)
    needed_first, needed_end = end, first
    for start in range(first, end, _SCANNED_TILES):
        slot = start * cfg.block_n + tl.arange(0, _SCANNED_TILES * cfg.block_n)
        found = tl.load(ids + slot, slot < tl.minimum(end * cfg.block_n, band.inner_length), -1)
        needed = (found >= lowest) & (found <= highest)
        needed_first = tl.minimum(needed_first, tl.min(tl.where(needed, slot // cfg.block_n, end)))
        needed_end = tl.maximum(needed_end, tl.max(tl.where(needed, slot // cfg.block_n + 1, first)))
    return needed_first, needed_end


@triton.jit
def attend_part(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, page_table,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, bias_b, bias_s, bias_h, q_size, k_size, q_length, k_length, low, high,
    list_width, parts, steps, scale, softcap, page_count,
    sums, weights,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes `steps` tiles of keys for one tile of rows.

    It writes their weighted values to `sums` [B, q_size, H, parts, Dv], unless it has none, and their reference and
    total weight to `weights` [B, q_size, H, 2, parts]. An LSE would lose bits beside a large bias.
    """
    claim_registers(cfg)
    GROUP: tl.constexpr = cfg.heads // cfg.kv_heads
    PACKS: tl.constexpr = (GROUP + cfg.pack - 1) // cfg.pack
    program, tiles = tl.program_id(0), tl.cdiv(q_size * cfg.pack, cfg.block_m)
    kv_head, place = (program // PACKS % cfg.kv_heads).to(tl.int64), program // (PACKS * cfg.kv_heads)
    tile, part, batch = place % tiles, place // tiles % parts, (place // tiles // parts).to(tl.int64)
    row = tl.arange(0, cfg.block_m)
    token, member = (tile * cfg.block_m + row) // cfg.pack, program % PACKS * cfg.pack + row % cfg.pack
    head, real, segment = kv_head * GROUP + member, (token < q_length) & (member < GROUP), token
    if cfg.segmented:
        segment = tl.load(q_ids + batch * q_size + token, real, -1)
        real = segment >= 0
    outer = Tokens(tile * cfg.block_m, row, tile * cfg.block_m + row, segment, real)
    band, scaling = Band(q_length * cfg.pack, k_length, low, high), read_scaling(scale, scale_array, softcap, cfg)
    k_ids += batch * k_size

    q_heads = strided_head(q, batch * q_b + head * q_h, q_s, cfg.heads * cfg.dim, cfg)
    column = tl.arange(0, padded(cfg.dim, cfg.narrowest))[None, :]
    q_rows = q_heads.first + token.to(tl.int64) * q_heads.stride
    query = tl.load(q_rows[:, None] + column, real[:, None] & (column < cfg.dim), 0.0)
    if cfg.selected:
        walk = plan_walk(lists, (batch * cfg.kv_heads + kv_head) * tiles, list_width, tile, band, cfg)
        begin, stop = part * steps, tl.minimum((part + 1) * steps, walk.edge_count + walk.full_count)
    else:
        first, _full_first, _full_end, end = band_span(tile, band, cfg)
        first, end = first + part * steps, tl.minimum(first + (part + 1) * steps, end)
        if cfg.segmented:
            first, end = _needed_tiles(k_ids, first, end, outer, band, cfg)
        walk, begin, stop = Walk(first, first, end - first, 0), 0, end - first

    k_batch, pages = 0 if cfg.page_size else batch, pages_of(page_table, page_count, batch, k_size, k_b, v_b, cfg)
    k_head = strided_head(k, k_batch * k_b + kv_head * k_h, k_s, cfg.kv_heads * cfg.dim, cfg)
    v_head = strided_head(v, k_batch * v_b + kv_head * v_h, v_s, cfg.kv_heads * cfg.v_dim, cfg)
    acc = tl.zeros([cfg.block_m, padded(cfg.v_dim, cfg.narrowest)], tl.float32)
    peak, total = tl.full([cfg.block_m], -INF, tl.float32), tl.zeros([cfg.block_m], tl.float32)
    following = tile_start(walk, begin, cfg.selected, cfg)
    for index in range(begin, stop):
        start = following if cfg.selected else tile_start(walk, index, False, cfg)
        following = tile_start(walk, index + 1, cfg.selected, cfg)
        inner = tokens_at(k_ids, start, k_length, cfg.block_n, cfg)
        key, value, inner = load_keys(k_head, v_head, pages, inner, cfg)
        biases = 0.0
        if cfg.biased:
            by_key = (bias + batch * bias_b + inner.position.to(tl.int64) * bias_s)[None, :]
            if cfg.bias_heads > cfg.kv_heads:
                biases = read_key_bias(by_key + head[:, None] * bias_h, real[:, None] & inner.real[None, :])
            else:
                biases = read_key_bias(by_key + kv_head * bias_h, inner.real[None, :])
        choosers = tile_choosers(walk, index, cfg)
        logits = scores_of(query, key, scaling, cfg) * logit_scale(scaling, cfg)
        logits = masked(logits, -INF, outer, inner, band, choosers, cfg)
        factors, shrink, peak = against_maximum(logits, biases, peak, cfg)
        total = tl.fma(total, shrink, tl.sum(factors, 1))
        acc = add_product(acc * shrink[:, None], factors * FP16_ROOM if cfg.fp16_may_underflow else factors, value, cfg)
    if cfg.fp16_may_underflow:
        acc *= 1.0 / FP16_ROOM

    at, exists = (batch * q_size + token) * cfg.heads + head, (token < q_size) & (member < GROUP)
    total, channel = tl.where(real, total, 0.0), tl.arange(0, padded(cfg.v_dim, cfg.narrowest))[None, :]
    tl.store(weights + at * 2 * parts + part, tl.where(real, peak, -INF), exists)
    tl.store(weights + (at * 2 + 1) * parts + part, total, exists)
    has_keys = (total != 0)[:, None] & (channel < cfg.v_dim)
    tl.store(sums + ((at * parts + part) * cfg.v_dim)[:, None] + channel, acc, has_keys)


@triton.jit
def join_parts(
    sums, weights, sinks, q_size, parts, out, lse, PARTS: tl.constexpr, COLUMNS: tl.constexpr, cfg: tl.constexpr
):
    """The LSE merge of `attend_part`'s results. One program takes COLUMNS channels of one row, PARTS at a time."""
    STRIPS: tl.constexpr = (cfg.v_dim + COLUMNS - 1) // COLUMNS
    row, strip = tl.program_id(0).to(tl.int64) // STRIPS, tl.program_id(0) % STRIPS
    channel = strip * COLUMNS + tl.arange(0, COLUMNS)
    acc, peak, total = tl.zeros([COLUMNS], tl.float32), tl.full([], -INF, tl.float32), tl.zeros([], tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)
        peaks = tl.load(weights + row * 2 * parts + part, part < parts, -INF)
        totals = tl.load(weights + (row * 2 + 1) * parts + part, part < parts, 0.0)
        at = ((row * parts + part) * cfg.v_dim)[:, None] + channel[None, :]
        values = tl.load(sums + at, (totals != 0)[:, None] & (channel < cfg.v_dim)[None, :], 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks))
        base = tl.where(new_peak == -INF, 0.0, new_peak)
        shares, shrink = power(peaks - base, cfg), power(peak - base, cfg)
        acc = acc * shrink + tl.sum(values * shares[:, None], 0)
        peak, total = new_peak, total * shrink + tl.sum(totals * shares)
    acc = tl.where(total == 0, 0.0, acc * tl.div_rn(1.0, total))
    row_lse, token, head = tl.where(total == 0, -INF, natural_lse(peak, total, cfg)), row // cfg.heads, row % cfg.heads
    if cfg.sinks:
        share, row_lse = with_sink(row_lse, load_wide(sinks + head, None))
        acc *= share
    store_narrow(out + row * cfg.v_dim + channel, acc, channel < cfg.v_dim)
    tl.store(lse + (token // q_size * cfg.heads + head) * q_size + token % q_size, row_lse, strip == 0)


@triton.jit
def join_ranks(
    messages, sinks,
    ranks, tokens, q_size,
    out, lse,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    """One program merges ROWS rows. A rank's message is its output, its LSE and the positions of its queries."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, column, rows = row // HEADS, tl.arange(0, padded(DIM))[None, :], tl.cast(tokens, tl.int64) * HEADS
    live, at = row < rows, row[:, None] * DIM + column
    lse_at, mask = (token // q_size * HEADS + row % HEADS) * q_size + token % q_size, live[:, None] & (column < DIM)
    acc, row_lse = tl.zeros([ROWS, padded(DIM)], tl.float32), tl.full([ROWS], -INF, tl.float32)
    position = tl.load(messages + rows * (DIM + 1) + token, live, 0.0).to(tl.int32, bitcast=True)
    for rank in range(ranks):
        message = messages + rank * (rows * (DIM + 1) + tokens)
        their_lse = tl.load(message + rows * DIM + lse_at, live, -INF)
        same_query = tl.load(message + rows * (DIM + 1) + token, live, 0.0).to(tl.int32, bitcast=True) == position
        their_lse = tl.where(same_query, their_lse, INF)  # which gives NaN
        acc, row_lse = merged(tl.load(message + at, mask, 0.0), their_lse, acc, row_lse)
    if SINKS:
        share, row_lse = with_sink(row_lse, load_wide(sinks + row % HEADS, live))
        acc *= share[:, None]
    store_narrow(out + at, acc, mask)
    tl.store(lse + lse_at, row_lse, live)

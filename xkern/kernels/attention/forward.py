"""Flash attention's forward pass.

Softmax needs a reference to subtract, but any visible logit will do as long as nothing overflows. So the
edge tiles and one full tile set the reference, and the other tiles skip the running maximum and the
rescaling. A program that overflows starts again with the running maximum throughout, as fp32 always does.
So does fp16 over very many keys, which spends the room above the maximum on weights that would underflow.
So do a dense bias, which may hide the tile that would set the reference, and pages, any of which may be empty.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.attention.dropout import boosted, dropout_of, dropped, survivors
from xkern.kernels.attention.masks import masked, tokens_at, whole_tile
from xkern.kernels.attention.paged import load_keys, pages_of
from xkern.kernels.attention.pairs import logits_of, pairs_of, with_pair_mask
from xkern.kernels.attention.rows import dense_head, load_outer, load_rows, packed, padded, store_rows, strided_head
from xkern.kernels.attention.scores import (
    FP16_ROOM,
    add_product,
    bias_row,
    load_bias,
    read_scaling,
    scores_of,
    weights_of,
    with_bias,
)
from xkern.kernels.attention.sinks import with_sink
from xkern.kernels.attention.softmax import against_maximum, merged, natural_lse
from xkern.kernels.attention.traversal import Band, claim_registers, locate, plan_walk, tile_choosers, tile_start
from xkern.kernels.numerics import INF, load_wide, narrow

_SAFE = tl.constexpr(2.0**100)


class Keys(NamedTuple):
    k: Any
    v: Any
    ids: Any
    bias: Any
    pairs: Any
    dropout: Any


@triton.jit
def _blank(cfg: tl.constexpr):
    """The accumulator, each row's reference, and its total weight."""
    return (
        tl.zeros([cfg.block_m, padded(cfg.v_dim, cfg.narrowest)], tl.float32),
        tl.full([cfg.block_m], -INF, tl.float32),
        tl.zeros([cfg.block_m], tl.float32),
    )


@triton.jit
def _attend_online(query, outer, keys, pages, walk, end, band, scaling, cfg: tl.constexpr):
    """The first `end` tiles of the walk, masked and with a running maximum."""
    acc, peak, total = _blank(cfg)
    lost = tl.zeros_like(total)
    following = tile_start(walk, 0, True, cfg)
    for index in range(end):
        start = following if cfg.listed else tile_start(walk, index, True, cfg)
        following = tile_start(walk, index + 1, True, cfg)
        inner = tokens_at(keys.ids, start, band.inner_length, cfg.block_n, cfg)
        key, value, inner = load_keys(keys.k, keys.v, pages, inner, cfg)
        bias = load_bias(keys.bias, start, cfg.block_n, cfg)[None, :]
        if cfg.page_size:
            bias = tl.where(inner.real[None, :], bias, 0.0)
        choosers = tile_choosers(walk, index, cfg)
        logits = logits_of(scores_of(query, key, scaling, cfg), keys.pairs, outer, inner, band, scaling, cfg)
        logits = masked(logits, -INF, outer, inner, band, choosers, cfg)
        logits = with_pair_mask(logits, -INF, keys.pairs, outer, inner, band, cfg)
        weights, shrink, new_peak = against_maximum(logits, bias, peak, cfg)
        if cfg.fp16_may_underflow:
            # Kahan's sum, since a tile may add only a few units in the last place.
            kept, added = total * shrink, tl.fma(lost, shrink, tl.sum(weights, 1))
            total = kept + added
            lost = added - (total - kept)
            weights *= FP16_ROOM
        else:
            total = tl.fma(total, shrink, tl.sum(weights, 1))
        weights = narrow(dropped(weights, survivors(keys.dropout, inner, cfg), cfg), value.dtype)
        acc = add_product(acc * shrink[:, None], weights, value, cfg)
        peak = new_peak
    if cfg.fp16_may_underflow:
        acc *= 1.0 / FP16_ROOM
    return acc, peak, total


@triton.jit
def _attend_frozen(state, query, keys, walk, first, end, scaling, cfg: tl.constexpr):
    """Full tiles, against the reference that `state` already has."""
    acc, peak, total = state
    following = tile_start(walk, first, False, cfg)
    sums = tl.zeros([cfg.block_m, 8], tl.float32)  # columns 8 apart are in one thread, so these need no shuffles
    for index in range(first, end):
        start = following if cfg.listed else tile_start(walk, index, False, cfg)
        following = tile_start(walk, index + 1, False, cfg)
        key = load_rows(keys.k, start, None, cfg.block_n, cfg.dim, cfg)
        value = load_rows(keys.v, start, None, cfg.block_n, cfg.v_dim, cfg)
        shift = with_bias(-peak[:, None], load_bias(keys.bias, start, cfg.block_n, cfg)[None, :], cfg)
        weights = weights_of(scores_of(query, key, scaling, cfg), shift, scaling, cfg)
        survives = survivors(keys.dropout, whole_tile(start, cfg.block_n), cfg)
        acc = add_product(acc, dropped(weights, survives, cfg), value, cfg)
        sums += tl.sum(tl.reshape(weights, [cfg.block_m, cfg.block_n // 8, 8]), 1)
    return acc, peak, total + tl.sum(sums, 1)


@triton.jit
def _overflowed(state):
    """A weight too large for fp16 shows only in the accumulator. A NaN counts too."""
    acc, _, total = state
    return tl.max(tl.where(tl.sum(tl.abs(acc), 1) + total < _SAFE, 0, 1)) != 0


@triton.jit
def forward(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, earlier_out, earlier_lse, sinks,
    pair_mask, pair_bias, q_draws, k_draws, page_table,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    mask_b, mask_h, mask_q, mask_k, bias_b, bias_h, bias_q, bias_k, threshold, boost, page_count,
    out, lse,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.block_m` rows of `out` [B, q_size, H, Dv] and `lse` [B, H, q_size] for one head.

    Rows from `q_length` and `k_length` on are padding. With `cfg.continued`, the result includes an earlier
    one over other keys, which is dense and in fp32. `bias` comes from `pack_bias`.
    """
    claim_registers(cfg)
    batch, head, tile = locate(tl.program_id(0), tl.cdiv(q_size, cfg.block_m), cfg.heads, swizzle, True)
    kv_head = head // (cfg.heads // cfg.kv_heads)
    k_batch = 0 if cfg.page_size else batch
    k_head = strided_head(k, k_batch * k_b + kv_head * k_h, k_s, cfg.kv_heads * cfg.dim, cfg)
    v_head = strided_head(v, k_batch * v_b + kv_head * v_h, v_s, cfg.kv_heads * cfg.v_dim, cfg)
    ids, biases = k_ids + batch * k_size, bias_row(bias, batch, head, k_size, cfg)
    pages = pages_of(page_table, page_count, batch, k_size, k_b, v_b, cfg)
    band, scaling = Band(q_length, k_length, low, high), read_scaling(scale, scale_array, softcap, cfg)
    outer = tokens_at(q_ids + batch * q_size, tile * cfg.block_m, q_length, cfg.block_m, cfg)
    mask_strides, bias_strides = (mask_b, mask_h, mask_q, mask_k), (bias_b, bias_h, bias_q, bias_k)
    pairs = pairs_of(pair_mask, mask_strides, pair_bias, bias_strides, batch, head, cfg)
    dropout = dropout_of(q_draws, k_draws, threshold, boost, batch, head, q_size, k_size, outer, cfg)
    keys = Keys(k_head, v_head, ids, biases, pairs, dropout)
    q_head = strided_head(q, batch * q_b + head * q_h, q_s, cfg.heads * cfg.dim, cfg)
    query = load_outer(packed(q_head, head, cfg.block_m, cfg.dim, cfg), outer, cfg.dim, cfg)
    walk = plan_walk(lists, batch * list_b + (kv_head if cfg.selected else head) * list_h, list_width, tile, band, cfg)
    steps = walk.edge_count + walk.full_count

    if cfg.always_online:
        state = _attend_online(query, outer, keys, pages, walk, steps, band, scaling, cfg)
    else:
        state, online, pending = _blank(cfg), tl.minimum(walk.edge_count + 1, steps), steps > 0
        while pending:
            state = _attend_online(query, outer, keys, pages, walk, online, band, scaling, cfg)
            state = _attend_frozen(state, query, keys, walk, online, steps, scaling, cfg)
            pending = (online < steps) & _overflowed(state)
            online = steps
    acc, peak, total = state

    sees_keys = outer.real & (total != 0)
    acc *= boosted(tl.div_rn(1.0, total), boost, cfg)[:, None]
    row_lse = tl.where(sees_keys, natural_lse(peak, total, cfg), -INF)
    lse_at = (batch * cfg.heads + head) * q_size + outer.position
    if cfg.continued:
        earlier_head = dense_head(earlier_out, batch, head, q_size, cfg.heads, cfg.v_dim, cfg)
        earlier = load_rows(earlier_head, outer.start, outer.real, cfg.block_m, cfg.v_dim, cfg)
        acc = tl.where(sees_keys[:, None], acc, 0.0)
        acc, row_lse = merged(acc, row_lse, earlier, tl.load(earlier_lse + lse_at, outer.real, -INF))
        sees_keys = outer.real
    if cfg.sinks:
        share, row_lse = with_sink(row_lse, load_wide(sinks + head, None))
        acc *= share[:, None]
    out_head = dense_head(out, batch, head, q_size, cfg.heads, cfg.v_dim, cfg)
    store_rows(packed(out_head, head, cfg.block_m, cfg.v_dim, cfg), outer.start, q_size, acc, sees_keys, cfg.v_dim, cfg)
    tl.store(lse + lse_at, row_lse, outer.position < q_size)

"""Flash attention's backward pass.

One kernel gives dQ and another dK and dV. Each recomputes the weights, so neither needs atomics and
the result repeats bit for bit.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.attention.dropout import boosted, dropout_of, dropped, survivors
from xkern.kernels.attention.forward import Keys
from xkern.kernels.attention.masks import masked, tokens_at
from xkern.kernels.attention.pairs import correction, pairs_of, recomputed_weights, with_pair_mask
from xkern.kernels.attention.rows import dense_head, load_outer, load_rows, packed, padded, store_rows, strided_head
from xkern.kernels.attention.scores import (
    FP16_ROOM,
    add_product,
    bias_row,
    load_bias,
    packed_row,
    read_scaling,
    score_grads,
    scores_of,
)
from xkern.kernels.attention.traversal import Band, claim_registers, locate, plan_walk, tile_choosers, tile_start
from xkern.kernels.numerics import INF, LOG2_E, as_bits, as_float, dot, load_wide


class Queries(NamedTuple):
    q: Any
    grad: Any
    ids: Any
    shifts: Any
    deltas: Any
    corrections: Any
    pairs: Any
    dropout: Any


@triton.jit
def row_terms(
    out, grad, lse, lse_grad,
    size, padded_size,
    terms,
    HAS_LSE_GRAD: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    PACK: tl.constexpr, NATURAL: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """One program fills ROWS tokens of `terms` [B, H, 2, padded_size] from dense inputs.

    Row 0 is minus the LSE, in base 2 unless NATURAL; -inf gives a query without keys weights of 0.
    Row 1 is `out . grad - lse_grad`. The padding lets the other kernels load these without masks.
    """
    program = tl.program_id(0).to(tl.int64)
    tiles = padded_size // ROWS
    head, batch = program % HEADS, program // HEADS // tiles
    token = program // HEADS % tiles * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, padded(DIM))[None, :]
    inside = token < size
    member = token[:, None] % PACK
    at = ((batch * size + token[:, None] - member) * HEADS + head * PACK + member) * DIM + column
    mask = inside[:, None] & (column < DIM)
    outs, grads = load_wide(out + at, mask), load_wide(grad + at, mask)
    if out.dtype.element_ty == tl.float32:
        # Summed as the other kernels sum `grad . value`, so the two cancel where one key takes all weight.
        diagonal = tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :]
        delta = tl.sum(tl.where(diagonal, dot(grads, tl.trans(outs), None, PRODUCTS), 0.0), 1)
    else:
        delta = tl.sum(outs * grads, 1)
    lse_at = (batch * HEADS + head) * size + token
    if HAS_LSE_GRAD:
        delta -= tl.load(lse_grad + lse_at, inside, 0.0)
    row_lse = tl.load(lse + lse_at, inside, -INF)
    destination = terms + (batch * HEADS + head) * 2 * padded_size + token
    tl.store(destination, tl.where(row_lse == -INF, -INF, row_lse * (-1.0 if NATURAL else -LOG2_E)))
    tl.store(destination + padded_size, tl.where(row_lse == -INF, 0.0, delta))


@triton.jit
def _empty_sum(DIM: tl.constexpr, cfg: tl.constexpr):
    """A sum of products, and with `cfg.fp16_may_underflow` the unit in which each of its rows counts."""
    acc = tl.zeros([cfg.block_m, padded(DIM, cfg.narrowest)], tl.float32)
    return acc, tl.full([cfg.block_m], 2.0**-100, tl.float32)


@triton.jit
def _add(total, factors, rows, cfg: tl.constexpr):
    acc, unit = total
    if cfg.fp16_may_underflow:
        # A power of two that follows each row's largest factor so far, so that fp16 keeps the small ones.
        larger = tl.maximum(unit, as_float(as_bits(tl.max(tl.abs(factors), 1) * (1.0 / FP16_ROOM)) & 0x7F800000))
        inverse = tl.div_rn(1.0, larger)
        acc, factors, unit = acc * (unit * inverse)[:, None], factors * inverse[:, None], larger
    return add_product(acc, factors, rows, cfg), unit


@triton.jit
def _finished(total, cfg: tl.constexpr):
    acc, unit = total
    if cfg.fp16_may_underflow:
        acc *= unit[:, None]
    return acc


@triton.jit
def _store(
    result, earlier, batch, head, outer, size, rows, real, HEADS: tl.constexpr, DIM: tl.constexpr, cfg: tl.constexpr
):
    """With `cfg.continued`, this adds an `earlier` gradient, which is dense and in fp32."""
    if cfg.continued:
        earlier_head, inside = dense_head(earlier, batch, head, size, HEADS, DIM, cfg), outer.position < size
        rows = tl.where(real[:, None], rows, 0.0) + load_rows(earlier_head, outer.start, inside, cfg.block_m, DIM, cfg)
        real = inside
    result_head = dense_head(result, batch, head, size, HEADS, DIM, cfg)
    if not cfg.by_keys:
        result_head = packed(result_head, head, cfg.block_m, DIM, cfg)
    store_rows(result_head, outer.start, size, rows, real, DIM, cfg)


@triton.jit
def query_heads(q, offset, q_s, grad, batch, head, q_size, ROWS: tl.constexpr, cfg: tl.constexpr):
    """One head of q, and of the output's gradient."""
    q_head = strided_head(q, offset, q_s, cfg.heads * cfg.dim, cfg)
    grad_head = dense_head(grad, batch, head, q_size, cfg.heads, cfg.v_dim, cfg)
    return packed(q_head, head, ROWS, cfg.dim, cfg), packed(grad_head, head, ROWS, cfg.v_dim, cfg)


@triton.jit
def query_terms(terms, batch, head, q_size, cfg: tl.constexpr):
    row = (batch * cfg.heads + head) * 2
    return packed_row(terms, row, q_size, cfg), packed_row(terms, row + 1, q_size, cfg)


@triton.jit
def _sum_query_grad(totals, kept, outer, keys, walk, first, end, band, scaling, EDGE: tl.constexpr, cfg: tl.constexpr):
    total, weight_total = totals
    query, grad, shift, delta = kept
    following = tile_start(walk, first, EDGE, cfg)
    for index in range(first, end):
        start = following if cfg.listed else tile_start(walk, index, EDGE, cfg)
        following = tile_start(walk, index + 1, EDGE, cfg)
        inner = tokens_at(keys.ids, start, band.inner_length, cfg.block_n, cfg)
        key = load_rows(keys.k, start, inner.real if EDGE else None, cfg.block_n, cfg.dim, cfg)
        value = load_rows(keys.v, start, inner.real if EDGE else None, cfg.block_n, cfg.v_dim, cfg)
        bias = load_bias(keys.bias, start, cfg.block_n, cfg)
        scores = scores_of(query, key, scaling, cfg)
        weight_grads = dot(grad, tl.trans(value), None, cfg.products)
        weights = recomputed_weights(
            scores, shift[:, None], bias[None, :], keys.pairs, outer, inner, band, scaling, cfg
        )
        if EDGE:
            weights = masked(weights, 0.0, outer, inner, band, tile_choosers(walk, index, cfg), cfg)
        if EDGE or cfg.selected:
            weights = with_pair_mask(weights, 0.0, keys.pairs, outer, inner, band, cfg)
        if cfg.bias_unit:
            weight_total += tl.sum(weights, 1)
        weight_grads = dropped(boosted(weight_grads, keys.dropout.boost, cfg), survivors(keys.dropout, inner, cfg), cfg)
        total = _add(total, score_grads(weights * (weight_grads - delta[:, None]), scores, cfg), key, cfg)
    return total, weight_total


@triton.jit
def query_grad(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, grad, terms, earlier,
    pair_mask, pair_bias, q_draws, k_draws,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    mask_b, mask_h, mask_q, mask_k, bias_b, bias_h, bias_q, bias_k, threshold, boost,
    q_grad, corrections,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.block_m` rows of dQ for one head. `grad` is dense; `terms` is `row_terms`'.

    With a dense bias it also fills `corrections` [B, H, padded size], for the kernels that follow.
    """
    claim_registers(cfg)
    batch, head, tile = locate(tl.program_id(0), tl.cdiv(q_size, cfg.block_m), cfg.heads, swizzle, True)
    kv_head = head // (cfg.heads // cfg.kv_heads)
    k_head = strided_head(k, batch * k_b + kv_head * k_h, k_s, cfg.kv_heads * cfg.dim, cfg)
    v_head = strided_head(v, batch * v_b + kv_head * v_h, v_s, cfg.kv_heads * cfg.v_dim, cfg)
    ids, biases = k_ids + batch * k_size, bias_row(bias, batch, head, k_size, cfg)
    band, scaling = Band(q_length, k_length, low, high), read_scaling(scale, scale_array, softcap, cfg)
    outer = tokens_at(q_ids + batch * q_size, tile * cfg.block_m, q_length, cfg.block_m, cfg)
    mask_strides, bias_strides = (mask_b, mask_h, mask_q, mask_k), (bias_b, bias_h, bias_q, bias_k)
    pairs = pairs_of(pair_mask, mask_strides, pair_bias, bias_strides, batch, head, cfg)
    dropout = dropout_of(q_draws, k_draws, threshold, boost, batch, head, q_size, k_size, outer, cfg)
    keys = Keys(k_head, v_head, ids, biases, pairs, dropout)
    shifts, deltas = query_terms(terms, batch, head, q_size, cfg)
    q_head, grad_head = query_heads(q, batch * q_b + head * q_h, q_s, grad, batch, head, q_size, cfg.block_m, cfg)
    query, grads = load_outer(q_head, outer, cfg.dim, cfg), load_outer(grad_head, outer, cfg.v_dim, cfg)
    shift = tl.load(shifts + outer.position)
    kept = (query, grads, shift, tl.load(deltas + outer.position))
    walk = plan_walk(lists, batch * list_b + (kv_head if cfg.selected else head) * list_h, list_width, tile, band, cfg)
    edges, steps = walk.edge_count, walk.edge_count + walk.full_count
    totals = (_empty_sum(cfg.dim, cfg), tl.zeros([cfg.block_m], tl.float32))
    totals = _sum_query_grad(totals, kept, outer, keys, walk, edges, steps, band, scaling, False, cfg)
    total, weight_total = _sum_query_grad(totals, kept, outer, keys, walk, 0, edges, band, scaling, True, cfg)
    rows, sees_keys = _finished(total, cfg) * scaling.scale, outer.real & (shift != -INF)
    if cfg.bias_unit:
        factors = correction(weight_total, shift)
        tl.store(packed_row(corrections, batch * cfg.heads + head, q_size, cfg) + outer.position, factors)
        rows *= factors[:, None]
    _store(q_grad, earlier, batch, head, outer, q_size, rows, sees_keys, cfg.heads, cfg.dim, cfg)


@triton.jit
def _sees_keys(start, shifts, band, cfg: tl.constexpr):
    """The gradient of a query without keys may be NaN, which a weight of 0 would not cancel."""
    position = start + tl.arange(0, cfg.block_n)
    if cfg.listed:
        sees = tl.load(shifts + position) != -INF
    else:
        sees = (position >= band.low) & (position < band.outer_length + band.high)
    return sees


@triton.jit
def _sum_key_grads(
    totals, kept, outer, queries, walk, first, end, band, scaling, EDGE: tl.constexpr, cfg: tl.constexpr
):
    key_total, value_total, bias_total = totals
    key, value, bias = kept
    following = tile_start(walk, first, EDGE, cfg)
    following_sees = _sees_keys(following, queries.shifts, band, cfg)
    for index in range(first, end):
        start = following if cfg.listed else tile_start(walk, index, EDGE, cfg)
        sees = following_sees if cfg.listed else _sees_keys(start, queries.shifts, band, cfg)
        following = tile_start(walk, index + 1, EDGE, cfg)
        following_sees = _sees_keys(following, queries.shifts, band, cfg)
        inner = tokens_at(queries.ids, start, band.inner_length, cfg.block_n, cfg)
        real = None
        if EDGE:
            real = inner.real & sees if cfg.listed or cfg.banded else inner.real
        if cfg.bias_unit or (cfg.mask_unit and cfg.selected):  # any tile may then hold a query without keys
            real = inner.real & (tl.load(queries.shifts + inner.position) != -INF)
        query = load_rows(queries.q, start, real, cfg.block_n, cfg.dim, cfg)
        grad = load_rows(queries.grad, start, real, cfg.block_n, cfg.v_dim, cfg)
        shift, delta = tl.load(queries.shifts + inner.position), tl.load(queries.deltas + inner.position)
        scores = scores_of(key, query, scaling, cfg)
        if cfg.wants_keys:
            weight_grads = dot(value, tl.trans(grad), None, cfg.products)
        pairs, survives = queries.pairs, survivors(queries.dropout, inner, cfg)
        weights = recomputed_weights(scores, shift[None, :], bias[:, None], pairs, outer, inner, band, scaling, cfg)
        if EDGE:
            weights = masked(weights, 0.0, outer, inner, band, tile_choosers(walk, index, cfg), cfg)
        if EDGE or cfg.selected:
            weights = with_pair_mask(weights, 0.0, pairs, outer, inner, band, cfg)
        if cfg.bias_unit:
            weights *= tl.load(queries.corrections + inner.position, real, 0.0)[None, :]
        if cfg.wants_values:
            value_total = _add(value_total, dropped(weights, survives, cfg), grad, cfg)
        if cfg.wants_keys:
            weight_grads = dropped(boosted(weight_grads, queries.dropout.boost, cfg), survives, cfg)
            logit_grads = weights * (weight_grads - delta[None, :])
            key_total = _add(key_total, score_grads(logit_grads, scores, cfg), query, cfg)
            if cfg.biased:
                bias_total += tl.sum(logit_grads, 1)
    return key_total, value_total, bias_total


@triton.jit
def key_grad(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, grad, terms, earlier_k, earlier_v, corrections,
    pair_mask, pair_bias, q_draws, k_draws,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    mask_b, mask_h, mask_q, mask_k, bias_b, bias_h, bias_q, bias_k, threshold, boost,
    k_grad, v_grad, bias_grad,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.block_m` rows of dK and dV for one key head, summed over its query heads.

    `bias_grad` is fp32 [B, k_size, H], with one term for each query head.
    """
    claim_registers(cfg)
    batch, kv_head, tile = locate(tl.program_id(0), tl.cdiv(k_size, cfg.block_m), cfg.kv_heads, swizzle, False)
    band, scaling = Band(k_length, q_length, -high, -low), read_scaling(scale, scale_array, softcap, cfg)
    outer = tokens_at(k_ids + batch * k_size, tile * cfg.block_m, k_length, cfg.block_m, cfg)
    k_head = strided_head(k, batch * k_b + kv_head * k_h, k_s, cfg.kv_heads * cfg.dim, cfg)
    v_head = strided_head(v, batch * v_b + kv_head * v_h, v_s, cfg.kv_heads * cfg.v_dim, cfg)
    key, value = load_outer(k_head, outer, cfg.dim, cfg), load_outer(v_head, outer, cfg.v_dim, cfg)
    key_total, value_total = _empty_sum(cfg.dim, cfg), _empty_sum(cfg.v_dim, cfg)
    mask_strides, bias_strides = (mask_b, mask_h, mask_q, mask_k), (bias_b, bias_h, bias_q, bias_k)
    for member in range(cfg.heads // cfg.kv_heads):
        head = kv_head * (cfg.heads // cfg.kv_heads) + member
        shifts, deltas = query_terms(terms, batch, head, q_size, cfg)
        q_head, grad_head = query_heads(q, batch * q_b + head * q_h, q_s, grad, batch, head, q_size, cfg.block_n, cfg)
        pairs = pairs_of(pair_mask, mask_strides, pair_bias, bias_strides, batch, head, cfg)
        dropout = dropout_of(q_draws, k_draws, threshold, boost, batch, head, q_size, k_size, outer, cfg)
        factors = packed_row(corrections, batch * cfg.heads + head, q_size, cfg)
        queries = Queries(q_head, grad_head, q_ids + batch * q_size, shifts, deltas, factors, pairs, dropout)
        kept = (key, value, load_bias(bias_row(bias, batch, head, k_size, cfg), outer.start, cfg.block_m, cfg))
        walk = plan_walk(
            lists, batch * list_b + (kv_head if cfg.selected else head) * list_h, list_width, tile, band, cfg
        )
        edges, steps = walk.edge_count, walk.edge_count + walk.full_count
        totals = (key_total, value_total, tl.zeros([cfg.block_m], tl.float32))
        totals = _sum_key_grads(totals, kept, outer, queries, walk, edges, steps, band, scaling, False, cfg)
        totals = _sum_key_grads(totals, kept, outer, queries, walk, 0, edges, band, scaling, True, cfg)
        key_total, value_total, bias_total = totals
        if cfg.biased and cfg.wants_keys:
            at = (batch * k_size + outer.position) * cfg.heads + head
            tl.store(bias_grad + at, tl.where(outer.real, bias_total, 0.0), outer.position < k_size)
    if cfg.wants_keys:
        key_rows = _finished(key_total, cfg) * scaling.scale
        _store(k_grad, earlier_k, batch, kv_head, outer, k_size, key_rows, outer.real, cfg.kv_heads, cfg.dim, cfg)
    if cfg.wants_values:
        value_rows = boosted(_finished(value_total, cfg), boost, cfg)
        _store(v_grad, earlier_v, batch, kv_head, outer, k_size, value_rows, outer.real, cfg.kv_heads, cfg.v_dim, cfg)

"""Flash attention's backward pass.

One kernel gives dQ and another dK and dV. Each recomputes the weights, so neither needs atomics and
the result repeats bit for bit.
"""

import triton
import triton.language as tl

from xkern.kernels.attention_tiles import (
    FP16_ROOM,
    capped,
    claim_registers,
    describe_rows,
    held,
    load_rows,
    locate,
    masked,
    plan_walk,
    power,
    score_scale,
    store_rows,
    tile_start,
)
from xkern.kernels.numerics import INF, LOG2_E, as_bits, as_float, dot, load_wide, narrow


@triton.jit
def row_terms(
    out, grad, lse, lse_grad,
    size, padded_size,
    terms,
    HAS_LSE_GRAD: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, PRECISE: tl.constexpr,
):  # fmt: skip
    """One program fills ROWS tokens of `terms` [B, H, 2, padded_size] from dense inputs.

    Row 0 is minus the LSE in the base of `power`; -inf gives a query without keys weights of 0.
    Row 1 is `out . grad - lse_grad`. The padding lets the other kernels load these without masks.
    """
    program = tl.program_id(0).to(tl.int64)
    tiles = padded_size // ROWS
    head, batch = program % HEADS, program // HEADS // tiles
    token = program // HEADS % tiles * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = token < size
    at = ((batch * size + token[:, None]) * HEADS + head) * DIM + column
    mask = inside[:, None] & (column < DIM)
    outs, grads = load_wide(out + at, mask), load_wide(grad + at, mask)
    if PRECISE:
        # Summed as the other kernels sum `grad . value`, so the two cancel where one key takes all weight.
        diagonal = tl.arange(0, ROWS)[:, None] == tl.arange(0, ROWS)[None, :]
        delta = tl.sum(tl.where(diagonal, dot(grads, tl.trans(outs), None, False), 0.0), 1)
    else:
        delta = tl.sum(outs * grads, 1)
    lse_at = (batch * HEADS + head) * size + token
    if HAS_LSE_GRAD:
        delta -= tl.load(lse_grad + lse_at, inside, 0.0)
    row_lse = tl.load(lse + lse_at, inside, -INF)
    destination = terms + (batch * HEADS + head) * 2 * padded_size + token
    tl.store(destination, tl.where(row_lse == -INF, -INF, row_lse * (-1.0 if PRECISE else -LOG2_E)))
    tl.store(destination + padded_size, tl.where(row_lse == -INF, 0.0, delta))


@triton.jit
def _score_grads(weights, weight_grads, delta, scores, cfg: tl.constexpr):
    score_grads = weights * (weight_grads - delta)
    if cfg.capped:
        score_grads *= 1.0 - scores * scores
    return score_grads


@triton.jit
def _empty_sum(cfg: tl.constexpr):
    """A sum of products, and with `cfg.faint` the unit in which each of its rows counts."""
    return tl.zeros([cfg.own, cfg.padded_dim], tl.float32), tl.full([cfg.own], 2.0**-100, tl.float32)


@triton.jit
def _add_product(total, factors, rows, cfg: tl.constexpr):
    acc, unit = total
    if cfg.faint:
        # A power of two that follows each row's largest factor so far, so that fp16 keeps the small ones.
        larger = tl.maximum(unit, as_float(as_bits(tl.max(tl.abs(factors), 1) * (1.0 / FP16_ROOM)) & 0x7F800000))
        inverse = tl.div_rn(1.0, larger)
        acc, factors, unit = acc * (unit * inverse)[:, None], factors * inverse[:, None], larger
    return dot(narrow(factors, rows.dtype), rows, acc, cfg.tf32), unit


@triton.jit
def _finished(total, cfg: tl.constexpr):
    acc, unit = total
    if cfg.faint:
        acc *= unit[:, None]
    return acc


@triton.jit
def _gather_query_grad(
    acc, mine, own, keys, walk, first, end, band, scale, softcap, EDGE: tl.constexpr, cfg: tl.constexpr
):
    query, grad, shift, delta = mine
    k_head, v_head, k_ids = keys
    to_logit = score_scale(scale, softcap, cfg)
    following = tile_start(walk, first, EDGE, cfg)
    for index in range(first, end):
        start = following if cfg.listed else tile_start(walk, index, EDGE, cfg)
        following = tile_start(walk, index + 1, EDGE, cfg)
        other = describe_rows(k_ids, start, band[1], cfg.step, cfg)
        key = load_rows(k_head, start, other[2] if EDGE else None, cfg.k_row, cfg.step, cfg)
        value = load_rows(v_head, start, other[2] if EDGE else None, cfg.v_row, cfg.step, cfg)
        scores = capped(dot(query, tl.trans(key), None, cfg.tf32), scale, softcap, cfg)
        weight_grads = dot(grad, tl.trans(value), None, cfg.tf32)
        weights = power(tl.fma(scores, to_logit, shift[:, None]), cfg)
        if EDGE:
            weights = masked(weights, 0.0, own, other, start, band, cfg)
        score_grads = _score_grads(weights, weight_grads, delta[:, None], scores, cfg)
        acc = _add_product(acc, score_grads, key, cfg)
    return acc


@triton.jit
def query_grad(
    q, k, v, q_ids, k_ids, lists, grad, terms,
    q_b, q_h, k_b, k_h, v_b, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    q_grad,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.own` rows of dQ for one head. `grad` is dense; `terms` is `row_terms`'."""
    claim_registers(cfg)
    batch, head, tile = locate(tl.cdiv(q_size, cfg.own), cfg.heads, swizzle, True)
    kv_head = head // (cfg.heads // cfg.kv_heads)
    keys = (
        k + (batch * k_b + kv_head * k_h) * cfg.unit,
        v + (batch * v_b + kv_head * v_h) * cfg.unit,
        k_ids + batch * k_size,
    )
    band = (q_length, k_length, low, high)
    start = tile * cfg.own
    own = describe_rows(q_ids + batch * q_size, start, q_length, cfg.own, cfg)
    padded_size = tl.cdiv(q_size, cfg.term_padding) * cfg.term_padding
    head_terms = terms + (batch * cfg.heads + head) * 2 * padded_size
    grad_head = grad + (batch * q_size * cfg.heads + head) * cfg.dim
    query = load_rows(q + (batch * q_b + head * q_h) * cfg.unit, start, own[2], cfg.q_row, cfg.own, cfg)
    grads = load_rows(grad_head, start, own[2], cfg.heads * cfg.dim, cfg.own, cfg)
    shift, delta = tl.load(head_terms + own[0]), tl.load(head_terms + padded_size + own[0])
    mine = (held(query, cfg), held(grads, cfg), shift, delta)
    list_index = batch * list_b + head * list_h + tile
    edges, steps, walk = plan_walk(lists, list_index, list_width, tile, band, cfg)
    acc = _empty_sum(cfg)
    acc = _gather_query_grad(acc, mine, own, keys, walk, edges, steps, band, scale, softcap, False, cfg)
    acc = _gather_query_grad(acc, mine, own, keys, walk, 0, edges, band, scale, softcap, True, cfg)
    sees_keys = own[2] & (shift != -INF)
    store_rows(q_grad, batch, head, start, q_size, _finished(acc, cfg) * scale, sees_keys, cfg.heads, cfg)


@triton.jit
def _sees_keys(queries, shifts, band, cfg: tl.constexpr):
    index, _, real = queries
    if cfg.listed:
        real &= tl.load(shifts + index) != -INF
    elif cfg.banded:
        real &= (index >= band[2]) & (index < band[0] + band[3])
    return real


@triton.jit
def _gather_key_grads(
    accs, mine, own, queries, walk, first, end, band, scale, softcap, EDGE: tl.constexpr, cfg: tl.constexpr
):
    key_acc, value_acc = accs
    key, value = mine
    q_head, grad_head, q_ids, shifts, deltas = queries
    to_logit = score_scale(scale, softcap, cfg)
    following = tile_start(walk, first, EDGE, cfg)
    for index in range(first, end):
        start = following if cfg.listed else tile_start(walk, index, EDGE, cfg)
        following = tile_start(walk, index + 1, EDGE, cfg)
        other = describe_rows(q_ids, start, band[1], cfg.step, cfg)
        sees_keys = None
        if EDGE:
            # The gradient of a query without keys may be NaN, which a weight of 0 would not cancel.
            sees_keys = _sees_keys(other, shifts, band, cfg)
        query = load_rows(q_head, start, sees_keys, cfg.q_row, cfg.step, cfg)
        grad = load_rows(grad_head, start, sees_keys, cfg.heads * cfg.dim, cfg.step, cfg)
        shift, delta = tl.load(shifts + other[0])[None, :], tl.load(deltas + other[0])[None, :]
        scores = capped(dot(key, tl.trans(query), None, cfg.tf32), scale, softcap, cfg)
        if cfg.wants_keys:
            weight_grads = dot(value, tl.trans(grad), None, cfg.tf32)
        weights = power(tl.fma(scores, to_logit, shift), cfg)
        if EDGE:
            weights = masked(weights, 0.0, own, other, start, band, cfg)
        if cfg.wants_values:
            value_acc = _add_product(value_acc, weights, grad, cfg)
        if cfg.wants_keys:
            score_grads = _score_grads(weights, weight_grads, delta, scores, cfg)
            key_acc = _add_product(key_acc, score_grads, query, cfg)
    return key_acc, value_acc


@triton.jit
def key_grad(
    q, k, v, q_ids, k_ids, lists, grad, terms,
    q_b, q_h, k_b, k_h, v_b, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    k_grad, v_grad,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.own` rows of dK and dV for one key head, summed over its query heads."""
    claim_registers(cfg)
    batch, kv_head, tile = locate(tl.cdiv(k_size, cfg.own), cfg.kv_heads, swizzle, False)
    band = (k_length, q_length, -high, -low)
    start = tile * cfg.own
    own = describe_rows(k_ids + batch * k_size, start, k_length, cfg.own, cfg)
    key = load_rows(k + (batch * k_b + kv_head * k_h) * cfg.unit, start, own[2], cfg.k_row, cfg.own, cfg)
    value = load_rows(v + (batch * v_b + kv_head * v_h) * cfg.unit, start, own[2], cfg.v_row, cfg.own, cfg)
    mine = (held(key, cfg), held(value, cfg))
    padded_size = tl.cdiv(q_size, cfg.term_padding) * cfg.term_padding
    accs = (_empty_sum(cfg), _empty_sum(cfg))
    for member in range(cfg.heads // cfg.kv_heads):
        head = kv_head * (cfg.heads // cfg.kv_heads) + member
        head_terms = terms + (batch * cfg.heads + head) * 2 * padded_size
        queries = (
            q + (batch * q_b + head * q_h) * cfg.unit,
            grad + (batch * q_size * cfg.heads + head) * cfg.dim,
            q_ids + batch * q_size,
            head_terms,
            head_terms + padded_size,
        )
        list_index = batch * list_b + head * list_h + tile
        edges, steps, walk = plan_walk(lists, list_index, list_width, tile, band, cfg)
        accs = _gather_key_grads(accs, mine, own, queries, walk, edges, steps, band, scale, softcap, False, cfg)
        accs = _gather_key_grads(accs, mine, own, queries, walk, 0, edges, band, scale, softcap, True, cfg)
    if cfg.wants_keys:
        store_rows(k_grad, batch, kv_head, start, k_size, _finished(accs[0], cfg) * scale, own[2], cfg.kv_heads, cfg)
    if cfg.wants_values:
        store_rows(v_grad, batch, kv_head, start, k_size, _finished(accs[1], cfg), own[2], cfg.kv_heads, cfg)

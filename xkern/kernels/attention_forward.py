"""Flash attention's forward pass."""

import triton
import triton.language as tl

from xkern.kernels.attention_tiles import (
    capped,
    describe_rows,
    load_rows,
    locate,
    negated,
    plan_walk,
    power,
    score_scale,
    store_rows,
    tile_start,
    visible,
)
from xkern.kernels.numerics import INF, LN_2, dot, narrow


@triton.jit
def _attend(
    state,
    query,
    own,
    keys,
    walk,
    first,
    count,
    band,
    scale,
    softcap,
    EDGE: tl.constexpr,
    FULL_LIST: tl.constexpr,
    cfg: tl.constexpr,
):
    """Online softmax over tiles `first` to `count` of the walk."""
    acc, peak, total = state
    k_head, v_head, k_ids = keys
    to_logit = score_scale(scale, softcap, cfg)
    for index in tl.range(count, num_stages=cfg.edge_stages if EDGE else None):
        if FULL_LIST:
            start = tl.where(
                index < first,
                tile_start(walk, tl.minimum(index, tl.maximum(first - 1, 0)), True, cfg),
                tile_start(walk, tl.maximum(index - first, 0), False, cfg),
            )
        else:
            start = tile_start(walk, index, EDGE, cfg)
        if EDGE:
            other = describe_rows(k_ids, start, band[1], cfg.step, cfg)
            key = load_rows(k_head, start, other[2], cfg.k_row, cfg.step, cfg)
            value = load_rows(v_head, start, other[2], cfg.v_row, cfg.step, cfg)
        else:
            key = load_rows(k_head, start, None, cfg.k_row, cfg.step, cfg)
            value = load_rows(v_head, start, None, cfg.v_row, cfg.step, cfg)
        scores = capped(dot(query, tl.trans(key), None, cfg.tf32), scale, softcap, cfg)
        if EDGE:
            logits = tl.where(visible(own, other, band, cfg), scores * to_logit, -INF)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            base = tl.where(new_peak == -INF, 0.0, new_peak)
            weights = power(logits - base[:, None], cfg)
        else:
            new_peak = tl.maximum(peak, tl.max(scores, 1) * to_logit)
            base = new_peak
            weights = power(tl.fma(scores, to_logit, -base[:, None]), cfg)
        shrink = power(peak - base, cfg)
        total = tl.fma(total, shrink, tl.sum(weights, 1))
        acc = dot(narrow(weights, value.dtype), value, acc * shrink[:, None], cfg.tf32)
        peak = new_peak
    return acc, peak, total


@triton.jit
def _weights(query, k_head, start, peak, to_logit, scale, softcap, cfg: tl.constexpr):
    key = load_rows(k_head, start, None, cfg.k_row, cfg.step, cfg)
    scores = capped(dot(query, tl.trans(key), None, cfg.tf32), scale, softcap, cfg)
    return power(tl.fma(scores, to_logit, -peak[:, None]), cfg)


@triton.jit
def _experiment(state, query, keys, walk, count, scale, softcap, cfg: tl.constexpr):
    acc, peak, total = state
    k_head, v_head, k_ids = keys
    to_logit = score_scale(scale, softcap, cfg)
    if cfg.variant % 4 == 1:  # frozen peak
        for index in range(1, count):
            start = tile_start(walk, index, False, cfg)
            weights = _weights(query, k_head, start, peak, to_logit, scale, softcap, cfg)
            value = load_rows(v_head, start, None, cfg.v_row, cfg.step, cfg)
            acc = dot(narrow(weights, value.dtype), value, acc, cfg.tf32)
            total += tl.sum(weights, 1)
    else:  # staggered; 2 online, 3 frozen
        first: tl.constexpr = 0 if cfg.variant == 2 else 1
        if count > first:
            weights = tl.zeros([cfg.own, cfg.step], tl.float32)
            shrink = tl.full([cfg.own], 1.0, tl.float32)
            for index in range(first, count):
                key = load_rows(k_head, tile_start(walk, index, False, cfg), None, cfg.k_row, cfg.step, cfg)
                value = load_rows(
                    v_head,
                    tile_start(walk, tl.maximum(index - 1, 0), False, cfg),
                    None,
                    cfg.v_row,
                    cfg.step,
                    cfg,
                )
                scores = dot(query, tl.trans(key), None, cfg.tf32)
                if cfg.variant == 2:
                    acc *= shrink[:, None]
                acc = dot(narrow(weights, value.dtype), value, acc, cfg.tf32)
                if cfg.variant == 2:
                    new_peak = tl.maximum(peak, tl.max(scores, 1) * to_logit)
                    shrink = power(peak - new_peak, cfg)
                    peak = new_peak
                    total *= shrink
                weights = power(tl.fma(scores, to_logit, -peak[:, None]), cfg)
                total += tl.sum(weights, 1)
            value = load_rows(v_head, tile_start(walk, count - 1, False, cfg), None, cfg.v_row, cfg.step, cfg)
            if cfg.variant == 2:
                acc *= shrink[:, None]
            acc = dot(narrow(weights, value.dtype), value, acc, cfg.tf32)
    return acc, peak, total


@triton.jit
def forward(
    q, k, v, q_ids, k_ids, lists,
    q_b, q_h, k_b, k_h, v_b, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    out, lse,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.own` rows of `out` [B, q_size, H, D] and `lse` [B, H, q_size] for one head.

    Rows from `q_length` and `k_length` on are padding.
    """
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
    query = load_rows(q + (batch * q_b + head * q_h) * cfg.unit, start, own[2], cfg.q_row, cfg.own, cfg)
    if cfg.negative_scale:
        # Row maxima are taken before scaling, so the factor must not flip their order.
        query = negated(query)
        scale = -scale
    list_index = batch * list_b + head * list_h + tile
    full_count, edge_count, walk = plan_walk(lists, list_index, list_width, tile, band, cfg)

    state = (
        tl.zeros([cfg.own, cfg.padded_dim], tl.float32),
        tl.full([cfg.own], -INF, tl.float32),
        tl.zeros([cfg.own], tl.float32),
    )
    if cfg.variant == 0:
        state = _attend(state, query, own, keys, walk, 0, full_count, band, scale, softcap, False, False, cfg)
        state = _attend(state, query, own, keys, walk, 0, edge_count, band, scale, softcap, True, False, cfg)
    elif cfg.variant == 2:
        state = _experiment(state, query, keys, walk, full_count, scale, softcap, cfg)
        state = _attend(state, query, own, keys, walk, 0, edge_count, band, scale, softcap, True, False, cfg)
    else:
        fresh = state
        state = _attend(
            state,
            query,
            own,
            keys,
            walk,
            edge_count,
            edge_count + tl.minimum(full_count, 1),
            band,
            scale,
            softcap,
            True,
            True,
            cfg,
        )
        state = _experiment(state, query, keys, walk, full_count, scale, softcap, cfg)
        if cfg.variant < 4 and tl.max(tl.where(state[2] < 2.0**40, 0, 1)) != 0:
            state = _attend(
                fresh,
                query,
                own,
                keys,
                walk,
                edge_count,
                edge_count + full_count,
                band,
                scale,
                softcap,
                True,
                True,
                cfg,
            )
    acc, peak, total = state

    sees_keys = own[2] & (total != 0)
    store_rows(
        out, batch, head, start, q_size, acc * tl.div_rn(1.0, total)[:, None], sees_keys, cfg.heads, cfg
    )
    row_lse = tl.where(
        sees_keys, peak + tl.log(total) if cfg.precise else (peak + tl.log2(total)) * LN_2, -INF
    )
    tl.store(lse + (batch * cfg.heads + head) * q_size + own[0], row_lse, own[0] < q_size)

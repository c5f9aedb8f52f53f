"""Flash attention's forward pass.

Softmax needs a reference to subtract, but any visible logit will do as long as nothing overflows. So the
edge tiles and one full tile set the reference, and the other tiles skip the running maximum and the
rescaling. A program that overflows starts again with the running maximum throughout, as fp32 always does.
So does fp16 over very many keys, which spends the room above the maximum on keeping faint weights.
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
from xkern.kernels.numerics import INF, LN_2, dot, narrow

_SAFE = tl.constexpr(2.0**100)


@triton.jit
def _blank(cfg: tl.constexpr):
    """The accumulator, each row's reference, and its total weight."""
    return (
        tl.zeros([cfg.own, cfg.padded_dim], tl.float32),
        tl.full([cfg.own], -INF, tl.float32),
        tl.zeros([cfg.own], tl.float32),
    )


@triton.jit
def _attend_online(query, own, keys, walk, end, band, scale, softcap, cfg: tl.constexpr):
    """The first `end` tiles of the walk, masked and with a running maximum."""
    acc, peak, total = _blank(cfg)
    k_head, v_head, k_ids = keys
    to_logit = score_scale(scale, softcap, cfg)
    following = tile_start(walk, 0, True, cfg)
    for index in range(end):
        start = following if cfg.listed else tile_start(walk, index, True, cfg)
        following = tile_start(walk, index + 1, True, cfg)
        other = describe_rows(k_ids, start, band[1], cfg.step, cfg)
        key = load_rows(k_head, start, other[2], cfg.k_row, cfg.step, cfg)
        value = load_rows(v_head, start, other[2], cfg.v_row, cfg.step, cfg)
        scores = capped(dot(query, tl.trans(key), None, cfg.tf32), scale, softcap, cfg)
        logits = masked(scores * to_logit, -INF, own, other, start, band, cfg)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(new_peak == -INF, 0.0, new_peak)
        weights, shrink = power(logits - base[:, None], cfg), power(peak - base, cfg)
        total = tl.fma(total, shrink, tl.sum(weights, 1))
        if cfg.faint:
            weights *= FP16_ROOM
        acc = dot(narrow(weights, value.dtype), value, acc * shrink[:, None], cfg.tf32)
        peak = new_peak
    if cfg.faint:
        acc *= 1.0 / FP16_ROOM
    return acc, peak, total


@triton.jit
def _attend_frozen(state, query, keys, walk, first, end, scale, softcap, cfg: tl.constexpr):
    """Full tiles, against the reference that `state` already has."""
    acc, peak, total = state
    k_head, v_head, _ = keys
    to_logit = score_scale(scale, softcap, cfg)
    following = tile_start(walk, first, False, cfg)
    sums = tl.zeros([cfg.own, 8], tl.float32)  # columns 8 apart are in one thread, so these need no shuffles
    for index in range(first, end):
        start = following if cfg.listed else tile_start(walk, index, False, cfg)
        following = tile_start(walk, index + 1, False, cfg)
        key = load_rows(k_head, start, None, cfg.k_row, cfg.step, cfg)
        value = load_rows(v_head, start, None, cfg.v_row, cfg.step, cfg)
        scores = capped(dot(query, tl.trans(key), None, cfg.tf32), scale, softcap, cfg)
        weights = power(tl.fma(scores, to_logit, -peak[:, None]), cfg)
        acc = dot(narrow(weights, value.dtype), value, acc, cfg.tf32)
        sums += tl.sum(tl.reshape(weights, [cfg.own, cfg.step // 8, 8]), 1)
    return acc, peak, total + tl.sum(sums, 1)


@triton.jit
def _overflowed(state):
    """A weight too large for fp16 shows only in the accumulator. A NaN counts too."""
    acc, _, total = state
    return tl.max(tl.where(tl.sum(tl.abs(acc), 1) + total < _SAFE, 0, 1)) != 0


@triton.jit
def _joined(out, lse, earlier_out, earlier_lse):
    """The LSE merge of two results, in which a row without keys is 0 and -inf."""
    top = tl.maximum(lse, earlier_lse)
    base = tl.where(top == -INF, 0.0, top)
    new, old = tl.exp(lse - base), tl.exp(earlier_lse - base)
    total = new + old
    unit = tl.where(total == 0, 0.0, tl.div_rn(1.0, total))
    return tl.fma(out, (new * unit)[:, None], earlier_out * (old * unit)[:, None]), base + tl.log(total)


@triton.jit
def forward(
    q, k, v, q_ids, k_ids, lists, earlier_out, earlier_lse,
    q_b, q_h, k_b, k_h, v_b, v_h, q_size, k_size, q_length, k_length, low, high,
    list_b, list_h, list_width, swizzle, scale, softcap,
    out, lse,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.own` rows of `out` [B, q_size, H, D] and `lse` [B, H, q_size] for one head.

    Rows from `q_length` and `k_length` on are padding. With `cfg.continued`, the result includes an earlier
    one over other keys, which is dense and in fp32.
    """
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
    query = load_rows(q + (batch * q_b + head * q_h) * cfg.unit, start, own[2], cfg.q_row, cfg.own, cfg)
    query = held(query, cfg)
    list_index = batch * list_b + head * list_h + tile
    edges, steps, walk = plan_walk(lists, list_index, list_width, tile, band, cfg)

    if cfg.precise or cfg.faint:
        state = _attend_online(query, own, keys, walk, steps, band, scale, softcap, cfg)
    else:
        state, online, pending = _blank(cfg), tl.minimum(edges + 1, steps), steps > 0
        while pending:
            state = _attend_online(query, own, keys, walk, online, band, scale, softcap, cfg)
            state = _attend_frozen(state, query, keys, walk, online, steps, scale, softcap, cfg)
            pending = (online < steps) & _overflowed(state)
            online = steps
    acc, peak, total = state

    sees_keys = own[2] & (total != 0)
    acc *= tl.div_rn(1.0, total)[:, None]
    row_lse = tl.where(sees_keys, peak + tl.log(total) if cfg.precise else (peak + tl.log2(total)) * LN_2, -INF)
    lse_at = (batch * cfg.heads + head) * q_size + own[0]
    if cfg.continued:
        earlier_head = earlier_out + (batch * q_size * cfg.heads + head) * cfg.dim
        earlier = load_rows(earlier_head, start, own[2], cfg.heads * cfg.dim, cfg.own, cfg)
        acc = tl.where(sees_keys[:, None], acc, 0.0)
        acc, row_lse = _joined(acc, row_lse, earlier, tl.load(earlier_lse + lse_at, own[2], -INF))
    store_rows(out, batch, head, start, q_size, acc, own[2] if cfg.continued else sees_keys, cfg.heads, cfg)
    tl.store(lse + lse_at, row_lse, own[0] < q_size)

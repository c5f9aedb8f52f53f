"""NOSA's selection. `k` holds the pooled keys, one for each window, and `k_size` counts tokens."""

import triton
import triton.language as tl

from xkern.kernels.attention.rows import Head, padded
from xkern.kernels.attention.traversal import claim_registers
from xkern.kernels.numerics import INF, LOG2_E, as_bits, dot, load_wide

_LARGEST = tl.constexpr(3.4028234663852886e38)
_EXCLUDED = tl.constexpr(-(2**31))  # below the rank of any score


@triton.jit
def _seen_windows(query, q_size, k_size, cfg: tl.constexpr):
    """How many windows end at or before a query."""
    return tl.maximum(query + k_size - q_size + 1 - cfg.kernel_size + cfg.stride, 0) // cfg.stride


@triton.jit
def _load_rows(array, offsets, real, cfg: tl.constexpr):
    column = tl.arange(0, padded(cfg.dim))[None, :]
    return tl.load(array + (offsets * cfg.unit)[:, None] + column, real[:, None] & (column < cfg.dim), 0.0)


@triton.jit
def _to_logit(scale, scale_array, cfg: tl.constexpr):
    return (load_wide(scale_array, None) if cfg.scale_in_memory else scale) * LOG2_E


@triton.jit
def _add_windows(state, queries, keys, first, end, seen, to_logit, cfg: tl.constexpr):
    """`seen` is each row's count of windows, or None if all rows see these."""
    peak, total = state
    window = tl.arange(0, cfg.block_n)
    for start in range(first, end, cfg.block_n):
        tile = _load_rows(keys.first + start * keys.stride * cfg.unit, window * keys.stride, window < end - start, cfg)
        logits = dot(queries, tl.trans(tile), None, cfg.products) * to_logit
        if seen is not None:
            logits = tl.where(window[None, :] < (seen - start)[:, None], logits, -INF)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(new_peak == -INF, 0.0, new_peak)
        total = tl.fma(total, tl.exp2(peak - base), tl.sum(tl.exp2(logits - base[:, None]), 1))
        peak = new_peak
    return peak, total


@triton.jit
def normalizers(
    q, k, scale_array,
    q_b, q_s, q_h, k_b, k_s, k_h, q_size, k_size, windows, scale,
    lses,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes one tile of rows, and one part of the windows. `lses` [B, H, q_size, parts] is in base 2."""
    claim_registers(cfg)
    PACKS: tl.constexpr = (cfg.group + cfg.pack - 1) // cfg.pack
    QUERIES: tl.constexpr = cfg.block_m // cfg.pack
    program, tiles = tl.program_id(0), tl.cdiv(q_size, QUERIES)
    kv_head, place = (program // PACKS % cfg.kv_heads).to(tl.int64), program // (PACKS * cfg.kv_heads)
    part, tile, batch = (
        place % cfg.parts,
        tiles - 1 - place // cfg.parts % tiles,
        (place // cfg.parts // tiles).to(tl.int64),
    )
    row = tl.arange(0, cfg.block_m)
    query, member = tile * QUERIES + row // cfg.pack, program % PACKS * cfg.pack + row % cfg.pack
    head, real = kv_head * cfg.group + member, (query < q_size) & (member < cfg.group)
    queries = _load_rows(q, batch * q_b + head * q_h + query.to(tl.int64) * q_s, real, cfg)
    seen, to_logit = _seen_windows(query, q_size, k_size, cfg), _to_logit(scale, scale_array, cfg)
    span = tl.cdiv(windows, cfg.parts * cfg.block_n) * cfg.block_n
    end = tl.minimum(tl.max(tl.where(real, seen, 0)), (part + 1) * span)
    common = tl.minimum(_seen_windows(tile * QUERIES, q_size, k_size, cfg), end) // cfg.block_n * cfg.block_n
    common = tl.maximum(common, part * span)
    state = tl.full([cfg.block_m], -INF, tl.float32), tl.zeros([cfg.block_m], tl.float32)
    keys = Head(k + (batch * k_b + kv_head * k_h) * cfg.unit, tl.cast(k_s, tl.int64))
    state = _add_windows(state, queries, keys, part * span, common, None, to_logit, cfg)
    peak, total = _add_windows(state, queries, keys, common, end, seen, to_logit, cfg)
    at = ((batch * cfg.kv_heads * cfg.group + head) * q_size + query) * cfg.parts + part
    tl.store(lses + at, peak + tl.log2(total), real)


@triton.jit
def _whole_lse(lses, row, real, cfg: tl.constexpr):
    """Infinite for a row that is not real, which then adds no weight."""
    if cfg.parts == 1:
        lse = tl.load(lses + row, real, INF)
    else:
        parts = tl.load(lses + (row * cfg.parts)[:, None] + tl.arange(0, cfg.parts)[None, :], real[:, None], 0.0)
        peak = tl.max(parts, 1)
        lse = tl.where(real, peak + tl.log2(tl.sum(tl.exp2(parts - peak[:, None]), 1)), INF)
    return lse


@triton.jit
def window_weights(
    q, k, scale_array, lses, first,
    q_b, q_s, q_h, k_b, k_s, k_h, q_size, k_size, windows, scale, rows,
    weights,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program sums the softmax over a group's heads, for one tile of the `rows` queries from `first` on.

    `weights` is [B, Hkv, rows, windows padded to whole tiles], and holds anything where a query sees no window.
    """
    claim_registers(cfg)
    QUERIES: tl.constexpr = cfg.block_m // cfg.pack
    program, tiles, strips = tl.program_id(0), tl.cdiv(rows, QUERIES), tl.cdiv(windows, cfg.block_n)
    kv_head, place = (program % cfg.kv_heads).to(tl.int64), program // cfg.kv_heads
    start, tile, batch = place % strips * cfg.block_n, place // strips % tiles, (place // strips // tiles).to(tl.int64)
    top = tl.load(first) + tile * QUERIES
    if (top < q_size) & (start < _seen_windows(top + QUERIES - 1, q_size, k_size, cfg)):
        row, window = tl.arange(0, cfg.block_m), start + tl.arange(0, cfg.block_n)
        query, to_logit = top + row // cfg.pack, _to_logit(scale, scale_array, cfg)
        keys = _load_rows(k, batch * k_b + kv_head * k_h + window.to(tl.int64) * k_s, window < windows, cfg)
        total = tl.zeros([cfg.block_m, cfg.block_n], tl.float32)
        for first_member in range(0, cfg.group, cfg.pack):
            member = first_member + row % cfg.pack
            head, real = kv_head * cfg.group + member, (query < q_size) & (member < cfg.group)
            queries = _load_rows(q, batch * q_b + head * q_h + query.to(tl.int64) * q_s, real, cfg)
            lse = _whole_lse(lses, (batch * cfg.kv_heads * cfg.group + head) * q_size + query, real, cfg)
            total += tl.exp2(tl.fma(dot(queries, tl.trans(keys), None, cfg.products), to_logit, -lse[:, None]))
        if cfg.pack > 1:
            by_query = tl.sum(tl.reshape(total, [QUERIES, cfg.pack, cfg.block_n]), 1)
        else:
            by_query = total
        mine = tile * QUERIES + tl.arange(0, QUERIES)
        at = ((batch * cfg.kv_heads + kv_head) * rows + mine) * strips * cfg.block_n
        tl.store(weights + at[:, None] + window[None, :], by_query, (mine < rows)[:, None])


@triton.jit
def _ranks(scores, stride, block, seen, own, cfg: tl.constexpr):
    """Integers in the order of the blocks' scores. A NaN counts as the largest finite score."""
    first = tl.maximum(block * cfg.block_size - cfg.kernel_size + cfg.stride, 0) // cfg.stride
    end = tl.minimum(tl.cdiv((block + 1) * cfg.block_size, cfg.stride), seen)
    last, best = tl.maximum(end - 1, 0), tl.full(block.shape, -INF, tl.float32)
    for step in tl.range(cfg.overlap, loop_unroll_factor=cfg.overlap if cfg.overlap <= 8 else 1):
        # Reading the last window again is cheaper than a mask.
        score = load_wide(scores + tl.minimum(first + step, last).to(tl.int64) * stride, None)
        best = tl.maximum(best, score, propagate_nan=tl.PropagateNan.ALL)
    best = tl.where(first < end, tl.where(best != best, _LARGEST, best), -INF)
    bits = as_bits(tl.where((block < cfg.init_blocks) | (block > own - cfg.local_blocks), INF, best))
    return tl.where(block <= own, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _EXCLUDED)


@triton.jit
def _best(ranks, COUNT: tl.constexpr):
    """Bisection finds the lowest rank to take, without a sort. Of blocks that tie there, the first are taken."""
    reached = tl.sum((ranks >= 0).to(tl.int32))
    cut, bit = tl.where(reached >= COUNT, 0, _EXCLUDED).to(tl.int32), tl.full([], 30, tl.int32)
    while (bit >= 0) & (reached != COUNT):
        trial = cut | (1 << bit)
        reached = tl.sum((ranks >= trial).to(tl.int32))
        cut, bit = tl.where(reached >= COUNT, trial, cut), bit - 1
    tied = (ranks == cut) & (ranks != _EXCLUDED)
    return (ranks > cut) | (tied & (tl.cumsum(tied.to(tl.int32)) <= COUNT - tl.sum((ranks > cut).to(tl.int32))))


@triton.jit
def _choose(weights, bias, bias_s, seen, own, indices, WIDTH: tl.constexpr, cfg: tl.constexpr):
    block = tl.arange(0, WIDTH)
    by_weight, by_bias = _ranks(weights, 1, block, seen, own, cfg), _ranks(bias, bias_s, block, seen, own, cfg)
    chosen = _best(by_weight, cfg.query_top_k)
    chosen |= _best(tl.where(chosen, _EXCLUDED, by_bias), cfg.top_k - cfg.query_top_k)
    tl.store(indices + tl.cumsum(chosen.to(tl.int32)) - 1, block, chosen)


@triton.jit
def choose_blocks(
    weights, bias, first,
    bias_b, bias_s, bias_h, rows, row_width, q_size, k_size,
    indices,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program fills one query's row of `indices` [B, Hkv, rows, top_k]."""
    program = tl.program_id(0).to(tl.int64)
    query, head, batch = (
        tl.load(first) + tl.program_id(0) % rows,
        program // rows % cfg.kv_heads,
        program // rows // cfg.kv_heads,
    )
    own = tl.where(query < q_size, tl.cdiv(tl.maximum(query + k_size - q_size + 1, 0), cfg.block_size), 0) - 1
    seen = _seen_windows(tl.minimum(query, q_size - 1), q_size, k_size, cfg)
    weights, bias = weights + program * row_width, bias + batch * bias_b + head * bias_h
    indices += program * cfg.top_k
    if own < cfg.width // 2:  # as for half of a prefill's queries, or more
        _choose(weights, bias, bias_s, seen, own, indices, cfg.width // 2, cfg)
    else:
        _choose(weights, bias, bias_s, seen, own, indices, cfg.width, cfg)
    for start in range(own + 1, cfg.top_k, 64):
        tl.store(indices + start + tl.arange(0, 64), -1, start + tl.arange(0, 64) < cfg.top_k)

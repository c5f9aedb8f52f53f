"""Attention of each query to the keys that it lists. A tile's rows are the heads of one query that share a key head.

A head is two tiles of channels, such as 512 and 64, since its size need not be near a power of two. Values that are
the keys' first channels lie in the first tile, and are not read again.
"""

import triton
import triton.language as tl

from xkern.kernels.numerics import INF, LN_2, LOG2_E, as_bits, as_float, dot, narrow, store_narrow, widen


@triton.jit
def _place(size, cfg: tl.constexpr):
    """The query among all, its batch and token, its key head, its heads, and which of those exist."""
    BLOCKS: tl.constexpr = (cfg.group + cfg.block_m - 1) // cfg.block_m
    program = tl.program_id(0).to(tl.int64)
    query, kv_head = program // (BLOCKS * cfg.kv_heads), program // BLOCKS % cfg.kv_heads
    member = program % BLOCKS * cfg.block_m + tl.arange(0, cfg.block_m)
    return query, query // size, query % size, kv_head, kv_head * cfg.group + member, member < cfg.group


@triton.jit
def _tile(rows, present, START: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr):
    """The pointers to some channels of these rows, and their mask."""
    channel = START + tl.arange(0, WIDTH)[None, :]
    return rows[:, None] + channel, present[:, None] & (channel < END)


@triton.jit
def _read(rows, present, START: tl.constexpr, WIDTH: tl.constexpr, END: tl.constexpr):
    at, mask = _tile(rows, present, START, WIDTH, END)
    return tl.load(at, mask, 0)


@triton.jit
def _write(rows, present, x, START: tl.constexpr, END: tl.constexpr):
    at, mask = _tile(rows, present, START, x.shape[1], END)
    store_narrow(at, x, mask)


@triton.jit
def _add(rows, present, x, START: tl.constexpr, END: tl.constexpr):
    at, mask = _tile(rows, present, START, x.shape[0], END)
    tl.atomic_add(at, tl.trans(x), mask, sem="relaxed")


@triton.jit
def _listed(indices, start, count, keys, cfg: tl.constexpr):
    slot = start + tl.arange(0, cfg.block_n)
    index = tl.load(indices + slot, slot < count, -1).to(tl.int64)
    return index, (index >= 0) & (index < keys)


@triton.jit
def _head(rows, present, cfg: tl.constexpr):
    first = _read(rows, present, 0, cfg.width, cfg.dim)
    rest = first
    if cfg.rest > 0:
        rest = _read(rows, present, cfg.width, cfg.rest, cfg.dim)
    return first, rest


@triton.jit
def _logits(q, q_rest, k, k_rest, scale, cfg: tl.constexpr):
    """In base 2."""
    product = dot(q, tl.trans(k), None, cfg.products)
    if cfg.rest > 0:
        product = dot(q_rest, tl.trans(k_rest), product, cfg.products)
    return product * (scale * LOG2_E)


@triton.jit
def forward(
    q, k, v, indices,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, size, keys, count, scale, batches, span,
    out, lse,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes `cfg.block_m` heads of one query through `span` entries of its list.

    Where a list has several such parts, the results are [parts, B, ...].
    """
    query, sequence, token, kv_head, head, present = _place(size, cfg)
    batch, first = sequence % batches, (sequence // batches).to(tl.int32) * span
    q_first, q_rest = _head(q + (batch * q_b + token * q_s + head * q_h) * cfg.unit, present, cfg)
    peak, total = tl.full([cfg.block_m], -INF, tl.float32), tl.zeros([cfg.block_m], tl.float32)
    acc = tl.zeros([cfg.block_m, cfg.v_width], tl.float32)
    for start in range(first, tl.minimum(first + span, count), cfg.block_n):
        index, listed = _listed(indices + (batch * size + token) * count, start, count, keys, cfg)
        k_first, k_rest = _head(k + (batch * k_b + index * k_s + kv_head * k_h) * cfg.unit, listed, cfg)
        logits = tl.where(listed[None, :], _logits(q_first, q_rest, k_first, k_rest, scale, cfg), -INF)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(new_peak == -INF, 0.0, new_peak)
        weights, factor = tl.exp2(logits - base[:, None]), tl.exp2(peak - base)
        if cfg.latent:
            values = k_first
        else:
            values = _read(
                v + (batch * v_b + index * v_s + kv_head * v_h) * cfg.unit, listed, 0, cfg.v_width, cfg.v_dim
            )
        acc = dot(narrow(weights, values.dtype), values, acc * factor[:, None], cfg.products)
        peak, total = new_peak, total * factor + tl.sum(weights, 1)
    HEADS: tl.constexpr = cfg.kv_heads * cfg.group
    unit = tl.where(total == 0, 0.0, tl.div_rn(1.0, total))
    _write(out + (query * HEADS + head) * cfg.v_dim, present, acc * unit[:, None], 0, cfg.v_dim)
    tl.store(lse + (sequence * HEADS + head) * size + token, (peak + tl.log2(total)) * LN_2, present)


@triton.jit
def _gradient_product(score_grads, x, acc, BY_KEY: tl.constexpr, cfg: tl.constexpr):
    """dQ from the keys, or dK as [channels, keys] from the queries, which then stay in one buffer for both products.

    In fp16 the scores' gradients would underflow, so they are first brought near 1 by a power of two.
    """
    earlier = acc
    if x.dtype == tl.float16:
        largest = tl.max(tl.abs(score_grads), 0 if BY_KEY else 1, keep_dims=True)
        unit, earlier = as_float(tl.maximum(as_bits(largest) & 0x7F800000, 0x00800000)), None
        score_grads /= unit
    factors = narrow(score_grads, x.dtype)
    product = dot(tl.trans(x), factors, earlier, cfg.products) if BY_KEY else dot(factors, x, earlier, cfg.products)
    if x.dtype == tl.float16:
        product = product * unit if acc is None else product * unit + acc
    return product


@triton.jit
def backward(
    q, k, v, indices, out, lse, grad, lse_grad,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, size, keys, count, scale,
    q_grad, k_grad, v_grad,
    LSE_GRAD: tl.constexpr, FOR_KEYS: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """The same walk. It gives dQ, or adds to the fp32 dK and dV of the listed keys: registers would not hold both."""
    HEADS: tl.constexpr = cfg.kv_heads * cfg.group
    query, batch, token, kv_head, head, present = _place(size, cfg)
    q_first, q_rest = _head(q + (batch * q_b + token * q_s + head * q_h) * cfg.unit, present, cfg)
    row, at_lse = query * HEADS + head, (batch * HEADS + head) * size + token
    out_grad = _read(grad + row * cfg.v_dim, present, 0, cfg.v_width, cfg.v_dim)
    outs = _read(out + row * cfg.v_dim, present, 0, cfg.v_width, cfg.v_dim)
    if outs.dtype == tl.float32:  # summed as the weights' gradients are, so that a lone key's cancels
        is_own = tl.arange(0, cfg.block_m)[:, None] == tl.arange(0, cfg.block_m)[None, :]
        delta = tl.sum(tl.where(is_own, dot(out_grad, tl.trans(outs), None, cfg.products), 0.0), 1)
    else:
        delta = tl.sum(widen(out_grad) * widen(outs), 1)
    if LSE_GRAD:
        delta -= tl.load(lse_grad + at_lse, present, 0.0)
    base = tl.load(lse + at_lse, present, -INF) * LOG2_E
    acc = tl.zeros([cfg.block_m, cfg.width], tl.float32)
    acc_rest = tl.zeros([cfg.block_m, cfg.rest if cfg.rest > 0 else 1], tl.float32)
    for start in range(0, count, cfg.block_n):
        index, listed = _listed(indices + query * count, start, count, keys, cfg)
        k_first, k_rest = _head(k + (batch * k_b + index * k_s + kv_head * k_h) * cfg.unit, listed, cfg)
        if cfg.latent:
            values = k_first
        else:
            values = _read(
                v + (batch * v_b + index * v_s + kv_head * v_h) * cfg.unit, listed, 0, cfg.v_width, cfg.v_dim
            )
        counts = listed[None, :] & (base != -INF)[:, None]
        weights = tl.where(counts, tl.exp2(_logits(q_first, q_rest, k_first, k_rest, scale, cfg) - base[:, None]), 0.0)
        weight_grads = dot(out_grad, tl.trans(values), None, cfg.products)
        score_grads = tl.where(counts, weights * (weight_grads - delta[:, None]) * scale, 0.0)
        if FOR_KEYS:
            key = (batch * keys + index) * cfg.kv_heads + kv_head
            term = dot(tl.trans(out_grad), narrow(weights, values.dtype), None, cfg.products)
            if cfg.latent:
                term = _gradient_product(score_grads, q_first, term, True, cfg)
            else:
                _add(v_grad + key * cfg.v_dim, listed, term, 0, cfg.v_dim)
                term = _gradient_product(score_grads, q_first, None, True, cfg)
            _add(k_grad + key * cfg.dim, listed, term, 0, cfg.dim)
            if cfg.rest > 0:
                last_term = _gradient_product(score_grads, q_rest, None, True, cfg)
                _add(k_grad + key * cfg.dim, listed, last_term, cfg.width, cfg.dim)
        else:
            acc = _gradient_product(score_grads, k_first, acc, False, cfg)
            if cfg.rest > 0:
                acc_rest = _gradient_product(score_grads, k_rest, acc_rest, False, cfg)
    if not FOR_KEYS:
        _write(q_grad + row * cfg.dim, present, acc, 0, cfg.dim)
        if cfg.rest > 0:
            _write(q_grad + row * cfg.dim, present, acc_rest, cfg.width, cfg.dim)

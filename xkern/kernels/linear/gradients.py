"""The gradients of q, k, g and beta, for every chunk at once, from what the two scans have kept.

A product's transpose is computed as a product of its own. Triton 3.6 miscompiles one that is transposed afterwards and
then multiplied, on Hopper.
"""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import (
    as_operand,
    chosen_sums,
    chunk_of,
    decay_to_the_ends,
    dense_rows,
    inverse_norm,
    level_factor,
    level_weight,
    load_dense,
    load_state,
    load_strided,
    log_decay,
    operand,
    rows_and_columns,
    store_dense,
    times,
)
from xkern.kernels.numerics import load_wide, store_narrow, widen


@triton.jit
def _rows(array, chunk, head, start, cfg: tl.constexpr):
    return as_operand(load_dense(array, chunk, head, start + tl.arange(0, cfg.columns), cfg.v_dim, cfg), cfg)


@triton.jit
def _state(states, index, start, cfg: tl.constexpr):
    return load_state(states, index, start + tl.arange(0, cfg.columns), cfg)


@triton.jit
def _with_state(array, states, index, chunk, head, cfg: tl.constexpr):
    total = tl.zeros([cfg.chunk, cfg.key_width], tl.float32)
    for start in range(0, cfg.v_dim, cfg.columns):
        total += times(_rows(array, chunk, head, start, cfg), tl.trans(_state(states, index, start, cfg)), cfg)
    return total


@triton.jit
def _with_rows(array, others, chunk, head, cfg: tl.constexpr):
    total = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
    for start in range(0, cfg.v_dim, cfg.columns):
        total += times(_rows(array, chunk, head, start, cfg), tl.trans(_rows(others, chunk, head, start, cfg)), cfg)
    return total


@triton.jit
def _like_decay(x, cfg: tl.constexpr):
    return x if cfg.by_channel else tl.sum(x, 1, keep_dims=True)


@triton.jit
def _through_norm(grad, x, factor, cfg: tl.constexpr):
    """`grad` has taken the factor for a constant."""
    if cfg.normalize:
        grad -= x * (factor * factor * tl.sum(x * grad, 1))[:, None]
    return grad


@triton.jit
def gradients(
    q, k, v, g, beta, marks, grad, states, state_grads, updates, u_grads,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, size, scale,
    q_grad, k_grad, g_grad, beta_grad,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes one chunk of one key head, and each of its heads in turn."""
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(size, cfg.chunk)
    key_head, number = program % cfg.key_heads, program // cfg.key_heads % chunks
    batch, column = program // cfg.key_heads // chunks, tl.arange(0, cfg.key_width)
    chunk = chunk_of(marks, batch, number, size, cfg)
    query = widen(load_strided(q, (q_b, q_s, q_h), chunk, key_head, column, cfg.dim, cfg))
    key = widen(load_strided(k, (k_b, k_s, k_h), chunk, key_head, column, cfg.dim, cfg))
    q_norm, k_norm = inverse_norm(query, cfg), inverse_norm(key, cfg)
    q_factor = q_norm * scale
    q_sum, k_sum = tl.zeros_like(query), tl.zeros_like(key)
    for member in range(cfg.heads // cfg.key_heads):
        head = key_head * (cfg.heads // cfg.key_heads) + member
        index = (batch * cfg.heads + head) * chunks + number
        logs, forgets = log_decay(g, chunk, head, cfg)
        into, out = decay_to_the_ends(logs, cfg)

        own, written = tl.zeros([cfg.chunk], tl.float32), tl.zeros([cfg.chunk], tl.float32)
        kept = tl.zeros([cfg.key_width], tl.float32)
        for start in range(0, cfg.v_dim, cfg.columns):
            own += tl.sum(
                widen(_rows(grad, chunk, head, start, cfg)) * widen(_rows(updates, chunk, head, start, cfg)), 1
            )
            kept += tl.sum(widen(_state(states, index, start, cfg)) * widen(_state(state_grads, index, start, cfg)), 1)
            if cfg.delta:
                values = load_strided(
                    v, (v_b, v_s, v_h), chunk, head, start + tl.arange(0, cfg.columns), cfg.v_dim, cfg
                )
                written += tl.sum(widen(_rows(u_grads, chunk, head, start, cfg)) * widen(values), 1)
        own = (own * q_factor * k_norm)[:, None]

        # The gradients of the log decay's sums from the chunk's start through a token, and from after it to the end.
        term = _with_state(grad, states, index, chunk, head, cfg) * (q_factor[:, None] * into)
        through = _like_decay(query * term, cfg)
        q_sum += tl.fma(own, key, term)
        term = _with_state(updates, state_grads, index, chunk, head, cfg) * (k_norm[:, None] * out)
        after = _like_decay(key * term, cfg)
        k_sum += tl.fma(own, query, term)
        p_grad = _with_rows(grad, updates, chunk, head, cfg) * (q_factor[:, None] * k_norm[None, :])
        p_grad_t = _with_rows(updates, grad, chunk, head, cfg) * (k_norm[:, None] * q_factor[None, :])
        if cfg.delta:
            strength = load_wide(beta + chunk.at * cfg.heads + head, chunk.real)
            term = _with_state(u_grads, states, index, chunk, head, cfg) * (k_norm[:, None] * into)
            written -= tl.sum(key * term, 1)
            through -= _like_decay(key * term, cfg) * strength[:, None]
            k_sum -= term * strength[:, None]
            a_grad = _with_rows(u_grads, updates, chunk, head, cfg) * (k_norm[:, None] * -k_norm[None, :])
            a_grad_t = _with_rows(updates, u_grads, chunk, head, cfg) * (k_norm[:, None] * -k_norm[None, :])

        # A pair adds to one token's sum what it takes from the other's. With operands rounded alike, that cancels.
        for level in range(cfg.levels):
            weight, weight_t = level_weight(logs, level, False, cfg), level_weight(logs, level, True, cfg)
            factor = level_factor(logs, level, cfg)
            queries, keys = operand(query * factor, cfg), operand(key * factor, cfg)
            term = times(operand(p_grad * weight, cfg), keys, cfg)
            through += _like_decay(widen(queries) * term, cfg)
            q_sum += term * factor
            term = times(operand(p_grad_t * weight_t, cfg), queries, cfg)
            if cfg.delta:
                term += times(operand(a_grad_t * weight_t * strength[None, :], cfg), keys, cfg)
            through -= _like_decay(widen(keys) * term, cfg)
            k_sum += term * factor
            if cfg.delta:
                written += tl.sum(a_grad * weight * times(keys, tl.trans(keys), cfg), 1)
                term = times(operand(a_grad * weight * strength[:, None], cfg), keys, cfg)
                through += _like_decay(widen(keys) * term, cfg)
                k_sum += term * factor

        at = chunk.at * cfg.heads + head
        if cfg.delta:
            store_narrow(beta_grad + at, tl.where(chunk.real, written, 0.0), chunk.inside)
        if cfg.decays:
            total = _like_decay(kept[None, :], cfg) * tl.exp(tl.sum(logs, 0))[None, :]
            token, other = rows_and_columns(cfg)
            total += chosen_sums(other >= token, through) + chosen_sums(other < token, after)
            total = tl.where(chunk.real[:, None] & ~forgets, total, 0.0)
            if cfg.by_channel:
                mask = chunk.inside[:, None] & (column < cfg.dim)[None, :]
                store_narrow(dense_rows(g_grad, chunk, head, column, cfg.heads, cfg.dim), total, mask)
            else:
                store_narrow(g_grad + at, tl.sum(total, 1), chunk.inside)
    store_dense(q_grad, _through_norm(q_sum, query, q_norm, cfg), chunk, key_head, column, cfg.key_heads, cfg.dim)
    store_dense(k_grad, _through_norm(k_sum, key, k_norm, cfg), chunk, key_head, column, cfg.key_heads, cfg.dim)

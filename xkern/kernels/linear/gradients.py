"""The gradients of q, k, g and beta, for every chunk at once, from what the two scans have kept.

A token's gradients of beta and of a scalar decay are sums over the channels. Programs write terms of them to `sums`
[B, H, chunks, terms, chunk], three by three, and `finish` adds them up. The first of three is for the log decay's sum
from the chunk's start through the token, the second for that from after it to the end, and the third for beta.

A product's transpose is computed as a product of its own. Triton 3.6 miscompiles one that is transposed afterwards and
then multiplied, on Hopper.
"""

import triton
import triton.language as tl

from xkern.kernels.linear import decay
from xkern.kernels.linear.chunks import (
    BETA,
    HIGH,
    K_IN,
    K_NORM,
    K_OUT,
    LOW,
    Q_IN,
    Q_NORM,
    as_operand,
    chunk_of,
    inverse_norm,
    kept_state,
    load_dense,
    load_factor,
    load_strided,
    operand,
    rows_and_columns,
    store_dense,
    times,
)
from xkern.kernels.numerics import store_narrow, where_equal, widen


@triton.jit
def _rows(array, chunk, head, start, cfg: tl.constexpr):
    return as_operand(load_dense(array, chunk, head, start + tl.arange(0, cfg.columns), cfg.v_dim, cfg), cfg)


@triton.jit
def _state(states, index, channel, start, cfg: tl.constexpr):
    at, mask = kept_state(states, index, channel[None, :], start + tl.arange(0, cfg.columns)[:, None], cfg)
    return tl.load(at, mask, 0.0)


@triton.jit
def _with_state(array, states, index, chunk, head, channel, cfg: tl.constexpr):
    total = tl.zeros([cfg.chunk, cfg.channels], tl.float32)
    for start in range(0, cfg.v_dim, cfg.columns):
        total += times(_rows(array, chunk, head, start, cfg), _state(states, index, channel, start, cfg), cfg)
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
def _pair_grads(reader_grads, updates, norms, factors, index, chunk, head, cfg: tl.constexpr):
    """The gradient of P or A below the diagonal, and its transpose above; and the diagonal.

    They have the norms and any scalar decay, and lack beta.
    """
    row, column = rows_and_columns(cfg)
    k_norm = load_factor(factors, index, K_NORM, cfg)
    grads = _with_rows(reader_grads, updates, chunk, head, cfg) * (norms[:, None] * k_norm[None, :])
    transposed = _with_rows(updates, reader_grads, chunk, head, cfg) * (norms[None, :] * k_norm[:, None])
    own, grads = (
        tl.sum(tl.where(row == column, grads, 0.0), 1, keep_dims=True),
        tl.where(row > column, grads, transposed),
    )
    if not cfg.by_channel:
        high, low = load_factor(factors, index, HIGH, cfg), load_factor(factors, index, LOW, cfg)
        logs = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        grads *= tl.exp(tl.where(row > column, logs, -logs))
    return operand(grads, cfg), own


@triton.jit
def _add_pairs(totals, pair_grads, readers, key, strength, factor, role, OF_QUERIES: tl.constexpr, cfg: tl.constexpr):
    """In these pairs, a token of the `role` 1 reads and one of -1 writes.

    A pair adds to one token's sum of log decays what it takes from the other's. With operands rounded alike, that
    cancels.
    """
    q_sum, k_sum, through, written = totals
    read, wrote = widen(readers) * factor, widen(key) * factor * strength
    own = operand(tl.where(role > 0, read, wrote), cfg)
    others = own if cfg.by_channel else operand(tl.where(role > 0, wrote, read), cfg)
    term = times(pair_grads, others, cfg)
    through = tl.fma(_like_decay(widen(own) * term, cfg), role, through)
    term *= factor
    written += tl.where(role > 0, 0.0, tl.sum(widen(key) * term, 1, keep_dims=True))
    if OF_QUERIES:
        q_sum = tl.fma(term, tl.where(role > 0, 1.0, 0.0), q_sum)
    return q_sum, tl.fma(term, tl.where(role > 0, 0.0 if OF_QUERIES else 1.0, strength), k_sum), through, written


@triton.jit
def _add_all_pairs(totals, p_grad, a_grad, query, key, strength, logs, cfg: tl.constexpr):
    """Under a scalar decay, all tokens read and then all write. At a level of the other, each does one of the two."""
    row, column = rows_and_columns(cfg)
    for level in range(cfg.doublings if cfg.by_channel else 2):
        if cfg.by_channel:
            a, b, role = row >> level ^ 1, column >> level, (row >> level & 1) * 2.0 - 1.0
            factor = decay.level_factor(logs, level, cfg)
        else:
            role, factor = tl.zeros_like(strength) + (1.0 - 2.0 * level), 1.0
            a, b = tl.minimum(tl.maximum(row - column, -1), 1), 1 - 2 * level
        totals = _add_pairs(totals, where_equal(a, b, p_grad), query, key, strength, factor, role, True, cfg)
        if cfg.delta:
            totals = _add_pairs(totals, where_equal(a, b, a_grad), key, key, strength, factor, role, False, cfg)
    return totals


@triton.jit
def gradients(
    q, k, g, marks, factors, wholes, grad, states, state_grads, updates, v_grad,
    q_b, q_s, q_h, k_b, k_s, k_h, size, scale,
    q_grad, k_grad, g_grad, sums,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes some channels of one chunk of one key head, and each of its heads in turn.

    It takes the norms of q and k for constants.
    """
    GROUP: tl.constexpr = cfg.heads // cfg.key_heads
    BLOCKS: tl.constexpr = (cfg.dim + cfg.channels - 1) // cfg.channels
    program, block = tl.program_id(0).to(tl.int64) // BLOCKS, tl.program_id(0) % BLOCKS
    chunks = tl.cdiv(size, cfg.chunk)
    key_head, number = program % cfg.key_heads, program // cfg.key_heads % chunks
    batch, channel = program // cfg.key_heads // chunks, block * cfg.channels + tl.arange(0, cfg.channels)
    chunk, token = chunk_of(marks, batch, number, size, cfg), tl.arange(0, cfg.chunk)[:, None]
    query = load_strided(q, (q_b, q_s, q_h), chunk, key_head, channel, cfg.dim, cfg)
    key = load_strided(k, (k_b, k_s, k_h), chunk, key_head, channel, cfg.dim, cfg)
    q_sum, k_sum = tl.zeros([cfg.chunk, cfg.channels], tl.float32), tl.zeros([cfg.chunk, cfg.channels], tl.float32)
    for member in range(GROUP):
        head = key_head * GROUP + member
        index = (batch * cfg.heads + head) * chunks + number
        strength, logs, into, out = load_factor(factors, index, BETA, cfg)[:, None], 0.0, 1.0, 1.0
        if cfg.by_channel:
            logs = decay.channel_logs(g, chunk, head, channel, cfg)[0]
            into, out = decay.decay_from_the_start(logs, cfg), decay.decay_to_the_end(logs, cfg)

        term = _with_state(updates, state_grads, index, chunk, head, channel, cfg) * out
        term *= load_factor(factors, index, K_OUT, cfg)[:, None]
        k_sum, after = tl.fma(term, strength, k_sum), _like_decay(widen(key) * term, cfg)
        written, after = tl.sum(after, 1, keep_dims=True), after * strength
        kept = tl.zeros([cfg.channels], tl.float32)
        for start in range(0, cfg.v_dim, cfg.columns):
            state = widen(_state(states, index, channel, start, cfg))
            kept += tl.sum(state * widen(_state(state_grads, index, channel, start, cfg)), 0)
        kept = _like_decay((kept * tl.load(wholes + index * cfg.key_width + channel))[None, :], cfg)
        through = tl.where(token == cfg.chunk - 1, kept, 0.0)
        if cfg.by_channel:  # one array in place of two
            through += tl.where(token == cfg.chunk - 1, tl.sum(after, 0, keep_dims=True), 0.0) - after
        term = _with_state(grad, states, index, chunk, head, channel, cfg) * into
        term *= load_factor(factors, index, Q_IN, cfg)[:, None]
        q_sum, through = q_sum + term, through + _like_decay(widen(query) * term, cfg)
        if cfg.delta:
            term = _with_state(v_grad, states, index, chunk, head, channel, cfg) * into
            term *= -load_factor(factors, index, K_IN, cfg)[:, None]
            k_sum, through = k_sum + term, through + _like_decay(widen(key) * term, cfg)
        q_factor, k_norm = load_factor(factors, index, Q_NORM, cfg) * scale, load_factor(factors, index, K_NORM, cfg)
        p_grad, own = _pair_grads(grad, updates, q_factor, factors, index, chunk, head, cfg)
        a_grad = _pair_grads(v_grad, updates, -k_norm, factors, index, chunk, head, cfg)[0] if cfg.delta else p_grad
        written += own * tl.sum(widen(query) * widen(key), 1, keep_dims=True)
        q_sum, k_sum = tl.fma(own * strength, widen(key), q_sum), tl.fma(own * strength, widen(query), k_sum)
        totals = q_sum, k_sum, through, written
        q_sum, k_sum, through, written = _add_all_pairs(totals, p_grad, a_grad, query, key, strength, logs, cfg)

        mine = sums + (index * BLOCKS + block) * (3 * cfg.chunk) + token
        if cfg.by_channel:
            total = decay.chosen_sums(tl.arange(0, cfg.chunk)[None, :] >= token, through)
            total = tl.where(decay.channel_logs(g, chunk, head, channel, cfg)[1], 0.0, total)
            store_dense(g_grad, total, chunk, head, channel, cfg.heads, cfg.dim)
        elif cfg.decays:
            tl.store(mine, through)
            tl.store(mine + cfg.chunk, after)
        if cfg.delta:
            tl.store(mine + 2 * cfg.chunk, written)
    store_dense(q_grad, q_sum, chunk, key_head, channel, cfg.key_heads, cfg.dim)
    store_dense(k_grad, k_sum, chunk, key_head, channel, cfg.key_heads, cfg.dim)


@triton.jit
def _every_third(sums, FIRST: tl.constexpr, TERMS: tl.constexpr, cfg: tl.constexpr):
    total = tl.load(sums + FIRST * cfg.chunk)
    for term in tl.static_range(FIRST + 3, TERMS, 3):
        total += tl.load(sums + term * cfg.chunk)
    return total


@triton.jit
def finish(sums, g, marks, size, g_grad, beta_grad, TERMS: tl.constexpr, cfg: tl.constexpr):
    """One program takes one chunk of one head."""
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(size, cfg.chunk)
    head, number, batch = program % cfg.heads, program // cfg.heads % chunks, program // cfg.heads // chunks
    chunk, token = chunk_of(marks, batch, number, size, cfg), tl.arange(0, cfg.chunk)
    sums += ((batch * cfg.heads + head) * chunks + number) * (TERMS * cfg.chunk)
    at = chunk.at * cfg.heads + head
    if cfg.delta:
        store_narrow(beta_grad + at, tl.where(chunk.real, _every_third(sums + token, 2, TERMS, cfg), 0.0), chunk.inside)
    if cfg.decays and not cfg.by_channel:
        before = tl.where(token > 0, _every_third(sums + token - 1, 1, TERMS, cfg), 0.0)
        total = tl.cumsum(_every_third(sums + token, 0, TERMS, cfg), reverse=True) + tl.cumsum(before)
        counts = chunk.real & ~decay.scalar_logs(g, chunk, head, cfg)[1]
        store_narrow(g_grad + at, tl.where(counts, total, 0.0), chunk.inside)


@triton.jit
def through_norm(x, grad, marks, x_b, x_s, x_h, size, result, cfg: tl.constexpr):
    """From a gradient of q or k that has taken the norm for a constant. One program takes one chunk of one head."""
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(size, cfg.chunk)
    head, number, batch = program % cfg.heads, program // cfg.heads % chunks, program // cfg.heads // chunks
    chunk, channel = chunk_of(marks, batch, number, size, cfg), tl.arange(0, cfg.key_width)
    rows = widen(load_strided(x, (x_b, x_s, x_h), chunk, head, channel, cfg.dim, cfg))
    grads, factor = widen(load_dense(grad, chunk, head, channel, cfg.dim, cfg)), inverse_norm(rows, cfg)
    grads -= rows * (factor * factor * tl.sum(rows * grads, 1))[:, None]
    store_dense(result, grads, chunk, head, channel, cfg.heads, cfg.dim)

"""All that a chunk needs and that no state changes, for every chunk at once."""

import triton
import triton.language as tl

from xkern.kernels.linear import decay
from xkern.kernels.linear.chunks import (
    BETA,
    FACTORS,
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
    load_factor,
    load_strided,
    operand,
    rows_and_columns,
    square,
    store_dense,
    times,
)
from xkern.kernels.numerics import dot, load_wide, widen


@triton.jit
def _inverse(lower, cfg: tl.constexpr):
    """Of I + lower, by substitution in blocks that double.

    One that will become bf16 is worked out in fp16. That overflows only if a chunk multiplies a value by 65,504.
    """
    DTYPE: tl.constexpr = tl.float16 if cfg.bf16 else tl.float32
    row, column = rows_and_columns(cfg)
    inverse = tl.where(row == column, 1.0, tl.where(decay.halves(0, row, column), -lower, 0.0))
    negated = (-lower).to(DTYPE)
    for level in tl.static_range(1, cfg.doublings):
        blocks = inverse.to(DTYPE)
        corner = tl.where(decay.halves(level, row, column), dot(blocks, negated, None, cfg.exact_products), 0.0)
        inverse += dot(corner.to(DTYPE), blocks, None, cfg.exact_products)
    return inverse


@triton.jit
def _pairs_by_channel(query, key, logs, cfg: tl.constexpr):
    """The decayed products of the queries and of the keys with earlier keys."""
    row, column = rows_and_columns(cfg)
    with_queries = times(as_operand(query, cfg), tl.trans(as_operand(key, cfg)), cfg)
    with_keys = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
    for level in range(cfg.doublings):
        is_chosen, factor = decay.halves(level, row, column), decay.level_factor(logs, level, cfg)
        keys, queries = operand(widen(key) * factor, cfg), operand(widen(query) * factor, cfg)
        with_queries = tl.where(is_chosen, times(queries, tl.trans(keys), cfg), with_queries)
        with_keys = tl.where(is_chosen, times(keys, tl.trans(keys), cfg), with_keys)
    return with_queries, with_keys


@triton.jit
def _store_decayed(array, rows, factor, chunk, head, cfg: tl.constexpr):
    decayed = widen(operand(widen(rows) * factor, cfg))
    store_dense(array, decayed, chunk, head, tl.arange(0, cfg.key_width), cfg.heads, cfg.dim)


@triton.jit
def _store_factors(factors, wholes, places, g, beta, chunk, heads, q_norm, k_norm, scale, cfg: tl.constexpr):
    """For a column of heads."""
    mine = factors + places * (FACTORS * cfg.chunk) + tl.arange(0, cfg.chunk)
    into, out = 1.0, 1.0
    if not cfg.by_channel:
        high, low = decay.in_two_terms(decay.scalar_logs(g, chunk, heads, cfg)[0])
        all_high, all_low = tl.sum(high, 1, keep_dims=True), tl.sum(low, 1, keep_dims=True)
        high, low = tl.cumsum(high, 1), tl.cumsum(low, 1)
        into, out = tl.exp(high + low), decay.decay_between(all_high, all_low, high, low)
        tl.store(wholes + places * cfg.key_width + tl.arange(0, cfg.key_width), tl.exp(all_high + all_low))
        tl.store(mine + HIGH * cfg.chunk, high)
        tl.store(mine + LOW * cfg.chunk, low)
    tl.store(mine + Q_IN * cfg.chunk, q_norm * scale * into)
    tl.store(mine + K_IN * cfg.chunk, k_norm * into)
    tl.store(mine + K_OUT * cfg.chunk, k_norm * out)
    tl.store(mine + BETA * cfg.chunk, load_wide(beta + chunk.at * cfg.heads + heads, chunk.real) if cfg.delta else 1.0)
    tl.store(mine + Q_NORM * cfg.chunk, q_norm)
    tl.store(mine + K_NORM * cfg.chunk, k_norm)


@triton.jit
def prepare(
    q, k, g, beta, marks,
    q_b, q_s, q_h, k_b, k_s, k_h, size, scale,
    p, t, factors, wholes, q_in, k_in, k_out,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes one chunk of `cfg.members` heads that share their keys. The results are [B, H, chunks, ...].

    A decay for each channel is no factor of a row, so it goes into the dense `q_in`, `k_in` and `k_out`.
    """
    TEAMS: tl.constexpr = cfg.heads // cfg.members
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(size, cfg.chunk)
    first, number = program % TEAMS * cfg.members, program // TEAMS % chunks
    batch, key_head = program // TEAMS // chunks, first // (cfg.heads // cfg.key_heads)
    chunk, channel = chunk_of(marks, batch, number, size, cfg), tl.arange(0, cfg.key_width)
    row, column = rows_and_columns(cfg)
    query = load_strided(q, (q_b, q_s, q_h), chunk, key_head, channel, cfg.dim, cfg)
    key = load_strided(k, (k_b, k_s, k_h), chunk, key_head, channel, cfg.dim, cfg)
    q_norm, k_norm = inverse_norm(widen(query), cfg), inverse_norm(widen(key), cfg)
    heads = first + tl.arange(0, cfg.members)[:, None]
    places = (batch * cfg.heads + heads) * chunks + number
    _store_factors(factors, wholes, places, g, beta, chunk, heads, q_norm, k_norm, scale, cfg)
    tl.debug_barrier()  # other threads read them back
    if not cfg.by_channel:
        keys = tl.trans(as_operand(key, cfg))
        with_queries, with_keys = times(as_operand(query, cfg), keys, cfg), times(as_operand(key, cfg), keys, cfg)
    for member in range(cfg.members):
        head = first + member
        index = (batch * cfg.heads + head) * chunks + number
        weight = (load_factor(factors, index, BETA, cfg) * load_factor(factors, index, K_NORM, cfg))[None, :]
        if cfg.by_channel:
            logs = decay.channel_logs(g, chunk, head, channel, cfg)[0]
            tl.store(wholes + index * cfg.key_width + channel, tl.exp(tl.sum(logs, 0)))
            _store_decayed(k_out, key, decay.decay_to_the_end(logs, cfg), chunk, head, cfg)
            into = decay.decay_from_the_start(logs, cfg)
            _store_decayed(q_in, query, into, chunk, head, cfg)
            _store_decayed(k_in, key, into, chunk, head, cfg)
            with_queries, with_keys = _pairs_by_channel(query, key, logs, cfg)
        else:
            high, low = load_factor(factors, index, HIGH, cfg), load_factor(factors, index, LOW, cfg)
            weight *= decay.decay_between(high[:, None], low[:, None], high[None, :], low[None, :])
        scores = with_queries * weight * (load_factor(factors, index, Q_NORM, cfg) * scale)[:, None]
        tl.store(square(p, index, False, cfg), operand(tl.where(row >= column, scores, 0.0), cfg))
        if cfg.delta:
            lower = tl.where(row > column, with_keys * weight * load_factor(factors, index, K_NORM, cfg)[:, None], 0.0)
            tl.store(square(t, index, False, cfg), operand(_inverse(lower, cfg), cfg))

"""All that a chunk needs and that no state changes, for every chunk at once."""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import (
    chunk_of,
    decay_to_the_ends,
    halves,
    inverse_norm,
    level_factor,
    level_weight,
    load_strided,
    log_decay,
    operand,
    rows_and_columns,
    square,
    store_dense,
    times,
)
from xkern.kernels.numerics import dot, load_wide, widen


@triton.jit
def _inverse(lower, cfg: tl.constexpr):
    """Of I + lower, by substitution in blocks that double."""
    row, column = rows_and_columns(cfg)
    inverse = tl.where(row == column, 1.0, tl.where(halves(0, row, column), -lower, 0.0))
    for level in range(1, cfg.doublings):
        corner = tl.where(halves(level, row, column), lower, 0.0)
        inverse -= dot(inverse, dot(corner, inverse, None, cfg.exact_products), None, cfg.exact_products)
    return inverse


@triton.jit
def prepare(
    q, k, g, beta, marks,
    q_b, q_s, q_h, k_b, k_s, k_h, size, scale,
    p, t, factors, wholes, q_in, k_in, k_out,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program takes one chunk of one head. Its results are [B, H, chunks, ...].

    `factors` has four rows, which turn q into Q_in and k into K_in and K_out, and beta. A decay for each channel is no
    factor of a row, so it goes into the dense `q_in`, `k_in` and `k_out`.
    """
    program, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(size, cfg.chunk)
    head, number, batch = program % cfg.heads, program // cfg.heads % chunks, program // cfg.heads // chunks
    chunk, index = chunk_of(marks, batch, number, size, cfg), (batch * cfg.heads + head) * chunks + number
    key_head, column, row = head // (cfg.heads // cfg.key_heads), tl.arange(0, cfg.key_width), tl.arange(0, cfg.chunk)
    query = widen(load_strided(q, (q_b, q_s, q_h), chunk, key_head, column, cfg.dim, cfg))
    key = widen(load_strided(k, (k_b, k_s, k_h), chunk, key_head, column, cfg.dim, cfg))
    q_factor, k_factor = inverse_norm(query, cfg) * scale, inverse_norm(key, cfg)
    logs, _forgets = log_decay(g, chunk, head, cfg)

    with_queries = tl.where(row[:, None] == row[None, :], tl.sum(query * key, 1)[:, None], 0.0)
    with_keys = tl.zeros([cfg.chunk, cfg.chunk], tl.float32)
    for level in range(cfg.levels):
        weight, factor = level_weight(logs, level, False, cfg), level_factor(logs, level, cfg)
        keys = operand(key * factor, cfg)
        with_queries += weight * times(operand(query * factor, cfg), tl.trans(keys), cfg)
        if cfg.delta:
            with_keys += weight * times(keys, tl.trans(keys), cfg)
    tl.store(square(p, index, False, cfg), operand(with_queries * q_factor[:, None] * k_factor[None, :], cfg))
    mine = factors + index * (4 * cfg.chunk) + row
    if cfg.delta:
        strength = load_wide(beta + chunk.at * cfg.heads + head, chunk.real)
        inverse = _inverse(with_keys * (strength * k_factor)[:, None] * k_factor[None, :], cfg)
        tl.store(square(t, index, False, cfg), operand(inverse, cfg))
        tl.store(mine + 3 * cfg.chunk, strength)

    into, out = decay_to_the_ends(logs, cfg)
    tl.store(wholes + index * logs.shape[1] + tl.arange(0, logs.shape[1]), tl.exp(tl.sum(logs, 0)))
    in_factor, out_factor = k_factor, k_factor
    if cfg.by_channel:
        store_dense(q_in, query * into, chunk, head, column, cfg.heads, cfg.dim)
        store_dense(k_in, key * into, chunk, head, column, cfg.heads, cfg.dim)
        store_dense(k_out, key * out, chunk, head, column, cfg.heads, cfg.dim)
    else:
        into, out = tl.sum(into, 1), tl.sum(out, 1)
        q_factor, in_factor, out_factor = q_factor * into, k_factor * into, k_factor * out
    tl.store(mine, q_factor)
    tl.store(mine + cfg.chunk, in_factor)
    tl.store(mine + 2 * cfg.chunk, out_factor)

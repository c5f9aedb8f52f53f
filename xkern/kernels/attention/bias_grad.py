"""The gradient of `bias`, in its own shape.

A program owns a tile of it, and recomputes that tile for each batch and head that shares it. So it needs no atomics,
and no array with the broadcast axes.
"""

import triton
import triton.language as tl

from xkern.kernels.attention.backward import query_heads, query_terms
from xkern.kernels.attention.dropout import boosted, dropout_of, dropped, survivors
from xkern.kernels.attention.masks import masked, tokens_at
from xkern.kernels.attention.pairs import pairs_of, recomputed_weights, with_pair_mask
from xkern.kernels.attention.rows import load_rows, strided_head
from xkern.kernels.attention.scores import bias_row, load_bias, packed_row, read_scaling, scores_of
from xkern.kernels.attention.traversal import Band
from xkern.kernels.numerics import dot, store_narrow


@triton.jit
def _chosen(blocks, strides, choices, batch, head, outer, block, INDEXED: tl.constexpr, cfg: tl.constexpr):
    """Which rows see this block of keys, under `block_indices` if INDEXED, and else under the block mask."""
    row = outer.position.to(tl.int64)
    if INDEXED:
        first = blocks + batch * strides[0] + head // (cfg.heads // cfg.kv_heads) * strides[1] + row * strides[2]
        chosen = row < 0
        for choice in range(choices):
            chosen |= tl.load(first + choice * strides[3], outer.real, -1) == block
    else:
        first = blocks + batch * strides[0] + head * strides[1] + row // cfg.block_size * strides[2]
        chosen = tl.load(first + block * strides[3], outer.real, 0) != 0
    return chosen


@triton.jit
def bias_grad(
    q, k, v, q_ids, k_ids, lists, bias, scale_array, grad, terms, corrections, blocks,  # noqa: ARG001
    pair_mask, pair_bias, q_draws, k_draws,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, q_size, k_size, low, high, scale, softcap,
    mask_b, mask_h, mask_q, mask_k, bias_b, bias_h, bias_q, bias_k, threshold, boost,
    blocks_b, blocks_h, blocks_q, blocks_k, choices, batch_steps, head_steps, q_steps, k_steps,
    result,
    SUMS_ROWS: tl.constexpr, SUMS_COLUMNS: tl.constexpr, INDEXED: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """Along each axis, a program takes one step or all of them. `result` is dense, with size 1 for the latter."""
    program = tl.program_id(0)
    q_tiles, k_tiles = tl.cdiv(q_size, cfg.block_m) // q_steps, tl.cdiv(k_size, cfg.block_n) // k_steps
    matrix, own_heads = (program // k_tiles // q_tiles).to(tl.int64), cfg.heads // head_steps
    q_tile, k_tile = program // k_tiles % q_tiles, program % k_tiles
    band, scaling = Band(q_size, k_size, low, high), read_scaling(scale, scale_array, softcap, cfg)
    total = tl.zeros([cfg.block_m, cfg.block_n], tl.float32)
    for step in range(batch_steps * head_steps * q_steps * k_steps):
        top, left = (q_tile + step // k_steps % q_steps) * cfg.block_m, (k_tile + step % k_steps) * cfg.block_n
        if (left - top - cfg.block_m < high) & (left + cfg.block_n - top > low):
            member = step // k_steps // q_steps
            batch, head = matrix // own_heads + member // head_steps, matrix % own_heads + member % head_steps
            kv_head = head // (cfg.heads // cfg.kv_heads)
            outer = tokens_at(q_ids + batch * q_size, top, q_size, cfg.block_m, cfg)
            inner = tokens_at(k_ids + batch * k_size, left, k_size, cfg.block_n, cfg)
            q_head, grad_head = query_heads(q, batch * q_b + head * q_h, q_s, grad, batch, head, q_size, 1, cfg)
            k_head = strided_head(k, batch * k_b + kv_head * k_h, k_s, cfg.kv_heads * cfg.dim, cfg)
            v_head = strided_head(v, batch * v_b + kv_head * v_h, v_s, cfg.kv_heads * cfg.v_dim, cfg)
            query = load_rows(q_head, top, outer.real, cfg.block_m, cfg.dim, cfg)
            scores = scores_of(query, load_rows(k_head, left, inner.real, cfg.block_n, cfg.dim, cfg), scaling, cfg)
            grads = load_rows(grad_head, top, outer.real, cfg.block_m, cfg.v_dim, cfg)
            value = load_rows(v_head, left, inner.real, cfg.block_n, cfg.v_dim, cfg)
            dropout = dropout_of(q_draws, k_draws, threshold, boost, batch, head, q_size, k_size, outer, cfg)
            weight_grads = boosted(dot(grads, tl.trans(value), None, cfg.products), boost, cfg)
            weight_grads = dropped(weight_grads, survivors(dropout, inner, cfg), cfg)

            shifts, deltas = query_terms(terms, batch, head, q_size, cfg)
            shift, delta = tl.load(shifts + outer.position)[:, None], tl.load(deltas + outer.position)[:, None]
            key_bias = load_bias(bias_row(bias, batch, head, k_size, cfg), left, cfg.block_n, cfg)[None, :]
            mask_strides, bias_strides = (mask_b, mask_h, mask_q, mask_k), (bias_b, bias_h, bias_q, bias_k)
            pairs = pairs_of(pair_mask, mask_strides, pair_bias, bias_strides, batch, head, cfg)
            weights = recomputed_weights(scores, shift, key_bias, pairs, outer, inner, band, scaling, cfg)
            weights = with_pair_mask(
                masked(weights, 0.0, outer, inner, band, 0, cfg), 0.0, pairs, outer, inner, band, cfg
            )
            sees = outer.real
            if cfg.block_size:
                strides, block = (blocks_b, blocks_h, blocks_q, blocks_k), (left // cfg.block_size).to(tl.int64)
                sees &= _chosen(blocks, strides, choices, batch, head, outer, block, INDEXED, cfg)
            factors = tl.load(packed_row(corrections, batch * cfg.heads + head, q_size, cfg) + outer.position, sees, 0)
            total += tl.where(sees[:, None] & (weights != 0), weights * factors[:, None] * (weight_grads - delta), 0.0)

    rows, columns = 1 if SUMS_ROWS else q_size, 1 if SUMS_COLUMNS else k_size
    row = q_tile * cfg.block_m + tl.arange(0, 1 if SUMS_ROWS else cfg.block_m)[:, None]
    column = k_tile * cfg.block_n + tl.arange(0, 1 if SUMS_COLUMNS else cfg.block_n)[None, :]
    if SUMS_ROWS:
        total = tl.sum(total, 0, keep_dims=True)
    if SUMS_COLUMNS:
        total = tl.sum(total, 1, keep_dims=True)
    elif cfg.bias_unit > 1:
        columns = k_size // cfg.bias_unit * cfg.bias_unit
    store_narrow(result + (matrix * rows + row) * columns + column, total, (row < rows) & (column < columns))

"""One small call of each op, for the tests of what every op must do."""

import numpy as np

from tests.oracles import normal

BOUNDS = np.array([0, 37, 90], np.int32)


def _attention(rng, length):
    return [normal(rng, (1, length, heads, 32), "bfloat16") for heads in (2, 1, 1)]


def _last_queries(rng, length):
    return [normal(rng, shape, "bfloat16") for shape in ((1, 2, 2, 32), (1, length, 1, 32), (1, length, 1, 32))]


def _gated(rng, length):
    """A quarter of the tokens, since the portable path has a step for each chunk."""
    gates = rng.random((2, 1, length // 4, 1), "float32")
    return [*(normal(rng, (1, length // 4, 1, 16), "bfloat16") for _ in range(3)), -gates[0], gates[1]]


def _listed(rng, length):
    """No key is listed more than twice, so the order of its gradient's sum cannot matter."""
    q, k = normal(rng, (1, 2, 2, 20), "bfloat16"), normal(rng, (1, length, 1, 20), "bfloat16")
    return [q, k, np.int32([[rng.permutation(length)[:9] for _ in range(2)]])]


def _parts(rng, length):
    return [normal(rng, (2, length, 2, 16), "bfloat16"), normal(rng, (2, 2, length))]


# Name: the call, and its arguments at a given length of 90 or more.
DIFFERENTIABLE = {
    "addcmul": (
        lambda xk, *x: xk.addcmul(*x, value=0.5),
        lambda rng, length: [normal(rng, (rows, 24), "bfloat16") for rows in (1, length, 1)],
    ),
    "mean_pool": (
        lambda xk, x, bounds: xk.mean_pool(x, bounds, 60, keep_tail=True),
        lambda rng, length: [normal(rng, (length, 2, 8), "bfloat16"), BOUNDS],
    ),
    "nosa_mean_pooling": (
        lambda xk, x, bounds: xk.nosa_mean_pooling(x, bounds, 60),
        lambda rng, length: [normal(rng, (length, 2), "bfloat16"), BOUNDS],
    ),
    "lse_merge": (lambda xk, *x: xk.lse_merge(*x)[0], lambda *size: _parts(*size) + _parts(*size)),
    "lse_merge_many": (lambda xk, *x: xk.lse_merge_many(*x)[0], _parts),
    "gated_delta_rule": (lambda xk, *x: xk.gated_delta_rule(*x, normalize_qk=True), _gated),
    "causal_conv": (
        lambda xk, *x: xk.causal_conv(*x, activation="silu"),
        lambda rng, length: [normal(rng, shape, "bfloat16") for shape in ((1, length, 8), (8, 3), (8,))],
    ),
    "attention": (lambda xk, *x: xk.attention(*x, causal=True), _attention),
    "topk_attention": (lambda xk, q, k, indices: xk.topk_attention(q, k, None, indices, value_size=16), _listed),
}
OPS = DIFFERENTIABLE | {
    "cached_attention": (
        lambda xk, *x: xk.cached_attention(*x, window=(50, 0)),
        lambda rng, length: [
            *_last_queries(rng, length),
            np.array([[60, 80]], np.int32),
            np.arange(length, dtype=np.int32)[None],
        ],
    ),
    "nosa": (
        lambda xk, q, k, v: xk.attention(
            q,
            k,
            v,
            block_indices=xk.nosa_select_blocks(q, k, v[..., 0], top_k=1, query_top_k=1, init_blocks=0, local_blocks=0),
        ),
        _last_queries,
    ),
    "select_topk": (
        lambda xk, q, k, indices: (
            xk.select_topk(q, k[:, :, 0], q[..., 0], indices[..., 0] // 4, indices[..., 1], 5) * 1.0
        ),
        _listed,
    ),
    "quantize": (
        lambda xk, x: xk.dequantize(*xk.quantize(x, "mxfp4"), "mxfp4"),
        lambda rng, length: [normal(rng, (length, 64), "bfloat16")],
    ),
    "estimate_block_mask": (
        lambda xk, q, k: xk.block_density(xk.estimate_block_mask(q, k, threshold=0.5, block_size=64))[0] * 1.0,
        lambda rng, length: _attention(rng, 3 * length)[:2],
    ),
}


def is_float(x):
    return "float" in str(x.dtype)

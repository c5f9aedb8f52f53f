"""Pools, and then selects for one chunk of queries at a time, so that the scores of all are never held."""

from typing import Any

from xkern.attention.nosa import portable, triton
from xkern.attention.nosa.arguments import Arrays, Options
from xkern.backends import choose
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv, next_power_of_2
from xkern.ops import mean_pool


def select(fw: Framework, arrays: Arrays, options: Options) -> Array:
    q, k, bias, pooled_k, pooled_bias, scale_array = arrays
    (batch, length, _, dim), (_, k_length, kv_heads, _) = q.shape, k.shape
    backend = triton if choose(options.backend, fw.target(q)) == "triton" else portable
    if 0 in (*q.shape, *k.shape):
        return fw.full((batch, kv_heads, length, options.top_k), -1, "int32", q)
    if pooled_k is None or pooled_bias is None:
        pooled_k, pooled_bias = (mean_pool.of_batch(fw, x, options.pooling(k_length)) for x in (k, bias))
    if pooled_k.shape[1] == 0:  # one window that nobody sees spares the backends a case
        pooled_k, pooled_bias = fw.pad(pooled_k, 1, 0, 1), fw.pad(pooled_bias, 1, 0, 1)
    # A window longer than the keys is never seen, and a block that long holds them all. Small sizes keep their kernels.
    most = max(next_power_of_2(k_length + 1), 1024)
    options = options._replace(kernel_size=min(options.kernel_size, most), block_size=min(options.block_size, most))
    arrays = Arrays(q, k, bias, pooled_k, pooled_bias, None if scale_array is None else fw.cast(scale_array, "float32"))
    rows, choose_from = backend.chunks(
        fw, arrays, options._replace(scale=dim**-0.5) if options.scale is None else options
    )
    if rows == length:
        return choose_from(0)

    def step(_: None, index: Any) -> tuple[None, tuple[Array]]:
        return None, (choose_from(index * rows),)

    _, (stacked,) = fw.scan(step, None, cdiv(length, rows))
    joined = fw.xp.permute_dims(stacked, (1, 2, 0, 3, 4)).reshape((batch, kv_heads, -1, options.top_k))
    return fw.dense(joined[:, :, :length])

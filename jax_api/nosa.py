"""NOSA's selection of blocks, for JAX."""

import functools

import jax
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import without_gradient
from jax_api._runtime.transforms import over_batch_axis
from xkern import docstrings
from xkern.attention.nosa import arguments, selection
from xkern.attention.spec import NOSA_BLOCK_SIZE
from xkern.backends import requested
from xkern.scalars import plain_scalars


@docstrings.nosa_select_blocks
@plain_scalars
def nosa_select_blocks(
    q: Array,
    k: Array,
    key_bias: Array,
    *,
    top_k: int = 64,
    query_top_k: int = 33,
    init_blocks: int = 1,
    local_blocks: int = 17,
    kernel_size: int = 32,
    stride: int = 16,
    block_size: int = NOSA_BLOCK_SIZE,
    scale: float | Array | None = None,
    pooled: tuple[Array, Array] | None = None,
    backend: str | None = None,
) -> Array:
    """Each query's blocks, for `attention(block_indices=...)`: int32 [B, Hkv, Sq, top_k], ascending and then -1."""
    fw, sizes = framework_for(q), (top_k, query_top_k, init_blocks, local_blocks, kernel_size, stride, block_size)
    return _select(fw, *arguments.parse(fw, q, k, key_bias, pooled, sizes, scale, requested(backend)))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _select(fw: JaxFramework, arrays: arguments.Arrays, options: arguments.Options) -> Array:
    mappable = over_batch_axis if arrays.scale_array is None else jax.custom_batching.sequential_vmap
    axes = jax.tree.map(lambda x: "b.h."[: x.ndim], arrays), "bh.."
    return without_gradient(
        fw, options.backend, lambda x: selection.select(fw, x, options), lambda _: axes, mappable, arrays
    )

"""Block masks for JAX: estimating them, and measuring their density."""

import functools
from typing import Any

import jax
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import without_gradient
from jax_api._runtime.segments import signed_ids
from jax_api._runtime.transforms import over_batch_axis
from xkern import docstrings, validate
from xkern.attention import estimate
from xkern.attention.spec import NOSA_BLOCK_SIZE, parse_segments
from xkern.backends import requested
from xkern.density import DensityObserver, Observation, barriers, submit
from xkern.ops import density
from xkern.scalars import plain_scalars

barriers.append(jax.effects_barrier)


@docstrings.estimate_block_mask
@plain_scalars
def estimate_block_mask(
    q: Array,
    k: Array,
    *,
    method: str = "antidiagonal",
    threshold: float = 0.9,
    stride: int = estimate.DEFAULT_STRIDE,
    block_size: int = 128,
    causal: bool = True,
    segment_ids: Array | tuple[Array, Array] | None = None,
    backend: str | None = None,
) -> Array:
    """Bool [B, Hq, Qb, Kb]: the first block, the diagonal, and the heaviest until they hold `threshold`."""
    fw, options = (
        framework_for(q),
        estimate.Options(method, threshold, stride, block_size, causal, requested(backend)),
    )
    q_ids, k_ids = parse_segments(segment_ids)
    estimate.check(fw, q, k, q_ids, k_ids, options)
    return _estimate(fw, options, q, k, signed_ids(q_ids), signed_ids(k_ids))


@docstrings.density
@plain_scalars
def block_density(
    mask: Array, *, causal: bool = True, q_offset: int | None = None, backend: str | None = None
) -> tuple[Array, Array]:
    """How many blocks are selected and how many count, both [B, H]."""
    fw = framework_for(mask)
    q_offset = density.check(fw, mask, causal, q_offset, backend)
    return _density(fw, mask, causal, q_offset, requested(backend))


@docstrings.density
@plain_scalars
def observe_density(layer_id: int | Array, mask: Array, *, causal: bool = True, q_offset: int | None = None) -> None:
    """Hands the mask's density to `DensityObserver`, without making the host wait.

    In JAX `layer_id` may be traced, as in a `scan` over layers.
    """
    if DensityObserver.is_enabled():
        q_offset = density.check(fw := framework_for(mask), mask, causal, q_offset)
        _record(layer_id, density.mask_counts(fw, jax.numpy.asarray(mask), causal, q_offset))


@docstrings.density
@plain_scalars
def observe_selection(
    layer_id: int | Array, block_indices: Array, k_length: int, *, block_size: int = NOSA_BLOCK_SIZE
) -> None:
    """`observe_density` for the `block_indices` of the last queries among `k_length` tokens."""
    if DensityObserver.is_enabled():
        density.check_selection(fw := framework_for(block_indices), block_indices, k_length, block_size)
        _record(layer_id, density.selection_counts(fw, block_indices, k_length, block_size))


def _record(layer_id: int | Array, counted: density.Counts) -> None:
    selected, shape, total = counted
    if isinstance(layer_id, Array):
        validate.array(framework_for(selected), "layer_id", layer_id, validate.INDICES, shape=())
    else:
        validate.integer("layer_id", layer_id)

    def record(layer: Any, counts: Any) -> None:
        submit(Observation(int(layer), shape, total, lambda: counts))

    if isinstance(selected, jax.core.Tracer) or isinstance(layer_id, jax.core.Tracer):
        jax.debug.callback(record, layer_id, selected)
    else:
        submit(Observation(int(layer_id), shape, total, lambda: selected, selected.is_ready))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _estimate(fw: JaxFramework, options: estimate.Options, *arrays: Array | None) -> Array:
    def compute(q: Array, k: Array, q_ids: Array | None, k_ids: Array | None) -> Array:
        return estimate.estimate(fw, q, k, q_ids, k_ids, options)

    axes = ["b.h.", "b.h.", "b.", "b."][: len(jax.tree.leaves(arrays))], "bh.."
    return without_gradient(fw, options.backend, compute, lambda *_: axes, over_batch_axis, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 2, 3, 4))
def _density(fw: JaxFramework, mask: Array, causal: bool, q_offset: int, backend: str) -> tuple[Array, Array]:
    def compute(mask: Array) -> tuple[Array, Array]:
        return density.block_density(fw, mask, causal, q_offset, backend)

    return without_gradient(fw, backend, compute, lambda _: ("bh..", ("bh", "bh")), over_batch_axis, mask)

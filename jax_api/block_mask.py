"""Block masks for JAX: estimating them, and measuring their density."""

import functools
from typing import Any

import jax
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.transforms import over_batch_axis, vary_together
from xkern import validate
from xkern.attention import estimate
from xkern.backends import requested
from xkern.density import DensityObserver, Observation, barriers, submit
from xkern.ops import density
from xkern.scalars import plain_scalars

barriers.append(jax.effects_barrier)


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
    backend: str | None = None,
) -> Array:
    """Bool [B, Hq, Qb, Kb]: the first block, the diagonal, and the heaviest until they hold `threshold`."""
    fw, options = (
        framework_for(q),
        estimate.Options(method, threshold, stride, block_size, causal, requested(backend)),
    )
    estimate.check(fw, q, k, options)
    return _estimate(fw, options, q, k)


@plain_scalars
def block_density(
    mask: Array, *, causal: bool = True, q_offset: int = 0, backend: str | None = None
) -> tuple[Array, Array]:
    """How many blocks are selected and how many count, both [B, H]."""
    fw = framework_for(mask)
    density.check(fw, mask, causal, q_offset, backend)
    return _density(fw, mask, causal, q_offset, requested(backend))


@plain_scalars
def observe_density(layer_id: int | Array, mask: Array, *, causal: bool = True, q_offset: int = 0) -> None:
    """Hands the mask's density to `DensityObserver`, without making the host wait.

    `layer_id` may be traced, as in a `scan` over layers.
    """
    if not DensityObserver.is_enabled():
        return
    if isinstance(layer_id, Array):
        validate.array(framework_for(mask), "layer_id", layer_id, validate.INDICES, shape=())
    else:
        validate.integer("layer_id", layer_id)
    selected: Any
    selected, _ = block_density(mask, causal=causal, q_offset=q_offset, backend="portable")
    shape = mask.shape
    total = density.countable(shape[2], shape[3], density.reach(shape[3], causal, q_offset))

    def record(layer: Any, counts: Any) -> None:
        submit(Observation(int(layer), shape, total, lambda: counts))

    if isinstance(selected, jax.core.Tracer) or isinstance(layer_id, jax.core.Tracer):
        jax.debug.callback(record, layer_id, selected)
    else:
        submit(Observation(int(layer_id), shape, total, lambda: selected, selected.is_ready))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _estimate(fw: JaxFramework, options: estimate.Options, q: Array, k: Array) -> Array:
    compute = over_batch_axis(lambda q, k: estimate.estimate(fw, q, k, options))
    return compute(*vary_together(jax.lax.stop_gradient((q, k))))


_density = jax.jit(density.block_density, static_argnums=(0, 2, 3, 4))

"""The LSE merge for JAX."""

import functools
import math
from typing import Any

import jax
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.transforms import over_leading_axes, vary_together
from xkern.backends import requested
from xkern.ops import lse_merge as shared
from xkern.scalars import plain_scalars


@plain_scalars
def lse_merge(
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    *,
    lse_layout: str = "hs",
    log_base: float = math.e,
    backend: str | None = None,
) -> tuple[Array, Array]:
    """Merges two attention results over disjoint keys. An infinite LSE marks an empty part."""
    fw, options = framework_for(out_a), shared.Options(lse_layout, log_base, requested(backend))
    shared.check_pair(fw, (out_a, lse_a), (out_b, lse_b), options)
    return _merge_jit(fw, options, *vary_together(((out_a, lse_a), (out_b, lse_b))))


@plain_scalars
def lse_merge_many(
    outs: Array, lses: Array, *, lse_layout: str = "hs", log_base: float = math.e, backend: str | None = None
) -> tuple[Array, Array]:
    """Merges the parts stacked on axis 0, in one pass."""
    fw, options = framework_for(outs), shared.Options(lse_layout, log_base, requested(backend))
    shared.check_stack(fw, (outs, lses), options)
    return _merge_jit(fw, options, None, vary_together((outs, lses)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _merge(fw: JaxFramework, options: shared.Options, lead: shared.Part | None, rest: shared.Part) -> Any:
    """`rest` is one part beside `lead`, or a stack without it."""
    if lead is None:
        return shared.merge_stack(fw, rest, options)
    return over_leading_axes(lambda a, b: shared.merge(fw, a, [b], options))(lead, rest)


def _forward(fw: JaxFramework, options: shared.Options, *parts: Any) -> Any:
    return _merge(fw, options, *parts), parts


def _backward(fw: JaxFramework, options: shared.Options, parts: Any, grads: shared.Part) -> Any:
    def of_pair(grads: shared.Part, a: shared.Part, b: shared.Part) -> Any:
        a_grads, stacked = shared.backward(fw, grads, a, (b[0][None], b[1][None]), options)
        return a_grads, (stacked[0][0], stacked[1][0])

    lead, rest = parts
    if lead is None:
        return shared.backward(fw, grads, None, rest, options)
    return over_leading_axes(of_pair)(grads, lead, rest)


_merge.defvjp(_forward, _backward)
_merge_jit = jax.jit(_merge, static_argnums=(0, 1))

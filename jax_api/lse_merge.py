"""The LSE merge for JAX."""

import functools
import math
from typing import Any

import jax
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import letters, over_auto_axes, over_explicit_axes
from jax_api._runtime.transforms import over_leading_axes, vary_together
from xkern import docstrings
from xkern.backends import requested
from xkern.ops import lse_merge as shared
from xkern.scalars import plain_scalars


@docstrings.lse_merge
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
    """Merges two attention results over disjoint keys, and returns the output and its LSE."""
    fw, options = framework_for(out_a), shared.Options(lse_layout, log_base, requested(backend))
    shared.check_pair(fw, (out_a, lse_a), (out_b, lse_b), options)
    return _merge_jit(fw, options, (out_a, lse_a), (out_b, lse_b))


@docstrings.lse_merge
@plain_scalars
def lse_merge_many(
    outs: Array, lses: Array, *, lse_layout: str = "hs", log_base: float = math.e, backend: str | None = None
) -> tuple[Array, Array]:
    """Merges the parts stacked on axis 0, in one pass."""
    fw, options = framework_for(outs), shared.Options(lse_layout, log_base, requested(backend))
    shared.check_stack(fw, (outs, lses), options)
    return _merge_jit(fw, options, None, (outs, lses))


def _axes(options: shared.Options, lead: shared.Part | None, rest: shared.Part) -> tuple[Any, tuple[str, str]]:
    """Those of `lead` and `rest`, and of the result."""
    rows = letters(rest[0].ndim - 1 - (lead is None))
    part = f"{rows}.", rows if options.lse_layout == "sh" else rows[:-2] + rows[:-3:-1]
    return ((None, tuple(f".{x}" for x in part)) if lead is None else (part, part)), part


@functools.partial(jax.jit, static_argnums=(0, 1))
def _merge_jit(fw: JaxFramework, options: shared.Options, *parts: Any) -> Any:
    return over_explicit_axes(lambda *x: _merge(fw, options, *vary_together(x)), *_axes(options, *parts), *parts)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _merge(fw: JaxFramework, options: shared.Options, lead: shared.Part | None, rest: shared.Part) -> Any:
    """`rest` is one part beside `lead`, or a stack without it."""

    def compute(lead: shared.Part | None, rest: shared.Part) -> Any:
        return shared.merge_stack(fw, rest, options) if lead is None else shared.merge(fw, lead, [rest], options)

    def partitioned(*parts: Any) -> Any:
        return over_auto_axes(fw, options.backend, compute, *_axes(options, *parts), *parts)

    return (partitioned if lead is None else over_leading_axes(partitioned))(lead, rest)


def _forward(fw: JaxFramework, options: shared.Options, *parts: Any) -> Any:
    return _merge(fw, options, *parts), parts


def _backward(fw: JaxFramework, options: shared.Options, parts: Any, grads: shared.Part) -> Any:
    def compute(grads: shared.Part, lead: shared.Part | None, rest: shared.Part) -> Any:
        if lead is None:
            return shared.backward(fw, grads, None, rest, options)
        lead_grads, stacked = shared.backward(fw, grads, lead, (rest[0][None], rest[1][None]), options)
        return lead_grads, (stacked[0][0], stacked[1][0])

    def partitioned(grads: shared.Part, *parts: Any) -> Any:
        axes, result = _axes(options, *parts)
        return over_auto_axes(fw, options.backend, compute, (result, axes), axes, grads, *parts)

    return (partitioned if parts[0] is None else over_leading_axes(partitioned))(grads, *parts)


_merge.defvjp(_forward, _backward)

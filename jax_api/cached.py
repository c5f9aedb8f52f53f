"""Attention over a cache on one rank or many, for JAX."""

import functools
from typing import Any

import jax
from jax import Array

from jax_api._runtime import communicator
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import over_auto_axes, over_explicit_axes
from jax_api._runtime.segments import spoiled, with_signed_ids
from jax_api._runtime.values import check_values
from jax_api.attention import RESULT_AXES, axes_of, mappable, parsed
from xkern import docstrings
from xkern.attention.block import Result
from xkern.attention.checks import check_pages
from xkern.attention.spec import Operands, Spec
from xkern.parallel import attention as shared
from xkern.scalars import plain_scalars


@docstrings.cached_attention
@plain_scalars
def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    page_table: Array | None = None,
    scale: float | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    key_bias: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """Attention over a cache. Each query sees the slots with `0 <= k_position <= q_position`."""
    return _run(locals(), None)


@docstrings.cached_attention
@plain_scalars
def parallel_cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    axis_name: AxisName | None = None,
    page_table: Array | None = None,
    scale: float | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    key_bias: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """`cached_attention` over every rank's part of the cache. All pass the same queries, and get the same result.

    A query whose position differs between the ranks gives NaN.
    """
    communicator.check_named(axis_name)
    return _run(locals(), axis_name)


def _run(arguments: dict[str, Any], axis_name: AxisName | None) -> Array | tuple[Array, Array]:
    fw, (operands, spec) = framework_for(arguments["q"]), parsed(arguments)
    shared.check(fw, operands, spec, communicator.axis_size(axis_name))
    if operands.page_table is not None:
        check = functools.partial(check_pages, count=len(operands.k))
        check_values(fw, check, operands.page_table, operands.k_ids)
    operands, too_large = with_signed_ids(operands)
    out, lse = _attend_jit(fw, spec, axis_name, operands)
    out, lse = spoiled(out, lse, too_large)
    return (out, lse) if arguments["return_lse"] else out


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _attend(fw: JaxFramework, spec: Spec, axis_name: AxisName | None, operands: Operands) -> Result:
    # The sinks come after the gather, and must not make its result seem to vary over the ranks.
    mine = communicator.vary_with_ranks(operands, axis_name)._replace(sinks=operands.sinks)

    def compute(x: Operands) -> Result:
        return shared.forward(fw, communicator.find(axis_name), x, spec)

    return mappable(functools.partial(over_auto_axes, fw, spec.backend, compute, axes_of(mine), RESULT_AXES), mine)(
        mine
    )


@_attend.defjvp
def _no_gradient(*_: Any) -> Any:
    raise NotImplementedError(f"{shared.NO_CACHED_GRADIENT}; use stop_gradient on its arguments")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _attend_jit(fw: JaxFramework, spec: Spec, axis_name: AxisName | None, operands: Operands) -> Result:
    return over_explicit_axes(functools.partial(_attend, fw, spec, axis_name), axes_of(operands), RESULT_AXES, operands)

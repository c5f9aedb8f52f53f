"""Quantized collectives for JAX, called inside `shard_map`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_api._runtime import communicator
from jax_api._runtime.framework import JaxFramework, framework_for
from xkern.backends import requested
from xkern.parallel import collectives as shared
from xkern.scalars import plain_scalars


class _Call(NamedTuple):
    fw: JaxFramework
    options: shared.Options
    axis_name: communicator.AxisName | None
    world_size: int

    @property
    def transport(self) -> shared.Transport:
        return shared.Transport(communicator.find(self.axis_name))


def _begin(x: Array, axis_name: communicator.AxisName | None, format: str, op: str, backend: str | None) -> _Call:
    communicator.check_named(axis_name)
    return _Call(
        framework_for(x), shared.Options(format, op, requested(backend)), axis_name, communicator.axis_size(axis_name)
    )


@plain_scalars
def quant_reduce_scatter(
    data: Array,
    scales: Array,
    format: str,
    *,
    axis_name: communicator.AxisName | None = None,
    op: str = "sum",
    out_dtype: DTypeLike = jnp.bfloat16,
    backend: str | None = None,
) -> Array:
    """This rank's rows [BS / N, H] of the sum over ranks of already quantized input. It has no gradient."""
    call = _begin(data, axis_name, format, op, backend)
    dtype = call.fw.dtype_name(out_dtype)
    shared.check_quantized(call.fw, data, scales, call.options, dtype, call.world_size)
    data, scales = communicator.vary_with_ranks(lax.stop_gradient((jnp.asarray(data), jnp.asarray(scales))), axis_name)
    return shared.quant_reduce_scatter(call.fw, call.transport, data, scales, call.options, dtype)


@plain_scalars
def reduce_scatter(
    x: Array,
    format: str = "int8",
    *,
    axis_name: communicator.AxisName | None = None,
    op: str = "sum",
    backend: str | None = None,
) -> Array:
    """This rank's slice, along axis 0, of the sum over ranks. Each element is quantized once."""
    call = _begin(x, axis_name, format, op, backend)
    shared.check_floats(call.fw, x, call.options, call.world_size)
    return _reduce_jit(call, True, communicator.vary_with_ranks(x, axis_name))


@plain_scalars
def all_reduce(
    x: Array,
    format: str = "int8",
    *,
    axis_name: communicator.AxisName | None = None,
    op: str = "sum",
    backend: str | None = None,
) -> Array:
    """The sum over ranks, with the same bits on each. The terms are quantized, and then the sum."""
    call = _begin(x, axis_name, format, op, backend)
    shared.check_floats(call.fw, x, call.options, None)
    return _reduce_jit(call, False, communicator.vary_with_ranks(x, axis_name))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _reduce(call: _Call, scatter: bool, x: Array) -> Array:
    if x.size == 0:
        return _exact(call, scatter, x)
    return (shared.reduce_scatter if scatter else shared.all_reduce)(call.fw, call.transport, x, call.options)


def _exact(call: _Call, scatter: bool, x: Array) -> Array:
    if call.axis_name is not None:
        x = lax.psum_scatter(x, call.axis_name, tiled=True) if scatter else lax.psum(x, call.axis_name)
    return x / call.world_size if call.options.op == "mean" else x


def _forward(call: _Call, scatter: bool, x: Array) -> tuple[Array, Any]:
    return _reduce(call, scatter, x), jax.vjp(functools.partial(_exact, call, scatter), x)[1]


_reduce.defvjp(_forward, lambda _call, _scatter, pullback, grad: pullback(grad))
_reduce_jit = jax.jit(_reduce, static_argnums=(0, 1))

"""Quantized collectives for JAX, called inside `shard_map`."""

import functools
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jax_api._runtime import communicator
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import traced_for
from xkern import docstrings, validate
from xkern.backends import requested
from xkern.parallel import collectives as shared
from xkern.parallel import feedback
from xkern.scalars import plain_scalars

Tree = TypeVar("Tree")  # an array, or a pytree of them


class _CollectiveCall(NamedTuple):
    kind: str
    fw: JaxFramework
    options: shared.Options
    axis_name: AxisName | None
    world_size: int

    @property
    def transport(self) -> shared.Transport:
        return shared.Transport(communicator.find(self.axis_name))

    def planner(self, like: Array) -> shared.Planner:
        return shared.Planner(self.fw, communicator.find(self.axis_name), like, self.options)


def _begin(kind: str, x: Any, axis_name: AxisName | None, format: str, op: str, backend: str | None) -> _CollectiveCall:
    communicator.check_named(axis_name)
    options = shared.Options(format, op, requested(backend))
    return _CollectiveCall(kind, framework_for(x), options, axis_name, communicator.axis_size(axis_name))


@docstrings.quant_reduce_scatter
@plain_scalars
def quant_reduce_scatter(
    data: Array,
    scales: Array,
    format: str,
    *,
    axis_name: AxisName | None = None,
    op: str = "sum",
    out_dtype: DTypeLike = jnp.bfloat16,
    backend: str | None = None,
) -> Array:
    """This rank's rows [BS / N, H] of the sum over ranks of already quantized input. It has no gradient."""
    call = _begin("reduce_scatter", data, axis_name, format, op, backend)
    dtype = call.fw.dtype_name(out_dtype)
    shared.check_quantized(call.fw, data, scales, call.options, dtype, call.world_size)
    data, scales = communicator.vary_with_ranks(lax.stop_gradient((jnp.asarray(data), jnp.asarray(scales))), axis_name)
    data = traced_for(call.fw, call.options.backend, data)
    return call.planner(data).quant_reduce_scatter(call.transport, data, scales, dtype)


@docstrings.collective
@plain_scalars
def reduce_scatter(
    x: Any,
    format: str = "int8",
    *,
    axis_name: AxisName | None = None,
    op: str = "sum",
    residual: Any = None,
    backend: str | None = None,
) -> Any:
    """This rank's slice of the sum over ranks, along axis 0, which the ranks divide. Each element is quantized once."""
    return _run("reduce_scatter", x, residual, axis_name, format, op, backend)


@docstrings.collective
@plain_scalars
def all_reduce(
    x: Any,
    format: str = "int8",
    *,
    axis_name: AxisName | None = None,
    op: str = "sum",
    residual: Any = None,
    backend: str | None = None,
) -> Any:
    """The sum over ranks, with the same bits on each. The terms are quantized, and then the sum."""
    return _run("all_reduce", x, residual, axis_name, format, op, backend)


@docstrings.collective
@plain_scalars
def all_gather(x: Tree, format: str = "int8", *, axis_name: AxisName | None = None, backend: str | None = None) -> Tree:
    """All ranks' quantized `x` along axis 0, with the same bits on each."""
    return _run("all_gather", x, None, axis_name, format, "sum", backend)


def _run(
    kind: str, x: Any, residual: Any, axis_name: AxisName | None, format: str, op: str, backend: str | None
) -> Any:
    tree: Any
    leaves, tree = jax.tree.flatten(x)
    if not leaves:
        raise validate.wrong_type("x", x, "an array, or a pytree that holds one")
    call = _begin(kind, leaves[0], axis_name, format, op, backend)
    if residual is not None and tree != jax.tree.structure(residual):
        raise validate.invalid("residual", jax.tree.structure(residual), f"a pytree like x, {tree}")
    residuals = jax.tree.leaves(residual)
    for n, leaf in enumerate(leaves):
        shared.check(call.fw, kind, leaf, residuals[n] if residuals else None, call.options, call.world_size)
    results, lost = _exchange_jit(
        call, *communicator.vary_with_ranks((leaves, lax.stop_gradient(residuals)), axis_name)
    )
    return (tree.unflatten(results), tree.unflatten(lax.stop_gradient(lost))) if residuals else tree.unflatten(results)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _exchange(call: _CollectiveCall, leaves: list[Array], residuals: list[Array]) -> tuple[list[Array], list[Array]]:
    if not any(x.size for x in leaves):
        return _exact(call, leaves), residuals
    if len(leaves) == 1:
        return _one_array(call, leaves[0], *residuals)
    # Each leaf is padded to whole groups in each rank's row, so that it shares no scale with another.
    rows_in, rows_out = (call.world_size if call.kind == kind else 1 for kind in ("reduce_scatter", "all_gather"))
    counts, group = [x.size // rows_in for x in leaves], call.options.fmt.group
    starts = np.cumsum([0, *(count + -count % group for count in counts)])

    def packed(arrays: list[Array]) -> Array:
        dtype = arrays[0].dtype if len({x.dtype for x in arrays}) == 1 else jnp.float32
        rows = (x.astype(dtype).reshape(rows_in, n) for x, n in zip(arrays, counts, strict=True))
        return jnp.concatenate([call.fw.pad(x, 1, 0, -x.shape[1] % group) for x in rows], 1)

    def unpacked(whole: Array, shapes: list[tuple[int, ...]]) -> list[Array]:
        return [whole[:, at : at + n].reshape(shape) for at, n, shape in zip(starts[:-1], counts, shapes, strict=True)]

    (result,), lost = _one_array(call, *map(packed, filter(None, (leaves, residuals))))
    shapes = [(len(x) * rows_out // rows_in, *x.shape[1:]) if x.ndim else () for x in leaves]
    parts = zip(unpacked(result, shapes), leaves, strict=True)
    results = [shared.narrowed(call.fw, part, x.dtype.name, call.options) for part, x in parts]
    return results, unpacked(lost[0], [x.shape for x in leaves]) if lost else []


def _one_array(call: _CollectiveCall, x: Array, residual: Array | None = None) -> tuple[list[Array], list[Array]]:
    x = traced_for(call.fw, call.options.backend, x)
    if residual is None:
        return [getattr(call.planner(x), call.kind)(x)(call.transport, x)], []
    result, lost = feedback.with_residual(call.fw, call.transport, call.kind, x, residual, call.options)
    return [result], [lost]


def _exact(call: _CollectiveCall, leaves: list[Array]) -> list[Array]:
    if call.axis_name is None:
        return leaves
    if call.kind == "all_gather":
        gather = functools.partial(lax.all_gather, axis_name=call.axis_name, tiled=True, to="invarying")
        return [gather(x) if len(x) else lax.psum(x, call.axis_name) for x in leaves]  # XLA gathers no empty axis
    scatter = call.kind == "reduce_scatter"
    sums = lax.psum_scatter(leaves, call.axis_name, tiled=True) if scatter else lax.psum(leaves, call.axis_name)
    return [x / call.world_size for x in sums] if call.options.op == "mean" else sums


def _forward(call: _CollectiveCall, leaves: list[Array], residuals: list[Array]) -> Any:
    return _exchange(call, leaves, residuals), jax.vjp(functools.partial(_exact, call), leaves)[1]


_exchange.defvjp(_forward, lambda _call, pullback, grads: (*pullback(grads[0]), None))
_exchange_jit = jax.jit(_exchange, static_argnums=0)

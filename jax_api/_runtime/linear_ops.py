"""The recurrences and the convolution, with their gradients, under JAX's transforms."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_api._runtime import communicator
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import over_auto_axes, over_explicit_axes
from jax_api._runtime.segments import signed_ids
from jax_api._runtime.transforms import over_batch_axis, vary_like
from xkern.backends import requested
from xkern.linear.spec import Options, Recurrence
from xkern.parallel.pieces import Op, Pieces


def run_on_shard(op: Op, x: Any, options: Options, axis_name: AxisName | None) -> Any:
    communicator.check_named(axis_name)
    return run(op, x, options, axis_name)


def run(op: Op, x: Any, options: Options, axis_name: AxisName | None = None) -> Any:
    x.check(fw := framework_for(x[0]), options, communicator.axis_size(axis_name))
    call = _Call(fw, op, options._replace(backend=requested(options.backend, x.backends)), axis_name)
    return results_of(functools.partial(_jitted, call), x, options)


def results_of(compute: Callable[[Any], Any], x: Any, options: Options) -> Any:
    """`compute` gives the output, and the state if it is wanted. No empty array passes through it, or has a gradient.

    XLA crashes when it compiles for GPUs a `shard_map` that takes one, as that of a backward pass would.
    """
    dtype = "float32" if isinstance(x, Recurrence) else x[0].dtype
    out, state = None, x.initial_state
    if 0 not in x.out_shape:
        out, *states = compute(_with_checked_ids(x if 0 not in x.state_shape else x._replace(initial_state=None)))
        state = states[0] if states and 0 not in x.state_shape else None
    out = vary_like(jnp.zeros(x.out_shape, x[0].dtype), x[0]) if out is None else out
    if not options.return_state:
        return out
    return out, jnp.zeros(x.state_shape, dtype) if state is None else jnp.asarray(state, dtype)


def _with_checked_ids(x: Any) -> Any:
    """JAX would cut NumPy's 64-bit ids without a word."""
    is_wide = isinstance(x.segment_ids, np.ndarray) and x.segment_ids.itemsize == 8
    return x._replace(segment_ids=signed_ids(x.segment_ids)) if is_wide else x


def axes_of(x: Any, tokens: str = ".") -> tuple[Any, tuple[str, str]]:
    """Those of the operands, and of the output and the state. A channel of the convolution counts as a head."""
    rows, is_recurrence = f"b{tokens}h.", isinstance(x, Recurrence)
    state, others = "bh.." if is_recurrence else "b.h", {"weight": "h.", "bias": "h"}
    given = {name: y for name, y in x._asdict().items() if y is not None}
    axes = {name: (others | {"initial_state": state}).get(name, rows[: y.ndim]) for name, y in given.items()}
    return x._replace(**axes), (rows[: x[0].ndim], state)


class _Call(NamedTuple):
    fw: JaxFramework
    op: Op
    options: Options
    axis_name: AxisName | None

    def _pieces(self, x: Any) -> Pieces:
        return Pieces(self.fw, communicator.find(self.axis_name), self.options, *x[0].shape[:2])

    def _mappable(self, function: Callable[..., Any], x: Any) -> Callable[..., Any]:
        """Under `vmap` the mapped axis joins the batch, if every array has that axis."""
        is_batched = isinstance(x, Recurrence) and self.axis_name is None
        return over_batch_axis(function) if is_batched else jax.custom_batching.sequential_vmap(function)

    def forward(self, x: Any) -> Any:
        def compute(x: Any) -> Any:
            return self.op.forward(self._pieces(x), x)

        inputs, outputs = axes_of(x)
        partitioned = functools.partial(
            over_auto_axes, self.fw, self.options.backend, compute, inputs, (*outputs, (None,) * 3)
        )
        return self._mappable(partitioned, x)(x)

    def backward(self, x: Any, saved: Any, grads: tuple[Array, Array | None]) -> dict[str, Array]:
        def compute(x: Any, saved: Any, grads: Any) -> dict[str, Array]:
            return self.op.backward(self._pieces(x), x, saved, *grads)

        inputs, outputs = axes_of(x)
        given = inputs, outputs[: 1 + (grads[1] is not None)]
        wanted = {name: y for name, y in inputs._asdict().items() if y is not None and name != "segment_ids"}
        return self._mappable(
            functools.partial(over_auto_axes, self.fw, self.options.backend, compute, given, wanted), x
        )(x, saved, grads)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(call: _Call, x: Any) -> tuple[Array, Array]:
    return call.forward(x)[:2]


def _forward(call: _Call, primals: Any) -> Any:
    out, state, saved = call.forward(x := custom_vjp_primal_tree_values(primals))
    return (out, state), (x, saved)


def _backward(call: _Call, kept: Any, grads: Any) -> tuple[Any]:
    (x, saved), (grad, state_grad) = kept, grads
    grad = vary_like(jnp.zeros(grad.shape, grad.dtype), x[0]) if isinstance(grad, SymbolicZero) else grad
    found = call.backward(x, saved, (grad, None if isinstance(state_grad, SymbolicZero) else state_grad))
    return (x._replace(segment_ids=None, **vary_like(found, x[0])),)


_apply.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(call: _Call, x: Any) -> tuple[Array, Array]:
    def on_shards(x: Any) -> tuple[Array, Array]:
        out, state = _apply(call, communicator.vary_with_ranks(x, call.axis_name))
        if call.axis_name is not None and call.options.return_state:  # every rank has the same, and its type says so
            state = lax.psum(jnp.where(lax.axis_index(call.axis_name) == 0, state, 0), call.axis_name)
        return out, state

    return over_explicit_axes(on_shards, *axes_of(x), x)

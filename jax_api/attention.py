"""Attention on one rank or many, for JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_api._runtime import communicator
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.dropout import with_draws
from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import over_auto_axes, over_explicit_axes
from jax_api._runtime.segments import spoiled, with_signed_ids
from jax_api._runtime.transforms import over_batch_axis, vary_like
from xkern import docstrings
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.select import offered
from xkern.attention.spec import DEFAULT_BLOCK_SIZE, ROLES, Operands, Sparse, Spec, parse
from xkern.backends import requested
from xkern.parallel import attention as shared
from xkern.parallel import layouts
from xkern.scalars import plain_scalars

SegmentIds = Array | tuple[Array, Array] | None
SAVED_NAME = "xkern_attention"  # a `remat` policy that saves this runs the forward pass once
RESULT_AXES = Result("b.h.", "bh.")
_OF_THE_MESH = ("mesh", "axis_name", "spec", "order")


@docstrings.attention
@plain_scalars
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    mask: Array | None = None,
    bias: Array | None = None,
    block_mask: Array | None = None,
    block_indices: Array | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Array | None = None,
    key_bias: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """Attention on one device. It returns the output, [B, Sq, Hq, Dv]. The LSE has a gradient too."""
    return run(locals(), None)


@docstrings.attention_over_ranks
@plain_scalars
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Array | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Array | None = None,
    key_bias: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """This rank's shard of `attention` over the whole sequence, with keys and values going round the ranks."""
    communicator.check_named(axis_name)
    return run(locals(), axis_name)


@docstrings.attention_over_ranks
@plain_scalars
def parallel_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    strategy: str = "auto",
    ulysses_size: int | None = None,
    wire: str | None = None,
    sparse: Sparse | None = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Array | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Array | None = None,
    key_bias: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """`ring_attention` by any `strategy`. The shards and the result are the same."""
    communicator.check_named(axis_name)
    return run(locals(), axis_name)


@docstrings.ring_order
@plain_scalars
def to_ring_order(x: Array, world_size: int, layout: str, *, axis: int = 1, pad_value: float = 0) -> Array:
    """Pads and reorders a global array so that `world_size` equal pieces along `axis` are the shards."""
    return layouts.to_ring_order(framework_for(x), x, world_size, layout, axis, pad_value)


@docstrings.ring_order
@plain_scalars
def from_ring_order(x: Array, world_size: int, layout: str, *, axis: int = 1, seq_len: int | None = None) -> Array:
    """Undoes `to_ring_order`, and crops to `seq_len`."""
    return layouts.from_ring_order(framework_for(x), x, world_size, layout, axis, seq_len)


def parsed(arguments: dict[str, Any]) -> tuple[Operands, Spec]:
    """With XKERN_BACKEND read, since `jit` would not notice a change of it."""
    fw = framework_for(arguments["q"])
    arguments = {name: x for name, x in arguments.items() if name not in _OF_THE_MESH}
    operands, spec = parse(fw, arguments | {"backend": requested(arguments["backend"], offered(fw))})
    return operands._replace(scale_array=jax.tree.map(_constant, operands.scale_array)), spec


@jax.custom_jvp
def _constant(scale: Array) -> Array:
    return scale


@_constant.defjvp
def _no_gradient(*_: Any) -> Any:
    raise NotImplementedError("scale needs a gradient, and xkern has none for it; use stop_gradient")


def run(arguments: dict[str, Any], axis_name: AxisName | None, broadcast_dropout: bool = False) -> Any:
    """Any attention function on shards, from its arguments by name."""
    operands, spec = parsed(arguments)
    check(operands, spec, axis_name)
    out, lse = attend(with_draws(operands, spec, arguments["seed"], axis_name, broadcast_dropout), spec, axis_name)
    return (out, lse) if arguments["return_lse"] else out


def check(operands: Operands, spec: Spec, axis_name: AxisName | None) -> None:
    shared.check(framework_for(operands.q), operands, spec, communicator.axis_size(axis_name))
    shared.check_strategy(spec, communicator.axis_size(axis_name))


def attend(operands: Operands, spec: Spec, axis_name: AxisName | None, known: Result | None = None) -> Result:
    """A result that is `known` already is not computed again; the call then serves only its gradient."""
    fw = framework_for(operands.q)
    operands, too_large = with_signed_ids(operands)
    if known is not None:
        return _known(_AttentionCall(fw, spec, axis_name), *communicator.vary_with_ranks((operands, known), axis_name))
    out, lse = _attention_jit(_AttentionCall(fw, spec, axis_name), operands)
    return Result(*spoiled(out, lse, too_large))


class _AttentionCall(NamedTuple):
    fw: JaxFramework
    spec: Spec
    axis_name: AxisName | None

    def forward(self, operands: Operands) -> Result:
        def compute(operands: Operands) -> Result:
            return shared.forward(self.fw, communicator.find(self.axis_name), operands, self.spec)

        return over_auto_axes(self.fw, self.spec.backend, compute, axes_of(operands), RESULT_AXES, operands)

    def backward(self, operands: Operands, result: ResultAndGrad) -> Gradients:
        def compute(operands: Operands, result: ResultAndGrad) -> Gradients:
            return shared.backward(self.fw, communicator.find(self.axis_name), operands, self.spec, result)

        axes, saved = axes_of(operands), [*RESULT_AXES, *RESULT_AXES][: len(jax.tree.leaves(result))]
        wanted = axes.with_gradients(self.spec)
        return over_auto_axes(self.fw, self.spec.backend, compute, (axes, saved), wanted, operands, result)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _ConstantBias:
    """Only the forward pass learns whether the bias needs a gradient."""

    holds: bool


def axes_of(operands: Operands) -> Operands:
    """Attention treats each row of the batch and each group of heads alone."""
    letters = {"batch": "b", "heads": "h"}
    axes = Operands(**{name: "".join(letters.get(x, ".") for x in ROLES[name].axes) for name in operands.given()})
    return axes if operands.page_table is None else axes._replace(k="..h.", v="..h.")


def mappable(function: Callable[..., Any], operands: Operands) -> Callable[..., Any]:
    """Under `vmap` the mapped axis joins the batch, if every operand has one, and none is too large to repeat."""
    given = operands.given()
    batched = all(ROLES[name].axes[:1] == ("batch",) for name in given)
    batched &= given.keys().isdisjoint(("mask", "bias", "page_table"))
    return over_batch_axis(function) if batched else jax.custom_batching.sequential_vmap(function)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(call: _AttentionCall, operands: Operands) -> Result:
    return mappable(call.forward, operands)(operands)


def _forward(call: _AttentionCall, primals: Operands) -> Any:
    operands = custom_vjp_primal_tree_values(primals)
    result = Result(*(checkpoint_name(x, SAVED_NAME) for x in _attention(call, operands)))
    return result, (operands, result, _ConstantBias(primals.bias is not None and not primals.bias.perturbed))


def _backward(call: _AttentionCall, saved: tuple[Operands, Result, _ConstantBias], grads: Result) -> tuple[Operands]:
    operands, (out, lse), constant = saved
    call = call._replace(spec=dataclasses.replace(call.spec, constant_bias=constant.holds))
    grad = vary_like(jnp.zeros_like(out), out) if isinstance(grads.out, SymbolicZero) else grads.out
    result = ResultAndGrad(out, lse, grad, None if isinstance(grads.lse, SymbolicZero) else grads.lse)
    gradients = mappable(call.backward, operands)(operands, result)
    # A sum over an empty array is a constant, which varies over no axis.
    return (Operands(**{name: vary_like(x, getattr(operands, name)) for name, x in gradients.items()}),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _known(_call: _AttentionCall, _operands: Operands, result: Result) -> Result:
    return result


def _known_forward(_call: _AttentionCall, *primals: Any) -> Any:
    operands, result = custom_vjp_primal_tree_values(primals)
    return result, (operands, result, _ConstantBias(False))


_attention.defvjp(_forward, _backward, symbolic_zeros=True)
_known.defvjp(_known_forward, lambda *arguments: (*_backward(*arguments), None), symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=0)
def _attention_jit(call: _AttentionCall, operands: Operands) -> Result:
    def on_shards(operands: Operands) -> Result:
        return _attention(call, communicator.vary_with_ranks(operands, call.axis_name))

    return over_explicit_axes(on_shards, axes_of(operands), RESULT_AXES, operands)

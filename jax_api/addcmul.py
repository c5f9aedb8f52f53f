"""addcmul for JAX."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import letters, over_auto_axes, over_explicit_axes
from jax_api._runtime.transforms import vary_together
from xkern import docstrings
from xkern.backends import requested
from xkern.ops import addcmul as shared
from xkern.scalars import plain_scalars


class _AddcmulCall(NamedTuple):
    fw: JaxFramework
    value: complex
    dtype: str
    backend: str


@docstrings.addcmul
@plain_scalars
def addcmul(input: Array, tensor1: Array, tensor2: Array, *, value: complex = 1, backend: str | None = None) -> Array:
    """`input + value * tensor1 * tensor2`. All three broadcast, and none is copied."""
    operands = [jnp.asarray(x) if isinstance(x, int | float | complex) else x for x in (input, tensor1, tensor2)]
    fw = framework_for(input)
    shared.check(fw, operands, value, backend)
    call = _AddcmulCall(fw, value, jnp.result_type(*operands).name, requested(backend))
    if "complex" in call.dtype:
        # JAX already knows the gradients between real and complex operands.
        return shared.forward(fw, list(map(jnp.asarray, operands)), *call[1:])
    return _addcmul_jit(call, operands)


def _axes(operands: Sequence[Array]) -> list[str]:
    """Broadcasting lines up the last axes."""
    return [letters(x.ndim)[::-1] for x in operands]


@functools.partial(jax.jit, static_argnums=0)
def _addcmul_jit(call: _AddcmulCall, operands: list[Array]) -> Array:
    axes = _axes(operands)
    return over_explicit_axes(lambda x: _addcmul(call, vary_together(x)), axes, max(axes, key=len), operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _addcmul(call: _AddcmulCall, operands: list[Array]) -> Array:
    @jax.custom_batching.custom_vmap
    def compute(*operands: Array) -> Array:
        axes = _axes(operands)
        return over_auto_axes(
            call.fw, call.backend, lambda *x: shared.forward(call.fw, x, *call[1:]), axes, max(axes, key=len), *operands
        )

    @compute.def_vmap
    def rule(_size: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
        """The mapped axis is one more to broadcast along."""
        lifted = [x if mapped else x[None] for x, mapped in zip(operands, batched, strict=True)]
        rank = max(x.ndim for x in lifted)
        return compute(*(jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in lifted)), True

    return compute(*operands)


@jax.tree_util.register_static
class _Wanted(tuple[bool, ...]):
    """Carries which operands need gradients to the backward pass, untraced."""


def _forward(call: _AddcmulCall, primals: Any) -> Any:
    operands = custom_vjp_primal_tree_values(primals)
    return _addcmul(call, operands), (operands, _Wanted(x.perturbed for x in primals))


def _backward(call: _AddcmulCall, saved: Any, grad: Array) -> tuple[list[Array | None]]:
    operands, wanted = saved
    passes_through = wanted[0] and operands[0].shape == grad.shape
    computed = (wanted[0] and not passes_through, *wanted[1:])

    def compute(grad: Array, *operands: Array) -> list[Array | None]:
        return shared.backward(call.fw, grad, operands, call.value, computed, call.backend)

    axes = _axes([grad, *operands])
    results = [x if is_computed else None for x, is_computed in zip(axes[1:], computed, strict=True)]
    grads = over_auto_axes(call.fw, call.backend, compute, axes, results, grad, *operands)
    if passes_through:
        grads[0] = grad.astype(operands[0].dtype)
    return (grads,)


_addcmul.defvjp(_forward, _backward, symbolic_zeros=True)

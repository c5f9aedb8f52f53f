"""Attention and ring attention for JAX."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jax_api import _ranks
from jax_api._framework import JaxFramework, framework_for
from jax_api._segments import spoiled, with_signed_ids
from jax_api._transforms import over_batch_axis, vary_like
from jax_api._vendors import VENDORS
from xkern import validate
from xkern.backends import requested
from xkern.ops.attention.block import Upstream
from xkern.ops.attention.options import Inputs, Options, check, parse_segments, parse_window
from xkern.ring import layouts
from xkern.ring.backward import backward
from xkern.ring.forward import forward
from xkern.scalars import plain_scalars

SegmentIds = Array | tuple[Array, Array] | None


@plain_scalars
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Array | None = None,
    block_size: int = 128,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D]. All masks intersect.

    Returns the output, and with `return_lse` also the fp32 LSE [B, Hq, Sq].
    """
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    options = Options(
        causal, scale, *parse_window(window), softcap, block_size, "contiguous", None, 0, backend, deterministic
    )
    return run(inputs, options, None, return_lse)


@plain_scalars
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: _ranks.AxisName | None = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Array | None = None,
    block_size: int = 128,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Inside `shard_map`: this rank's shard of `attention` over the whole sequence.

    Every mask speaks of global positions.
    """
    _ranks.check_named(axis_name)
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    options = Options(
        causal, scale, *parse_window(window), softcap, block_size, layout, seq_len, joint_len, backend, deterministic
    )
    return run(inputs, options, axis_name, return_lse)


@plain_scalars
def to_ring_order(x: Array, world_size: int, layout: str, *, axis: int = 1, pad_value: float = 0) -> Array:
    """Pads and reorders a global array so that `world_size` equal pieces along `axis` are the shards."""
    return layouts.to_ring_order(framework_for(x), x, world_size, layout, axis, pad_value)


@plain_scalars
def from_ring_order(x: Array, world_size: int, layout: str, *, axis: int = 1, seq_len: int | None = None) -> Array:
    """Undoes `to_ring_order`, and crops to `seq_len`."""
    return layouts.from_ring_order(framework_for(x), x, world_size, layout, axis, seq_len)


class _Call(NamedTuple):
    fw: JaxFramework
    options: Options
    axis_name: _ranks.AxisName | None

    def forward(self, inputs: Inputs) -> tuple[Array, Array]:
        return forward(self.fw, _ranks.find(self.axis_name), VENDORS, inputs, self.options)

    def backward(self, inputs: Inputs, upstream: Upstream) -> tuple[Array, ...]:
        return backward(self.fw, _ranks.find(self.axis_name), VENDORS, inputs, self.options, upstream)


def run(inputs: Inputs, options: Options, axis_name: _ranks.AxisName | None, return_lse: bool) -> Any:
    fw = framework_for(inputs.q)
    validate.flag("return_lse", return_lse)
    options = options._replace(backend=requested(options.backend, VENDORS.backends))
    check(fw, inputs, options, _ranks.axis_size(axis_name))
    inputs, too_large = with_signed_ids(inputs)
    out, lse = _attention_jit(_Call(fw, options, axis_name), _ranks.vary_with_ranks(inputs, axis_name))
    out, lse = spoiled(out, lse, too_large)
    return (out, lse) if return_lse else out


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(call: _Call, inputs: Inputs) -> tuple[Array, Array]:
    return over_batch_axis(call.forward)(inputs)


def _forward(call: _Call, primals: Inputs) -> Any:
    inputs = custom_vjp_primal_tree_values(primals)
    results = _attention(call, inputs)
    return results, (inputs, *results)


def _backward(call: _Call, saved: Any, grads: tuple[Any, Any]) -> tuple[Inputs]:
    inputs, out, lse = saved
    grad = vary_like(jnp.zeros_like(out), out) if isinstance(grads[0], SymbolicZero) else grads[0]
    upstream = Upstream(out, lse, grad, None if isinstance(grads[1], SymbolicZero) else grads[1])
    q_grad, k_grad, v_grad = over_batch_axis(call.backward)(inputs, upstream)
    return (Inputs(q_grad, k_grad, v_grad, None, None, None),)


_attention.defvjp(_forward, _backward, symbolic_zeros=True)
_attention_jit = jax.jit(_attention, static_argnums=0)

"""Mean pooling over packed sequences for JAX."""

import functools
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import letters, over_auto_axes, over_explicit_axes
from jax_api._runtime.transforms import vary_together
from jax_api._runtime.values import check_values
from xkern import docstrings
from xkern.backends import requested
from xkern.ops import mean_pool as shared
from xkern.scalars import plain_scalars


@docstrings.mean_pool
@plain_scalars
def mean_pool(
    x: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    *,
    kernel_size: int = 32,
    stride: int = 16,
    keep_tail: bool = False,
    fill: float = 0.0,
    backend: str | None = None,
) -> Array:
    """The means of sliding windows over each packed sequence, as [B, M, ...]."""
    return _run(x, cu_seqlens, shared.Options(max_seqlen, kernel_size, stride, keep_tail, fill, False, backend))


@docstrings.mean_pool
@plain_scalars
def nosa_mean_pooling(
    cis_score: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    kernel_size: int = 32,
    stride: int = 16,
    *,
    backend: str | None = None,
) -> Array:
    """`mean_pool` in NOSA's form, [H, N, M]. Each token's row holds its sequence's means, and then zeros."""
    return _run(cis_score, cu_seqlens, shared.Options(max_seqlen, kernel_size, stride, False, 0.0, True, backend))


class _PoolingCall(NamedTuple):
    fw: JaxFramework
    options: shared.Options
    tokens: int


def _run(x: Array, cu_seqlens: Array, options: shared.Options) -> Array:
    fw = framework_for(x)
    shared.check(fw, x, cu_seqlens, options)
    check_values(fw, functools.partial(shared.check_bounds, tokens=len(x), max_seqlen=options.max_seqlen), cu_seqlens)
    return _pool_jit(_PoolingCall(fw, options._replace(backend=requested(options.backend)), len(x)), x, cu_seqlens)


def _axes(call: _PoolingCall, count: int) -> tuple[str, str]:
    """Those of x, which has `count`, and of the result. Each of a token's numbers is pooled alone."""
    features = letters(count - 1)
    return f".{features}", f"{features}.." if call.options.nosa else f"..{features}"


@functools.partial(jax.jit, static_argnums=0)
def _pool_jit(call: _PoolingCall, x: Array, cu_seqlens: Array) -> Array:
    axes, result = _axes(call, x.ndim)
    return over_explicit_axes(lambda *x: _pool(call, *vary_together(x)), (axes, "."), result, x, cu_seqlens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pool(call: _PoolingCall, x: Array, cu_seqlens: Array) -> Array:
    def compute(x: Array, cu_seqlens: Array) -> Array:
        return shared.forward(call.fw, x, cu_seqlens, call.options)

    axes, result = _axes(call, x.ndim)
    return over_auto_axes(call.fw, call.options.backend, compute, (axes, "."), result, x, cu_seqlens)


def _forward(call: _PoolingCall, x: Array, cu_seqlens: Array) -> Any:
    return _pool(call, x, cu_seqlens), cu_seqlens


def _backward(call: _PoolingCall, cu_seqlens: Array, grad: Array) -> tuple[Array, None]:
    def compute(grad: Array, cu_seqlens: Array) -> Array:
        features = grad.shape[:1] if call.options.nosa else grad.shape[2:]
        return shared.backward(call.fw, grad, cu_seqlens, (call.tokens, *features), call.options)

    axes, result = _axes(call, grad.ndim - 1)
    return over_auto_axes(call.fw, call.options.backend, compute, (result, "."), axes, grad, cu_seqlens), None


_pool.defvjp(_forward, _backward)

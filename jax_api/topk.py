"""Top-k attention and its indexer, for JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import over_auto_axes, over_explicit_axes, without_gradient
from jax_api._runtime.transforms import over_batch_axis, vary_like, vary_together
from xkern import docstrings
from xkern.attention.block import Result, ResultAndGrad
from xkern.attention.topk import passes
from xkern.attention.topk.spec import Indexer, Operands, Options
from xkern.backends import WITH_GLUON, requested
from xkern.scalars import plain_scalars

# Queries are independent too, so a sharded sequence keeps them where they are, and gathers the keys.
_OPERANDS, _RESULT = Operands("bsh.", "b.h.", "b.h.", "h", "bs."), Result("bsh.", "bhs")


@docstrings.select_topk
@plain_scalars
def select_topk(
    q: Array, k: Array, weights: Array, first: Array, last: Array, top_k: int, *, backend: str | None = None
) -> Array:
    """Each query's best keys, for `topk_attention`: int32 [B, Sq, top_k], ascending and then -1."""
    x = Indexer(q, k, weights, _narrowed(first), _narrowed(last))
    x.check(fw := framework_for(q), top_k, backend)
    return _select(fw, top_k, requested(backend), x)


@docstrings.topk_attention
@plain_scalars
def topk_attention(
    q: Array, k: Array, v: Array | None, indices: Array, *,
    value_size: int | None = None, scale: float | None = None, sinks: Array | None = None,
    return_lse: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """Attention of each query to exactly the keys that it lists. It returns the output, [B, Sq, Hq, Dv]."""
    x, options = (
        Operands(q, k, v, sinks, _narrowed(indices)),
        Options(value_size, scale, requested(backend, WITH_GLUON)),
    )
    x.check(fw := framework_for(q), options, return_lse)
    out, lse = _jitted(_Call(fw, options), x)
    return (out, lse) if return_lse else out


def _narrowed(indices: Any) -> Any:
    """JAX would wrap NumPy's 64-bit ones around, into the range of the keys."""
    is_wide = isinstance(indices, np.ndarray) and indices.dtype == np.int64
    return indices.clip(-1, np.iinfo(np.int32).max) if is_wide else indices


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _select(fw: JaxFramework, top_k: int, backend: str, x: Indexer) -> Array:
    axes = Indexer("bs..", "b..", "bs.", "bs", "bs"), "bs."
    select = functools.partial(passes.select, fw, top_k=top_k, backend=backend)
    return without_gradient(fw, backend, select, lambda _: axes, over_batch_axis, x)


def _axes(x: Operands) -> Operands:
    return Operands._make(None if y is None else label for y, label in zip(x, _OPERANDS, strict=True))


class _Call(NamedTuple):
    fw: JaxFramework
    options: Options

    def run(self, function: Callable[..., Any], inputs: Any, outputs: Any, x: Operands, *rest: Any) -> Any:
        """Under `vmap` the mapped axis joins the batch, if every array has that axis."""
        mappable = over_batch_axis if x.sinks is None else jax.custom_batching.sequential_vmap

        def compute(x: Operands, *rest: Any) -> Any:
            return function(self.fw, x, self.options, *rest)

        partitioned = functools.partial(over_auto_axes, self.fw, self.options.backend, compute, inputs, outputs)
        return mappable(partitioned)(x, *rest)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(call: _Call, x: Operands) -> Result:
    return call.run(passes.forward, _axes(x), _RESULT, x)


def _forward(call: _Call, x: Operands) -> Any:
    return (result := _attend(call, x)), (x, result)


def _backward(call: _Call, kept: tuple[Operands, Result], grads: Result) -> tuple[Operands]:
    x, result = kept
    wanted = {name: y for name, y in _axes(x)._asdict().items() if y is not None and name != "indices"}
    found = call.run(passes.backward, (_axes(x), _RESULT, _RESULT), wanted, x, ResultAndGrad(*result, *grads))
    return (x._replace(indices=None, **vary_like(found, x.q)),)


_attend.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _jitted(call: _Call, x: Operands) -> Result:
    return over_explicit_axes(lambda x: _attend(call, vary_together(x)), _axes(x), _RESULT, x)

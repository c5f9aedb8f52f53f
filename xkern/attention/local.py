"""Attention on one rank, which is a single block."""

from collections.abc import Callable

from xkern.attention import sinks
from xkern.attention.backends.base import Backend, Forward
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad, band_of
from xkern.attention.growth import Growth, growth
from xkern.attention.problem import Context, sizes_of
from xkern.attention.select import Selector
from xkern.attention.spec import ROLES, Operands, Spec
from xkern.framework import Framework
from xkern.ops.gradients import completed

_ALONE = Context()


def plan_forward(selector: Selector, operands: Operands, spec: Spec, context: Context) -> Callable[[Operands], Result]:
    """A partial result is merged with others, and so is in fp32."""
    band, backend = _select(selector, operands, spec, context)
    return _plan_forward(backend, band, operands)


def _plan_forward(backend: Backend, band: Band | None, operands: Operands) -> Forward:
    if band is not None:
        return backend.plan_forward(band, operands, backend.result_dtype)
    fw, dtype = backend.fw, backend.result_dtype
    return lambda x: sinks.forward(fw, Result.empty(fw, x.q, x.v.shape[3], dtype), x.sinks, dtype, backend.helpers)


def bind_forward(selector: Selector, spec: Spec, check: Callable[[Operands], None]) -> Callable[..., Forward]:
    """`plan_forward` for a whole call on one rank, with a short way for a growing cache. It runs `check` first."""
    grow: Growth | None = None

    def plan(operands: Operands) -> Forward:
        nonlocal grow
        if grow and (grown := grow(*operands[:3])):
            return grown
        check(operands)
        band, backend = _select(selector, operands, spec, _ALONE)
        run = _plan_forward(backend, band, operands)
        grow = band and growth(backend, run, operands, spec)
        return run

    return plan


def plan_backward(
    selector: Selector, operands: Operands, spec: Spec, context: Context
) -> Callable[[Operands, ResultAndGrad], Gradients]:
    band, backend = _select(selector, operands, spec, context)
    fw, over_keys = selector.fw, band and backend.plan_backward(band, operands)
    dtypes = gradient_dtypes(fw, operands, spec)

    def run(operands: Operands, result: ResultAndGrad) -> Gradients:
        result, grads = sinks.backward(fw, result, operands.sinks, backend.helpers)
        if over_keys is not None:
            grads |= over_keys(operands, backend.prepare(result))
        return completed(fw, operands, grads, dtypes)

    return run


def gradient_dtypes(fw: Framework, operands: Operands, spec: Spec, fp32_keys: bool = False) -> dict[str, str]:
    given = operands.with_gradients(spec).items()
    return {name: "float32" if fp32_keys and ROLES[name].travels else fw.dtype(x) for name, x in given}


def _select(selector: Selector, operands: Operands, spec: Spec, context: Context) -> tuple[Band | None, Backend]:
    (batch, rows, heads, _), columns, indices = operands.q.shape, operands.key_count, operands.block_indices
    left, right = (-1, -1) if spec.positions else (spec.left, spec.reach)
    sees_nothing = not (batch and heads and operands.k.shape[0]) or (indices is not None and 0 in indices.shape)
    band = None if sees_nothing else band_of(rows, columns, 0 if spec.top_left else columns - rows, left, right)
    return band, selector.select(operands, sizes_of(batch, rows, columns, () if band is None else (band,)), context)

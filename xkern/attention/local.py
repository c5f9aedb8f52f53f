"""Attention on one rank, which is a single block."""

from xkern.attention import sinks
from xkern.attention.block import Backend, Band, Context, Gradients, Problem, Result, ResultAndGrad, band_of
from xkern.attention.select import select
from xkern.attention.spec import ROLES, Operands, Spec
from xkern.framework import Framework


def forward(fw: Framework, operands: Operands, spec: Spec, context: Context, partial: bool = False) -> Result:
    """A `partial` result is merged with others, and so is in fp32."""
    band, backend = _plan(fw, operands, spec, False, context, partial)
    dtype = "float32" if partial else backend.problem.dtype
    if band is not None and backend.fuses:
        return backend.extend(band, operands, None, operands.sinks, dtype)
    result = (
        Result.empty(fw, operands.q, operands.v.shape[3], dtype) if band is None else backend.forward(band, operands)
    )
    return sinks.forward(fw, Result(*map(fw.dense, result)), operands.sinks, dtype, backend.helpers)


def backward(fw: Framework, operands: Operands, spec: Spec, result: ResultAndGrad, context: Context) -> Gradients:
    band, backend = _plan(fw, operands, spec, True, context)
    result, grads = sinks.backward(fw, result, operands.sinks, backend.helpers)
    if band is not None:
        grads |= backend.backward(band, operands, backend.prepare(result))
    return completed(fw, operands, grads)


def completed(fw: Framework, operands: Operands, grads: Gradients, fp32_keys: bool = False) -> Gradients:
    """One for each differentiable operand, dense and in its dtype. Those that are missing are zero."""
    complete = {}
    for name, x in operands.differentiable().items():
        dtype = "float32" if fp32_keys and ROLES[name].travels else fw.dtype(x)
        complete[name] = fw.dense(fw.cast(grads[name], dtype)) if name in grads else fw.full(x.shape, 0, dtype, x)
    return complete


def _plan(
    fw: Framework, operands: Operands, spec: Spec, is_backward: bool, context: Context, partial: bool = False
) -> tuple[Band | None, Backend]:
    q = operands.q
    rows, columns = q.shape[1], operands.k.shape[1]
    window = (-1, -1) if spec.positions else (spec.left, spec.reach)
    sees_nothing = 0 in q.shape or (operands.block_indices is not None and 0 in operands.block_indices.shape)
    band = None if sees_nothing else band_of(rows, columns, columns - rows, *window)
    bands = () if band is None else (band,)
    problem = Problem(operands, spec, fw.dtype(q), fw.target(q), bands, columns, partial, is_backward, context)
    return band, select(fw, problem)

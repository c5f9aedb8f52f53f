"""Attention sinks, as a step after the keys' result. It serves every backend, and counts once on any number of ranks.

The backward pass over the keys needs no change: it reads the output and the LSE, which include the sinks.
"""

import math

from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.backends import choose
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, next_power_of_2, planner
from xkern.ops.sum_rows import sum_rows


def forward(fw: Framework, result: Result, sinks: Array | None, dtype: str, backend: str) -> Result:
    if sinks is None:
        return result
    if choose(backend, fw.target(result.out)) == "triton":
        plan = _plan_forward(tuple(result.out.shape), dtype)
        return Result(*fw.launch(plan, [fw.dense(result.out), fw.dense(result.lse), fw.dense(sinks)]))
    xp, logits = fw.xp, fw.cast(sinks, "float32")[None, :, None]
    lse = xp.logaddexp(result.lse, logits)
    # A share taken from the new LSE would carry its rounding.
    share = xp.where(result.lse == -math.inf, 0.0, 1 / (1 + xp.exp(logits - result.lse)))
    return Result(fw.dense(fw.cast(fw.cast(result.out, "float32") * share.mT[..., None], dtype)), lse)


def backward(
    fw: Framework, result: ResultAndGrad, sinks: Array | None, backend: str
) -> tuple[ResultAndGrad, Gradients]:
    """The result for the keys' backward pass, with an LSE of -inf for a query without keys; and the gradient."""
    if sinks is None:
        return result, {}
    batch, length, heads, _ = shape = tuple(result.out.shape)
    if choose(backend, fw.target(result.out)) == "triton" and 0 not in shape:
        inputs = [None if x is None else fw.dense(x) for x in (*result, sinks)]
        terms, lse = fw.launch(_plan_backward(shape, result.lse_grad is not None), inputs)
        grad = sum_rows(fw, terms.reshape((1, batch * length, heads)), (heads,), "float32")
        return result._replace(lse=lse), {"sinks": grad}
    xp, out, logits = fw.xp, fw.cast(result.out, "float32"), fw.cast(sinks, "float32")[None, :, None]
    no_keys = (result.lse == logits) & xp.all(out == 0, axis=-1).mT
    pull = -xp.where(no_keys, 0.0, xp.sum(out * fw.cast(result.grad, "float32"), axis=-1).mT)
    pull = pull if result.lse_grad is None else pull + result.lse_grad
    grad = xp.sum(xp.where(logits == -math.inf, 0.0, xp.exp(logits - result.lse) * pull), axis=(0, 2))
    return result._replace(lse=xp.where(no_keys, -math.inf, result.lse)), {"sinks": grad}


def _tiling(shape: tuple[int, ...]) -> tuple[int, dict[str, int]]:
    batch, length, heads, dim = shape
    rows, count = tiles.STREAMING["attention_rows"].elements // max(next_power_of_2(dim), 16), batch * length * heads
    return cdiv(count, rows), {"rows": count, "size": length, "HEADS": heads, "DIM": dim, "ROWS": rows}


@planner
def _plan_forward(shape: tuple[int, ...], dtype: str) -> Launch:
    batch, length, heads, _ = shape
    outputs = Output(shape, dtype), Output((batch, heads, length), "float32")
    return Launch("attention.sinks.forward", *_tiling(shape), outputs)


@planner
def _plan_backward(shape: tuple[int, ...], has_lse_grad: bool) -> Launch:
    (batch, length, heads, _), (programs, arguments) = shape, _tiling(shape)
    outputs = Output((batch, length, heads), "float32"), Output((batch, heads, length), "float32")
    return Launch("attention.sinks.backward", programs, arguments | {"HAS_LSE_GRAD": has_lse_grad}, outputs)

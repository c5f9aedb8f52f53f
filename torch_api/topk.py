"""Top-k attention and its indexer, for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.autocast import lowered
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings
from xkern.attention.block import ResultAndGrad
from xkern.attention.topk import passes
from xkern.attention.topk.spec import Indexer, Operands, Options

_CALL = "Tensor q, Tensor k, Tensor? v, Tensor? sinks, Tensor indices, int? value_size, float? scale, str? backend"
_COUNT = len(Operands._fields)


@docstrings.select_topk
@plain_scalars
def select_topk(
    q: Tensor, k: Tensor, weights: Tensor, first: Tensor, last: Tensor, top_k: int, *, backend: str | None = None
) -> Tensor:
    """Each query's best keys, for `topk_attention`: int32 [B, Sq, top_k], ascending and then -1."""
    x = Indexer(lowered(q), lowered(k), weights, first, last)
    x.check(TORCH, top_k, backend)
    return _select(*[y.detach() for y in x], top_k, backend)


@docstrings.topk_attention
@plain_scalars
def topk_attention(
    q: Tensor, k: Tensor, v: Tensor | None, indices: Tensor, *,
    value_size: int | None = None, scale: float | None = None, sinks: Tensor | None = None,
    return_lse: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """Attention of each query to exactly the keys that it lists. It returns the output, [B, Sq, Hq, Dv]."""
    x, options = Operands(lowered(q), lowered(k), lowered(v), sinks, indices), Options(value_size, scale, backend)
    x.check(TORCH, options, return_lse)
    out, lse = _attend(*x, *options)
    return (out, lse) if return_lse else out


def _parse(arguments: tuple[Any, ...]) -> tuple[Operands, Options]:
    return Operands(*arguments[:_COUNT]), Options(*arguments[_COUNT:])


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, options = _parse(arguments)
    batch, size, heads, _ = x.q.shape
    return x.q.new_empty(batch, size, heads, x.v_dim(options)), x.q.new_empty(batch, heads, size, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[_COUNT:]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_COUNT])


def _gradients(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *x = ctx.saved_tensors
    grads = iter(_backward(out, lse, torch.zeros_like(out) if grad is None else grad, lse_grad, *x, *ctx.options))
    return *(None if y is None else next(grads) for y in x[:-1]), None, *[None] * len(ctx.options)


_attend = define(
    f"topk_attention({_CALL}) -> (Tensor, Tensor)",
    lambda *given: tuple(passes.forward(TORCH, *_parse(given))),
    _fake,
    _save,
    _gradients,
)
_backward = define(
    f"topk_attention_backward(Tensor out, Tensor lse, Tensor grad, Tensor? lse_grad, {_CALL}) -> Tensor[]",
    lambda *given: list(passes.backward(TORCH, *_parse(given[4:]), ResultAndGrad(*given[:4])).values()),
    lambda *given: [y.new_empty(y.shape) for y in given[4 : 3 + _COUNT] if y is not None],
)
_select = define(
    "select_topk(Tensor q, Tensor k, Tensor weights, Tensor first, Tensor last, SymInt top_k, str? backend) -> Tensor",
    lambda *given: passes.select(TORCH, Indexer(*given[:-2]), *given[-2:]),
    lambda q, *rest: q.new_empty((*q.shape[:2], rest[-2]), dtype=torch.int32),
)

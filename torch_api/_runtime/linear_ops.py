"""The recurrences and the convolution as ops. Their schemas follow from their operands and `Options`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import communicator, compat
from torch_api._runtime.agreement import describe
from torch_api._runtime.autocast import lowered
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define, needs_grad
from xkern.linear.spec import Options
from xkern.parallel.halo import CONVOLUTION
from xkern.parallel.handover import RECURRENCE
from xkern.parallel.pieces import Op, Pieces

_OPTIONS = (
    "bool return_state, str? backend, str layout, SymInt? seq_len, float? scale, bool normalize_qk, str? activation"
)
_CALL = f"{_OPTIONS}, str? group, bool requires_grad"
_SAVED = "Tensor saved_0, Tensor saved_1, Tensor saved_2"
_SHARED = ("initial_state", "weight", "bias")


def run(op: Op, x: Any, options: Options, group: str | None = None, world_size: int = 1) -> Any:
    if compat.any_autocast():
        x = x._replace(**{name: lowered(y) for name, y in x._asdict().items() if name in ("q", "k", "v", "x")})
    x.check(TORCH, options, world_size)
    differentiates = group is not None and needs_grad(*[y for y in x if y is not None])
    out, state, *_ = _OPS[op.name][0 if group is None else 1](*x, *options, group, differentiates)
    return (out, state) if options.return_state else out


def _define(op: Op, is_parallel: bool) -> Callable[..., Any]:
    """Two for each op, so that compilers stay free to drop or recompute one that does not communicate."""
    count, name = len(op.operands._fields), "parallel_" * is_parallel + op.name

    def parse(arguments: tuple[Any, ...]) -> tuple[Pieces, Any]:
        x, options = op.operands(*arguments[:count]), Options(*arguments[count:-2])
        return Pieces(TORCH, communicator.find(arguments[-2]), options, *x[0].shape[:2]), x

    def agreed(arguments: tuple[Any, ...], what: str, shared: tuple[str, ...]) -> tuple[Pieces, Any]:
        pieces, x = parse(arguments)
        if is_parallel:
            given = x._asdict() | pieces.options._asdict() | {"requires_grad": arguments[-1]}
            same = {f"the values of {name}": given[name] for name in shared if given.get(name) is not None}
            pieces.comm.agree(describe(what, given), same)
        return pieces, x

    def compute(*arguments: Any) -> tuple[Tensor, ...]:
        out, state, saved = op.forward(*agreed(arguments, f"a parallel {op.name}", _SHARED))
        return out, state, *(out.new_empty(0) if y is None else y.contiguous() for y in saved)

    def fake(*arguments: Any) -> tuple[Tensor, ...]:
        pieces, x = parse(arguments)
        saved = [
            x[0].new_empty(y[0], dtype=getattr(torch, y[1])) if y else x[0].new_empty(0) for y in op.saved(pieces, x)
        ]
        state = x[0].new_empty(x.state_shape, dtype=torch.float32 if op is RECURRENCE else x[0].dtype)
        return x[0].new_empty(x.out_shape), state, *saved

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, ctx.shape = inputs[count:], output[0].shape
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[2:])
        ctx.save_for_backward(*output[2:], *inputs[:count])

    def gradients(ctx: Any, grad: Tensor | None, state_grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = iter(backward(saved[3].new_zeros(ctx.shape) if grad is None else grad, state_grad, *saved, *ctx.call))
        return *(None if y is None else next(grads) for y in saved[3:-1]), None, *[None] * len(ctx.call)

    def compute_gradients(grad: Tensor, state_grad: Tensor | None, *rest: Any) -> list[Tensor]:
        pieces, x = agreed(rest[3:], f"a parallel {op.name}'s backward pass", ())
        saved = [y if form else None for y, form in zip(rest, op.saved(pieces, x), strict=False)]
        return list(op.backward(pieces, x, saved, grad, state_grad).values())

    operands = ", ".join(f"Tensor? {name}" for name in op.operands._fields)
    backward = define(
        f"{name}_gradients(Tensor grad, Tensor? state_grad, {_SAVED}, {operands}, {_CALL}) -> Tensor[]",
        compute_gradients,
        lambda *given: [y.new_empty(y.shape) for y in given[5 : 4 + count] if y is not None],
        ordered=is_parallel,
    )
    results = ", ".join(["Tensor"] * 5)
    return define(f"{name}({operands}, {_CALL}) -> ({results})", compute, fake, save, gradients, ordered=is_parallel)


_OPS = {op.name: (_define(op, False), _define(op, True)) for op in (RECURRENCE, CONVOLUTION)}

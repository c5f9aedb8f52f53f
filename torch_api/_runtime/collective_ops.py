"""The quantized collectives as ops, with the gradients of the exact ones."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import communicator, peer
from torch_api._runtime.agreement import describe
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from xkern.formats import FORMATS
from xkern.launch.plan import Bound, Run
from xkern.parallel import collectives as shared
from xkern.parallel import feedback
from xkern.parallel.communicator import Route

_CALL = "str? group, SymInt world_size, str transport, str format, str op, str? backend, bool requires_grad"


class CollectiveCall(NamedTuple):
    group: str | None
    world_size: int
    transport: str
    format: str
    op: str
    backend: str | None
    requires_grad: bool = False

    @property
    def options(self) -> shared.Options:
        return shared.Options(self.format, self.op, self.backend)


def _connector(
    function: str, call: CollectiveCall, x: Tensor, /, **arguments: Any
) -> Callable[[Tensor], shared.Transport]:
    """The result has the ranks agree on the call, and gives the transport for an array like `x`."""
    comm = communicator.find(call.group)
    if comm.size == 1:
        alone = shared.Transport(comm)
        return lambda _: alone
    # "auto" keeps to the collective until the peer path has been timed on a real link.
    if call.transport == "peer" and (reason := peer.obstacle(x, call.backend)):
        raise ValueError(f"transport 'peer' cannot serve this call: {reason}")
    description = describe(function, arguments | dict(zip(call._fields[1:], call[1:], strict=True)))

    def connect(x: Tensor) -> shared.Transport:
        comm.agree(description)
        return peer.PeerTransport(comm, x) if call.transport == "peer" else shared.Transport(comm)  # type: ignore[arg-type]

    return connect


def bind(kind: str, example: Tensor, call: CollectiveCall) -> Bound:
    """`kind` is the collective's name."""
    planner = shared.Planner(TORCH, communicator.find(call.group), example, call.options)

    def plan(x: Tensor) -> Run:
        shared.check_sizes(kind, x, call.world_size)
        connect, run = _connector(kind, call, x, x=x), getattr(planner, kind)(x)
        return lambda x: run(connect(x), x)

    return plan


def _compute(kind: str, x: Tensor, *fields: Any) -> Tensor:
    return bind(kind, x, CollectiveCall(*fields))(x)(x)


def _compute_quantized(data: Tensor, scales: Tensor, dtype: str, *fields: Any) -> Tensor:
    call = CollectiveCall(*fields)
    transport = _connector("quant_reduce_scatter", call, data, data=data, out_dtype=dtype)(data)
    planner = shared.Planner(TORCH, transport.comm, data, call.options)
    return planner.quant_reduce_scatter(transport, data, scales, dtype)


def _fake_quantized(data: Tensor, _scales: Tensor, dtype: str, *fields: Any) -> Tensor:
    call = CollectiveCall(*fields)
    shape = shared.quantized_result_shape(tuple(data.shape), FORMATS[call.format], call.world_size)
    return data.new_empty(shape, dtype=getattr(torch, dtype))


def _compute_with_residual(x: Tensor, residual: Tensor, kind: str, *fields: Any) -> tuple[Tensor, Tensor]:
    transport = _connector(f"{kind} with a residual", call := CollectiveCall(*fields), x, x=x)(x)
    return feedback.with_residual(TORCH, transport, kind, x, residual, call.options)


def _fake_with_residual(x: Tensor, residual: Tensor, kind: str, _group: Any, world_size: int, *_: Any) -> Any:
    shape = (x.shape[0] // world_size, *x.shape[1:]) if kind == "reduce_scatter" else x.shape
    return x.new_empty(shape), residual.new_empty(residual.shape)


def _save_with_residual(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape, ctx.kind, ctx.call = inputs[0].shape, inputs[2], CollectiveCall(*inputs[3:])
    ctx.mark_non_differentiable(output[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    ctx.shape, ctx.call = inputs[0].shape, CollectiveCall(*inputs[1:])


def _exact_transpose(grad: Tensor, shape: list[int], group: str | None, gather: bool) -> Tensor:
    """An all-gather for the reduce-scatter, an all-reduce for the all-reduce. Neither is quantized."""
    comm = communicator.find(group)
    comm.agree(describe("a collective's backward pass", {"the gradient": grad, "gathering": gather}))
    total = grad.clone(memory_format=torch.contiguous_format)
    if gather:
        return comm.all_gather(total.view(1, total.numel())).view(shape)
    if isinstance(comm, communicator.GroupCommunicator):
        dist.all_reduce(total, group=comm.group)
    return total


def _gradient(gather: bool) -> Any:
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        share = grad / ctx.call.world_size if ctx.call.op == "mean" else grad
        return transpose(share, ctx.shape, ctx.call.group, gather), *[None] * (len(ctx.needs_input_grad) - 1)

    return backward


def _all_gather_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _sum_own_rows(grad, ctx.call.group, ctx.call.world_size), *[None] * (len(ctx.needs_input_grad) - 1)


def _exact_reduce_scatter(grad: Tensor, group: str | None, world_size: int) -> Tensor:
    comm = communicator.find(group)
    comm.agree(describe("all_gather's backward pass", {"the gradient": grad}))
    rows = grad.clone(memory_format=torch.contiguous_format).view(world_size, grad.numel() // world_size)
    (mine,) = comm.start(Route("reduce_scatter", world_size, overlapped=False), [rows])(None)
    return mine.view(len(grad) // world_size, *grad.shape[1:])


def _fake_own_rows(x: Tensor, _group: Any, world_size: int, *_: Any) -> Tensor:
    return x.new_empty((x.shape[0] // world_size, *x.shape[1:]))


quant_reduce_scatter = define(
    f"quant_reduce_scatter(Tensor data, Tensor scales, str dtype, {_CALL}) -> Tensor",
    _compute_quantized,
    _fake_quantized,
    ordered=True,
)
reduce_scatter = define(
    f"reduce_scatter(Tensor x, {_CALL}) -> Tensor",
    functools.partial(_compute, "reduce_scatter"),
    _fake_own_rows,
    _save,
    _gradient(gather=True),
    ordered=True,
)
all_reduce = define(
    f"all_reduce(Tensor x, {_CALL}) -> Tensor",
    functools.partial(_compute, "all_reduce"),
    lambda x, *_: x.new_empty(x.shape),
    _save,
    _gradient(gather=False),
    ordered=True,
)
all_gather = define(
    f"all_gather(Tensor x, {_CALL}) -> Tensor",
    functools.partial(_compute, "all_gather"),
    lambda x, _group, world_size, *_: x.new_empty((x.shape[0] * world_size, *x.shape[1:])),
    _save,
    _all_gather_gradient,
    ordered=True,
)
with_residual = define(
    f"reduce_with_residual(Tensor x, Tensor residual, str kind, {_CALL}) -> (Tensor, Tensor)",
    _compute_with_residual,
    _fake_with_residual,
    _save_with_residual,
    lambda ctx, grad, _: _gradient(gather=ctx.kind == "reduce_scatter")(ctx, grad),
    ordered=True,
)
_sum_own_rows = define(
    "all_gather_backward(Tensor grad, str? group, SymInt world_size) -> Tensor",
    _exact_reduce_scatter,
    _fake_own_rows,
    ordered=True,
)
transpose = define(
    "collective_backward(Tensor grad, SymInt[] shape, str? group, bool gather) -> Tensor",
    _exact_transpose,
    lambda grad, shape, *_: grad.new_empty(shape),
    ordered=True,
)

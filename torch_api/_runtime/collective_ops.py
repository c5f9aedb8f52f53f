"""The quantized collectives as ops, with the gradients of the exact ones."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import communicator, peer, recording
from torch_api._runtime.agreement import describe
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from xkern.formats import FORMATS
from xkern.parallel import collectives as shared
from xkern.parallel import feedback
from xkern.parallel.communicator import Route

_CALL = "str? group, SymInt world_size, str transport, str format, str op, str? backend, bool requires_grad"


class Call(NamedTuple):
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


def _connect(function: str, call: Call, x: Tensor, /, **arguments: Any) -> shared.Transport:
    comm = communicator.find(call.group)
    # "auto" keeps to the collective until the peer path has been timed on a real link.
    if call.transport == "peer" and isinstance(comm, communicator.GroupCommunicator):
        if reason := peer.obstacle(x, call.backend):
            raise ValueError(f"transport 'peer' cannot serve this call: {reason}")
        transport: shared.Transport = peer.PeerTransport(comm, x)
    else:
        transport = shared.Transport(recording.recorded(comm))
    if comm.size > 1:
        arguments.update(zip(call._fields[1:], call[1:], strict=True))
        transport.comm.agree(describe(function, arguments))
    return transport


def _compute_quantized(data: Tensor, scales: Tensor, dtype: str, *fields: Any) -> Tensor:
    transport = _connect("quant_reduce_scatter", call := Call(*fields), data, data=data, out_dtype=dtype)
    return shared.quant_reduce_scatter(TORCH, transport, data, scales, call.options, dtype)


def _fake_quantized(data: Tensor, _scales: Tensor, dtype: str, *fields: Any) -> Tensor:
    call = Call(*fields)
    shape = shared.quantized_result_shape(tuple(data.shape), FORMATS[call.format], call.world_size)
    return data.new_empty(shape, dtype=getattr(torch, dtype))


def _compute_reduce_scatter(x: Tensor, *fields: Any) -> Tensor:
    return shared.reduce_scatter(TORCH, _connect("reduce_scatter", call := Call(*fields), x, x=x), x, call.options)


def _compute_all_reduce(x: Tensor, *fields: Any) -> Tensor:
    return shared.all_reduce(TORCH, _connect("all_reduce", call := Call(*fields), x, x=x), x, call.options)


def _compute_all_gather(x: Tensor, *fields: Any) -> Tensor:
    return shared.all_gather(TORCH, _connect("all_gather", call := Call(*fields), x, x=x), x, call.options)


def _compute_with_residual(x: Tensor, residual: Tensor, kind: str, *fields: Any) -> tuple[Tensor, Tensor]:
    transport = _connect(f"{kind} with a residual", call := Call(*fields), x, x=x)
    return feedback.with_residual(TORCH, transport, kind, x, residual, call.options)


def _fake_with_residual(x: Tensor, residual: Tensor, kind: str, _group: Any, world_size: int, *_: Any) -> Any:
    shape = (x.shape[0] // world_size, *x.shape[1:]) if kind == "reduce_scatter" else x.shape
    return x.new_empty(shape), residual.new_empty(residual.shape)


def _save_with_residual(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape, ctx.kind, ctx.call = inputs[0].shape, inputs[2], Call(*inputs[3:])
    ctx.mark_non_differentiable(output[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    ctx.shape, ctx.call = inputs[0].shape, Call(*inputs[1:])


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
    _compute_reduce_scatter,
    _fake_own_rows,
    _save,
    _gradient(gather=True),
    ordered=True,
)
all_reduce = define(
    f"all_reduce(Tensor x, {_CALL}) -> Tensor",
    _compute_all_reduce,
    lambda x, *_: x.new_empty(x.shape),
    _save,
    _gradient(gather=False),
    ordered=True,
)
all_gather = define(
    f"all_gather(Tensor x, {_CALL}) -> Tensor",
    _compute_all_gather,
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

"""Quantized collectives for PyTorch."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api import _background, _ranks, _tape
from torch_api._framework import TORCH
from torch_api._library import define
from torch_api._peer import PeerTransport
from torch_api._replay import replayable
from torch_api.quantize import as_bytes
from xkern import validate
from xkern.backends import checks_enabled, choose
from xkern.formats import FORMATS
from xkern.ops import collectives as shared

TRANSPORTS = ("auto", "collective", "peer")
_CALL = "str? group, SymInt world_size, str transport, str format, str op, str? backend"


def quant_reduce_scatter(
    data: Tensor,
    scales: Tensor,
    format: str,
    *,
    group: _ranks.Group = None,
    op: str = "sum",
    out_dtype: torch.dtype = torch.bfloat16,
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Any:
    """This rank's rows [BS / N, H] of the sum over ranks of already quantized input. It has no gradient."""
    options, dtype = shared.Options(format, op, backend), TORCH.dtype_name(out_dtype)
    call = _begin(
        "quant_reduce_scatter", {"data": data, "scales": scales, "out_dtype": dtype}, group, transport, options
    )
    shared.check_quantized(TORCH, data, scales, options, dtype, call[1])
    return _finish(_quant_reduce_scatter, as_bytes(data, scales, format), (dtype, *call), async_op)


@replayable(collective=True)
def reduce_scatter(
    x: Tensor,
    format: str = "int8",
    *,
    group: _ranks.Group = None,
    op: str = "sum",
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Any:
    """This rank's slice, along axis 0, of the sum over ranks. Each element is quantized once."""
    options = shared.Options(format, op, backend)
    call = _begin("reduce_scatter", {"x": x}, group, transport, options)
    shared.check_floats(TORCH, x, options, call[1])
    return _finish(_reduce_scatter, (x,), call, async_op)


@replayable(collective=True)
def all_reduce(
    x: Tensor,
    format: str = "int8",
    *,
    group: _ranks.Group = None,
    op: str = "sum",
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Any:
    """The sum over ranks, with the same bits on each. The terms are quantized, and then the sum."""
    options = shared.Options(format, op, backend)
    call = _begin("all_reduce", {"x": x}, group, transport, options)
    shared.check_floats(TORCH, x, options, None)
    return _finish(_all_reduce, (x,), call, async_op)


def _begin(
    op: str, arguments: dict[str, Any], group: _ranks.Group, transport: str, options: shared.Options
) -> tuple[Any, ...]:
    name, size = _ranks.identify(group)
    if not torch.compiler.is_compiling():
        _ranks.check_agreement(name, op, lambda: arguments | options._asdict() | {"transport": transport})
    validate.one_of("transport", transport, TRANSPORTS)
    return name, size, transport, *options


def _finish(op: Any, tensors: tuple[Tensor, ...], call: tuple[Any, ...], async_op: bool) -> Any:
    validate.flag("async_op", async_op)
    return _background.start(lambda: op(*tensors, *call), tensors) if async_op else op(*tensors, *call)


def _connect(op: str, x: Tensor, call: tuple[Any, ...]) -> tuple[shared.Transport, shared.Options]:
    group, _, transport, *rest = call
    ranks, options = _ranks.find(group), shared.Options(*rest)
    if checks_enabled():
        _ranks.check_agreement(group, op, lambda: {"x": x, "transport": transport} | options._asdict())
    # "auto" keeps to the collective until the peer path has been timed on a real link.
    if transport != "peer" or not isinstance(ranks, _ranks.GroupRanks):
        return shared.Transport(_tape.recorded(ranks)), options
    if not x.is_cuda or choose(options.backend, TORCH.target(x)) != "triton":
        raise ValueError("transport 'peer' cannot serve this call: it needs GPU tensors and the Triton backend")
    return PeerTransport(ranks, x), options


def _compute_quantized(data: Tensor, scales: Tensor, dtype: str, *call: Any) -> Tensor:
    transport, options = _connect("quant_reduce_scatter", data, call)
    return shared.quant_reduce_scatter(TORCH, transport, data, scales, options, dtype)


def _fake_quantized(data: Tensor, _scales: Tensor, dtype: str, *call: Any) -> Tensor:
    shape = shared.quantized_result_shape(tuple(data.shape), FORMATS[call[3]], call[1])
    return data.new_empty(shape, dtype=getattr(torch, dtype))


def _compute_reduce_scatter(x: Tensor, *call: Any) -> Tensor:
    transport, options = _connect("reduce_scatter", x, call)
    return shared.reduce_scatter(TORCH, transport, x, options)


def _compute_all_reduce(x: Tensor, *call: Any) -> Tensor:
    transport, options = _connect("all_reduce", x, call)
    return shared.all_reduce(TORCH, transport, x, options)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    ctx.shape, ctx.group, ctx.world_size = inputs[0].shape, inputs[1], inputs[2]
    ctx.mean = inputs[5] == "mean"


def _exact_transpose(grad: Tensor, shape: list[int], group: str | None, gather: bool) -> Tensor:
    """An all-gather for the reduce-scatter, an all-reduce for the all-reduce. Neither is quantized."""
    ranks = _ranks.find(group)
    total = grad.clone(memory_format=torch.contiguous_format)
    if gather:
        return ranks.all_gather(total.view(1, total.numel())).view(shape)
    if isinstance(ranks, _ranks.GroupRanks):
        dist.all_reduce(total, group=ranks.group)
    return total


def _gradient(gather: bool) -> Any:
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _transpose(grad / ctx.world_size if ctx.mean else grad, ctx.shape, ctx.group, gather), *[None] * 6

    return backward


_quant_reduce_scatter = define(
    f"quant_reduce_scatter(Tensor data, Tensor scales, str dtype, {_CALL}) -> Tensor",
    _compute_quantized,
    _fake_quantized,
)
_reduce_scatter = define(
    f"reduce_scatter(Tensor x, {_CALL}) -> Tensor",
    _compute_reduce_scatter,
    lambda x, _group, world_size, *_: x.new_empty((x.shape[0] // world_size, *x.shape[1:])),
    _save,
    _gradient(gather=True),
)
_all_reduce = define(
    f"all_reduce(Tensor x, {_CALL}) -> Tensor",
    _compute_all_reduce,
    lambda x, *_: x.new_empty(x.shape),
    _save,
    _gradient(gather=False),
)
_transpose = define(
    "collective_backward(Tensor grad, SymInt[] shape, str? group, bool gather) -> Tensor",
    _exact_transpose,
    lambda grad, shape, *_: grad.new_empty(shape),
)

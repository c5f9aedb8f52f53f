"""Quantized collectives for PyTorch."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import background, communicator
from torch_api._runtime import collective_ops as ops
from torch_api._runtime.background import Pending
from torch_api._runtime.binding import bound
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import needs_grad
from torch_api._runtime.scalars import plain_scalars
from torch_api.quantize import as_bytes
from xkern import docstrings, validate
from xkern.launch.plan import Bound
from xkern.parallel import collectives as shared

TRANSPORTS = ("auto", "collective", "peer")


def _bind(
    kind: str, x: Tensor, format: str, group: Any, transport: str, backend: Any, op: str = "sum", **others: Any
) -> Bound | None:
    if others["async_op"] is not False or others.get("residual") is not None:
        return None
    call = ops.CollectiveCall(*communicator.identify(group), transport, format, op, backend)
    shared.check(TORCH, kind, x, None, call.options, call.world_size)
    validate.one_of("transport", transport, TRANSPORTS)
    return ops.bind(kind, x, call)


@docstrings.quant_reduce_scatter
@communicator.refusing_together
@plain_scalars
def quant_reduce_scatter(
    data: Tensor,
    scales: Tensor,
    format: str,
    *,
    group: communicator.Group = None,
    op: str = "sum",
    out_dtype: torch.dtype = torch.bfloat16,
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Tensor | Pending[Any]:
    """This rank's rows [BS / N, H] of the sum over ranks of already quantized input. It has no gradient."""
    call, dtype = (
        ops.CollectiveCall(*communicator.identify(group), transport, format, op, backend),
        TORCH.dtype_name(out_dtype),
    )
    shared.check_quantized(TORCH, data, scales, call.options, dtype, call.world_size)
    return _run(ops.quant_reduce_scatter, as_bytes(data, scales, format), (dtype,), call, async_op)


@docstrings.collective
@communicator.refusing_together
@bound(functools.partial(_bind, "reduce_scatter"), ["x"])
@plain_scalars
def reduce_scatter(
    x: Tensor,
    format: str = "int8",
    *,
    group: communicator.Group = None,
    op: str = "sum",
    residual: Tensor | None = None,
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor] | Pending[Any]:
    """This rank's slice of the sum over ranks, along axis 0, which the ranks divide. Each element is quantized once."""
    call = ops.CollectiveCall(*communicator.identify(group), transport, format, op, backend)
    return _reduce("reduce_scatter", x, residual, call, async_op)


@docstrings.collective
@communicator.refusing_together
@bound(functools.partial(_bind, "all_reduce"), ["x"])
@plain_scalars
def all_reduce(
    x: Tensor,
    format: str = "int8",
    *,
    group: communicator.Group = None,
    op: str = "sum",
    residual: Tensor | None = None,
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor] | Pending[Any]:
    """The sum over ranks, with the same bits on each. The terms are quantized, and then the sum."""
    call = ops.CollectiveCall(*communicator.identify(group), transport, format, op, backend)
    return _reduce("all_reduce", x, residual, call, async_op)


@docstrings.collective
@communicator.refusing_together
@bound(functools.partial(_bind, "all_gather"), ["x"])
@plain_scalars
def all_gather(
    x: Tensor,
    format: str = "int8",
    *,
    group: communicator.Group = None,
    async_op: bool = False,
    transport: str = "auto",
    backend: str | None = None,
) -> Tensor | Pending[Any]:
    """All ranks' quantized `x` along axis 0, with the same bits on each."""
    call = ops.CollectiveCall(*communicator.identify(group), transport, format, "sum", backend)
    shared.check(TORCH, "all_gather", x, None, call.options, call.world_size)
    return _run(ops.all_gather, (x,), (), call, async_op)


def _reduce(kind: str, x: Tensor, residual: Tensor | None, call: ops.CollectiveCall, async_op: bool) -> Any:
    shared.check(TORCH, kind, x, residual, call.options, call.world_size)
    if residual is None:
        return _run(ops.reduce_scatter if kind == "reduce_scatter" else ops.all_reduce, (x,), (), call, async_op)
    return _run(ops.with_residual, (x, residual.detach()), (kind,), call, async_op)


def _run(op: Any, tensors: tuple[Tensor, ...], extra: tuple[str, ...], call: ops.CollectiveCall, async_op: bool) -> Any:
    validate.one_of("transport", call.transport, TRANSPORTS)
    validate.flag("async_op", async_op)
    arguments = *tensors, *extra, *call[:-1], needs_grad(*tensors)
    return background.start(lambda: op(*arguments), tensors) if async_op else op(*arguments)

"""Quantized gradient reduction for FSDP2 and DDP."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import background, compat
from torch_api._runtime.framework import TORCH
from torch_api._runtime.scalars import plain_scalars
from torch_api.collectives import all_reduce, reduce_scatter
from torch_api.hooks.feedback import DdpFeedback, ErrorFeedback, FsdpFeedback
from xkern import docstrings, formats, validate
from xkern.parallel.collectives import Options


@docstrings.model_hook
@plain_scalars
def enable_quantized_fsdp(
    model: torch.nn.Module, format: str = "int8", *, error_feedback: bool = False
) -> ErrorFeedback | None:
    """Quantizes the gradient reduce-scatter of each `fully_shard` module in `model`."""
    from torch.distributed.fsdp import FSDPModule

    _check(model, format, error_feedback)
    sharded = {name: module for name, module in model.named_modules() if isinstance(module, FSDPModule)}
    if not sharded:
        raise ValueError("model has no FSDP2 module; call fully_shard on it first")
    state = FsdpFeedback(sharded) if error_feedback else None
    for name, module in sharded.items():
        communication: Any = _ReduceScatter(name, format, state)
        module.set_custom_reduce_scatter(communication)
    return state


@docstrings.model_hook
@plain_scalars
def enable_quantized_ddp(
    model: torch.nn.Module, format: str = "int8", *, error_feedback: bool = False
) -> ErrorFeedback | None:
    """Quantizes the gradient all-reduce of a `DistributedDataParallel` model."""
    _check(model, format, error_feedback)
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise validate.wrong_type("model", model, "a DistributedDataParallel")
    state = DdpFeedback(model.module) if error_feedback else None

    def hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        flat = bucket.buffer()

        def average() -> Tensor:
            if flat.is_sparse:
                return _exact_sparse_mean(flat, group)
            if state is None:
                return flat.copy_(cast(Tensor, all_reduce(flat, format, group=group, op="mean")))
            return flat.copy_(state.all_reduce(bucket, group, Options(format, "mean", None)))

        return background.start_future(average, flat)

    model.register_comm_hook(model.process_group, hook)
    if state is not None:
        model.register_forward_pre_hook(state.before_forward)
    return state


def _exact_sparse_mean(grad: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Gathers each rank's rows, since NCCL has no sparse all-reduce."""
    grad = grad.coalesce()

    def gathered(x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x, group)
        return parts

    counts = torch.cat(gathered(torch.tensor([len(grad.values())], device=grad.device))).tolist()

    def joined(rows: Tensor) -> Tensor:
        padded = TORCH.pad(rows, 0, 0, max(counts) - len(rows)).contiguous()
        return torch.cat([x[:count] for x, count in zip(gathered(padded), counts, strict=True)])

    indices, values = joined(grad.indices().T).T, joined(grad.values()) / group.size()
    return torch.sparse_coo_tensor(indices, values, grad.shape, check_invariants=False).coalesce()


def _check(model: torch.nn.Module, format: str, error_feedback: bool) -> None:
    formats.lookup(format)
    validate.flag("error_feedback", error_feedback)
    if not isinstance(model, torch.nn.Module):
        raise validate.wrong_type("model", model, "a torch.nn.Module")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            validate.array(TORCH, f"parameter {name}", parameter, validate.FLOATS)


class _ReduceScatter:
    """FSDP2's interface. It calls this on a stream of its own, and reads `output_tensor`."""

    def __init__(self, name: str, format: str, state: FsdpFeedback | None) -> None:
        self.name, self.format, self.state = name, format, state

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        validate.one_of("async_op", async_op, (False,))
        if op == dist.ReduceOp.PREMUL_SUM:
            input_tensor = input_tensor * compat.premultiplier(op)
        elif op != dist.ReduceOp.SUM and op != dist.ReduceOp.AVG:
            raise validate.invalid("op", op, "SUM, AVG or PREMUL_SUM")
        reduction = "mean" if op == dist.ReduceOp.AVG else "sum"
        if self.state is None:
            result = reduce_scatter(input_tensor, self.format, group=group, op=reduction)
        else:
            result = self.state.reduce_scatter(self.name, input_tensor, group, Options(self.format, reduction, None))
        output_tensor.copy_(cast(Tensor, result))

"""Splits a tensor that every rank holds along the sequence, and joins the shards again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime.agreement import describe
from torch_api._runtime.communicator import Group, find, identify
from torch_api._runtime.library import define, needs_grad
from torch_api.attention import from_ring_order, to_ring_order
from torch_api.collectives import transpose

_ROUNDING = 2.0**-6  # ranks may have run an encoder each, with different kernels


def shard(x: Tensor, group: Group, layout: str = "contiguous", axis: int = 1, pad_value: int = 0) -> Tensor:
    _, size = identify(group)
    if size == 1:
        return x
    ordered = to_ring_order(x, size, layout, axis=axis, pad_value=pad_value)
    return ordered.tensor_split(size, axis)[dist.get_rank(group)].contiguous()


def gather(x: Tensor, group: Group, layout: str = "contiguous", seq_len: int | None = None) -> Tensor:
    """All ranks' shards along axis 1, in natural order."""
    name, size = identify(group)
    if size == 1:
        return x
    shards = _stack(x, name, size, needs_grad(x))
    return from_ring_order(torch.cat(shards.unbind(), 1), size, layout, seq_len=seq_len)


def check_same(x: Tensor, name: str, group: Group) -> None:
    """Raises on every rank unless all hold this tensor, up to rounding. It makes the host wait."""
    if (group_name := identify(group)[0]) is not None:
        _check_same(x.detach(), name, group_name)


def _compare(x: Tensor, name: str, group: str) -> None:
    comm = find(group)
    comm.agree(describe(f"a comparison of {name}", {name: x}))
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return
    # A weighted sum of the rows keeps distances, and shows rows that have changed places.
    rows = x.flatten(0, -2)
    weights = torch.arange(len(rows), device=x.device).mul(2654435761).remainder(1021) / 1021 - 0.5
    with torch.autocast(x.device.type, enabled=False):
        sketches = comm.all_gather((weights.mul(len(rows) ** -0.5).to(x.dtype) @ rows)[None].float())
    distances = (sketches - sketches[0]).norm(dim=1) / sketches[0].norm()
    if (far := (distances > _ROUNDING).tolist()).count(True):
        raise ValueError(
            f"ranks 0 and {far.index(True)} have different {name}; all need the same inputs and weights, so one seed"
        )


def _compute(x: Tensor, group: str, world_size: int, requires_grad: bool) -> Tensor:
    comm = find(group)
    comm.agree(describe("a gather of the shards", {"the shard": x, "requires_grad": requires_grad}))
    return comm.all_gather(x.contiguous().view(1, x.numel())).view(world_size, *x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    ctx.group = inputs[1]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return transpose(grad, grad.shape, ctx.group, False)[find(ctx.group).rank], None, None, None


_check_same = define("check_same(Tensor x, str name, str group) -> ()", _compare, lambda *_: None, ordered=True)
_stack = define(
    "stack_shards(Tensor x, str group, SymInt world_size, bool requires_grad) -> Tensor",
    _compute,
    lambda x, _group, world_size, _requires_grad: x.new_empty((world_size, *x.shape)),
    _save,
    _gradients,
    ordered=True,
)

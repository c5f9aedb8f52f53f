"""Splits a tensor that every rank holds along the sequence, and joins the shards again."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._ranks import Group, identify
from torch_api.attention import from_ring_order, to_ring_order


def shard(x: Tensor, group: Group, layout: str = "contiguous", axis: int = 1, pad_value: int = 0) -> Tensor:
    _, size = identify(group)
    if size == 1:
        return x
    ordered = to_ring_order(x, size, layout, axis=axis, pad_value=pad_value)
    return ordered.tensor_split(size, axis)[dist.get_rank(group)].contiguous()


def gather(x: Tensor, group: Group, layout: str = "contiguous", seq_len: int | None = None) -> Tensor:
    """All ranks' shards along axis 1, in natural order."""
    _, size = identify(group)
    return x if size == 1 else from_ring_order(_Gather.apply(x, group), size, layout, seq_len=seq_len)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group, x = group, x.contiguous()
        shards = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
        dist.all_gather(shards, x, group=group)
        return torch.cat(shards, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.group)
        return shard(total, ctx.group), None

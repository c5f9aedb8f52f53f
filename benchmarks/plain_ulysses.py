"""Ulysses as PyTorch programs usually write it: a transpose and `all_to_all_single` around a vendor's attention."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, x: torch.Tensor) -> torch.Tensor:
        dist.all_to_all_single(received := torch.empty_like(x), x)
        return received

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _AllToAll.forward(ctx, grad.contiguous())


def plain_ulysses(attend: Callable[..., torch.Tensor], ranks: int, *qkv: torch.Tensor) -> torch.Tensor:
    """For contiguous shards of one sequence, and head counts that `ranks` divides."""
    by_rank = (x.squeeze(0).unflatten(1, (ranks, -1)).transpose(0, 1).contiguous() for x in qkv)
    out = attend(*(_AllToAll.apply(x).flatten(0, 1).unsqueeze(0) for x in by_rank))
    received = _AllToAll.apply(out.squeeze(0).unflatten(0, (ranks, -1)).contiguous())
    return received.transpose(0, 1).flatten(1, 2).unsqueeze(0)

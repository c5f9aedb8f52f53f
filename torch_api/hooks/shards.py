"""Splits a tensor that every rank holds along the sequence, and joins the shards again."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime.agreement import describe
from torch_api._runtime.collective_ops import transpose
from torch_api._runtime.communicator import Group, find, identify
from torch_api._runtime.library import define, needs_grad
from torch_api.attention import from_ring_order, parallel_attention, to_ring_order
from xkern.launch.plan import cdiv
from xkern.parallel.layouts import chunks_per_rank


@dataclass(frozen=True)
class Split:
    """Which ranks share a sequence, which tokens each holds, and how attention crosses between them."""

    group: Group
    layout: str = "contiguous"
    strategy: str = "auto"
    ulysses_size: int | None = None
    wire: str | None = None

    def __deepcopy__(self, _memo: Any) -> "Split":
        return self  # a copy of a model runs on the same ranks

    @property
    def size(self) -> int:
        return identify(self.group)[1]

    @property
    def rank(self) -> int:
        return dist.get_rank(self.group) if self.size > 1 else 0

    def shard_length(self, length: int) -> int:
        chunks = chunks_per_rank(self.layout) if self.size > 1 else 1
        return cdiv(length, self.size * chunks) * chunks

    def indices(self, length: int, device: torch.device, pad_value: int = 0) -> Tensor:
        """The tokens of this rank's shard."""
        return self.shard(torch.arange(length, device=device), 0, pad_value)

    def shard(self, x: Tensor, axis: int = 1, pad_value: float = 0) -> Tensor:
        return shard(x, self.group, self.layout, axis, pad_value)

    def gather(self, x: Tensor, axis: int = 1, seq_len: int | None = None) -> Tensor:
        return gather(x, self.group, self.layout, seq_len, axis)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        options = {"strategy": self.strategy, "ulysses_size": self.ulysses_size, "wire": self.wire, **options}
        return parallel_attention(q, k, v, group=self.group, layout=self.layout, **options)


def shard(x: Tensor, group: Group, layout: str = "contiguous", axis: int = 1, pad_value: float = 0) -> Tensor:
    _, size = identify(group)
    ordered = to_ring_order(x, size, layout if size > 1 else "contiguous", axis=axis, pad_value=pad_value)
    if size == 1:
        return ordered
    # A copy, since a view would keep the whole tensor alive.
    return ordered.tensor_split(size, axis)[dist.get_rank(group)].clone(memory_format=torch.contiguous_format)


def gather(x: Tensor, group: Group, layout: str = "contiguous", seq_len: int | None = None, axis: int = 1) -> Tensor:
    """All ranks' shards, in natural order. The gradient of a shard is the sum of the ranks' gradients."""
    _, size = identify(group)
    if size == 1:
        return from_ring_order(x, 1, "contiguous", axis=axis, seq_len=seq_len)
    return from_ring_order(torch.cat(stack(x, group).unbind(), axis), size, layout, axis=axis, seq_len=seq_len)


def stack(x: Tensor, group: Group) -> Tensor:
    """Every rank's `x`, along a new first axis."""
    name, size = identify(group)
    return x[None] if size == 1 else _stack(x, name, size, needs_grad(x))


def _compute(x: Tensor, group: str, world_size: int, requires_grad: bool) -> Tensor:
    comm = find(group)
    comm.agree(describe("a gather of the shards", {"the shard": x, "requires_grad": requires_grad}))
    return comm.all_gather(x.contiguous().view(1, x.numel())).view(world_size, *x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    ctx.group = inputs[1]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return transpose(grad, grad.shape, ctx.group, False)[find(ctx.group).rank], None, None, None


_stack = define(
    "stack_shards(Tensor x, str group, SymInt world_size, bool requires_grad) -> Tensor",
    _compute,
    lambda x, _group, world_size, _requires_grad: x.new_empty((world_size, *x.shape)),
    _save,
    _gradients,
    ordered=True,
)

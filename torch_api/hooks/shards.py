"""Splits a tensor that every rank holds along the sequence, and joins the shards again."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime.agreement import describe
from torch_api._runtime.collective_ops import transpose
from torch_api._runtime.communicator import Group, find, identify
from torch_api._runtime.library import define, needs_grad
from torch_api.attention import from_ring_order, parallel_attention, run, to_ring_order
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

    @property
    def _order(self) -> str:
        return self.layout if self.size > 1 else "contiguous"

    def shard_length(self, length: int) -> int:
        chunks = chunks_per_rank(self._order)
        return cdiv(length, self.size * chunks) * chunks

    def shard(self, x: Tensor, axis: int = 1, pad_value: float = 0) -> Tensor:
        ordered = to_ring_order(x, self.size, self._order, axis=axis, pad_value=pad_value)
        if self.size == 1:
            return ordered
        # A copy, since a view would keep the whole tensor alive.
        return ordered.tensor_split(self.size, axis)[self.rank].clone(memory_format=torch.contiguous_format)

    def gather(self, x: Tensor, axis: int = 1, seq_len: int | None = None) -> Tensor:
        """All ranks' shards, in natural order. The gradient of a shard is the sum of the ranks' gradients."""
        joined = x if self.size == 1 else torch.cat(stack(x, self.group).unbind(), axis)
        return from_ring_order(joined, self.size, self._order, axis=axis, seq_len=seq_len)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return parallel_attention(q, k, v, group=self.group, layout=self.layout, **self._settings() | options)

    def resume_attention(self, known: tuple[Tensor, Tensor], q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """`attention` again, for its gradient, where its output and LSE are `known`."""
        given = inspect.signature(parallel_attention).bind(q, k, v, layout=self.layout, **self._settings() | options)
        given.apply_defaults()
        return run({name: x for name, x in given.arguments.items() if name != "group"}, *identify(self.group), known)

    def _settings(self) -> dict[str, Any]:
        return {"strategy": self.strategy, "ulysses_size": self.ulysses_size, "wire": self.wire}

    def replicas(self) -> list[list[int]]:
        """The ranks of each group of the world, in order. Every rank of the world calls this."""
        if not dist.is_initialized():
            return [[0]]
        found: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(found, tuple(sorted(dist.get_process_group_ranks(self.group or dist.group.WORLD))))
        groups = sorted(map(list, set(found)))
        if len(groups) * self.size != len(found):
            raise ValueError(f"the groups are {groups}; they must divide the {len(found)} ranks evenly")
        return groups


def own_replica(groups: list[list[int]]) -> int:
    """The index of this rank's group."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    return next(n for n, members in enumerate(groups) if rank in members)


def stack(x: Tensor, group: Group) -> Tensor:
    """Every rank's `x`, along a new first axis."""
    name, size = identify(group)
    return x[None] if size == 1 else _stack(x, name, size, needs_grad(x))


def total(x: Tensor, group: Group) -> Tensor:
    """The sum of the ranks' `x`. Its gradient is the sum of the ranks' gradients."""
    name, size = identify(group)
    return x if size == 1 else _total(x, name, needs_grad(x))


class MeanGradient(torch.autograd.Function):
    """For a tensor that all ranks hold, and whose gradient no DDP or FSDP would average."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str, size: int) -> Tensor:
        ctx.group, ctx.size = group, size
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return transpose(grad / ctx.size, grad.shape, ctx.group, False), None, None


def _sum(x: Tensor, group: str, requires_grad: bool) -> Tensor:
    comm: Any = find(group)
    comm.agree(describe("a sum over the shards", {"the term": x, "requires_grad": requires_grad}))
    dist.all_reduce(result := x.clone(memory_format=torch.contiguous_format), group=comm.group)
    return result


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
_total = define(
    "sum_shards(Tensor x, str group, bool requires_grad) -> Tensor",
    _sum,
    lambda x, *_: x.new_empty(x.shape),
    _save,
    lambda ctx, grad: (transpose(grad, grad.shape, ctx.group, False), None, None),
    ordered=True,
)

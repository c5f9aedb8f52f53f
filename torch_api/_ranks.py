"""A `torch.distributed` group as the ring and the collectives use it."""

import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xkern.backends import checks_enabled
from xkern.ring.ranks import ALONE, Arrival, Ranks

Group = Any  # a ProcessGroup, or None for the world

_DESCRIPTION_BYTES = 2048
_agreed: "weakref.WeakKeyDictionary[Any, set[str]]" = weakref.WeakKeyDictionary()


def identify(group: Group) -> tuple[str | None, int]:
    """The name by which an op finds the group, and its size. A lone process has no name."""
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return None, 1
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a process group that this rank belongs to")
    size = dist.get_world_size(group)
    return (group.group_name if size > 1 else None), size


def find(name: Any) -> Ranks:
    return ALONE if name is None else GroupRanks(dist.distributed_c10d._resolve_process_group(name))


class GroupRanks(Ranks):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.size, self.rank = group, group.size(), group.rank()

    def shift(self, arrays: Sequence[Tensor], hops: int) -> Arrival:
        if arrays[0].is_cuda and dist.get_backend(self.group) == "gloo":
            raise ValueError("group uses gloo, which cannot send GPU tensors; it must use nccl")
        sent = [x.contiguous() for x in arrays]
        received = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in sent]
        transfers = [
            dist.P2POp(operation, x, group=self.group, tag=tag, group_peer=peer % self.size)
            for operation, tensors, peer in (
                (dist.isend, sent, self.rank + hops),
                (dist.irecv, received, self.rank - hops),
            )
            for tag, x in enumerate(tensors)
        ]
        requests = dist.batch_isend_irecv(transfers)

        def arrival(_: Any) -> list[Tensor]:
            while requests:
                requests.pop(0).wait()
            sent.clear()
            return received

        if arrays[0].is_cuda and _nccl_has_no_watchdog():
            # Only a wait can notice a dead peer then. Loading a kernel before it would hang behind the transfer.
            arrival(None)
        return arrival

    def all_to_all(self, pieces: Tensor) -> Tensor:
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=self.group)
        return received

    def all_gather(self, piece: Tensor) -> Tensor:
        gathered = piece.new_empty((self.size, piece.shape[1]))
        dist.all_gather(list(gathered), piece[0], group=self.group)
        return gathered


def _nccl_has_no_watchdog() -> bool:
    setting = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
    return setting.lower() in ("1", "y", "yes", "t", "true")


def agreed(group: Group, op: str) -> Ranks | None:
    """The group's ranks, or None if `check_agreement` has work to do."""
    name, _ = identify(group)
    ranks = find(name)
    return ranks if name is None or _has_agreed(ranks, op) else None


def _has_agreed(ranks: Any, op: str) -> bool:
    return op in _agreed.get(ranks.group, ()) and not checks_enabled()


def check_agreement(name: str | None, op: str, describe: Callable[[], Mapping[str, Any]]) -> None:
    """Raises one error on every rank if the ranks' arguments differ.

    It makes the host wait, so it runs on a group's first call of `op`, or always under XKERN_CHECK=1.
    """
    if name is None:
        return
    ranks: Any = find(name)
    if _has_agreed(ranks, op):
        return
    arguments = describe()
    device = next((x.device for x in arguments.values() if isinstance(x, Tensor)), torch.device("cpu"))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    if dist.get_backend(ranks.group) == "nccl" and device.type != "cuda":
        device = torch.device("cuda")
    text = json.dumps({"the function": op} | {key: _describe(value) for key, value in arguments.items()})
    message = torch.tensor([list(text.ljust(_DESCRIPTION_BYTES).encode())], dtype=torch.uint8, device=device)
    views = [json.loads(bytes(row)) for row in ranks.all_gather(message).tolist()]
    for rank, view in enumerate(views):
        for key, value in views[0].items():
            if view.get(key) != value:
                raise ValueError(f"ranks disagree on {key}: rank 0 has {value}, rank {rank} has {view.get(key)}")
    _agreed.setdefault(ranks.group, set()).add(op)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"shape {tuple(value.shape)}, {value.dtype} on {value.device.type}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value[:4]))})"
    return repr(value)[:60]

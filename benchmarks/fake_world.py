"""One rank of PyTorch's fake group, for whole models. What it sends comes back to it through a real group of one.

So allocations, kernels and the host's work are real, and only the time on a link is missing.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the backend)

from torch_api._runtime.communicator import GroupCommunicator
from xkern.check.processes import keep_to_loopback
from xkern.parallel.communicator import Communicator, PendingTransfer, Route


@contextlib.contextmanager
def among(ranks: int, device: str = "cuda") -> Iterator[dist.ProcessGroup]:
    """It gives the real group."""
    keep_to_loopback(0)
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=ranks)
    alone = GroupCommunicator(real := dist.new_group([0], backend="nccl" if device == "cuda" else "gloo"))
    start, send = GroupCommunicator.start, GroupCommunicator.shift

    def to_itself(_comm: Any, route: Route, arrays: Sequence[torch.Tensor]) -> PendingTransfer:
        if route.kind != "all_to_all":
            raise NotImplementedError(f"a rank cannot stand in for the others in {route.kind}")
        transfer = start(alone, route, arrays)
        return lambda work: [_from_others(x) for x in transfer(work)]

    def shift(_comm: Any, arrays: Sequence[torch.Tensor], _hops: int) -> PendingTransfer:
        rows = [x[None] for x in arrays]  # gloo's ranks cannot send to themselves
        transfer = send(alone, rows, 0) if device == "cuda" else start(alone, Route("all_to_all", 1, True), rows)
        return lambda work: [_from_others(x, 1)[0] for x in transfer(work)]

    def all_gather(comm: Any, piece: torch.Tensor) -> torch.Tensor:
        return alone.all_to_all(piece.repeat(comm.size, 1))

    inherited = {name: getattr(Communicator, name) for name in ("start_both", "shift_both", "pack")}
    try:
        with mock.patch.multiple(GroupCommunicator, start=to_itself, shift=shift, all_gather=all_gather, **inherited):
            yield real
    finally:
        dist.destroy_process_group()


def _from_others(x: torch.Tensor, first: int = 0) -> torch.Tensor:
    """Other ranks hold other documents. Row n comes from the rank `first + n`."""
    if x.dtype != torch.int32:
        return x
    senders = torch.arange(first, first + len(x), device=x.device, dtype=x.dtype)
    return x.add_(senders.view(-1, *[1] * (x.ndim - 1)) * 2**14)

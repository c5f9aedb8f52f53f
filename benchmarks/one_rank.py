"""One rank of a group whose other ranks are buffers on the same device. The real driver runs; nothing travels."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from xkern.parallel.communicator import ALONE, Communicator, PendingTransfer, Route


class EchoCommunicator(Communicator):
    """Allocates receive buffers as a real group does, for measuring memory."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def shift(self, arrays: Sequence[Any], _hops: int) -> PendingTransfer:
        return _echo(list(arrays), [x.clone() for x in arrays])

    def start(self, route: Route, arrays: Sequence[Any]) -> PendingTransfer:
        rows = 1 if route.kind == "reduce_scatter" else route.ranks
        return _echo(list(arrays), [x[:1].repeat(rows, 1, 1, 1) for x in arrays])


def _echo(sent: list[Any], received: list[Any]) -> PendingTransfer:
    return lambda _: sent.clear() or received


@contextlib.contextmanager
def as_torch_groups() -> Iterator[None]:
    """Lets a `Communicator` pass as `group=`."""
    known: dict[str, Communicator] = {}

    def identify(group: Communicator | None) -> tuple[str | None, int]:
        if group is None:
            return None, 1
        known[str(group.rank)] = group
        return str(group.rank), group.size

    def find(name: str | None) -> Communicator:
        return ALONE if name is None else known[name]

    with mock.patch.multiple("torch_api._runtime.communicator", identify=identify, find=find):
        yield

"""One rank of a group whose other ranks are buffers on the same device. The real driver runs; nothing travels."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from xkern.parallel.communicator import Communicator, PendingTransfer, Route


class LocalCommunicator(Communicator):
    def __init__(self, rank: int, keys: Sequence[Sequence[Any]], zero_sums: Sequence[Any] = ()) -> None:
        """`keys[n]` is K and V of each chunk of the rank n before. `zero_sums` arrives as the others' dK and dV."""
        self.rank, self.size, self.keys, self.zero_sums = rank, len(keys), keys, zero_sums
        self.sent_sums: list[Sequence[Any]] | None = None  # a list here collects this rank's dK and dV

    def shift(self, arrays: Sequence[Any], hops: int) -> PendingTransfer:
        if "float32" in str(arrays[0].dtype):
            if self.sent_sums is not None:
                self.sent_sums.append(arrays)
            return lambda _: list(self.zero_sums or arrays)
        shift = next((n for n, held in enumerate(self.keys) if held[0] is arrays[0]), 0)
        return lambda _: list(self.keys[shift + hops])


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
    """Lets the classes above pass as `group=`."""
    known: dict[str, Communicator] = {}

    def identify(group: Communicator | None) -> tuple[str | None, int]:
        if group is None:
            return None, 1
        known[str(group.rank)] = group
        return str(group.rank), group.size

    def find(name: str | None) -> Communicator:
        return Communicator() if name is None else known[name]

    with mock.patch.multiple("torch_api._runtime.communicator", identify=identify, find=find):
        yield

"""Moves arrays between the ranks of a group."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from xkern.attention.block import Band
from xkern.framework import Array

T = TypeVar("T")
# Returns the received arrays. Its argument is the work that was meant to hide the transfer.
PendingTransfer = Callable[[Any], list[Array]]
Shift = tuple[Sequence[Array], int]  # the arguments of `shift`
Unpack = Callable[[list[Array]], list[Array]]


class Branch(NamedTuple):
    """A block that each rank computes under a band of its own, or skips."""

    bands: Sequence[Band | None]  # one for each rank; None where it has no work
    operands: tuple[Any, ...]
    idle: Callable[[], Any]


class Route(NamedTuple):
    """A collective over axis 0, which has a row for each rank, or one row that is gathered or that the sum leaves."""

    kind: Literal["all_to_all", "all_gather", "reduce_scatter"]
    ranks: int  # an all-to-all may stay within each run of this many adjacent ranks
    overlapped: bool  # whether other work runs before its result is wanted


Collective = tuple[Route, Sequence[Array]]  # the arguments of `start`


class Communicator:
    """A group of one. The front-ends subclass it for real groups."""

    size: int = 1
    rank: int | Array = 0
    has_loops = False  # whether a compiler sees the steps, so that a loop makes its program smaller

    def agree(self, call: Any, same: Any = None) -> None:
        """Raises unless every rank makes this call, with the `same` arrays. Ranks of one program check nothing."""

    def pack(self, arrays: Sequence[Array]) -> tuple[list[Array], Unpack]:
        """The arrays in a form that `shift` sends without a copy, and the way back."""
        return list(arrays), list

    def shift(self, arrays: Sequence[Array], hops: int) -> PendingTransfer:
        """Starts sending `arrays` to the rank `hops` further on."""
        raise ValueError(f"a single rank cannot send {len(arrays)} arrays over {hops} hops")

    def shift_both(self, first: Shift, second: Shift) -> tuple[PendingTransfer, PendingTransfer]:
        """Two shifts that hide behind the same work. The caller waits for the first one first."""
        return self.shift(*first), self.shift(*second)

    def start(self, route: Route, arrays: Sequence[Array]) -> PendingTransfer:  # noqa: ARG002
        return lambda _: list(arrays)

    def start_both(self, first: Collective, second: Collective) -> tuple[PendingTransfer, PendingTransfer]:
        """Two collectives that hide behind the same work."""
        return self.start(*first), self.start(*second)

    def together(self, arrays: T) -> T:
        """The same arrays, of which a compiler lets none be used before all are ready."""
        return arrays

    def all_to_all(self, pieces: Array) -> Array:
        """Row r goes to rank r, and row r of the result comes from it."""
        return pieces

    def all_gather(self, piece: Array) -> Array:
        """Every rank's one row, in rank order."""
        return piece

    def loop(self, count: int, turn: Callable[["Communicator", T], T], state: T, unroll: int) -> T:
        """Inside it, `mine` and `run_mine` take an entry for each turn and rank."""
        raise NotImplementedError

    def mine(self, values: Sequence[int]) -> int | Array:
        return values[self.rank]

    def run_mine(self, branches: Sequence[Branch], work: Callable[..., Any]) -> list[Any]:
        """For each branch, `work(band, *operands)` on this rank's band, or None if that is None.

        No rank has a band in two branches, and their operands have the same shapes. Where the rank is a
        traced value, all ranks must return alike, so a branch gives `idle()` in place of None.
        """
        return [
            None if (band := branch.bands[self.rank]) is None else work(band, *branch.operands) for branch in branches
        ]


ALONE = Communicator()


def across(comm: Communicator, run: int) -> Communicator:
    """The ranks that have this rank's place in each `run` of adjacent ranks."""
    return ALONE if run == comm.size else _Across(comm, run)


class _Across(Communicator):
    def __init__(self, comm: Communicator, run: int) -> None:
        self.comm, self.run, self.size, self.rank = comm, run, comm.size // run, comm.rank // run
        self.has_loops = comm.has_loops

    def loop(self, count: int, turn: Callable[[Communicator, T], T], state: T, unroll: int) -> T:
        return self.comm.loop(count, lambda comm, state: turn(_Across(comm, self.run), state), state, unroll)

    def pack(self, arrays: Sequence[Array]) -> tuple[list[Array], Unpack]:
        return self.comm.pack(arrays)

    def shift(self, arrays: Sequence[Array], hops: int) -> PendingTransfer:
        return self.comm.shift(arrays, hops * self.run)

    def shift_both(self, first: Shift, second: Shift) -> tuple[PendingTransfer, PendingTransfer]:
        return self.comm.shift_both((first[0], first[1] * self.run), (second[0], second[1] * self.run))

    def mine(self, values: Sequence[int]) -> int | Array:
        return self.comm.mine(self._for_each_rank(values))

    def run_mine(self, branches: Sequence[Branch], work: Callable[..., Any]) -> list[Any]:
        return self.comm.run_mine([x._replace(bands=self._for_each_rank(x.bands)) for x in branches], work)

    def _for_each_rank(self, values: Sequence[T]) -> list[T]:
        return [x for x in values for _ in range(self.run)]

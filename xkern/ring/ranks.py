"""What the ring and the collectives ask of a group of ranks."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from xkern.framework import Array

# Returns the received arrays. Its argument is the work that was meant to hide the transfer.
Arrival = Callable[[Any], list[Array]]


class Job(NamedTuple):
    choices: Sequence[Hashable | None]  # one for each rank
    operands: tuple[Any, ...]
    idle: Callable[[], Any]


class Ranks:
    """A group of one. The front-ends subclass it for real groups."""

    size: int = 1
    rank: int | Array = 0

    def agree(self, call: Any) -> None:
        """Raises unless every rank makes this call. Ranks that run one compiled program have nothing to check."""

    def shift(self, arrays: Sequence[Array], hops: int) -> Arrival:
        """Starts sending `arrays` to the rank `hops` further on."""
        raise ValueError(f"a single rank cannot send {len(arrays)} arrays over {hops} hops")

    def all_to_all(self, pieces: Array) -> Array:
        """Row r goes to rank r, and row r of the result comes from it."""
        return pieces

    def all_gather(self, piece: Array) -> Array:
        """Every rank's one row, in rank order."""
        return piece

    def mine(self, values: Sequence[int]) -> int | Array:
        return values[self.rank]

    def run_mine(self, jobs: Sequence[Job], work: Callable[..., Any]) -> list[Any]:
        """For each job, `work(choice, *operands)` on this rank's choice, or None if that is None.

        No rank has a choice in two jobs, and their operands have the same shapes. Where the rank is a
        traced value, all ranks must return alike, so a job gives `idle()` in place of None.
        """
        return [None if (choice := job.choices[self.rank]) is None else work(choice, *job.operands) for job in jobs]


ALONE = Ranks()

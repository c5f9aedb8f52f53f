"""How a rank gets the other ranks' keys, and returns their gradients. It does no attention."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xkern.framework import Array
from xkern.parallel.communicator import Communicator
from xkern.parallel.schedule import Schedule, Step

Arrays = dict[str, Array]  # the operands of one chunk, by name
Terms = dict[str, list[Array]]  # what one step adds to the gradients of one chunk
Add = Callable[
    [Array, list[Array], bool], Array
]  # sums terms shaped like an array: in its dtype if final, else in fp32


class Exchange(ABC):
    def __init__(self, comm: Communicator, schedule: Schedule, keys: Sequence[Arrays]) -> None:
        """`keys` holds this rank's own chunks."""
        self.comm, self.schedule, self.keys = comm, schedule, keys

    @abstractmethod
    def steps(self, work: Callable[[], Any]) -> Iterator[tuple[Step, list[Arrays]]]:
        """Yields each step with its key chunks. `work` gives the results that a transfer was meant to hide behind."""

    @abstractmethod
    def add_gradients(self, terms: list[Terms], add: Add) -> None:
        """Takes the terms of the step that was yielded last."""

    @abstractmethod
    def gradients(self, work: Any, add: Add) -> list[Arrays]:
        """Those of this rank's own chunks, summed over all ranks."""

"""Keys go from each rank to the next. Their gradients follow in fp32, one step behind, and then go home."""

from collections.abc import Callable, Iterator
from typing import Any

from xkern.attention.spec import ROLES
from xkern.framework import Array
from xkern.parallel import wire
from xkern.parallel.call import EVERY_ROLE, Arrays
from xkern.parallel.communicator import PendingTransfer
from xkern.parallel.schedule import Step
from xkern.parallel.shards import Shards

Terms = dict[str, list[Array]]  # what one step adds to the gradients of one chunk
Add = Callable[[Array, list[Array], bool], Array]  # sums terms shaped like an array; the flag marks the final sum


class Exchange:
    """It moves keys, and does no attention."""

    def __init__(self, shards: Shards, arrays: Arrays) -> None:
        """`arrays` has k and v as they travel."""
        self.shards, self.comm, self.schedule, self.keys = shards, shards.comm, shards.schedule, shards.keys
        chunks = self.schedule.k_chunks if len(self.schedule.steps) > 1 else ()
        self._own = {
            n: {name: shards.cut(x, chunk) for name, x in arrays.items() if EVERY_ROLE[name].travels}
            for n, chunk in enumerate(chunks)
            if chunk.travels
        }
        self._moving_grads = [(n, name) for n in self._own for name in self.keys[n] if ROLES[name].differentiable]
        self._number = 0  # of the current step
        self._grads: list[Arrays] = [{} for _ in self.keys]
        self._grads_in_flight: PendingTransfer | None = None

    def steps(self, work: Callable[[], Any]) -> Iterator[tuple[Step, list[Arrays]]]:
        """Yields each step with its key chunks. `work` gives the results that a transfer was meant to hide behind."""
        keys, held = list(self.keys), dict(self._own)
        for step in self.schedule.steps[:-1]:
            transfer = self.comm.shift([x for chunk in held.values() for x in chunk.values()], self._hops())
            yield step, keys
            arrived = iter(transfer(work()))
            for n, names in self._own.items():
                held[n] = {name: next(arrived) for name in names}
                keys[n] = wire.decode(self.shards.call, held[n], self.shards.dtype)
            self._number += 1
        yield self.schedule.steps[-1], keys

    def add_gradients(self, terms: list[Terms], add: Add) -> None:
        """Takes the terms of the step that was yielded last."""
        for n, chunk in enumerate(terms if self._number == 0 else ()):
            for name in [name for name in chunk if (n, name) not in self._moving_grads]:
                self._grads[n][name] = add(self.keys[n][name], chunk[name], True)
        if self._moving_grads:
            so_far = self._grads_in_flight(terms) if self._grads_in_flight else []
            # Each sum lets go of its terms, because the backward pass sets a rank's peak memory.
            sums = [
                add(self.keys[n][name], ([so_far.pop(0)] if so_far else []) + terms[n].pop(name), False)
                for n, name in self._moving_grads
            ]
            self._grads_in_flight = self.comm.shift(sums, self._hops())

    def gradients(self, work: Any, add: Add) -> list[Arrays]:
        """Those of this rank's own chunks, summed over all ranks."""
        if self._grads_in_flight:
            for (n, name), x in zip(self._moving_grads, self._grads_in_flight(work), strict=True):
                self._grads[n][name] = add(self.keys[n][name], [x], True)
        return self._grads

    def _hops(self) -> int:
        """From the current step to the next, or from the last one home."""
        steps = self.schedule.steps
        return steps[(self._number + 1) % len(steps)].shift - steps[self._number].shift

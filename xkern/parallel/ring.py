"""The ring: keys go from each rank to the next. Their gradients follow in fp32, one step behind, and then go home."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xkern.attention.spec import ROLES
from xkern.parallel.communicator import Communicator, PendingTransfer
from xkern.parallel.exchange import Add, Arrays, Exchange, Terms
from xkern.parallel.schedule import Schedule, Step


class RingExchange(Exchange):
    def __init__(self, comm: Communicator, schedule: Schedule, keys: Sequence[Arrays]) -> None:
        super().__init__(comm, schedule, keys)
        moving = [n for n, chunk in enumerate(schedule.k_chunks) if chunk.travels and len(schedule.steps) > 1]
        self._moving = [(n, name) for n in moving for name in keys[n]]
        self._moving_grads = [(n, name) for n, name in self._moving if ROLES[name].differentiable]
        self._number = 0  # of the current step
        self._grads: list[Arrays] = [{} for _ in keys]
        self._grads_in_flight: PendingTransfer | None = None

    def steps(self, work: Callable[[], Any]) -> Iterator[tuple[Step, list[Arrays]]]:
        keys = [dict(chunk) for chunk in self.keys]
        for step in self.schedule.steps[:-1]:
            transfer = self.comm.shift([keys[n][name] for n, name in self._moving], self._hops())
            yield step, keys
            for (n, name), x in zip(self._moving, transfer(work()), strict=True):
                keys[n][name] = x
            self._number += 1
        yield self.schedule.steps[-1], keys

    def add_gradients(self, terms: list[Terms], add: Add) -> None:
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
        if self._grads_in_flight:
            for (n, name), x in zip(self._moving_grads, self._grads_in_flight(work), strict=True):
                self._grads[n][name] = add(self.keys[n][name], [x], True)
        return self._grads

    def _hops(self) -> int:
        """From the current step to the next, or from the last one home."""
        steps = self.schedule.steps
        return steps[(self._number + 1) % len(steps)].shift - steps[self._number].shift

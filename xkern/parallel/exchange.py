"""Keys go from each rank to the next. Their gradients follow in fp32, one step behind, and then go home."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xkern.attention.spec import ROLES
from xkern.framework import Array
from xkern.parallel import wire
from xkern.parallel.accumulator import Accumulator
from xkern.parallel.call import TRAVELLING, Arrays
from xkern.parallel.communicator import Communicator, PendingTransfer, Unpack
from xkern.parallel.schedule import Step
from xkern.parallel.shards import Shards

Terms = dict[str, list[Array]]  # what one step adds to the gradients of one chunk
Add = Callable[[Array, list[Array], bool], Array]  # sums terms shaped like an array; the flag marks the final sum
# Computes one step's blocks from its key chunks. In the backward pass it returns the terms of each chunk.
Visit = Callable[[Shards, Step, list[Arrays]], list[Terms] | None]


class _Moving(NamedTuple):
    """What one step hands to the next."""

    keys: list[Array]  # as they travel
    sums: list[Array]  # of the gradients of the step's keys, not yet sent


class Exchange:
    """It moves keys, and does no attention."""

    def __init__(self, shards: Shards, arrays: Arrays) -> None:
        """`arrays` has k and v as they travel."""
        self.shards, self.schedule, self.keys = shards, shards.schedule, shards.keys
        chunks = self.schedule.k_chunks if len(self.schedule.steps) > 1 else ()
        self._own = {
            n: {name: shards.cut(arrays[name], chunk) for name in TRAVELLING if name in arrays}
            for n, chunk in enumerate(chunks)
            if chunk.travels
        }
        self._moving_grads = [(n, name) for n in self._own for name in self.keys[n] if ROLES[name].differentiable]
        self._moving = _Moving([x for chunk in self._own.values() for x in chunk.values()], [])
        self._unpack: Unpack = list
        self._grads: list[Arrays] = [{} for _ in self.keys]

    def walk(self, visit: Visit, results: Sequence[Accumulator[Any]], add: Add | None = None) -> None:
        """Visits every step. `results` are the query chunks', which each transfer is meant to hide behind."""
        if add is None:  # no sums will join the keys, so they are packed once for all steps
            keys, self._unpack = self.shards.comm.pack(self._moving.keys)
            self._moving = _Moving(keys, [])
        for step in self.schedule.steps:
            if len(step.shifts) == 1:
                self._step(self.shards, step, visit, results, add)
            else:
                self._loop(step, visit, results, add)

    def _step(self, shards: Shards, step: Step, visit: Visit, results: Sequence[Accumulator[Any]], add: Any) -> None:
        comm, is_first, is_last = shards.comm, step is self.schedule.steps[0], step is self.schedule.steps[-1]
        (held, sums), self._moving = self._moving, _Moving([], [])
        arriving_sums: PendingTransfer | None
        arriving_keys: PendingTransfer | None
        if sums and not is_last:
            arriving_sums, arriving_keys = comm.shift_both((sums, step.hops_before), (held, step.hops_after))
        else:
            arriving_sums = comm.shift(sums, step.hops_before) if sums else None
            arriving_keys = None if is_last else comm.shift(held, step.hops_after)
        del sums  # the backward pass sets a rank's peak memory, so each sum lets go of its terms too
        terms = visit(shards, step, self.keys if is_first else self._decoded(held))
        sums = []
        if terms is not None:
            for n, chunk in enumerate(terms if is_first else ()):
                for name in [name for name in chunk if (n, name) not in self._moving_grads]:
                    self._grads[n][name] = add(self.keys[n][name], chunk[name], True)
            so_far = arriving_sums(terms) if arriving_sums else []
            sums = [
                add(self.keys[n][name], ([so_far.pop(0)] if so_far else []) + terms[n].pop(name), False)
                for n, name in self._moving_grads
            ]
        self._moving = _Moving(arriving_keys([(x.total, x.waiting) for x in results]) if arriving_keys else [], sums)

    def _loop(self, step: Step, visit: Visit, results: Sequence[Accumulator[Any]], add: Add | None) -> None:
        changed = [results[n] for n in sorted({x.q_chunk for blocks in step.blocks for x in blocks})]

        def take() -> Any:
            moving, self._moving = self._moving, _Moving([], [])
            return moving, [x.finish("float32") for x in changed]

        def put(state: Any) -> None:
            self._moving = state[0]
            for result, total in zip(changed, state[1], strict=True):
                result.total = total

        def turn(comm: Communicator, state: Any) -> Any:
            put(state)
            self._step(self.shards.over(comm), step, visit, changed, add)
            return take()

        # Two turns swap two buffers, where one would copy its state back. The backward pass lacks the memory.
        put(self.shards.comm.loop(len(step.shifts), turn, take(), unroll=2 if add is None else 1))

    def _decoded(self, held: list[Array]) -> list[Arrays]:
        keys, arrived = list(self.keys), iter(self._unpack(held))
        for n, names in self._own.items():
            keys[n] = wire.decode(self.shards.call, {name: next(arrived) for name in names}, self.shards.dtype)
        return keys

    def send_gradients_home(self, add: Add) -> Callable[[Any], list[Arrays]]:
        """The result waits for those of this rank's own chunks, summed over all ranks."""
        sums, self._moving = self._moving.sums, _Moving([], [])
        arriving = self.shards.comm.shift(sums, self.schedule.steps[-1].hops_after) if sums else None

        def wait(work: Any) -> list[Arrays]:
            for (n, name), x in zip(self._moving_grads, arriving(work) if arriving else [], strict=True):
                self._grads[n][name] = add(self.keys[n][name], [x], True)
            return self._grads

        return wait

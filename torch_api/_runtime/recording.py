"""Records a call's kernels and transfers, so that they can be repeated on other tensors of the same kind.

Every array has a slot: the arguments first, and then whatever a step makes. A replay would lose any other work on the
data, or freeze a value read from it. So the recording fails if PyTorch does more than allocate and make views.
"""

import contextlib
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api._runtime import compat
from xkern.parallel.communicator import ALONE, Communicator, PendingTransfer, Route

Start = Callable[[Sequence[int]], None]  # takes the addresses of the inputs and then of the outputs
Form = tuple[tuple[int, ...], torch.dtype]
Allocator = Callable[[], Tensor]
Begin = Callable[[Communicator, list[Tensor]], PendingTransfer]
# These take each slot's value and address, and a step appends to both. Slot 0 holds the communicator.
Step = Callable[[list[Any], list[int]], None]
Replay = Callable[[list[Any], list[int]], Any]

_WITHOUT_DATA = [
    getattr(torch.ops.aten, name) for name in ("empty", "new_empty", "empty_like", "empty_strided", "promote_types")
]

current: ContextVar["Recording | None"] = ContextVar("recording", default=None)


class _Known(NamedTuple):
    slot: int
    address: int
    dtype: torch.dtype
    tensor: "weakref.ref[Tensor]"  # a strong reference would keep every block of a ring in memory


class Recording:
    def __init__(self, arguments: Sequence[Tensor]) -> None:
        self.failed = False
        self._slots, self._arguments = 1, len(arguments)
        self._by_storage: weakref.WeakKeyDictionary[Any, list[_Known]] = weakref.WeakKeyDictionary()
        self._steps: list[Step] = []
        self._last_use: dict[int, int] = {}
        self._forms: dict[int, Form] = {}  # of the kernels' outputs
        self._allocators: dict[int, Allocator] = {}
        self._sent: set[int] = set()
        self._fences = contextlib.ExitStack()
        for x in arguments:
            self._add(x)

    def __enter__(self) -> "Recording":
        self._token = current.set(self)
        self._raise_fences()
        return self

    def __exit__(self, *_: Any) -> None:
        self._fences.close()
        current.reset(self._token)

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds work that a replay repeats, and that may therefore do anything."""
        self._fences.close()
        try:
            yield
        finally:
            self._raise_fences()

    def _raise_fences(self) -> None:
        self._fences.enter_context(_Fence(self))
        self._fences.enter_context(_HostFence(self))

    def launch(self, start: Start, pointers: Sequence[Tensor], allocated: Sequence[tuple[Tensor, bool]]) -> None:
        """`allocated` holds the new arrays, and for each whether it starts as zeros."""
        made, allocators = [(self._add(x), zeroed) for x, zeroed in allocated], self._allocators
        for (slot, _), (x, _) in zip(made, allocated, strict=True):
            self._forms[slot] = tuple(x.shape), x.dtype
        sources = [(known.slot, x.data_ptr() - known.address) for x in pointers if (known := self._find(x))]
        if self.failed:
            return
        shifted, gather = any(offset for _, offset in sources), operator.itemgetter(*(slot for slot, _ in sources))

        def step(values: list[Any], addresses: list[int]) -> None:
            for slot, zeroed in made:
                values.append(x := allocators[slot]().zero_() if zeroed else allocators[slot]())
                addresses.append(x.data_ptr())
            start([addresses[slot] + offset for slot, offset in sources] if shifted else gather(addresses))

        self._steps.append(step)

    def agree(self, call: Any, same: Mapping[str, Tensor]) -> None:
        getters = {name: self._getter(x, known) for name, x in same.items() if (known := self._find(x))}

        def step(values: list[Any], _addresses: list[int]) -> None:
            values[0].agree(call, {name: get(values) for name, get in getters.items()} if getters else None)

        self._steps.append(step)

    def begin(self, begin: Begin, comm: Communicator, arrays: Sequence[Tensor]) -> PendingTransfer:
        """Starts work that makes its own arrays: a transfer, or a vendor's kernel."""
        getters = [self._getter(x, known) for x in arrays if (known := self._find(x))]

        def step(values: list[Any], addresses: list[int]) -> None:
            values.append(begin(values[0], [get(values) for get in getters]))
            addresses.append(0)

        self._steps.append(step)
        slot, self._slots = self._slots, self._slots + 1
        with self.step():
            transfer = begin(comm, list(arrays))

        def recorded_transfer(work: Any) -> list[Tensor]:
            with self.step():
                self._receive(slot, received := transfer(work))
            return received

        return recorded_transfer

    def _receive(self, transfer: int, arrays: Sequence[Tensor]) -> None:
        def step(values: list[Any], addresses: list[int]) -> None:
            values += (received := values[transfer](None))
            addresses += [x.data_ptr() for x in received]

        self._last_use[transfer] = len(self._steps)
        for x in arrays:
            self._add(x)
        self._steps.append(step)

    def finish(self, result: Any, allocator: Callable[[Form], Allocator]) -> Replay | None:
        """None if the call cannot be repeated."""
        returned = [self._returned(x) for x in (result if isinstance(result, tuple) else (result,))]
        if self.failed:
            return None
        self._allocators.update({slot: allocator(form) for slot, form in self._forms.items()})
        program: list[tuple[Step, list[int]]] = [(step, []) for step in self._steps]
        for slot, last in self._last_use.items():
            if last < len(program) - 1:
                program[last][1].append(slot)
        alone = None if isinstance(result, tuple) else returned[0]

        def play(values: list[Any], addresses: list[int]) -> Any:
            for step, spent in program:
                step(values, addresses)
                for slot in spent:
                    values[slot] = None
            return tuple([values[slot] for slot in returned]) if alone is None else values[alone]

        return play

    def _add(self, x: Tensor) -> int:
        slot, self._slots = self._slots, self._slots + 1
        self._by_storage.setdefault(x.untyped_storage(), []).append(_Known(slot, x.data_ptr(), x.dtype, weakref.ref(x)))
        self._last_use[slot] = len(self._steps)
        return slot

    def _find(self, x: Tensor) -> _Known | None:
        """The array that `x` is, or is a view of. A view into memory that several share could be of any."""
        sharing = self._by_storage.get(x.untyped_storage(), [])
        found = next((known for known in reversed(sharing) if known.tensor() is x), None)
        if found is None and len({known.address for known in sharing}) == 1:
            found = sharing[-1]
        if found is None:
            self.failed = True
        else:
            self._last_use[found.slot] = len(self._steps)
        return found

    def _getter(self, x: Tensor, known: _Known) -> Callable[[list[Any]], Tensor]:
        slot, shape, strides = known.slot, x.shape, x.stride()
        self._sent.add(slot)
        if known.tensor() is x:
            return lambda values: values[slot]
        self.failed |= x.dtype != known.dtype
        offset = (x.data_ptr() - known.address) // x.element_size()
        return lambda values: values[slot].as_strided(shape, strides, values[slot].storage_offset() + offset)

    def _returned(self, x: Any) -> int:
        """A view may be a result if it is all of a kernel's output, which then gets its shape and dtype."""
        known = self._find(x) if isinstance(x, Tensor) else None
        if known is not None and known.slot > self._arguments and known.tensor() is x:
            return known.slot
        if known is None or known.slot not in self._forms or known.slot in self._sent:
            self.failed = True
            return 0
        self.failed |= not x.is_contiguous() or x.nbytes != x.untyped_storage().nbytes()
        self._forms[known.slot] = tuple(x.shape), x.dtype
        return known.slot


class _Fence(compat.DispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recording.failed |= not (func.is_view or func.overloadpacket in _WITHOUT_DATA)
        return func(*args, **(kwargs or {}))


class _HostFence(TorchFunctionMode):
    """These read a tensor on the host without the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.recording.failed |= func in (Tensor.tolist, Tensor.numpy, Tensor.__array__)
        return func(*args, **(kwargs or {}))


def call(function: Callable[..., Sequence[Tensor]], *arrays: Tensor) -> Sequence[Tensor]:
    """`function(*arrays)`, as one step of any recording. It must return new arrays."""
    if (active := current.get()) is None:
        return function(*arrays)
    return active.begin(lambda _, given: _at_once(*function(*given)), ALONE, arrays)(None)


def _at_once(*arrays: Tensor) -> PendingTransfer:
    return lambda _: list(arrays)


def recorded(comm: Communicator) -> Communicator:
    """The same communicator, whose transfers go onto any recording."""
    active = current.get()
    return comm if active is None or comm.size == 1 else _RecordedCommunicator(comm, active)


class _RecordedCommunicator(Communicator):
    def __init__(self, comm: Communicator, active: Recording) -> None:
        self.comm, self.active, self.size, self.rank = comm, active, comm.size, comm.rank

    def agree(self, call: Any, same: Any = None) -> None:
        with self.active.step():
            self.comm.agree(call, same)
        self.active.agree(call, same or {})

    def shift(self, arrays: Sequence[Tensor], hops: int) -> PendingTransfer:
        return self.active.begin(lambda comm, sent: comm.shift(sent, hops), self.comm, arrays)

    def start(self, route: Route, arrays: Sequence[Tensor]) -> PendingTransfer:
        return self.active.begin(lambda comm, sent: comm.start(route, sent), self.comm, arrays)

    def all_to_all(self, pieces: Tensor) -> Tensor:
        return self.active.begin(lambda comm, sent: _at_once(comm.all_to_all(*sent)), self.comm, [pieces])(None)[0]

    def all_gather(self, piece: Tensor) -> Tensor:
        return self.active.begin(lambda comm, sent: _at_once(comm.all_gather(*sent)), self.comm, [piece])(None)[0]

"""A `torch.distributed` group as the ring and the collectives use it."""

import functools
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import compat
from torch_api._runtime.agreement import Agreement, Description, DisagreementError
from xkern.launch.plan import dense_strides
from xkern.parallel.communicator import ALONE, Collective, Communicator, PendingTransfer, Route, Shift, Unpack

P = ParamSpec("P")
Result = TypeVar("Result")
Group = Any  # a ProcessGroup, or None for the world

_COLLECTIVES = {"all_gather": compat.all_gather, "reduce_scatter": compat.reduce_scatter}
_agreements: "weakref.WeakKeyDictionary[Any, Agreement | None]" = weakref.WeakKeyDictionary()
_communicators: "weakref.WeakKeyDictionary[Any, GroupCommunicator]" = weakref.WeakKeyDictionary()
_LARGEST_PACKED = 2**25  # bytes. Below this, a second send costs the host more than the copy costs the GPU


def identify(group: Group) -> tuple[str | None, int]:
    """The name by which an op finds the group, and its size. A lone process has no name."""
    if group is None:
        if not (dist.is_available() and dist.is_initialized()):
            return None, 1
        group = dist.group.WORLD
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be a process group that this rank belongs to")
    size = group.size()
    return (group.group_name if size > 1 else None), size


def find(name: str | None) -> Communicator:
    """The same object for as long as the group lives, since bound calls go by it."""
    if name is None:
        return ALONE
    group = compat.group_named(name)
    return _communicators.get(group) or _communicators.setdefault(group, GroupCommunicator(group))


def functions_called(name: str | None) -> set[str] | None:
    """The live set of `Agreement.functions`, if there are other ranks."""
    agreement = None if name is None else _agreement(compat.group_named(name))
    return None if agreement is None else agreement.functions


def refusing_together(function: Callable[P, Result]) -> Callable[P, Result]:
    """For a collective with a `group` parameter: if it refuses its arguments here, the other ranks learn why."""
    names = list(inspect.signature(function).parameters)
    name = next(name for name in names if name.endswith("group"))
    place = names.index(name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError, NotImplementedError) as error:
            if not torch.compiler.is_compiling():
                tell_others(args[place] if place < len(args) else kwargs.get(name), error)
            raise

    return call


def tell_others(group: Group, error: Exception) -> None:
    """Once for each error, through however many of xkern's functions it passes."""
    if isinstance(error, DisagreementError) or hasattr(error, "told_ranks"):
        return
    error.told_ranks = True  # type: ignore[attr-defined]
    comm = find(identify(group)[0]) if group is None or isinstance(group, dist.ProcessGroup) else ALONE
    if isinstance(comm, GroupCommunicator) and (agreement := _agreement(comm.group)):
        agreement.refuse(error)


def _agreement(group: dist.ProcessGroup) -> Agreement | None:
    try:
        return _agreements[group]
    except KeyError:
        # PyTorch's fake group, which serves dry runs, has no other ranks to answer.
        return _agreements.setdefault(group, None if dist.get_backend(group) == "fake" else Agreement(group))


class _Transfer(NamedTuple):
    calls: Sequence[Callable[[], Any]]  # each starts a part, and returns its request
    held: list[Tensor]  # until the stream has waited for it
    received: list[Tensor]
    is_untracked: bool = False  # whether nothing else keeps their memory from being reused


class GroupCommunicator(Communicator):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.size, self.rank = weakref.ref(group), group.size(), group.rank()
        self._backend = dist.get_backend(group)
        setting = os.environ.get("TORCH_NCCL_BLOCKING_WAIT", os.environ.get("NCCL_BLOCKING_WAIT", ""))
        self._has_no_watchdog = setting.lower() in ("1", "y", "yes", "t", "true")  # as NCCL's group has read it
        self._options = [dist.AllToAllOptions(), dist.AllToAllOptions()]
        self._options[0].asyncOp, self._options[1].asyncOp = self._has_no_watchdog, True
        self._untracked: list[tuple[list[Any], list[list[Tensor]]]] = []  # requests not yet awaited, and what they hold

    @property
    def group(self) -> Any:
        return self._group()

    def agree(self, call: Description, same: Mapping[str, Tensor] | None = None) -> None:
        if agreement := _agreement(self.group):
            agreement.check(call, same)

    def pack(self, arrays: Sequence[Tensor]) -> tuple[list[Tensor], Unpack]:
        sizes = [x.nbytes for x in arrays]
        if len(arrays) < 2 or sum(sizes) > _LARGEST_PACKED or any(size % 16 for size in sizes):
            return list(arrays), list
        dtype = arrays[0].dtype if len({x.dtype for x in arrays}) == 1 else torch.uint8
        starts = zip(arrays, itertools.accumulate(sizes, initial=0), strict=False)
        forms = [(x.dtype, (x.shape, dense_strides(x.shape), at // x.itemsize)) for x, at in starts]

        def unpack(packed: list[Tensor]) -> list[Tensor]:
            """A ring does this at each step, and each view takes a microsecond."""
            return [(packed[0] if own is dtype else packed[0].view(own)).as_strided(*form) for own, form in forms]

        return [torch.cat([x.flatten() if x.dtype is dtype else x.flatten().view(dtype) for x in arrays])], unpack

    def shift(self, arrays: Sequence[Tensor], hops: int) -> PendingTransfer:
        return self._launch(self._shift(arrays, hops))[0]

    def shift_both(self, first: Shift, second: Shift) -> Any:
        return self._launch(self._shift(*first), self._shift(*second))

    def start(self, route: Route, arrays: Sequence[Tensor]) -> PendingTransfer:
        if len(arrays) > 1 or route.kind != "all_to_all" or route.ranks < self.size or self._has_no_watchdog:
            return self._launch(self._collective(route, arrays))[0]
        received = torch.empty_like(sent := arrays[0].contiguous())  # the same for a plain swap, in less host time
        request = compat.all_to_all(self.group, received, sent, [], [], self._options[route.overlapped])
        return functools.partial(_received, [] if request is None else [request], [sent], [received])

    def start_both(self, first: Collective, second: Collective) -> Any:
        return self._launch(self._collective(*first), self._collective(*second))

    def _shift(self, arrays: Sequence[Tensor], hops: int) -> _Transfer:
        """NCCL's `send` and `recv` would keep each message from the allocator until the GPU had caught up.

        The host runs many steps ahead, so a rank would hold the whole sequence. They get untracked aliases instead.
        """
        if (on_gpu := arrays[0].is_cuda) and self._backend == "gloo":
            raise ValueError("group uses gloo, which cannot send GPU tensors; it must use nccl")
        is_untracked = on_gpu and "nccl" in self._backend
        link = compat.backend_of(self.group, arrays[0].device) if is_untracked else self.group
        sent, calls = [x.contiguous() for x in arrays], []
        received = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in sent]
        for tag, pair in enumerate(zip(sent, received, strict=True)):
            x, y = map(compat.untracked, pair) if is_untracked else pair
            calls.append(functools.partial(link.send, [x], (self.rank + hops) % self.size, tag))
            calls.append(functools.partial(link.recv, [y], (self.rank - hops) % self.size, tag))
        return _Transfer(calls, sent + received, received, is_untracked)

    def _collective(self, route: Route, arrays: Sequence[Tensor]) -> _Transfer:
        group, sent = self.group, [x.contiguous() for x in arrays]
        if route.kind == "all_to_all":
            # A group for each run would have to be made by all ranks of the world, also those outside this group.
            ranks = range(self.size if route.ranks < self.size else 0)
            counts = [int(rank // route.ranks == self.rank // route.ranks) for rank in ranks]
            received, rest = [*map(torch.empty_like, sent)], (counts, counts, self._options[route.overlapped])
            calls = [functools.partial(compat.all_to_all, group, *x, *rest) for x in zip(received, sent, strict=True)]
            return _Transfer(calls, sent, received)
        received = [x.new_empty((1 if route.kind == "reduce_scatter" else route.ranks, *x.shape[1:])) for x in sent]
        start = functools.partial(
            _COLLECTIVES[route.kind], group=group, async_op=route.overlapped or self._has_no_watchdog
        )
        return _Transfer([functools.partial(start, *x) for x in zip(received, sent, strict=True)], sent, received)

    def _launch(self, *transfers: _Transfer) -> list[PendingTransfer]:
        """As one NCCL kernel. Its blocks come in clusters, for which a second would find no room beside attention."""
        calls, first = [call for x in transfers for call in x.calls], transfers[0].held[0]
        if len(calls) > 1 and first.is_cuda and "nccl" in self._backend:
            requests = [compat.coalesced(self.group, first.device, calls)]
        else:
            requests = [call() for call in calls]
        requests = [x for x in requests if x is not None]
        if transfers[0].is_untracked:  # after an error nobody waits, and NCCL still uses the memory
            self._untracked = [x for x in self._untracked if x[0] and not x[0][0].is_completed()]
            self._untracked.append((requests, [x.held for x in transfers]))
        if first.is_cuda and self._has_no_watchdog:
            # Only a wait can notice a dead peer then. Loading a kernel before it would hang behind the transfer.
            _wait(requests)
        return [functools.partial(_received, requests, x.held, x.received) for x in transfers]

    def all_to_all(self, pieces: Tensor) -> Tensor:
        received = torch.empty_like(pieces)
        self._run(dist.all_to_all_single, received, pieces)
        return received

    def all_gather(self, piece: Tensor) -> Tensor:
        gathered = piece.new_empty((self.size, piece.shape[1]))
        self._run(dist.all_gather, list(gathered), piece[0])
        return gathered

    def _run(self, collective: Callable[..., Any], *tensors: Any) -> None:
        # Without the watchdog only a wait times out, and NCCL skips that for a synchronous call.
        if work := collective(*tensors, group=self.group, async_op=self._has_no_watchdog):
            work.wait()


def _wait(requests: list[Any]) -> None:
    while requests:
        requests.pop(0).wait()


def _received(requests: list[Any], held: list[Tensor], received: list[Tensor], _work: Any) -> list[Tensor]:
    _wait(requests)
    held.clear()
    return received

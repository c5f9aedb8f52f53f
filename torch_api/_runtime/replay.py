"""A small call's time is host time. So a call like earlier ones skips validation and planning.

The second call of each kind is recorded, and later ones repeat its launches. A kind that comes only once, as with a
growing cache, does not pay for a recording.
"""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_api._runtime import communicator, launch, recording
from torch_api._runtime.compat import current_device, is_traced
from torch_api._runtime.library import PLAIN, is_direct
from xkern.backends import checks_enabled
from xkern.parallel.communicator import ALONE

P = ParamSpec("P")
Result = TypeVar("Result")

_MAX_KINDS = 1024
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
# Asking `os.environ` itself for an absent name takes a tenth of a replay.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _CHECK = map(os.environ.encodekey, ("XKERN_BACKEND", "XKERN_CHECK"))

forget_all: list[Callable[[], None]] = []  # for whoever changes the tile tables


class _Known(NamedTuple):
    replay: recording.Replay | None  # None if the call cannot be repeated
    device: int


_SEEN_ONCE = _Known(None, -1)


def replayable(
    settings: Callable[[Tensor], Hashable | None] = lambda _: True, *, collective: bool = False, group_at: int = -1
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """`settings` gives, for the first tensor, any global state that the call reads; or None to forbid a replay.

    A `collective` takes `group=`. An op takes its group's name, or None, as argument number `group_at`.
    """

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        kinds: dict[Hashable, _Known] = {}

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_traced():
                return function(*args, **kwargs)
            key: list[Any] = [_ENVIRONMENT.get(_BACKEND), *kwargs]
            values: list[Any] = [ALONE]
            addresses, group = [0], None
            if collective:
                if _ENVIRONMENT.get(_CHECK) and checks_enabled():
                    return function(*args, **kwargs)
                values[0] = comm = communicator.find(communicator.identify(group := kwargs.get("group"))[0])
                key += comm.rank, comm.size
            elif group_at >= 0 and args[group_at] is not None:
                values[0] = comm = communicator.find(args[group_at])
                key += comm.rank, comm.size
            for x in (*args, *kwargs.values()) if kwargs else args:
                if (kind := type(x)) in _SCALARS:
                    key += kind, x
                elif kind in PLAIN and x.layout is torch.strided and not (x.requires_grad and torch.is_grad_enabled()):
                    values.append(x)
                    addresses.append(at := x.data_ptr())
                    key += x.shape, x.stride(), x.dtype, x.device, x.is_neg(), at % 16, addresses.index(at)
                elif kind is tuple and len(x) == 2 and type(x[0]) is type(x[1]) is int:  # a window
                    key.append(x)
                elif x is group:
                    key.append("group")
                else:
                    return function(*args, **kwargs)
            if len(values) == 1 or (state := settings(values[1])) is None:
                return function(*args, **kwargs)
            known = kinds.get(frozen := (state, *key))
            if known is None:
                if len(kinds) == _MAX_KINDS:
                    kinds.clear()
                kinds[frozen] = _SEEN_ONCE
                return function(*args, **kwargs)
            replay, device = known
            if replay is not None and (device < 0 or device == current_device()):
                return replay(values, addresses)
            if known is not _SEEN_ONCE or not is_direct(values[1:]):
                return function(*args, **kwargs)
            with recording.Recording(values[1:]) as launches:
                result = function(*args, **kwargs)
            replay = launches.finish(result, lambda form: launch.allocator(*form, values[1]))
            kinds[frozen] = _Known(replay, values[1].get_device())
            return result

        forget_all.append(kinds.clear)
        return call

    return decorate

"""A small call's time is host time. So a call like an earlier one skips validation and planning.

The first call of each kind runs as usual and is recorded. Later ones play its tape, if it gave one.
"""

import functools
import os
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_api import _launch, _ranks, _tape
from torch_api._compat import current_device, is_traced
from torch_api._library import PLAIN, is_direct
from xkern.backends import checks_enabled
from xkern.ring.ranks import ALONE

P = ParamSpec("P")
Result = TypeVar("Result")

_MAX_TAPES = 1024
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})
# Asking `os.environ` itself for an absent name takes a tenth of a replay.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _CHECK = map(os.environ.encodekey, ("XKERN_BACKEND", "XKERN_CHECK"))

forget_all: list[Callable[[], None]] = []  # for whoever changes the tile tables


def replayable(
    settings: Callable[[Tensor], Hashable | None] = lambda _: True, *, collective: bool = False
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """`settings` gives, for the first tensor, any global state that the call reads; or None to forbid a replay.

    A `collective` takes `group=`.
    """

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        tapes: dict[Hashable, tuple[_tape.Tape | None, int]] = {}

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
                values[0] = ranks = _ranks.find(_ranks.identify(group := kwargs.get("group"))[0])
                key += ranks.rank, ranks.size
            for x in (*args, *kwargs.values()) if kwargs else args:
                if (kind := type(x)) in _SCALARS:
                    key += kind, x
                elif kind in PLAIN and x.layout is torch.strided and not (x.requires_grad and torch.is_grad_enabled()):
                    values.append(x)
                    addresses.append(at := x.data_ptr())
                    key += x.shape, x.stride(), x.dtype, x.device, x.is_neg(), at % 16, addresses.index(at)
                elif x is group:
                    key.append("group")
                else:
                    return function(*args, **kwargs)
            if len(values) == 1 or (state := settings(values[1])) is None:
                return function(*args, **kwargs)
            known = tapes.get(frozen := (state, *key))
            if known is not None:
                tape, device = known
                if tape is None or (device >= 0 and device != current_device()):
                    return function(*args, **kwargs)
                return tape(values, addresses)
            if not is_direct(values[1:]):
                return function(*args, **kwargs)
            with _tape.recording(values[1:]) as recording:
                result = function(*args, **kwargs)
            if len(tapes) == _MAX_TAPES:
                tapes.clear()
            tape = recording.finish(result, lambda form: _launch.allocator(*form, values[1]))
            tapes[frozen] = tape, values[1].get_device()
            return result

        forget_all.append(tapes.clear)
        return call

    return decorate

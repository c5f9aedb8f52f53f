"""A small call's time is host time. So each kind of eager call is bound once, for all lengths.

A kind is the options, the global switches, and each tensor's dtype, device and number of axes.
"""

import functools
import inspect
import operator
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch

from torch_api._runtime import communicator
from torch_api._runtime.compat import Guard, is_traced, tensor_guard
from torch_api._runtime.library import PLAIN, is_direct
from xkern.launch.plan import Bound, Recent
from xkern.launch.spelling import Roles, Spelling, spell
from xkern.parallel.communicator import Communicator

P = ParamSpec("P")
Result = TypeVar("Result")

_MOST_OPTIONS = 1024
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
# Asking `os.environ` itself for an absent name takes a tenth of a small call.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_BACKEND, _CHECK = map(os.environ.encodekey, ("XKERN_BACKEND", "XKERN_CHECK"))

_tables: list[dict[Hashable, Any]] = []


class _Kinds(NamedTuple):
    """Those that share their options."""

    bound: list[tuple[list[Guard], Bound | None]]
    recent: Recent  # the last sizes, which a model's layers repeat


def bound(
    bind: Callable[..., Bound | None],
    arrays: Sequence[str],
    sizes: Sequence[str] = (),
    settings: Callable[[Any], Hashable] | None = None,
    records_gradients: bool = False,
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """The function's own body then serves traced calls, arguments that are not plain, and kinds that bind to None.

    `bind` takes all arguments by name, and checks them. Its result takes the `arrays` in order, and by name those of
    the `sizes` that were given. `settings` gives, for the first tensor, any global state that `bind` reads.
    """

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        signature = inspect.signature(function)
        spellings: dict[Hashable, tuple[Spelling | None, dict[Hashable, _Kinds]]] = {}
        is_collective = "group" in signature.parameters and "comm" not in signature.parameters
        roles = Roles(arrays, sizes, ["group"] * is_collective, lambda x: type(x) in PLAIN, _is_constant)

        def spelled(key: Hashable, args: Any, kwargs: Any) -> tuple[Spelling | None, dict[Hashable, _Kinds]]:
            return spellings.setdefault(key, (spell(signature, roles, args, kwargs), {}))

        def bound_for(kinds: _Kinds, tensors: tuple[Any, ...], args: Any, kwargs: Any) -> Bound | None:
            for guards, known in kinds.bound:
                if all(map(operator.call, guards, tensors)):
                    return known
            if any(x.layout is not torch.strided or x.is_nested for x in tensors):
                return None
            (given := signature.bind(*args, **kwargs)).apply_defaults()
            known = bind(**given.arguments) if is_direct(tensors, records_gradients) else None
            kinds.bound.append(([tensor_guard(x, any_sizes=True) for x in tensors], known))
            return known

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_traced():
                return function(*args, **kwargs)
            values = *args, *kwargs.values(), None
            if tuple in (key := (*kwargs, *map(type, values))):
                values += tuple([item for x in values if type(x) is tuple and len(x) == 2 for item in x])
                key = *kwargs, *map(type, values)
            spelling, by_options = spellings.get(key) or spelled(key, args, kwargs)
            if spelling is None:
                return function(*args, **kwargs)
            pick_tensors, pick_arrays, pick_options, pick_sizes, size_names = spelling
            tensors, operands, lengths = pick_tensors(values), pick_arrays(values), pick_sizes(values)
            comm = is_collective and communicator.find(communicator.identify(kwargs.get("group"))[0])
            state = _ENVIRONMENT.get(_BACKEND), _ENVIRONMENT.get(_CHECK), settings and settings(tensors[0])
            if (kinds := by_options.get(key := (pick_options(values), state, comm, torch.is_grad_enabled()))) is None:
                if len(by_options) == _MOST_OPTIONS:
                    by_options.clear()
                kinds = by_options[key] = _Kinds([], Recent())
            known = kinds.recent.get(key := (lengths, tensors[0].numel(), tensors[-1].numel()))
            if known and all(map(operator.call, known[0], tensors)):
                return known[1](*operands)
            if (plan := bound_for(kinds, tensors, args, kwargs)) is None:
                return function(*args, **kwargs)
            run = plan(*operands, **dict(zip(size_names, lengths, strict=True))) if lengths else plan(*operands)
            kinds.recent.keep(key, ([*map(tensor_guard, tensors)], run))
            return run(*operands)

        _tables.append(spellings)
        return call

    return decorate


def _is_constant(x: Any) -> bool:
    return type(x) in _CONSTANTS or isinstance(x, Communicator)


def backend_variable() -> Hashable:
    return _ENVIRONMENT.get(_BACKEND)


def forget_all() -> None:
    """For whoever changes the tile tables."""
    for spellings in _tables:
        spellings.clear()

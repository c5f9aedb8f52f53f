"""A small call's time is host time. So a call like an earlier one skips validation and planning.

The first call of each kind runs as usual and is watched. It can be replayed if all that it did was to
launch one kernel on its arguments and return that kernel's outputs.
"""

import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from torch_api import _launch
from torch_api._library import is_direct
from xkern.launch.plan import Launch

P = ParamSpec("P")
Result = TypeVar("Result")

_MAX_RECIPES = 1024
_SCALARS = frozenset({type(None), bool, int, float, str, torch.dtype})


class _Recipe(NamedTuple):
    start: _launch.Start
    device: int
    sources: list[int]  # for each pointer, its place among the tensor arguments and then the outputs
    allocators: list[Callable[[], Tensor]]
    returned: int | tuple[int, ...]


def replayable(
    settings: Callable[[Tensor], Hashable | None] = lambda _: True,
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """`settings` gives, for the first tensor, any global state that the call reads; or None to forbid a replay."""

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        recipes: dict[Hashable, _Recipe | None] = {}

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values()) if kwargs else args
            if not is_direct(given):
                return function(*args, **kwargs)
            key: list[Any] = [os.environ.get("XKERN_BACKEND"), *kwargs]
            tensors, addresses = [], []
            for x in given:
                if type(x) in _SCALARS:
                    key.append((type(x), x))
                elif isinstance(x, Tensor) and x.layout is torch.strided:
                    tensors.append(x)
                    addresses.append(at := x.data_ptr())
                    key.append((x.shape, x.stride(), x.dtype, x.device, at % 16, addresses.index(at)))
                else:
                    return function(*args, **kwargs)
            if not tensors or (state := settings(tensors[0])) is None:
                return function(*args, **kwargs)
            recipe = recipes.get(frozen := (state, *key))
            if recipe is not None and (recipe.device < 0 or recipe.device == torch._C._cuda_getDevice()):
                outputs = [allocate() for allocate in recipe.allocators]
                addresses += [x.data_ptr() for x in outputs]
                recipe.start([addresses[source] for source in recipe.sources])
                wanted = recipe.returned
                return outputs[wanted] if isinstance(wanted, int) else tuple([outputs[n] for n in wanted])
            if frozen in recipes:
                return function(*args, **kwargs)
            with _launch.watching() as launches:
                result = function(*args, **kwargs)
            if len(recipes) == _MAX_RECIPES:
                recipes.clear()
            recipes[frozen] = _recipe(addresses, result, *launches[0]) if len(launches) == 1 else None
            return result

        forget_all.append(recipes.clear)
        return call

    return decorate


forget_all: list[Callable[[], None]] = []  # for whoever changes the tile tables


def _recipe(
    arguments: list[int], result: Any, plan: Launch, pointers: Sequence[Tensor], start: _launch.Start
) -> _Recipe | None:
    outputs = [x for x, spec in zip(pointers[-len(plan.outputs) :], plan.outputs, strict=True) if spec]
    written = [x.data_ptr() for x in outputs]
    places = arguments + written
    if 0 in places or set(arguments) & set(written) or any(x.data_ptr() not in places for x in pointers):
        return None
    forms, returned = [(x.shape, x.dtype) for x in outputs], []
    for x in result if isinstance(result, tuple) else (result,):
        if x.data_ptr() not in written or not x.is_contiguous():
            return None
        returned.append(index := written.index(x.data_ptr()))
        if x.nbytes != outputs[index].nbytes:
            return None
        forms[index] = x.shape, x.dtype
    sources = [places.index(x.data_ptr()) for x in pointers]
    allocators = [_launch.allocator(*form, pointers[0]) for form in forms]
    wanted = tuple(returned) if isinstance(result, tuple) else returned[0]
    return _Recipe(start, pointers[0].get_device(), sources, allocators, wanted)

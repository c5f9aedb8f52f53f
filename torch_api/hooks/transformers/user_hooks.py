"""Forward hooks of the user's own, which may read or edit tokens in ways that no result of a probe shows."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api._runtime import compat

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl", "torch_api")  # their hooks treat tokens alike
_LONG = 2**30


def of(modules: Iterable[torch.nn.Module]) -> list[int]:
    """Their ids."""
    return [key for module in modules for key, hook in compat.forward_hooks(module).items() if _is_users(hook)]


def _is_users(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).split(".")[0] not in _LIBRARIES


@contextlib.contextmanager
def refusing_picks(modules: Sequence[torch.nn.Module], length: int, may_read: bool = False) -> Iterator[None]:
    """Raises if a hook on one of these reads or writes some of a row's `length` tokens by their index."""
    watched = (Tensor.__setitem__,) if may_read else (Tensor.__setitem__, Tensor.__getitem__)
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(_Watch(watched, length))
        for module in (x for x in modules if of([x])):
            for register in (module.register_forward_pre_hook, module.register_forward_hook):
                stack.enter_context(register(functools.partial(watch.switch, True), prepend=True))
                stack.enter_context(register(functools.partial(watch.switch, False)))
        yield


class _Watch(TorchFunctionMode):
    def __init__(self, watched: Sequence[Any], length: int) -> None:
        super().__init__()
        self.watched, self.length, self.is_on = watched, length, False

    def switch(self, is_on: bool, *_: Any) -> None:
        self.is_on = is_on

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_on and func in self.watched and _picks(args[0], args[1], self.length):
            raise NotImplementedError("a hook picks tokens by their index in the shard")
        return func(*args, **(kwargs or {}))


def _picks(x: Tensor, index: Any, length: int) -> bool:
    """On a long row, since a slice such as `:100` takes all of a short one."""
    parts = index if isinstance(index, tuple) else (index,)
    if x.shape.count(length) != 1 or any(isinstance(part, Tensor) for part in parts):
        return False  # such an index may follow from the tokens' values
    return _LONG not in torch.empty([_LONG if size == length else size for size in x.shape], device="meta")[index].shape

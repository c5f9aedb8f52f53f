"""Puts code around a method of one object."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`owner.name(...)` becomes `around(the old method, ...)`. A deep copy of the owner calls its own.

    A module's hooks would not do, since peft calls `forward` directly.
    """
    method = getattr(owner, name)
    stock = method if name in vars(owner) else functools.partial(_by_class, owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, stock), method))


def _by_class(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 gives a layer a new class, and transformers then checkpoints only in that class's `forward`."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


def parameter_names(module: Any) -> tuple[str, ...]:
    """Those that `forward` takes by position."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return tuple(x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD)


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {names[n]: x for n, x in enumerate(args)} | kwargs


def as_given(given: dict[str, Any], count: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undoes `by_name` for `count` positional arguments. Reentrant checkpointing follows only those."""
    items = list(given.items())
    return tuple(x for _, x in items[:count]), dict(items[count:])

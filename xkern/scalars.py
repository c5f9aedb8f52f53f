"""Turns the scalars that users really pass, such as NumPy's and 0-d arrays, into Python's own."""

import functools
import inspect
import math
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")

_ALREADY_PLAIN = (type(None), bool, int, str)
_SCALAR, _ARRAY = re.compile(r"\b(bool|int|float|complex|str)\b"), re.compile("Tensor|Array")


def plain(name: str, value: Any, before_reading: Callable[[str, Any], None] = lambda *_: None) -> Any:
    """`before_reading` may refuse a value."""
    if type(value) in (tuple, list):
        return type(value)([x if type(x) in _ALREADY_PLAIN else plain(name, x, before_reading) for x in value])
    if type(value) is float:
        return math.nan if value != value else value  # NaNs are unequal, so a cache knows one only by identity
    if not hasattr(value, "tolist") or getattr(value, "shape", None) not in ((), (2,)):  # a window is a pair
        return value
    before_reading(name, value)
    try:
        return plain(name, value.tolist())
    except TypeError:
        raise TypeError(f"{name} is a traced value; it must be known when the call is traced") from None


def plain_scalars(
    function: Callable[P, Result], before_reading: Callable[[str, Any], None] = lambda *_: None
) -> Callable[P, Result]:
    """Converts each argument that is annotated as a scalar."""
    parameters = inspect.signature(function).parameters.values()
    names = tuple(p.name for p in parameters if _SCALAR.search(text := str(p.annotation)) and not _ARRAY.search(text))
    places = tuple(
        (n, p.name) for n, p in enumerate(parameters) if p.name in names and p.kind is p.POSITIONAL_OR_KEYWORD
    )

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for place, name in places:
            if place < len(args) and type(args[place]) not in _ALREADY_PLAIN:
                args = (*args[:place], plain(name, args[place], before_reading), *args[place + 1 :])
        for name, value in kwargs.items():
            if type(value) not in _ALREADY_PLAIN and name in names:
                kwargs[name] = plain(name, value, before_reading)
        return function(*args, **kwargs)

    return call

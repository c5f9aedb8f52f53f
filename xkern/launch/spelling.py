"""One way to write a call: which arguments go by position, which by name, and of which types they are."""

import inspect
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

Picker = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class Spelling(NamedTuple):
    """These pick from a call's values: its arguments in the order given, a None, and then the items of any pairs."""

    given_arrays: Picker
    arrays: Picker  # in the order that the op takes them, with None for those that are absent
    options: Picker
    sizes: Picker
    size_names: list[str]


class Roles(NamedTuple):
    """What a function's arguments are. An array may be named "pair[0]", for which a lone array stands too."""

    arrays: Sequence[str]
    sizes: Sequence[str]
    ignored: Collection[str]
    is_array: Callable[[Any], bool]
    is_constant: Callable[[Any], bool]


def spell(signature: inspect.Signature, roles: Roles, args: Sequence[Any], kwargs: dict[str, Any]) -> Spelling | None:
    """None if the call does not fit the signature, or if an argument is neither one of the arrays nor a constant."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return None
    given = [*zip(signature.parameters, args, strict=False), *kwargs.items(), ("", None)]
    absent, pairs = len(given) - 1, {name: x for name, x in given if type(x) is tuple and len(x) == 2}
    given += [(f"{name}[{n}]", x[n]) for name, x in pairs.items() for n in range(2)]
    arrays = {name: n for n, (name, x) in enumerate(given) if roles.is_array(x)}
    constants = {name: n for n, (name, x) in enumerate(given) if roles.is_constant(x)}
    places = [arrays.get(name, arrays.get(name.partition("[")[0], absent)) for name in roles.arrays]
    others = dict(given).keys() - {*arrays, *constants, *pairs, *roles.ignored}
    if others or not arrays or not {*arrays.values()} <= {*places}:
        return None
    sizes = {name: constants.pop(name) for name in roles.sizes if name in constants}
    pickers = [_picker([*x]) for x in (arrays.values(), places, constants.values(), sizes.values())]
    return Spelling._make((*pickers, [*sizes]))


def _picker(places: list[int]) -> Picker:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))

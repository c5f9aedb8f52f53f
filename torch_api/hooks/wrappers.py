"""Puts code around a method of one object, and reads the arguments of its calls."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from xkern import validate


def find_model(model: Any) -> tuple[str, Any]:
    """The library's own model, also inside a wrapper such as peft's or DDP's."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        for library, base in (("transformers", "PreTrainedModel"), ("diffusers", "ModelMixin")):
            if library in sys.modules and isinstance(module, getattr(sys.modules[library], base)):
                return library, module
    must = "a transformers model or a diffusers transformer; for your own, use shard, sdpa and gather"
    raise validate.wrong_type("model", model, must)


def denoisers(model: Any) -> list[Any] | None:
    """A diffusers pipeline's transformers and U-Nets, or None for anything else."""
    if "diffusers" not in sys.modules or isinstance(model, torch.nn.Module) or not hasattr(model, "components"):
        return None
    parts = [(name, x) for name, x in model.components.items() if isinstance(x, torch.nn.Module)]
    found = [x for name, x in parts if "transformer" in name or name.startswith("unet")]
    if not found:
        raise NotImplementedError(f"{type(model).__name__} has no transformer among its components")
    return list(dict.fromkeys(found))


def names_in_code(owner: Any) -> set[str]:
    """The globals and attributes that its methods mention."""
    methods = [x for kind in type(owner).__mro__ for x in vars(kind).values() if inspect.isfunction(x)]
    return {name for x in methods for name in getattr(inspect.unwrap(x), "__code__", x.__code__).co_names}


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """`owner.name(...)` becomes `around(the old method, ...)`. A deep copy of the owner calls its own.

    A module's hooks would not do, since peft calls `forward` directly.
    """
    method = getattr(owner, name)
    if name in vars(owner):
        stock = method
    elif any(kind.__module__.startswith("diffusers") for kind in type(owner).__mro__):
        stock = functools.partial(getattr(type(owner), name), owner)  # the compiler cannot look into its marked classes
    else:
        stock = functools.partial(_by_class, owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, stock), method))


def wrap_once(owner: Any, name: str, around: Callable[..., Any], *first: Any) -> None:
    """`wrap` with `around(*first, the old method, ...)`, unless that is what the owner calls now."""
    method = vars(owner).get(name)
    if not (isinstance(method, functools.partial) and method.func is around):
        wrap(owner, name, functools.partial(around, *first))


def _by_class(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 gives a layer a new class, and transformers then checkpoints only in that class's `forward`."""
    return getattr(type(owner), name)(owner, *args, **kwargs)


def parameter_names(module: Any) -> tuple[str, ...]:
    """Those that `forward` takes by position. Its `*args` stand for the rest of a base class's."""
    names: tuple[str, ...] = ()
    for forward in (vars(x)["forward"] for x in type(module).__mro__ if "forward" in vars(x)):
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        rest = [x.name for x in parameters if x.kind is x.POSITIONAL_OR_KEYWORD][len(names) :]
        names += tuple(rest if {*rest}.isdisjoint(names) else ())
        if not any(x.kind is x.VAR_POSITIONAL for x in parameters):
            break
    return names


def by_name(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {names[n] if n < len(names) else f"argument {n}": x for n, x in enumerate(args)} | kwargs


def map_tensors(function: Callable[[str, Tensor], Tensor], x: Any, name: str = "") -> Any:
    """`function` also gets each tensor's name, such as "position_embeddings[0]". It does not look into a dict."""
    if isinstance(x, Tensor):
        return function(name, x)
    if type(x) in (tuple, list):
        return type(x)([map_tensors(function, item, f"{name}[{n}]") for n, item in enumerate(x)])
    return x


def map_values(function: Callable[[str, Tensor], Tensor], given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: map_tensors(function, x, name) for name, x in given.items()}


def tensors_among(given: Mapping[str, Any]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_values(found.setdefault, given)
    return found


def as_given(given: dict[str, Any], count: int) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undoes `by_name` for `count` positional arguments. Reentrant checkpointing follows only those."""
    items = list(given.items())
    return tuple(x for _, x in items[:count]), dict(items[count:])

"""Describes everything that a program can name. `stored/surface.json` is this, for the release."""

import importlib
import inspect

import torch

MODULES = ("xkern", "xkern.torch", "xkern.jax", "torch_api", "jax_api")


def _parameters(function):
    def default(value):
        return None if value is inspect.Parameter.empty else repr(value)

    return [
        f"{p.name}|{p.kind.name}|{default(p.default) or ''}" for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    """For each exported function, class and public method: "name|kind|default" of each parameter."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            exported = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(exported)
            for method, function in inspect.getmembers(exported, callable) if inspect.isclass(exported) else ():
                if not method.startswith("_"):
                    found[f"{module.__name__}.{name}.{method}"] = _parameters(function)
    return found


def schemas():
    importlib.import_module("xkern.torch")
    return {x.name: str(x) for x in torch._C._jit_get_all_schemas() if x.name.startswith("xkern::")}

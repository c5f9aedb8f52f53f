"""Matches a launch plan to its kernel's parameters."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
from typing import Any, NamedTuple

import numpy as np

from xkern.launch.plan import Launch

TRITON_TYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "uint8": "u8",
    "int8": "i8",
    "int32": "i32",
    "int64": "i64",
}


class Bound(NamedTuple):
    kernel: Any
    names: tuple[str, ...]  # every parameter, in order
    scalars: tuple[Any, ...]
    constants: dict[str, Any]


def triton_obstacle(gpu: bool, arch: int) -> str | None:
    """Why the kernels cannot run on such a device, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton; Linux only)"
    from triton import knobs

    if not gpu:
        return None if knobs.runtime.interpret else "on a CPU it needs TRITON_INTERPRET=1, set before import"
    if knobs.runtime.interpret:
        return "TRITON_INTERPRET=1 is set, and the interpreter reads host memory only"
    return None if arch >= 80 else f"it needs compute capability 80 or later, and this GPU has {arch}"


@functools.cache
def _load(path: str) -> tuple[Any, tuple[str, ...], frozenset[str]]:
    module, name = path.rsplit(".", 1)
    kernel = getattr(importlib.import_module(f"xkern.kernels.{module}"), name)
    parameters = inspect.signature(kernel.fn).parameters
    constexprs = frozenset(key for key, value in parameters.items() if value.annotation is not value.empty)
    return kernel, tuple(parameters), constexprs


def _constant(value: Any) -> Any:
    """A dataclass passes many constants as one, but the compiler wants each field marked."""
    import triton.language as tl
    from triton import knobs

    if knobs.runtime.interpret or not dataclasses.is_dataclass(type(value)):
        return value
    return type(value)(**{name: tl.constexpr(item) for name, item in vars(value).items()})


def bind(plan: Launch) -> Bound:
    kernel, names, constexprs = _load(plan.kernel)
    ordered = sorted(plan.arguments, key=names.index)
    scalars = tuple(plan.arguments[name] for name in ordered if name not in constexprs)
    constants = {name: _constant(plan.arguments[name]) for name in ordered if name in constexprs}
    return Bound(kernel, names, scalars, constants)


def scalar_dtype(value: Any) -> str:
    if isinstance(value, int):
        return "int32" if -(2**31) <= value < 2**31 else "int64"
    return "float32" if isinstance(value, np.float32) else "float64"

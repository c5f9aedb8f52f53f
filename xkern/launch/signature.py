"""Matches a launch plan to its kernel's parameters."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import operator
from collections.abc import Callable, Mapping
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
_GLUON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")


class Signature(NamedTuple):
    kernel: Any
    scalars: Callable[[Mapping[str, Any]], tuple[Any, ...]]  # picks them from a plan's arguments, in order
    constants: Callable[[Mapping[str, Any]], tuple[Any, ...]]
    constant_names: tuple[str, ...]
    integers: Callable[[Mapping[str, Any]], tuple[Any, ...]]  # those of the scalars
    places: Mapping[str, int]  # of the arrays by name: the inputs and then the outputs


class Arguments(NamedTuple):
    kernel: Any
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


def gluon_obstacle(arch: int) -> str | None:
    """The same for the Gluon kernels, where Triton can run."""
    if arch != 90:
        return "it needs a Hopper GPU (compute capability 90), such as an H100"
    import triton

    if triton.__version__.split(".")[:2] not in [version.split(".") for version in _GLUON_VERSIONS]:
        return (
            f"Gluon still changes, so it needs Triton {' or '.join(_GLUON_VERSIONS)}, and this is {triton.__version__}"
        )
    return None


_signatures: dict[str, Signature] = {}


def signature_of(plan: Launch) -> Signature:
    if plan.kernel not in _signatures:
        module, name = f"xkern.kernels.{plan.kernel}".rsplit(".", 1)
        kernel = getattr(_import_hashed(module), name)
        parameters = inspect.signature(kernel.fn).parameters
        given = [x for x in parameters.values() if x.name in plan.arguments]
        scalars, constants = ([x.name for x in given if (x.annotation is x.empty) == kind] for kind in (True, False))
        integers = [x for x in scalars if isinstance(plan.arguments[x], int)]
        places = {x: n for n, x in enumerate(x for x in parameters if x not in plan.arguments)}
        _signatures[plan.kernel] = Signature(
            kernel, _picker(scalars), _picker(constants), tuple(constants), _picker(integers), places
        )
    return _signatures[plan.kernel]


def _picker(names: list[str]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    if len(names) == 1:
        return lambda arguments: (arguments[names[0]],)
    return operator.itemgetter(*names) if names else lambda _: ()


@functools.cache
def _import_hashed(name: str) -> Any:
    """Imports a module of kernels, and has Triton hash each helper before the functions that call it.

    A function's hash depends on which of its helpers were hashed before. Left to the order of the calls, it would
    differ between processes, and they would miss each other's kernels in the disk cache.
    """
    from triton.runtime.jit import JITFunction

    module = importlib.import_module(name)
    for member in list(vars(module).values()):
        if inspect.ismodule(member) and member.__name__.startswith("xkern."):
            _import_hashed(member.__name__)
        elif isinstance(member, JITFunction) and member.__module__ != name:
            _import_hashed(member.__module__)
        elif isinstance(member, JITFunction):
            _ = member.cache_key
    return module


def _constant(value: Any) -> Any:
    """A dataclass passes many constants as one, but the compiler wants each field marked."""
    import triton.language as tl
    from triton import knobs

    if knobs.runtime.interpret or not dataclasses.is_dataclass(type(value)):
        return value
    return type(value)(**{x.name: tl.constexpr(getattr(value, x.name)) for x in dataclasses.fields(value)})


def arguments_of(plan: Launch) -> Arguments:
    signature = signature_of(plan)
    constants = zip(signature.constant_names, map(_constant, signature.constants(plan.arguments)), strict=True)
    return Arguments(signature.kernel, signature.scalars(plan.arguments), dict(constants))


def scalar_dtype(value: Any) -> str:
    if isinstance(value, int):
        return "int32" if -(2**31) <= value < 2**31 else "int64"
    return "float32" if isinstance(value, np.float32) else "float64"

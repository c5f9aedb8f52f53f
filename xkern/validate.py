"""Argument checks with one wording: the argument, what it was, what it must be."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern.framework import Array, Framework

FLOATS = ("float16", "bfloat16", "float32")
FLOAT32_MAX = float(np.finfo(np.float32).max)
INDICES = ("int32", "int64")
INTEGERS = (*INDICES, "int16", "int8", "uint32", "uint16", "uint8")


def invalid(name: str, was: object, must: str) -> ValueError:
    return ValueError(f"{name} is {was!r}; it must be {must}")


def wrong_shape(name: str, x: Array, must: object) -> ValueError:
    return ValueError(f"{name} has shape {tuple(x.shape)}; it must be {must}")


def wrong_type(name: str, was: object, must: str) -> TypeError:
    return TypeError(f"{name} is of type {type(was).__name__}; it must be {must}")


def one_of(name: str, value: object, options: Sequence[object]) -> None:
    if value not in options:
        raise invalid(name, value, "one of " + ", ".join(repr(option) for option in options))


def integer(name: str, value: Any, minimum: int | None = None) -> None:
    # Duck typing admits NumPy's integers and the symbolic ones of torch.compile, but no arrays.
    if isinstance(value, bool) or not (isinstance(value, int) or _is_integer_like(value)):
        raise wrong_type(name, value, "a Python int")
    if minimum is not None and value < minimum:
        raise invalid(name, value, f"at least {minimum}")


def _is_integer_like(value: object) -> bool:
    return hasattr(value, "__index__") and not hasattr(value, "__len__")


def real(name: str, value: Any, finite: bool = True) -> None:
    if not isinstance(value, int | float) and (not hasattr(value, "__float__") or hasattr(value, "__len__")):
        raise wrong_type(name, value, "a Python number")
    if finite and not -math.inf < value < math.inf:
        raise invalid(name, value, "finite")


def fits(name: str, value: Any, dtype: str) -> None:
    """Checks that arithmetic in `dtype` takes a number as it is, where the frameworks would wrap or cut it."""
    if "int" in dtype:
        largest = 2 ** (int(dtype.partition("int")[2]) - (dtype[0] != "u")) - 1
        # As in PyTorch, a negative number may stand for subtraction among unsigned ones.
        if not -largest - (dtype[0] != "u") <= value <= largest or value % 1:
            raise invalid(name, value, f"a whole number that {dtype} can hold")
    elif dtype in FLOATS and FLOAT32_MAX < abs(value) < math.inf:
        raise invalid(name, value, "within the range of float32")


def flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise wrong_type(name, value, "a bool")


def array(
    fw: Framework,
    name: str,
    x: Array,
    dtypes: Sequence[str] | None = None,
    *,
    shape: Sequence[int] | None = None,
    beside: Array | None = None,
) -> None:
    """Checks that `x` is an array, and its dtype, shape and device where they are given."""
    if not fw.is_array(x):
        raise wrong_type(name, x, "an array")
    if dtypes is not None and fw.dtype(x) not in dtypes:
        raise TypeError(f"{name} has dtype {fw.dtype(x)}; it must be {' or '.join(dtypes)}")
    if shape is not None:
        has_shape(name, x, shape)
    if beside is not None and fw.device(x) != fw.device(beside):
        raise ValueError(f"{name} is on {fw.device(x)}; it must be on {fw.device(beside)}")


def has_shape(name: str, x: Array, shape: Sequence[int]) -> None:
    if tuple(x.shape) != tuple(shape):
        raise wrong_shape(name, x, tuple(shape))


def axes(name: str, x: Array, *labels: str) -> None:
    """Checks the number of axes against labels such as "B", "S" or "..."."""
    fixed = len([label for label in labels if label != "..."])
    if x.ndim < fixed or (x.ndim > fixed and "..." not in labels):
        raise wrong_shape(name, x, f"[{', '.join(labels)}]")


def promoted(*dtypes: str) -> str:
    """The promoted type of fp16, bf16 and fp32 operands, on which the frameworks agree."""
    return dtypes[0] if all(dtype == dtypes[0] for dtype in dtypes) else "float32"

"""`xkern.scalars` for PyTorch, where a 0-d tensor may carry a derivative."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad

from torch_api._runtime import compat
from xkern import scalars

P = ParamSpec("P")
Result = TypeVar("Result")


def plain_scalars(function: Callable[P, Result]) -> Callable[P, Result]:
    return scalars.plain_scalars(function, check_constant)


def check_constant(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        return
    has_tangent = compat.in_forward_mode() and forward_ad.unpack_dual(value).tangent is not None
    if has_tangent or (value.requires_grad and torch.is_grad_enabled()):
        raise NotImplementedError(f"{name} needs a gradient, and xkern has none for it; detach it")

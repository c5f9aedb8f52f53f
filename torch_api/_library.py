"""Registers functions as `torch.library` ops, and skips the dispatcher where it adds nothing."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN = (Tensor, torch.nn.Parameter)


def is_traced() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_direct(arguments: Iterable[Any]) -> bool:
    """Whether these are real tensors in memory, and nothing records, traces or transforms the call."""
    if is_traced():
        return False
    if forward_ad._current_level >= 0:
        _refuse_tangents(arguments)
    recording = torch.is_grad_enabled()
    for x in arguments:
        if type(x) in PLAIN:
            if (recording and x.requires_grad) or x.is_meta or x.is_neg():
                return False
        elif isinstance(x, Tensor):
            return False
    return True


def _refuse_tangents(arguments: Iterable[Any]) -> None:
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments):
        raise NotImplementedError("xkern has reverse-mode gradients only; forward mode would drop the tangent")


def define(
    signature: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Defines `torch.ops.xkern.<name>` from "name(arguments) -> results", and returns a way to call it."""
    name, bracket, rest = signature.partition("(")
    op = torch.library.custom_op(f"xkern::{name}", compute, mutates_args=(), schema=bracket + rest)
    op.register_fake(fake)
    if backward is not None:
        op.register_autograd(backward, setup_context=save)

    def call(*arguments: Any) -> Any:
        return compute(*arguments) if is_direct(arguments) else op(*arguments)

    return call

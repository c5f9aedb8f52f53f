"""Registers functions as `torch.library` ops, and skips the dispatcher where it adds nothing."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api._runtime.compat import is_traced
from xkern.backends import checks_enabled

PLAIN = (Tensor, torch.nn.Parameter)
_NO_FORWARD_MODE = "xkern has reverse-mode gradients only; forward mode would drop the tangent"


def is_direct(arguments: Iterable[Any], ignoring_gradients: bool = False) -> bool:
    """Whether these are real tensors in memory, and nothing differentiates, traces or transforms the call."""
    if is_traced():
        return False
    differentiating = not ignoring_gradients and torch.is_grad_enabled()
    for x in arguments:
        if type(x) in PLAIN:
            if (differentiating and x.requires_grad) or x.is_meta or x.is_neg():
                return False
        elif x is not None and isinstance(x, Tensor):
            return False
    return True


def needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def can_check_values(indices: Tensor) -> bool:
    """Whether reading them costs no wait, or XKERN_CHECK=1 accepts one."""
    return not indices.is_cuda or (checks_enabled() and not torch.cuda.is_current_stream_capturing())


def define(
    signature: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    *,
    ordered: bool = False,
) -> Callable[..., Any]:
    """Defines `torch.ops.xkern.<name>` from "name(arguments) -> results", and returns a way to call it.

    An op that communicates must be `ordered`, since each rank's compiler sees only that rank's use of the result.
    """
    name, bracket, rest = signature.partition("(")

    def traced(*arguments: Any) -> Any:
        if ordered:
            compat.never_recompute_ordered_ops()
        return fake(*arguments)

    op = torch.library.custom_op(f"xkern::{name}", _reverse_only(compute), mutates_args=(), schema=bracket + rest)
    op.register_fake(_reverse_only(traced))
    if ordered:
        compat.keep_in_order(op)
    if backward is not None:
        op.register_autograd(backward, setup_context=save)
    transformable = op
    if not rest.endswith("()"):
        op.register_vmap(_one_by_one(op))
        transformable = _transformable(name, op, save, backward)

    eager = op if backward is None else eager_function(name, compute, save, backward)

    def call(*arguments: Any) -> Any:
        if is_direct(arguments):
            return compute(*arguments)
        if is_direct(arguments, ignoring_gradients=True):
            return eager(*arguments)
        if not torch.compiler.is_compiling() and (compat.transforms_active() or compat.in_forward_mode()):
            return transformable(*arguments)
        return op(*arguments)

    return call


def _reverse_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch gives a custom op a tangent of zero, also in an exported or compiled program."""

    def checked(*arguments: Any) -> Any:
        if compat.in_forward_mode():
            raise NotImplementedError(_NO_FORWARD_MODE)
        return function(*arguments)

    return checked


def _one_by_one(op: Any) -> Callable[..., Any]:
    def rule(info: Any, axes: tuple[Any, ...], *arguments: Any) -> Any:
        results = [
            op(*(x.select(axis, n) if isinstance(axis, int) else x for x, axis in zip(arguments, axes, strict=True)))
            for n in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return type(results[0])(map(torch.stack, zip(*results, strict=True))), 0

    return rule


def eager_function(name: str, compute: Any, save: Any, gradients: Any) -> Any:
    """Records the gradient in a fraction of the time that the op's own wrappers take."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        result = compute(*arguments)
        save(ctx, arguments, result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(f"xkern_{name}", (torch.autograd.Function,), methods)
    return function.apply


def _transformable(name: str, op: Any, save: Any, gradients: Any) -> Any:
    """`torch.func` takes an `autograd.Function`, but not the gradient that is registered with an op."""

    class Function(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*arguments: Any) -> Any:
            result = op(*arguments)
            return tuple(result) if isinstance(result, list) else result

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            if save is not None:
                save(ctx, inputs, output)

        @staticmethod
        def backward(ctx: Any, *grads: Any) -> Any:
            if gradients is None:
                raise NotImplementedError(f"xkern has first-order gradients only, and none of {name}")
            return gradients(ctx, *grads)

        @staticmethod
        def jvp(_ctx: Any, *_tangents: Any) -> Any:
            raise NotImplementedError(_NO_FORWARD_MODE)

    return Function.apply

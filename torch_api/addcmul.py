"""addcmul for PyTorch."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.binding import bound
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define, is_direct
from torch_api._runtime.memory import check_not_expanded, is_gapless, is_same_view, may_overlap
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings, validate
from xkern.launch.plan import Bound
from xkern.ops import addcmul as shared


def _bind(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Any, out: Any, backend: str | None) -> Bound | None:
    shared.check(TORCH, operands := (input, tensor1, tensor2), value, backend)
    if out is not None or (dtype := _result_dtype(operands)).is_complex:
        return None
    return shared.bind(TORCH, operands, value, TORCH.dtype_name(dtype), backend)


@docstrings.addcmul
@bound(_bind, shared.NAMES, sizes=["value"])
@plain_scalars
def addcmul(
    input: Tensor,
    tensor1: Tensor,
    tensor2: Tensor,
    *,
    value: complex = 1,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`input + value * tensor1 * tensor2`. All three broadcast, and none is copied."""
    operands = (input, tensor1, tensor2)
    shared.check(TORCH, operands, value, backend)
    if out is None:
        return _functional(operands, value, backend)
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (*operands, out)):
        raise ValueError("out is given while a tensor requires grad; it must be None, or use addcmul_")
    return _write("out", out, operands, value, backend)


@docstrings.addcmul
@plain_scalars
def addcmul_(
    input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: complex = 1, backend: str | None = None
) -> Tensor:
    """`addcmul` into `input`."""
    operands = (input, tensor1, tensor2)
    shared.check(TORCH, operands, value, backend)
    return _write("input", input, operands, value, backend)


def _result_dtype(operands: tuple[Tensor, ...]) -> torch.dtype:
    """PyTorch's rule: a tensor without axes counts only where it is of a higher kind than the others."""
    with_axes = [x.dtype for x in operands if x.ndim]
    scalars = [x.dtype for x in operands if not x.ndim]
    if not with_axes or not scalars:
        return functools.reduce(torch.promote_types, with_axes or scalars)
    major, minor = (functools.reduce(torch.promote_types, with_axes), functools.reduce(torch.promote_types, scalars))
    if minor.is_complex and major.is_floating_point:
        return torch.promote_types(major, torch.complex32)
    return torch.promote_types(major, minor) if _kind(minor) > _kind(major) else major


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _functional(operands: tuple[Tensor, ...], value: Any, backend: str | None) -> Tensor:
    if any(x.is_complex() for x in operands) and backend != "triton":
        # Autograd already knows the conjugates that complex gradients need.
        return torch.addcmul(operands[0], operands[1], operands[2], value=value)
    return _addcmul(*operands, value, backend)


def _write(name: str, out: Tensor, operands: tuple[Tensor, ...], value: Any, backend: str | None) -> Tensor:
    validate.array(TORCH, name, out, shape=shared.broadcast_shape(operands), beside=operands[0])
    dtype = _result_dtype(operands)
    if _kind(out.dtype) < _kind(dtype):
        raise TypeError(f"{name} has dtype {TORCH.dtype(out)}; it must hold the {TORCH.dtype_name(dtype)} result")
    check_not_expanded(name, out)
    if not is_direct((*operands, out)):
        # The backward pass reads the factors, and one of them may be `out`.
        first, *factors = operands
        return out.copy_(_functional((first, *(x.clone() if x is out else x for x in factors)), value, backend))
    entangled = [
        (label, x)
        for label, x in zip(shared.NAMES, operands, strict=True)
        if may_overlap(out, x) and not is_same_view(out, x)
    ]
    for label, x in entangled:
        if is_gapless(x) and is_gapless(out):
            raise ValueError(f"{name} overlaps {label} in part; it must be that very tensor, or apart from it")
    shared.check_value(value, TORCH.dtype_name(dtype))
    plan = shared.plan(TORCH, operands, value, backend, out)
    if plan is None or entangled or out.dtype != dtype:
        return out.copy_(_functional(operands, value, backend))
    TORCH.launch(plan, operands, [out])
    torch.autograd.graph.increment_version(out)
    return out


def _compute(a: Tensor, b: Tensor, c: Tensor, value: Any, backend: str | None) -> Tensor:
    return shared.forward(TORCH, (a, b, c), value, TORCH.dtype_name(_result_dtype((a, b, c))), backend)


def _fake(a: Tensor, b: Tensor, c: Tensor, *_: Any) -> Tensor:
    return a.new_empty(shared.broadcast_shape((a, b, c)), dtype=_result_dtype((a, b, c)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    a, b, c, ctx.value, ctx.backend = inputs
    ctx.specs = [(x.shape, x.dtype) for x in (a, b, c)]
    ctx.save_for_backward(b if ctx.needs_input_grad[2] else None, c if ctx.needs_input_grad[1] else None)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    passes_through = ctx.specs[0][0] == grad.shape
    wanted = [ctx.needs_input_grad[0] and not passes_through, *ctx.needs_input_grad[1:3]]
    # Of an operand that was not saved, the backward pass reads only the shape and dtype.
    operands = [
        grad.new_empty((), dtype=dtype).expand(shape) if x is None else x
        for x, (shape, dtype) in zip((None, *ctx.saved_tensors), ctx.specs, strict=True)
    ]
    computed = list(_backward(grad, *operands, ctx.value, wanted, ctx.backend)) if any(wanted) else []
    grads = [computed.pop(0) if want else None for want in wanted]
    if passes_through and ctx.needs_input_grad[0]:
        grads[0] = grad.to(ctx.specs[0][1])
    return *grads, None, None


def _compute_backward(grad: Tensor, a: Tensor, b: Tensor, c: Tensor, *rest: Any) -> list[Tensor]:
    return [x for x in shared.backward(TORCH, grad, (a, b, c), *rest) if x is not None]


def _fake_backward(
    _grad: Tensor, a: Tensor, b: Tensor, c: Tensor, _value: Any, wanted: list[bool], _backend: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, want in zip((a, b, c), wanted, strict=True) if want]


_addcmul = define(
    "addcmul(Tensor a, Tensor b, Tensor c, Scalar value, str? backend) -> Tensor", _compute, _fake, _save, _gradients
)
_backward = define(
    "addcmul_backward(Tensor grad, Tensor a, Tensor b, Tensor c, Scalar value, bool[] wanted, str? backend)"
    " -> Tensor[]",
    _compute_backward,
    _fake_backward,
)

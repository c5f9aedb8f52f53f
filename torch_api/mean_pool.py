"""Mean pooling over packed sequences for PyTorch."""

import functools
from typing import Any

from torch import Tensor

from torch_api._runtime.binding import bound
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import can_check_values, define
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings
from xkern.backends import checks_enabled
from xkern.launch.plan import Bound
from xkern.ops import mean_pool as shared

_OPTIONS = "SymInt max_seqlen, SymInt kernel_size, SymInt stride, bool keep_tail, float fill, bool nosa, str? backend"


def _bind(x: Tensor, cu_seqlens: Tensor, keep_tail: bool = False, fill: float = 0.0, **others: Any) -> Bound | None:
    plan = shared.bind(TORCH, x, cu_seqlens, shared.Options(keep_tail=keep_tail, fill=fill, **others))
    return plan if x.is_cuda and not checks_enabled() else None  # otherwise each call checks the values


@docstrings.mean_pool
@bound(functools.partial(_bind, nosa=False), ["x", "cu_seqlens"], sizes=["max_seqlen"])
@plain_scalars
def mean_pool(
    x: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    kernel_size: int = 32,
    stride: int = 16,
    keep_tail: bool = False,
    fill: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """The means of sliding windows over each packed sequence, as [B, M, ...]."""
    return _run(x, cu_seqlens, shared.Options(max_seqlen, kernel_size, stride, keep_tail, fill, False, backend))


@docstrings.mean_pool
@bound(lambda cis_score, **rest: _bind(cis_score, nosa=True, **rest), ["cis_score", "cu_seqlens"], ["max_seqlen"])
@plain_scalars
def nosa_mean_pooling(
    cis_score: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    kernel_size: int = 32,
    stride: int = 16,
    *,
    backend: str | None = None,
) -> Tensor:
    """`mean_pool` in NOSA's form, [H, N, M]. Each token's row holds its sequence's means, and then zeros."""
    return _run(cis_score, cu_seqlens, shared.Options(max_seqlen, kernel_size, stride, False, 0.0, True, backend))


def _run(x: Tensor, cu_seqlens: Tensor, options: shared.Options) -> Tensor:
    shared.check(TORCH, x, cu_seqlens, options)
    return _pool(x, cu_seqlens, *options)


def _compute(x: Tensor, cu_seqlens: Tensor, *options: Any) -> Tensor:
    if can_check_values(cu_seqlens):
        shared.check_bounds(cu_seqlens.cpu().numpy(), x.shape[0], options[0])
    return shared.forward(TORCH, x, cu_seqlens, shared.Options(*options))


def _fake(x: Tensor, cu_seqlens: Tensor, *options: Any) -> Tensor:
    return x.new_empty(shared.output_shape(tuple(x.shape), cu_seqlens.shape[0] - 1, shared.Options(*options)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ARG001
    x, cu_seqlens, *ctx.options = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(cu_seqlens)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(grad, *ctx.saved_tensors, ctx.shape, *ctx.options), None, *[None] * len(ctx.options)


_pool = define(f"mean_pool(Tensor x, Tensor cu_seqlens, {_OPTIONS}) -> Tensor", _compute, _fake, _save, _gradients)
_backward = define(
    f"mean_pool_backward(Tensor grad, Tensor cu_seqlens, SymInt[] shape, {_OPTIONS}) -> Tensor",
    lambda grad, bounds, shape, *options: shared.backward(TORCH, grad, bounds, tuple(shape), shared.Options(*options)),
    lambda grad, _bounds, shape, *_: grad.new_empty(shape),
)

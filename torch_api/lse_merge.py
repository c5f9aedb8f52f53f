"""The LSE merge for PyTorch."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.binding import bound
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define, is_direct, needs_grad
from torch_api._runtime.memory import check_not_expanded, may_overlap
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings
from xkern.backends import choose
from xkern.launch.plan import Bound
from xkern.ops import lse_merge as shared

_OPTIONS = "str lse_layout, float log_base, str? backend"


def _bind_pair(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, **options: Any) -> Bound:
    return shared.bind_pair(TORCH, (out_a, lse_a), (out_b, lse_b), shared.Options(**options))


@docstrings.lse_merge
@bound(_bind_pair, shared.PAIR)
@plain_scalars
def lse_merge(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    *,
    lse_layout: str = "hs",
    log_base: float = math.e,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges two attention results over disjoint keys, and returns the output and its LSE."""
    options = shared.Options(lse_layout, log_base, backend)
    shared.check_pair(TORCH, (out_a, lse_a), (out_b, lse_b), options)
    return _merge(out_a, lse_a, out_b, lse_b, *options)


@docstrings.lse_merge
@bound(lambda outs, lses, **options: shared.bind_stack(TORCH, (outs, lses), shared.Options(**options)), shared.STACK)
@plain_scalars
def lse_merge_many(
    outs: Tensor, lses: Tensor, *, lse_layout: str = "hs", log_base: float = math.e, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Merges the parts stacked on axis 0, in one pass."""
    options = shared.Options(lse_layout, log_base, backend)
    shared.check_stack(TORCH, (outs, lses), options)
    return _merge_many(outs, lses, *options)


@docstrings.lse_merge
@plain_scalars
def lse_merge_(
    out: Tensor,
    lse: Tensor,
    block_out: Tensor,
    block_lse: Tensor,
    *,
    lse_layout: str = "hs",
    log_base: float = math.e,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges a block into `out` and `lse`, which may be views, and returns them. `out` keeps its dtype."""
    options = shared.Options(lse_layout, log_base, backend)
    tensors = (out, lse, block_out, block_lse)
    shared.check_pair(TORCH, tensors[:2], tensors[2:], options, ("out", "lse", "block_out", "block_lse"))
    check_not_expanded("out", out)
    check_not_expanded("lse", lse)
    if is_direct(tensors) and choose(backend, TORCH.target(out)) == "triton" and _can_overwrite(*tensors):
        shared.merge(TORCH, (out, lse), [(block_out, block_lse)], options, TORCH.dtype(out), into=(out, lse))
        torch.autograd.graph.increment_version([out, lse])
        return out, lse
    # The backward pass reads the old values.
    recording = needs_grad(*tensors)
    merged_out, merged_lse = _merge(*(x.clone() if recording else x for x in tensors), *options)
    return out.copy_(merged_out), lse.copy_(merged_lse)


def _can_overwrite(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> bool:
    flattens = out.ndim <= 4 or (out.is_contiguous() and lse.is_contiguous())
    return flattens and out.stride(-1) == 1 and not (may_overlap(out, block_out) or may_overlap(lse, block_lse))


def _compute(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, *options: Any) -> shared.Part:
    return shared.merge(TORCH, (out_a, lse_a), [(out_b, lse_b)], shared.Options(*options))


def _fake(out_a: Tensor, lse_a: Tensor, out_b: Tensor, *_: Any) -> shared.Part:
    dtype = torch.promote_types(out_a.dtype, out_b.dtype)
    return out_a.new_empty(out_a.shape, dtype=dtype), lse_a.new_empty(lse_a.shape)


def _compute_backward(
    grad: Tensor, lse_grad: Tensor, outs: Tensor, lses: Tensor, out: Tensor | None, lse: Tensor | None, *options: Any
) -> list[Tensor]:
    lead = None if out is None else (out, lse)
    lead_grads, stack_grads = shared.backward(TORCH, (grad, lse_grad), lead, (outs, lses), shared.Options(*options))
    return [x.contiguous() for x in (*stack_grads, *(lead_grads or ()))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:  # noqa: ARG001
    ctx.save_for_backward(*inputs[:-3])
    ctx.options = inputs[-3:]


def _pair_backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    out_a, lse_a, out_b, lse_b = ctx.saved_tensors
    grads = _backward(grad, lse_grad, out_b[None], lse_b[None], out_a, lse_a, *ctx.options)
    return grads[2], grads[3], grads[0][0], grads[1][0], None, None, None


def _stack_backward(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, lse_grad, *ctx.saved_tensors, None, None, *ctx.options), None, None, None


_merge = define(
    f"lse_merge(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, {_OPTIONS}) -> (Tensor, Tensor)",
    _compute,
    _fake,
    _save,
    _pair_backward,
)
_merge_many = define(
    f"lse_merge_many(Tensor outs, Tensor lses, {_OPTIONS}) -> (Tensor, Tensor)",
    lambda outs, lses, *options: shared.merge_stack(TORCH, (outs, lses), shared.Options(*options)),
    lambda outs, lses, *_: (outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])),
    _save,
    _stack_backward,
)
_backward = define(
    "lse_merge_backward(Tensor grad, Tensor lse_grad, Tensor outs, Tensor lses, Tensor? out, Tensor? lse, "
    f"{_OPTIONS}) -> Tensor[]",
    _compute_backward,
    lambda *arguments: [x.new_empty(x.shape) for x in arguments[2:6] if x is not None],
)

"""Attention and ring attention for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from torch_api import _compat, _ranks, _tape
from torch_api._agreement import describe
from torch_api._framework import TORCH
from torch_api._library import define, needs_grad
from torch_api._replay import replayable
from torch_api._scalars import plain_scalars
from torch_api._vendors import switched_off, vendors
from xkern import validate
from xkern.backends import ALL_BACKENDS, check_backend
from xkern.ops.attention.block import Upstream
from xkern.ops.attention.options import Inputs, Options, check, parse_segments, parse_window
from xkern.ring import layouts
from xkern.ring.backward import backward
from xkern.ring.forward import forward
from xkern.ring.ranks import Ranks

SegmentIds = Tensor | tuple[Tensor, Tensor] | None

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_ids, Tensor? k_ids, Tensor? block_mask, str? group, bool causal, "
    "float? scale, SymInt left, SymInt right, float? softcap, SymInt block_size, str layout, SymInt? seq_len, "
    "SymInt joint_len, str? backend, bool deterministic=False"
)
_INPUT_COUNT = len(Inputs._fields)
_SHARED_COUNT = _INPUT_COUNT + 1 + len(Options._fields)  # all four ops have these
_AS_USERS_SAY = {"q_ids": "segment_ids", "k_ids": "the keys' segment_ids", "left": "window[0]", "right": "window[1]"}
_NAMES = tuple(_AS_USERS_SAY.get(name, name) for name in (*Inputs._fields, *Options._fields))


def _settings(q: Tensor) -> tuple[bool, str, bool] | None:
    if _compat.any_autocast():
        return None
    tf32 = q.dtype is torch.float32 and TORCH.tf32_allowed()
    return torch.are_deterministic_algorithms_enabled(), switched_off(), tf32


@replayable(_settings)
@plain_scalars
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Tensor | None = None,
    block_size: int = 128,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D]. All masks intersect.

    Returns the output, and with `return_lse` also the fp32 LSE [B, Hq, Sq].
    """
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    options = Options(
        causal, scale, *parse_window(window), softcap, block_size, "contiguous", None, 0, backend, deterministic
    )
    return _run(inputs, options, None, 1, return_lse)


@replayable(_settings, collective=True)
@_ranks.refusing_together
@plain_scalars
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: _ranks.Group = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Tensor | None = None,
    block_size: int = 128,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """This rank's shard of `attention` over the whole sequence. Every mask speaks of global positions."""
    name, size = _ranks.identify(group)
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    options = Options(
        causal, scale, *parse_window(window), softcap, block_size, layout, seq_len, joint_len, backend, deterministic
    )
    return _run(inputs, options, name, size, return_lse)


@plain_scalars
def to_ring_order(x: Tensor, world_size: int, layout: str, *, axis: int = 1, pad_value: float = 0) -> Tensor:
    """Pads and reorders a global tensor so that `world_size` equal pieces along `axis` are the shards."""
    return layouts.to_ring_order(TORCH, x, world_size, layout, axis, pad_value)


@plain_scalars
def from_ring_order(x: Tensor, world_size: int, layout: str, *, axis: int = 1, seq_len: int | None = None) -> Tensor:
    """Undoes `to_ring_order`, and crops to `seq_len`."""
    return layouts.from_ring_order(TORCH, x, world_size, layout, axis, seq_len)


def _run(inputs: Inputs, options: Options, group: str | None, world_size: int, return_lse: bool) -> Any:
    validate.flag("return_lse", return_lse)
    check_backend(options.backend, ALL_BACKENDS)
    q, k, v = (_autocast(x) for x in (inputs.q, inputs.k, inputs.v))
    inputs = Inputs(q, k, v, inputs.q_ids, inputs.k_ids, inputs.block_mask)
    check(TORCH, inputs, options, world_size)
    if group is None:
        out, lse = _attention(*inputs, group, *options)
    else:
        out, lse = _ring(*inputs, group, *options, needs_grad(q, k, v))
    return (out, lse) if return_lse else out


def _autocast(x: Any) -> Any:
    """As in PyTorch's own attention, autocast lowers the precision."""
    if not isinstance(x, Tensor) or x.is_meta or TORCH.dtype(x) not in validate.FLOATS:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _parse(function: str, arguments: tuple[Any, ...], **extra: bool) -> tuple[Ranks, Inputs, Options]:
    """Also makes sure that every rank has these arguments."""
    inputs, options = Inputs(*arguments[:_INPUT_COUNT]), Options(*arguments[_INPUT_COUNT + 1 : _SHARED_COUNT])
    ranks = _tape.recorded(_ranks.find(arguments[_INPUT_COUNT]))
    if ranks.size > 1:
        ranks.agree(describe(function, dict(zip(_NAMES, (*inputs, *options), strict=True), **extra)))
    return ranks, inputs, options


def _compute(*arguments: Any) -> tuple[Tensor, Tensor]:
    ranks, inputs, options = _parse("ring_attention", arguments, requires_grad=any(arguments[_SHARED_COUNT:]))
    return forward(TORCH, ranks, vendors(), inputs, options)


def _compute_backward(out: Tensor, lse: Tensor, grad: Tensor, lse_grad: Tensor | None, *arguments: Any) -> Any:
    ranks, inputs, options = _parse("ring_attention's backward pass", arguments)
    upstream = Upstream(out, lse, grad, lse_grad)
    return backward(TORCH, ranks, vendors(*arguments[_SHARED_COUNT:]), inputs, options, upstream)


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, length), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_INPUT_COUNT])
    # `sdpa_kernel` usually surrounds the forward pass alone.
    ctx.options = *inputs[_INPUT_COUNT:_SHARED_COUNT], switched_off()


def _define(name: str, extra: str, ordered: bool) -> Any:
    backward_op = define(
        f"{name}_backward(Tensor out, Tensor lse, Tensor grad, Tensor? lse_grad, {_ARGUMENTS}, str switched_off='')"
        " -> (Tensor, Tensor, Tensor)",
        _compute_backward,
        lambda *arguments: tuple(x.new_empty(x.shape) for x in arguments[4:7]),
        ordered=ordered,
    )

    def gradients(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *inputs = ctx.saved_tensors
        grads = backward_op(out, lse, torch.zeros_like(out) if grad is None else grad, lse_grad, *inputs, *ctx.options)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    signature = f"{name}({_ARGUMENTS}{extra}) -> (Tensor, Tensor)"
    return define(signature, _compute, _fake, _save, gradients, ordered=ordered)


# Two ops, so that compilers stay free to drop or recompute attention on one rank.
_attention = _define("attention", "", ordered=False)
_ring = _define("ring_attention", ", bool requires_grad=False", ordered=True)

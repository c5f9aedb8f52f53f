"""Attention and ring attention for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from torch_api import _ranks, _tape
from torch_api._framework import TORCH
from torch_api._library import define
from torch_api._replay import replayable
from torch_api._vendors import vendors
from xkern import validate
from xkern.backends import ALL_BACKENDS, check_backend, checks_enabled
from xkern.framework import Framework
from xkern.ops.attention.block import Upstream
from xkern.ops.attention.dispatch import Vendors
from xkern.ops.attention.options import Inputs, Options, check, parse_segments, parse_window
from xkern.ring import layouts
from xkern.ring.backward import backward
from xkern.ring.forward import forward
from xkern.ring.ranks import Ranks

SegmentIds = Tensor | tuple[Tensor, Tensor] | None

_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_ids, Tensor? k_ids, Tensor? block_mask, str? group, bool causal, "
    "float? scale, SymInt left, SymInt right, float? softcap, SymInt block_size, str layout, SymInt? seq_len, "
    "SymInt joint_len, str? backend"
)
_INPUT_COUNT = len(Inputs._fields)


def _settings(q: Tensor) -> tuple[bool, bool] | None:
    if torch._C._is_any_autocast_enabled():
        return None
    return torch.are_deterministic_algorithms_enabled(), q.dtype is torch.float32 and TORCH.tf32_allowed()


@replayable(_settings)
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
    backend: str | None = None,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D]. All masks intersect.

    Returns the output, and with `return_lse` also the fp32 LSE [B, Hq, Sq].
    """
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    options = Options(causal, scale, *parse_window(window), softcap, block_size, "contiguous", None, 0, backend)
    return _run(inputs, options, None, 1, return_lse)


@replayable(_settings, collective=True)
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
    backend: str | None = None,
) -> Any:
    """This rank's shard of `attention` over the whole sequence. Every mask speaks of global positions."""
    name, size = _ranks.identify(group)
    if not torch.compiler.is_compiling():
        # Before validation, so that a rank with bad arguments does not leave the others waiting.
        arrays = {"q": q, "k": k, "v": v, "segment_ids": segment_ids, "block_mask": block_mask}
        order = {"layout": layout, "seq_len": seq_len, "joint_len": joint_len, "block_size": block_size}
        rest = {"causal": causal, "scale": scale, "window": window, "softcap": softcap, "backend": backend}
        _ranks.check_agreement(name, "ring_attention", lambda: arrays | order | rest)
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    options = Options(causal, scale, *parse_window(window), softcap, block_size, layout, seq_len, joint_len, backend)
    return _run(inputs, options, name, size, return_lse)


def to_ring_order(x: Tensor, world_size: int, layout: str, *, axis: int = 1, pad_value: float = 0) -> Tensor:
    """Pads and reorders a global tensor so that `world_size` equal pieces along `axis` are the shards."""
    return layouts.to_ring_order(TORCH, x, world_size, layout, axis, pad_value)


def from_ring_order(x: Tensor, world_size: int, layout: str, *, axis: int = 1, seq_len: int | None = None) -> Tensor:
    """Undoes `to_ring_order`, and crops to `seq_len`."""
    return layouts.from_ring_order(TORCH, x, world_size, layout, axis, seq_len)


def _run(inputs: Inputs, options: Options, group: str | None, world_size: int, return_lse: bool) -> Any:
    validate.flag("return_lse", return_lse)
    check_backend(options.backend, ALL_BACKENDS)
    q, k, v = (_autocast(x) for x in (inputs.q, inputs.k, inputs.v))
    inputs = Inputs(q, k, v, inputs.q_ids, inputs.k_ids, inputs.block_mask)
    check(TORCH, inputs, options, world_size)
    out, lse = _attention(*inputs, group, *options)
    return (out, lse) if return_lse else out


def _autocast(x: Any) -> Any:
    """As in PyTorch's own attention, autocast lowers the precision."""
    if not isinstance(x, Tensor) or x.is_meta or TORCH.dtype(x) not in validate.FLOATS:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _ring(arguments: tuple[Any, ...]) -> tuple[Framework, Ranks, Vendors, Inputs, Options]:
    inputs, (group, *options) = Inputs(*arguments[:_INPUT_COUNT]), arguments[_INPUT_COUNT:]
    return TORCH, _tape.recorded(_ranks.find(group)), vendors(), inputs, Options(*options)


def _compute(*arguments: Any) -> tuple[Tensor, Tensor]:
    group = arguments[_INPUT_COUNT]
    if group is not None and checks_enabled():
        names = (*Inputs._fields, "group", *Options._fields)
        _ranks.check_agreement(group, "ring_attention", lambda: dict(zip(names, arguments, strict=True)))
    return forward(*_ring(arguments))


def _fake(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _dim = q.shape
    return q.new_empty(q.shape), q.new_empty((batch, heads, length), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:_INPUT_COUNT])
    ctx.options = inputs[_INPUT_COUNT:]


def _gradients(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *inputs = ctx.saved_tensors
    grads = _backward(out, lse, torch.zeros_like(out) if grad is None else grad, lse_grad, *inputs, *ctx.options)
    return *grads, *[None] * (_INPUT_COUNT - 3 + len(ctx.options))


_attention = define(f"attention({_ARGUMENTS}) -> (Tensor, Tensor)", _compute, _fake, _save, _gradients)
_backward = define(
    f"attention_backward(Tensor out, Tensor lse, Tensor grad, Tensor? lse_grad, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    lambda *arguments: backward(*_ring(arguments[4:]), Upstream(*arguments[:4])),
    lambda *arguments: tuple(x.new_empty(x.shape) for x in arguments[4:7]),
)

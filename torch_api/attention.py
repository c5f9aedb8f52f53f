"""Attention on one rank or many, for PyTorch."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import attention_ops, attention_plans, communicator, compat, eager_attention
from torch_api._runtime.autocast import lowered
from torch_api._runtime.binding import bound
from torch_api._runtime.communicator import Group
from torch_api._runtime.dropout import with_draws
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import is_direct, needs_grad
from torch_api._runtime.scalars import check_constant, plain_scalars
from xkern import docstrings
from xkern.attention.spec import DEFAULT_BLOCK_SIZE, ROLES, Operands, Sparse, Spec, parse
from xkern.launch.plan import Bound
from xkern.parallel import layouts
from xkern.parallel.attention import NO_CACHED_GRADIENT, check, check_strategy

SegmentIds = Tensor | tuple[Tensor, Tensor] | None


def bound_attention(q_ids: str = "segment_ids[0]", k_ids: str = "segment_ids[1]") -> Any:
    """The decorator of an attention function. It takes the names of the arguments that hold the ids."""
    names = {"q_ids": q_ids, "k_ids": k_ids, "scale_array": "scale"}
    return bound(_bind, [names.get(x, x) for x in ROLES], attention_plans.SIZES, _settings, records_gradients=True)


def _settings(q: Tensor) -> Hashable:
    if compat.any_autocast() and not q.is_meta and torch.is_autocast_enabled(device := q.device.type):
        return attention_plans.settings(q), torch.get_autocast_dtype(device)
    return attention_plans.settings(q)


def _bind(**arguments: Any) -> Bound | None:
    group, world_size = communicator.identify(arguments.pop("group")) if "group" in arguments else (None, 1)
    operands, spec = checked(arguments, world_size)
    if isinstance(arguments["scale"], Tensor) and operands.scale_array is not arguments["scale"]:
        return None  # the host reads it
    if spec.dropout or any(getattr(operands, name) is not arguments.get(name) for name in ("mask", "bias")):
        return None  # each call makes operands of its own
    plan = eager_attention.bind(operands, spec, group, arguments["return_lse"])
    if all(x is arguments[name] for name, x in zip("qkv", operands, strict=False)):
        return plan

    def plan_lowered(*arrays: Tensor, **sizes: Any) -> Any:
        run = plan(*_autocast(Operands(*arrays)), **sizes)
        return lambda *arrays: run(*_autocast(Operands(*arrays)))

    return plan_lowered


@docstrings.attention
@bound_attention()
@plain_scalars
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_indices: Tensor | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention on one device. It returns the output, [B, Sq, Hq, Dv]. The LSE has a gradient too."""
    # Not `locals()`, which PyTorch 2.11 cannot trace.
    arguments = dict(
        q=q, k=k, v=v, causal=causal, scale=scale, window=window, softcap=softcap, segment_ids=segment_ids,
        block_mask=block_mask, block_size=block_size, sinks=sinks, key_bias=key_bias, return_lse=return_lse,
        deterministic=deterministic, backend=backend, block_indices=block_indices, mask=mask, bias=bias,
        dropout=dropout, seed=seed,
    )  # fmt: skip
    return run(arguments, None, 1)


@docstrings.attention_over_ranks
@communicator.refusing_together
@bound_attention()
@plain_scalars
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Tensor | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's shard of `attention` over the whole sequence, with keys and values going round the ranks.

    In PyTorch every rank holds the same `sinks`, and gets their gradient from its own queries.
    """
    arguments = dict(
        q=q, k=k, v=v, causal=causal, scale=scale, window=window, softcap=softcap, segment_ids=segment_ids,
        block_mask=block_mask, block_size=block_size, sinks=sinks, key_bias=key_bias, return_lse=return_lse,
        deterministic=deterministic, backend=backend, layout=layout, seq_len=seq_len, joint_len=joint_len,
        dropout=dropout, seed=seed,
    )  # fmt: skip
    return run(arguments, *communicator.identify(group))


@docstrings.attention_over_ranks
@communicator.refusing_together
@bound_attention()
@plain_scalars
def parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    strategy: str = "auto",
    ulysses_size: int | None = None,
    wire: str | None = None,
    sparse: Sparse | None = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Tensor | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Tensor | None = None,
    key_bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | Tensor | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`ring_attention` by any `strategy`. The shards and the result are the same."""
    arguments = dict(
        q=q, k=k, v=v, causal=causal, scale=scale, window=window, softcap=softcap, segment_ids=segment_ids,
        block_mask=block_mask, block_size=block_size, sinks=sinks, key_bias=key_bias, return_lse=return_lse,
        deterministic=deterministic, backend=backend, layout=layout, seq_len=seq_len, joint_len=joint_len,
        dropout=dropout, seed=seed, strategy=strategy, ulysses_size=ulysses_size, wire=wire, sparse=sparse,
    )  # fmt: skip
    return run(arguments, *communicator.identify(group))


@docstrings.ring_order
@plain_scalars
def to_ring_order(x: Tensor, world_size: int, layout: str, *, axis: int = 1, pad_value: float = 0) -> Tensor:
    """Pads and reorders a global array so that `world_size` equal pieces along `axis` are the shards."""
    return layouts.to_ring_order(TORCH, x, world_size, layout, axis, pad_value)


@docstrings.ring_order
@plain_scalars
def from_ring_order(x: Tensor, world_size: int, layout: str, *, axis: int = 1, seq_len: int | None = None) -> Tensor:
    """Undoes `to_ring_order`, and crops to `seq_len`."""
    return layouts.from_ring_order(TORCH, x, world_size, layout, axis, seq_len)


def run(
    arguments: dict[str, Any], group: str | None, world_size: int, known: tuple[Tensor, Tensor] | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """Any attention function, from its arguments by name. With the `known` output and LSE, nothing is computed."""
    operands, spec = checked(arguments, world_size)
    if spec.dropout:
        operands = with_draws(operands, spec, arguments["seed"], group)
    if known is not None:
        out, lse = attention_ops.resume(operands, spec, group, known)
    elif is_direct(operands, ignoring_gradients=True):
        return eager_attention.attend(operands, spec, group, arguments["return_lse"])
    else:
        out, lse = attention_ops.attend(operands, spec, group, arguments["return_lse"])
    return (out, lse) if arguments["return_lse"] else out


def attention_top_left(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    """`attention`, but under `causal` the first query lines up with the first key."""
    if q.shape[1] == k.shape[1] or not keywords.get("causal"):
        return attention(q, k, v, **keywords)
    defaults = {"scale": None, "window": None, "segment_ids": None, "seed": None, "return_lse": False}
    return run(defaults | keywords | {"q": q, "k": k, "v": v, "top_left": True}, None, 1)


def checked(arguments: dict[str, Any], world_size: int) -> tuple[Operands, Spec]:
    check_constant("scale", arguments["scale"])
    operands, spec = parse(TORCH, arguments)
    if compat.any_autocast():
        operands = _autocast(operands)
    check(TORCH, operands, spec, world_size)
    if "strategy" in arguments:
        check_strategy(spec, world_size)
    if spec.positions and needs_grad(*operands.differentiable().values()):
        raise NotImplementedError(f"{NO_CACHED_GRADIENT}; call it under torch.no_grad(), or detach its arguments")
    if operands.scale_array is not None:
        operands = operands._replace(scale_array=operands.scale_array.to(operands.q.device))
    return operands, spec


def _autocast(operands: Operands) -> Operands:
    """As in PyTorch's own attention, autocast lowers the precision. A bias and the sinks keep theirs."""
    return operands._replace(q=lowered(operands.q), k=lowered(operands.k), v=lowered(operands.v))

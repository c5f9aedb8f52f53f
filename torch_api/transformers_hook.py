"""Ring attention for Hugging Face transformers."""

import functools
import inspect
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_api._framework import TORCH
from torch_api._gather import gather, shard
from torch_api._ranks import Group, identify
from torch_api.attention import ring_attention, to_ring_order
from xkern import validate
from xkern.extras import require
from xkern.ring.layouts import LAYOUTS

_IGNORED_LABEL = -100
# Models hand all their keywords down to attention. These mean nothing to it.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "labels",
        "logits_to_keep",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "shift_labels",
        "use_cache",
    }
)


def register_transformers(name: str = "xkern", *, group: Group = None, layout: str = "contiguous") -> None:
    """After this, a model loaded with `attn_implementation=name` takes this rank's shard of a batch."""
    transformers = require("transformers", "transformers")
    validate.one_of("layout", layout, LAYOUTS)
    if not isinstance(name, str):
        raise validate.wrong_type("name", name, "a string")
    if not name or any(part in name for part in ("flash", "flex", "sdpa", "eager", "paged", "/", "|")):
        raise validate.invalid("name", name, "unlike the names that transformers treats specially")
    identify(group)
    transformers.AttentionInterface.register(name, functools.partial(_attend, group, layout))
    transformers.AttentionMaskInterface.register(name, _describe_mask)


def shard_batch(
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    group: Group = None,
    layout: str = "contiguous",
) -> dict[str, Tensor]:
    """This rank's keyword arguments for a causal language model, from a whole [B, S] batch.

    Labels are shifted before they are sharded, and `num_items_in_batch` counts those of all ranks. So the
    ranks' losses and gradients add up to those of the whole batch.
    """
    validate.one_of("layout", layout, LAYOUTS)
    validate.array(TORCH, "input_ids", input_ids, validate.INDICES)
    validate.axes("input_ids", input_ids, "B", "S")
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    validate.array(TORCH, "position_ids", position_ids, validate.INDICES)
    if position_ids.shape == (1, input_ids.shape[1]):
        position_ids = position_ids.expand_as(input_ids)
    given = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask, "labels": labels}
    whole = {name: x for name, x in given.items() if x is not None}
    for name, x in whole.items():
        validate.array(TORCH, name, x, shape=input_ids.shape, beside=input_ids)
    if labels is not None:
        whole["shift_labels"] = torch.nn.functional.pad(labels, (-1, 1), value=_IGNORED_LABEL)
    batch = {
        name: shard(x, group, layout, pad_value=_IGNORED_LABEL if "labels" in name else 0) for name, x in whole.items()
    }
    if labels is not None:
        batch["num_items_in_batch"] = (whole["shift_labels"] != _IGNORED_LABEL).sum()
    return batch


@dataclass
class _Mask:
    """Stands in for transformers' S x S mask. There is one for each kind of layer in each forward pass."""

    real: Tensor | None  # which keys are not padding
    causal: bool = False
    window: tuple[int, int] | None = None
    packed: bool = False
    found: dict[str, Any] = field(default_factory=dict)  # the segment ids, once a layer has worked them out

    def read(self, function: Any) -> None:
        """transformers builds masks from a few functions. Any other one is a mask that xkern lacks."""
        module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", repr(function))
        kind = name.partition(".")[0] if module == "transformers.masking_utils" else None
        bound = inspect.getclosurevars(function).nonlocals if kind else {}
        if kind in ("and_masks", "remap_positions_for_packed_sequence"):
            for inner in bound.get("mask_functions") or [bound["mask_function"]]:
                self.read(inner)
        elif kind == "causal_mask_function":
            self.causal = True
        elif kind == "packed_sequence_mask_function":
            self.packed = True
        elif kind == "sliding_window_overlay" and self.window is None:
            self.window = (bound["sliding_window"] - 1, -1)
        elif kind == "sliding_window_bidirectional_overlay" and self.window is None:
            self.window = (bound["sliding_window"],) * 2
        elif kind != "bidirectional_mask_function":
            raise NotImplementedError(f"the model asks for the mask {name}; xkern has causal, window and padding")


def _describe_mask(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **_how_to_build_a_tensor: Any,
) -> _Mask:
    end = kv_offset + kv_length
    mask = _Mask(None if attention_mask is None else attention_mask[:, kv_offset:end])
    mask.read(mask_function)
    if (mask.causal or mask.window) and (isinstance(q_offset, Tensor) or q_offset + q_length != end):
        raise NotImplementedError("the cache has unused slots, as a static one does; xkern needs a dynamic cache")
    if attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.shape[1] != end):
        raise validate.wrong_shape("attention_mask", attention_mask, f"[B, {end}]")
    return mask


def _attend(
    group: Group,
    layout: str,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    for name, given in {"dropout": dropout or None, **others}.items():
        if name not in _BYSTANDERS and given is not None and given is not False:
            raise NotImplementedError(f"the model passes {name} to attention; xkern cannot honour it")
    alone, mask = identify(group)[1] == 1, attention_mask
    if mask is None and alone and sliding_window is None:
        mask = _Mask(None, getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if not isinstance(mask, _Mask):
        raise NotImplementedError(
            "the model or the caller made its own attention mask; xkern takes a [B, S] attention_mask, "
            "and position_ids for packed documents"
        )
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    has_cache = q.shape[1] != k.shape[1]
    if has_cache and not alone:
        raise NotImplementedError("there are more keys than queries, as with a cache; that works on one rank only")
    if has_cache or position_ids is None or position_ids.ndim != 2:
        if mask.packed or not alone:
            raise NotImplementedError("the model does not pass [B, S] position_ids to attention; xkern needs them")
        position_ids = None
    if "ids" not in mask.found:
        mask.found["ids"] = _segment_ids(mask.real, position_ids, q.shape[:2], group, layout)
    masks: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "segment_ids": mask.found["ids"]}
    return ring_attention(q, k, v, group=group, layout=layout, scale=scaling, softcap=softcap, **masks), None


def _segment_ids(
    real: Tensor | None, positions: Tensor | None, shape: torch.Size, group: Group, layout: str
) -> tuple[Tensor, Tensor] | None:
    """Padding is hidden as a key only, as in transformers. Like its masks, this waits for the GPU."""
    if positions is None:
        if real is None or real.all():
            return None
        return real.new_zeros(shape, dtype=torch.int32), real.int() - 1
    positions = gather(positions.expand(shape), group, layout)
    if positions.shape[1] > shape[1] > 1:
        _warn_if_local(positions, shape[1], layout)
    if real is None:
        starts, real = positions.diff(dim=1) != 1, torch.ones_like(positions, dtype=torch.bool)
    else:
        # Positions may jump over padding, and those of padding mean nothing.
        real = gather(real, group, layout)
        index = torch.arange(real.shape[1], device=real.device)
        last_real = torch.where(real, index, -1).cummax(1).values[:, :-1]
        starts = real[:, 1:] & (last_real >= 0) & (positions[:, 1:] <= positions.gather(1, last_real.clamp(min=0)))
    if real.all() & ~starts.any():
        return None
    documents = torch.nn.functional.pad(starts, (1, 0)).cumsum(1, dtype=torch.int32)
    return shard(documents, group, layout), shard(torch.where(real, documents, -1), group, layout)


def _warn_if_local(positions: Tensor, shard_length: int, layout: str) -> None:
    """A model without position_ids counts from 0 on every rank. So, rarely, do packed documents."""
    by_rank = to_ring_order(positions, positions.shape[1] // shard_length, layout).reshape(-1, shard_length)
    if (by_rank == torch.arange(shard_length, device=positions.device)).all():
        advice = "unless that is meant, pass each rank its global positions, as shard_batch does"
        warnings.warn(f"position_ids count from 0 on every rank, so each shard is a document; {advice}", stacklevel=1)

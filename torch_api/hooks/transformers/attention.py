"""The attention function that a model's layers call."""

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.communicator import Group
from torch_api.attention import ring_attention, to_ring_order
from torch_api.hooks.shards import gather, shard
from torch_api.hooks.transformers.masks import Mask
from torch_api.hooks.transformers.probe import attention_inputs
from torch_api.hooks.transformers.rings import Ring

# Models hand all their keywords down to attention. These mean nothing to it.
BYSTANDERS = frozenset(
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
OWN_MASK = (
    "the model or the caller made its own attention mask; xkern takes a [B, S] attention_mask, "
    "and position_ids for packed documents"
)


def outside_graphs(function: Callable[..., Any], recursive: bool = True) -> Callable[..., Any]:
    reason = "xkern's transformers hook reads the batch on the host, so it needs fullgraph=False"
    return torch.compiler.disable(function, recursive, reason=reason)


def refuse_options(dropout: float, others: Mapping[str, Any], harmless: Collection[str] = BYSTANDERS) -> None:
    if dropout:
        raise NotImplementedError(
            "the model passes dropout to attention, and xkern has none; set it to 0 in the config"
        )
    for name, given in others.items():
        if name not in harmless and given is not None and given is not False:
            raise NotImplementedError(f"the model passes {name} to attention; xkern cannot honour it")


def note_eager_only(model: Any) -> None:
    """Eager attention never reads `is_causal`, so a model that has no other may leave it wrong."""
    if not (model._supports_sdpa or model._supports_flash_attn):
        for module in model.modules():
            module.xkern_eager_only = True


def refuse_two_orders(module: torch.nn.Module, is_causal: bool | None, mask_is_causal: bool) -> None:
    """Which of the two wins in transformers depends on the attention and on the padding."""
    sees_ahead = is_causal is None and not getattr(module, "is_causal", True)
    if mask_is_causal and sees_ahead and not hasattr(module, "xkern_eager_only"):
        raise NotImplementedError(
            "an attention module has is_causal=False, but its mask is causal; set is_causal in the model's config"
        )


def attend(
    ring: Ring,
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
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_options(dropout, others)
    (group, layout), alone, mask = ring, ring.size == 1, attention_mask
    if mask is None and alone and sliding_window is None:
        mask = Mask(None, getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if not isinstance(mask, Mask):
        raise NotImplementedError(OWN_MASK)
    refuse_two_orders(module, is_causal, mask.causal)
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    has_cache = q.shape[1] != k.shape[1]
    if has_cache and not alone:
        raise NotImplementedError("there are more keys than queries, as with a cache; that works on one rank only")
    if (seen := attention_inputs.get()) is not None:
        seen += query, key, value
        return v.repeat_interleave(q.shape[2] // v.shape[2], 2), None
    if has_cache or position_ids is None or position_ids.ndim != 2:
        if mask.packed or not alone:
            raise NotImplementedError("the model does not pass [B, S] position_ids to attention; xkern needs them")
        position_ids = None
    if "ids" not in mask.found:
        mask.found["ids"] = _segment_ids(mask.real, position_ids, q.shape[:2], group, layout)
    masks: dict[str, Any] = {"causal": mask.causal, "window": mask.window, "segment_ids": mask.found["ids"]}
    return ring_attention(
        q, k, v, group=group, layout=layout, scale=scaling, softcap=softcap, sinks=s_aux, **masks
    ), None


def _segment_ids(
    real: Tensor | None, positions: Tensor | None, shape: torch.Size, group: Group, layout: str
) -> tuple[Tensor, Tensor] | None:
    """Padding is hidden as a key only, as in transformers. Like its masks, this waits for the GPU."""
    if positions is None:
        if real is None or real.all():
            return None
        return real.new_zeros(shape, dtype=torch.int32), real.int() - 1
    positions = gather(positions.expand(shape), group, layout)
    if positions.shape[1] > shape[1] > 2:
        _check_not_local(positions, shape[1], layout)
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


def _check_not_local(positions: Tensor, shard_length: int, layout: str) -> None:
    """A model without position_ids counts from 0 on every rank. So, rarely, do packed documents."""
    by_rank = to_ring_order(positions, positions.shape[1] // shard_length, layout).reshape(-1, shard_length)
    if (by_rank == torch.arange(shard_length, device=positions.device)).all():
        advice = "pass each rank its global positions, as shard_batch does"
        if layout != "contiguous":
            raise ValueError(f"position_ids count from 0 on every rank, which no {layout} shard does; {advice}")
        advice = f"unless that is meant, {advice}"
        warnings.warn(f"position_ids count from 0 on every rank, so each shard is a document; {advice}", stacklevel=1)

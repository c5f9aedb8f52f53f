"""`enable_kernels` for transformers: an attention function and a mask function for one device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import sdpa_mask

from torch_api._runtime import compat
from torch_api._runtime.framework import TORCH
from torch_api.attention import attention, attention_top_left
from torch_api.hooks.transformers import attention as split
from torch_api.hooks.transformers import masks, mixers, topk
from torch_api.hooks.transformers.call import KEYWORD
from torch_api.hooks.transformers.parts import layers_of
from torch_api.hooks.wrappers import by_name, names_in_code, parameter_names, wrap_once
from xkern.attention.masks import keywords_for

NAME = "xkern"


class _Whole(masks.Mask):
    """A mask that is no window or run of tokens, as bool [B, 1, Sq, Sk]. A model must not add it to its scores."""

    def __init__(self, visible: Tensor) -> None:
        super().__init__(None, False, None)
        self.visible = visible


def enable(model: Any) -> None:
    """An encoder whose attention xkern cannot reach stays as it is, and so does a decoder that is split."""
    parts = {x: [*filter(_attends, x.modules())] for x in model.modules() if isinstance(x, PreTrainedModel)}
    text = type(model.config.get_text_config())
    hybrids = [x for x in parts if type(x.config) is text and mixers.take_over(layers_of(x))]
    if not hybrids and not any([found for x, found in parts.items() if type(x.config) is text] or parts.values()):
        culprit = next((x for x in parts if type(x.config) is text), model)
        raise NotImplementedError(f"{type(culprit).__name__} has no layer that uses transformers' attention interface")
    for stack in hybrids:
        wrap_once(stack, "forward", _with_mixers, _documents_for(stack))
    for stack in (x for x in parts if type(x.config) is text and mixers.has_others(layers_of(x))):
        wrap_once(stack, "forward", _without_documents, _documents_for(stack))
    before = {x: x.config._attn_implementation for x, found in parts.items() if found}
    for module, owner in {module: x for x, found in parts.items() for module in found}.items():  # the innermost
        if before[owner] not in (NAME, split.NAME):
            module.xkern_was_flash = "flash" in str(before[owner])
            split.set_implementation(owner, [module], NAME)
    for owner in (x for x, name in before.items() if name != split.NAME):
        split.set_implementation(owner, [owner], NAME)


def _documents_for(stack: Any) -> Callable[..., Tensor | None]:
    """It finds them in a call's arguments."""
    was_flash = "flash" in str(stack.config._attn_implementation)
    return functools.partial(_documents, stack, parameter_names(stack), was_flash)


def _documents(stack: Any, names: tuple[str, ...], was_flash: bool, args: Any, kwargs: Any) -> Tensor | None:
    given = by_name(names, args, kwargs)
    stream = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    return None if stream is None else mixers.documents_of(stack, given, len(stream), stream.shape[1], was_flash)


def _with_mixers(documents_in: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if KEYWORD not in kwargs:  # as it is if the model is split
        kwargs[KEYWORD] = mixers.Mixing(None, documents_in(args, kwargs))
    return forward(*args, **kwargs)


def _without_documents(documents_in: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (documents := documents_in(args, kwargs)) is not None:
        reason = (
            "the batch is packed, and the model has a recurrence that xkern cannot keep from leaking between documents"
        )
        if not torch.compiler.is_compiling():
            raise NotImplementedError(reason)
        compat.assert_on_device((documents == documents[:, :1]).all(), reason)
    return forward(*args, **kwargs)


def _attends(module: Any) -> bool:
    return not isinstance(module, PreTrainedModel) and "ALL_ATTENTION_FUNCTIONS" in names_in_code(module)


def describe(*, attention_mask: Any = None, **given: Any) -> masks.Mask:
    if isinstance(attention_mask, masks.Mask):  # `generate` has made it ahead, for a static cache
        return attention_mask
    kind, (queries, keys) = getattr(given["mask_function"], "__name__", ""), (given["q_length"], given["kv_length"])
    past, first = given.get("q_offset", 0), given.get("kv_offset", 0)
    covers_the_keys = not first and (attention_mask is None or attention_mask.shape == (given["batch_size"], keys))
    if kind == "bidirectional_mask_function" and covers_the_keys:
        return masks.Mask(masks.padding_in(attention_mask), False, None)
    is_growing = covers_the_keys and not isinstance(past, Tensor) and keys == past + queries
    is_known = kind == "causal_mask_function" or (kind == "and_mask" and not past and not given.get("use_vmap"))
    if is_growing and is_known and (mask := masks.describe(attention_mask=attention_mask, **given)).blocks is None:
        return mask
    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return _Whole(sdpa_mask(attention_mask=attention_mask, **given | always))


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    split.check_arguments(module, mask := attention_mask, others)
    if hasattr(module, "xkern_topk"):
        return topk.attend(module, query, key, value, others, dropout, scaling, softcap, s_aux), None
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout, "bias": position_bias}
    if mask is None:  # as transformers' SDPA reads it
        causal = getattr(module, "is_causal", True) if others.get("is_causal") is None else others["is_causal"]
        causal = bool(causal and q.shape[1] > 1 and not hasattr(module, "xkern_eager_only"))
        return attention_top_left(q, k, v, causal=causal, **options), None
    if type(mask) is masks.Mask:
        return attention(q, k, v, **options, **_structure(module, mask, q, k, others)), None
    if mask.ndim != 4:  # of padding alone, which says nothing of causality
        raise NotImplementedError("the model hands its attention a mask that was made for another kind of attention")
    given = keywords_for(TORCH, mask.visible if isinstance(mask, _Whole) else mask, q, k)
    if "bias" in given and position_bias is not None:
        given["bias"] = given["bias"] + position_bias
    return attention(q, k, v, **options | given), None


def _structure(module: Any, mask: masks.Mask, q: Tensor, k: Tensor, others: dict[str, Any]) -> dict[str, Any]:
    if mask.keys not in (None, k.shape[1]) or mask.queries not in (None, q.shape[1]):
        raise NotImplementedError("attention got other tokens than the model made its mask for")
    if getattr(module, "xkern_was_flash", False) and mask.causal and q.shape[1] == k.shape[1]:
        masks.follow_flash_attention(mask, others, *q.shape[:2])
    options, runs = {"causal": mask.causal, "window": mask.window}, mask.documents
    if runs is None:
        return options | keywords_for(TORCH, None if mask.real is None else mask.real[:, None, None], q, k)
    return options | {"segment_ids": (runs, runs if mask.real is None else runs.where(mask.real, -1))}


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe)

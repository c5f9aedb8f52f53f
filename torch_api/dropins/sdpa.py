"""A drop-in for PyTorch's `scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.framework import TORCH
from torch_api._runtime.scalars import plain_scalars
from torch_api.attention import attention, attention_top_left
from xkern import validate
from xkern.attention import masks


@plain_scalars
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name. The arrays are [..., H, S, D], and `is_causal` aligns at the top left."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        validate.array(TORCH, name, x, validate.FLOATS)
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor; pass its values to flash_attn_varlen_func")
        validate.axes(name, x, "...", "S", "D")
    function: Any = attention_top_left
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # a `torch.nn.attention.bias.CausalBias`
        function, attn_mask, is_causal = attention if variant.name == "LOWER_RIGHT" else function, None, True
    if attn_mask is not None:
        validate.array(TORCH, "attn_mask", attn_mask, ("bool", *validate.FLOATS), beside=query)
    q, k, v, leading = query, key, value, None
    is_usual = q.ndim == k.ndim == 4 and q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:-2]
    if not (is_usual and (enable_gqa or q.shape[1] == k.shape[1])):
        q, k, v, leading = _with_4_axes(q, k, v, enable_gqa)
    if attn_mask is not None:
        attn_mask = _mask_with_4_axes(attn_mask, (*(leading or q.shape[:2]), q.shape[2], k.shape[2]))
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    keywords = masks.keywords_for(TORCH, attn_mask, q, k)
    out = function(q, k, v, causal=is_causal, scale=scale, dropout=dropout_p, **keywords).transpose(1, 2)
    out = out if leading is None else out.reshape(*leading, *out.shape[2:])
    return out.contiguous() if query.is_contiguous() else out  # PyTorch's has the query's layout, which code views


def _with_4_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Also the result's axes before its tokens, which broadcast."""
    count, arrays = max(q.ndim, k.ndim, v.ndim), [x[None] if x.ndim == 2 else x for x in (q, k, v)]
    q_heads, k_heads, v_heads = (x.shape[-3] for x in arrays)
    heads = max(k_heads, v_heads) if q_heads == 1 else q_heads
    for name, x, own in (("key", k, k_heads), ("value", v, v_heads)):
        if own not in (1, heads) and not (enable_gqa and own and heads % own == 0):
            raise validate.wrong_shape(name, x, f"[..., {heads}, S, D], or with enable_gqa have a divisor of {heads}")
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in arrays))
    except RuntimeError:
        raise validate.wrong_shape("key", k, "broadcastable with query and value before its heads") from None

    def flat(x: Tensor, heads: int) -> Tensor:
        x = x if x.shape[-3] in (1, heads) else x.repeat_interleave(heads // x.shape[-3], -3)
        return x.expand(*batch, heads, -1, -1).reshape(math.prod(batch), heads, *x.shape[-2:])

    kv_heads = max(k_heads, v_heads) if k_heads == v_heads or 1 in (k_heads, v_heads) else heads
    return flat(arrays[0], heads), flat(arrays[1], kv_heads), flat(arrays[2], kv_heads), (*batch, heads)[: count - 2]


def _mask_with_4_axes(mask: Tensor, whole: tuple[int, ...]) -> Tensor:
    pairs = zip(reversed(mask.shape), reversed(whole), strict=False)
    if mask.ndim > len(whole) or any(own != 1 and own != size for own, size in pairs):
        raise validate.wrong_shape("attn_mask", mask, f"broadcastable to {list(whole)}")
    if len(whole) > 4 and math.prod(mask.shape[:-3]) != 1:
        mask = mask.expand(*whole[:-3], -1, -1, -1)
    return mask.flatten(0, -4) if mask.ndim >= 4 else mask[(None,) * (4 - mask.ndim)]

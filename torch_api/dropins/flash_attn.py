"""Drop-ins for flash-attn 2.8's functions: their names, arguments, layouts and results."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import can_check_values, define
from torch_api._runtime.scalars import plain_scalars
from torch_api.attention import attention
from torch_api.dropins import alibi, kvcache
from xkern import validate
from xkern.ops.mean_pool import check_bounds


@plain_scalars
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """flash-attn's function of this name. q is [B, Sq, H, D], and k and v are [B, Sk, Hkv, D].

    `return_attn_probs` gives the output, the LSE and an empty tensor. With dropout it raises.
    """
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    if alibi_slopes is None and not return_attn_probs:
        return attention(q, k, v, **keywords)
    out, lse = alibi.attend(attention, q, k, v, alibi_slopes, keywords | {"return_lse": True})
    return (out, kvcache.as_flash_lse(lse), q.new_empty(0)) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for kv [B, Sk, 2, Hkv, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unpack("kv", kv, 2)
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_func` for qkv [B, S, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unpack("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *options)


@plain_scalars
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    """flash-attn's function of this name. q is [tokens, H, D], and so are k and v, unless they are pages.

    Under a causal mask, a window or ALiBi, pass the same tensor as both `cu_seqlens` where you can. Otherwise q, k and
    v are copied, to line up each document's last query with its last key.
    """
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, deterministic, return_attn_probs)
    for name, x in (("q", q), ("k", k), ("v", v))[: 3 if block_table is None else 1]:
        validate.array(TORCH, name, x, validate.FLOATS)
        validate.axes(name, x, "tokens", "H", "D")
    check_cu_seqlens("_q", cu_seqlens_q, max_seqlen_q, q)
    check_cu_seqlens("_k", cu_seqlens_k, max_seqlen_k, q)
    validate.has_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape)
    slopes = None if alibi_slopes is None else alibi.checked(alibi_slopes, q, len(cu_seqlens_q) - 1)
    q_ids = _documents(cu_seqlens_q, len(q), max_seqlen_q)
    if block_table is not None:
        out, lse = _over_pages(q, k, v, q_ids, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, slopes, keywords)
        return (out, kvcache.as_flash_lse(lse), q.new_empty(0)) if return_attn_probs else out
    validate.has_shape("v", v, (*k.shape[:2], v.shape[2]))
    is_aligned = cu_seqlens_q is cu_seqlens_k and len(q) == len(k)
    k_ids = q_ids if is_aligned and max_seqlen_q <= max_seqlen_k else _documents(cu_seqlens_k, len(k), max_seqlen_k)
    ends, q_rows = cu_seqlens_k[1:], None
    if not is_aligned and (causal or keywords["window"] != (-1, -1) or slopes is not None):
        # Each document gets as many rows as its longer side, and both sides end there. The kernels skip the padding.
        ends, size = torch.maximum(cu_seqlens_q.diff(), cu_seqlens_k.diff()).cumsum(0), len(q) + len(k)
        q_rows, k_rows = _rows(q_ids, cu_seqlens_q, ends, size), _rows(k_ids, cu_seqlens_k, ends, size)
        q, k, v = (_spread(x, rows, size + 1, 0) for x, rows in ((q, q_rows), (k, k_rows), (v, k_rows)))
        q_ids, k_ids = _spread(q_ids, q_rows, size + 1, -1), _spread(k_ids, k_rows, size + 1, -1)
    ids = q_ids.unsqueeze(0) if q_ids is k_ids else (q_ids[None], k_ids[None])  # one array is summed up once
    q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
    keywords |= {"segment_ids": ids, "return_lse": True}
    if slopes is None:
        out, lse = attention(q, k, v, **keywords)
    else:
        middles = ends - cu_seqlens_k.diff() // 2
        q_bias, key_bias = (slopes[x] * (TORCH.arange(len(x), x) - middles[x])[:, None] for x in (q_ids, k_ids))
        out, lse = alibi.on_both_sides(q, k, v, q_bias[None], key_bias[None], keywords)
    out = out.squeeze(0) if q_rows is None else out.squeeze(0).index_select(0, q_rows)
    if not return_attn_probs:
        return out
    return out, kvcache.as_flash_lse(lse[0] if q_rows is None else lse[0, :, q_rows]), q.new_empty(0)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` for kv [tokens, 2, Hkv, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = unpack("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: tuple[int, int] = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """`flash_attn_varlen_func` for qkv [tokens, 3, H, D]."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = unpack("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def unpack(name: str, packed: Tensor, count: int) -> Any:
    validate.array(TORCH, name, packed)
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise validate.wrong_shape(name, packed, f"[..., {count}, H, D]")
    return packed.unbind(-3)


def check_cu_seqlens(suffix: str, cu_seqlens: Tensor, max_seqlen: int, q: Tensor) -> None:
    validate.array(TORCH, f"cu_seqlens{suffix}", cu_seqlens, validate.INDICES, beside=q)
    if cu_seqlens.ndim != 1 or len(cu_seqlens) < 2:
        raise validate.wrong_shape(f"cu_seqlens{suffix}", cu_seqlens, "[B + 1] with B at least 1")
    validate.integer(f"max_seqlen{suffix}", max_seqlen, 0)


def _keywords(
    dropout: float, scale: float | None, causal: bool, window: Any, softcap: float, repeats: bool, gives_probs: bool
) -> dict[str, Any]:
    if dropout and gives_probs:
        raise NotImplementedError("return_attn_probs is given with dropout, and xkern never stores dropout's mask")
    return kvcache.keywords(scale, causal, window, softcap) | {"dropout": dropout, "deterministic": bool(repeats)}


def _rows(ids: Tensor, cu_seqlens: Tensor, ends: Tensor, size: int) -> Tensor:
    """Where each token goes so that its document ends at `ends`. Those of no document go to row `size`."""
    rows = TORCH.arange(len(ids), ids) + (ends - cu_seqlens[1:])[ids]
    return torch.where(ids >= 0, rows.clamp(0, size), size)


def _spread(x: Tensor, rows: Tensor, size: int, fill: int) -> Tensor:
    return x.new_full((size, *x.shape[1:]), fill).index_copy(0, rows, x)


def _over_pages(
    q: Tensor, k: Tensor, v: Tensor, ids: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, longest: int,
    table: Tensor, slopes: Tensor | None, keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each document's queries become a row of a batch, with padding in front."""
    if keywords.pop("dropout"):
        raise NotImplementedError("dropout_p is given with block_table, and attention over a cache has no dropout")
    batch, size = len(cu_seqlens_q) - 1, (len(cu_seqlens_q) - 1) * longest
    rows = _rows(ids, cu_seqlens_q, (TORCH.arange(batch, q) + 1) * longest, size)
    queries = _spread(q, rows, size + 1, 0)[:size].unflatten(0, (batch, longest))
    is_query = _spread(ids, rows, size + 1, -1)[:size].view(batch, longest) >= 0
    cache = kvcache.Cache.checked(queries, k, v, cu_seqlens_k.diff(), table, None, None, 0)
    out, lse = cache.plan(queries, is_query, slopes, keywords)()
    out, lse = (TORCH.pad(x.flatten(0, 1), 0, 0, 1, fill)[rows] for x, fill in ((out, 0), (lse.mT, -torch.inf)))
    return out, lse.T


def _find_documents(cu_seqlens: Tensor, tokens: int, max_seqlen: int) -> Tensor:
    """Each token's document, or -1."""
    if can_check_values(cu_seqlens):
        check_bounds(cu_seqlens.tolist(), tokens, max_seqlen)
    token = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    after = torch.searchsorted(cu_seqlens.contiguous(), token, right=True, out_int32=True)
    return after.remainder_(len(cu_seqlens)).sub_(1)


_documents = define(
    "number_documents(Tensor cu_seqlens, SymInt tokens, SymInt max_seqlen) -> Tensor",
    _find_documents,
    lambda bounds, tokens, _: bounds.new_empty(tokens, dtype=torch.int32),
)

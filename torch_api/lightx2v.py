"""A drop-in for LightX2V's ring attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_api._framework import TORCH
from torch_api._ranks import Group
from torch_api.attention import attention, ring_attention
from torch_api.lse_merge import lse_merge, lse_merge_
from torch_api.ring_flash_attn import check_unbatched, refuse_dropout_and_alibi
from xkern import validate


class RingAttnWeight:
    def apply(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        img_qkv_len: int,
        cu_seqlens_qkv: Tensor | Sequence[int],
        attention_module: Any = None,  # noqa: ARG002  (LightX2V ignores it too)
        seq_p_group: Group = None,
        *,
        backend: str | None = None,
    ) -> Tensor:
        """[rows, H * D] for q, k and v [rows, H, D]: local image rows, replicated text, then any padding."""
        check_unbatched(q, k, v, "rows")
        text_end = _text_end(img_qkv_len, cu_seqlens_qkv, q.shape[0])
        joint = (x[None, :text_end] for x in (q, k, v))
        out = ring_attention(*joint, group=seq_p_group, joint_len=text_end - img_qkv_len, backend=backend)
        if text_end < q.shape[0]:
            out = torch.cat([out, attention(*(x[None, text_end:] for x in (q, k, v)), backend=backend)], 1)
        return out[0].flatten(1).to(q.dtype)

    def ring_attn_sub(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
        return_softmax: bool = False,
        *,
        backend: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """One block's output [B, S, H, D] and LSE [B, H, S]."""
        refuse_dropout_and_alibi(dropout_p, alibi_slopes)
        validate.one_of("return_softmax", return_softmax, (False,))
        masks: dict[str, Any] = {"causal": causal, "window": window_size, "softcap": softcap or None}
        return attention(q, k, v, scale=softmax_scale, return_lse=True, backend=backend, **masks)

    def update_out_and_lse(
        self,
        out: Tensor | None,
        lse: Tensor | None,
        block_out: Tensor,
        block_lse: Tensor,
        slice_: Any = None,
        *,
        backend: str | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Merges a block into a running fp32 `out` and its `lse` [B, S, H, 1]; in place with `slice_`."""
        validate.array(TORCH, "block_out", block_out, validate.FLOATS)
        validate.axes("block_out", block_out, "B", "S", "H", "D")
        batch, length, heads, _ = block_out.shape
        validate.array(TORCH, "block_lse", block_lse, ("float32",), shape=(batch, heads, length))
        if out is None and lse is None:
            if slice_ is not None:
                raise validate.invalid("slice_", slice_, "None in the first update")
            # Copies, so that a later update in place leaves the caller's block alone.
            return block_out.to(torch.float32, copy=True), block_lse.mT[..., None].clone()
        if out is None or lse is None:
            raise ValueError("one of out and lse is None; both must be, or neither")
        validate.array(TORCH, "lse", lse, ("float32",), shape=(*out.shape[:-1], 1))
        block = block_out, block_lse.mT
        if slice_ is None:
            out, lse = lse_merge(out, lse[..., 0], *block, lse_layout="sh", backend=backend)
            return out, lse[..., None]
        out_part, lse_part = out[slice_], lse[slice_]
        lse_merge_(out_part, lse_part[..., 0], *block, lse_layout="sh", backend=backend)
        if out_part._base is None:  # an index array made a copy
            out[slice_], lse[slice_] = out_part, lse_part
        return out, lse


def _text_end(img_qkv_len: int, cu_seqlens_qkv: Tensor | Sequence[int], rows: int) -> int:
    validate.integer("img_qkv_len", img_qkv_len, 0)
    bounds = cu_seqlens_qkv.tolist() if isinstance(cu_seqlens_qkv, Tensor) else list(cu_seqlens_qkv)
    if len(bounds) not in (2, 3) or bounds[0] != 0 or bounds[-1] != rows or not img_qkv_len <= bounds[1] <= rows:
        must = f"[0, {rows}] or [0, text end, {rows}], as q has {rows} rows of which {img_qkv_len} are image"
        raise validate.invalid("cu_seqlens_qkv", bounds, must)
    return int(bounds[1])

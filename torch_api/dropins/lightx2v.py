"""A drop-in for LightX2V's ring attention."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.communicator import Group, refusing_together
from torch_api._runtime.framework import TORCH
from torch_api._runtime.scalars import plain_scalars
from torch_api.attention import attention, parallel_attention
from torch_api.dropins import alibi
from torch_api.dropins.ring_flash_attn import check_unbatched
from torch_api.lse_merge import lse_merge, lse_merge_
from xkern import validate

# LightX2V hands these keywords to every kind of attention. Its ring refuses any value that would have an effect.
_NEUTRAL = {
    "causal": (False,),
    "drop_rate": (0,),
    "dropout_p": (0,),
    "softcap": (0,),
    "window_size": ((-1, -1), [-1, -1]),
    **dict.fromkeys(
        ("attn_mask", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_kv", "max_seqlen_q", "max_seqlen_kv"), ()
    ),
}


class RingAttnWeight:
    """A drop-in for LightX2V's ring attention.

    `backend=` chooses the kernel, so LightX2V's choices of kernel and packing, which change only speed, have no effect.
    """

    def __init__(self) -> None:
        self.config: Any = {}

    @refusing_together
    @plain_scalars
    def apply(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        img_qkv_len: int | None = None,
        cu_seqlens_qkv: Tensor | Sequence[int] | None = None,
        attention_module: Any = None,  # noqa: ARG002
        seq_p_group: Group = None,
        use_fp8_comm: bool = False,
        use_fp4_comm: bool = False,
        *,
        slice_qkv_len: int | None = None,
        seq_p_quant_scheme: str | None = None,
        img_first: bool = True,
        q_only_img: bool = False,
        aux_first: bool = False,
        backend: str | None = None,
        **attention_kwargs: Any,
    ) -> Tensor:
        """[rows, H * D] for q, k and v [rows, H, D]: local image rows, replicated text, then any padding.

        The image has `img_qkv_len` rows, which LightX2V now calls `slice_qkv_len`. The text ends at
        `cu_seqlens_qkv[1]`. Any padding ends at `cu_seqlens_qkv[2]`, and attends to itself only.
        """
        if (img_qkv_len is None) == (slice_qkv_len is None):
            raise TypeError("apply needs one of slice_qkv_len and img_qkv_len")
        if not img_first or q_only_img or aux_first:
            raise NotImplementedError("apply takes the image first, and queries for every row; apply_new has the rest")
        scale = _scale(attention_kwargs)
        q, k, v = map(_unbatched, (q, k, v))
        check_unbatched(q, k, v, "rows")
        image: Any = slice_qkv_len if img_qkv_len is None else img_qkv_len
        text_end = _text_end(image, cu_seqlens_qkv, q.shape[0])
        ring = _ring(seq_p_quant_scheme or ("fp8" if use_fp8_comm else "fp4" if use_fp4_comm else None))
        joint = (x[None, :text_end] for x in (q, k, v))
        out = parallel_attention(
            *joint, group=seq_p_group, joint_len=text_end - image, scale=scale, backend=backend, **ring
        )
        if text_end < q.shape[0]:
            padding = (x[None, text_end:] for x in (q, k, v))
            out = torch.cat([out, attention(*padding, scale=scale, backend=backend)], 1)
        return out[0].flatten(1).to(q.dtype)

    @refusing_together
    @plain_scalars
    def apply_new(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        aux_q: Tensor | None = None,
        aux_k: Tensor | None = None,
        aux_v: Tensor | None = None,
        attention_module: Any = None,  # noqa: ARG002
        seq_p_group: Group = None,
        prepost_backend: str | None = None,  # noqa: ARG002
        a2a_backend: str | None = None,  # noqa: ARG002
        quant_scheme: str | None = None,
        tensor_fusion: bool = False,  # noqa: ARG002
        head_parallel: bool = False,  # noqa: ARG002
        aux_first: bool = False,  # noqa: ARG002  (without a mask, the order of the keys changes nothing)
        attention_kwargs: Mapping[str, Any] | None = None,
        valid_len: int | None = None,
        *,
        backend: str | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs [rows, H * D] of this rank's rows, and of the replicated `aux_q` if there is one.

        Global rows from `valid_len` on are padding.
        """
        scale, (q, k, v) = _scale(attention_kwargs or {}), map(_unbatched, (q, k, v))
        check_unbatched(q, k, v, "rows")
        rows, joint = len(q), (q, k, v)
        if aux_q is not None or aux_k is not None or aux_v is not None:
            keys, values = _unbatched(aux_k), _unbatched(aux_v)
            validate.array(TORCH, "aux_k", keys, (TORCH.dtype(k),), beside=k)
            aux = q.new_zeros(len(keys), *q.shape[1:]) if aux_q is None else _unbatched(aux_q), keys, values
            for name, text, image in zip(("aux_q", "aux_k", "aux_v"), aux, joint, strict=True):
                validate.array(TORCH, name, text, (TORCH.dtype(q),), shape=(len(keys), *image.shape[1:]), beside=q)
            joint = torch.cat([q, aux[0]]), torch.cat([k, keys]), torch.cat([v, values])
        ring: dict[str, Any] = _ring(quant_scheme) | {"joint_len": len(joint[0]) - rows, "seq_len": valid_len}
        out = parallel_attention(*(x[None] for x in joint), group=seq_p_group, scale=scale, backend=backend, **ring)
        out = out[0].flatten(1).to(q.dtype)
        return out[:rows], None if aux_q is None or len(out) == rows else out[rows:]

    # The rest of LightX2V's weight interface. Attention has no weights to load, move or save.

    def set_config(self, config: Any = None) -> None:
        self.config = self.config if config is None else config

    def load(self, weight_dict: Any) -> None: ...

    def to_cpu(self, non_blocking: bool = False) -> None: ...

    def to_cuda(self, non_blocking: bool = False) -> None: ...

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        return {} if destination is None else destination

    def load_state_dict(self, destination: Any, block_index: int, adapter_block_index: Any = None) -> dict[str, Any]:  # noqa: ARG002
        return {}

    def load_state_dict_from_disk(self, block_index: int, adapter_block_index: Any = None) -> None: ...

    @plain_scalars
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
        validate.one_of("return_softmax", return_softmax, (False,))
        masks: dict[str, Any] = {"causal": causal, "window": window_size, "softcap": softcap or None}
        keywords = masks | {"scale": softmax_scale, "dropout": dropout_p, "return_lse": True, "backend": backend}
        return alibi.attend(attention, q, k, v, alibi_slopes, keywords)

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
        """Merges a block into a running fp32 `out` and its `lse` [B, S, H, 1], which both start as `None`.

        With `slice_`, it updates that part of them in place.
        """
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
        if out_part.untyped_storage() is not out.untyped_storage():  # an index array made a copy
            out[slice_], lse[slice_] = out_part, lse_part
        return out, lse


def _unbatched(x: Any) -> Any:
    return x[0] if isinstance(x, Tensor) and x.ndim == 4 and len(x) == 1 else x


def _scale(attention_kwargs: Mapping[str, Any]) -> Any:
    for name, neutral in _NEUTRAL.items():
        given = attention_kwargs.get(name)
        if given is not None and (isinstance(given, Tensor) or given not in neutral):
            raise NotImplementedError(f"{name} is given; LightX2V's ring has no such option, and ring_attention may")
    return attention_kwargs.get("softmax_scale")


def _ring(scheme: str | None) -> dict[str, Any]:
    validate.one_of("the quantization scheme", scheme, (None, "fp8", "fp4"))
    if scheme == "fp4" and not torch.compiler.is_compiling():
        warnings.warn("xkern's ring sends keys and values exactly, not in fp4", stacklevel=1)
    return {"strategy": "ring", "wire": "e4m3" if scheme == "fp8" else None}


def _text_end(img_qkv_len: int, cu_seqlens_qkv: Any, rows: int) -> int:
    validate.integer("img_qkv_len", img_qkv_len, 0)
    if cu_seqlens_qkv is None:
        raise validate.wrong_type("cu_seqlens_qkv", None, "a tensor or a list")
    bounds = cu_seqlens_qkv.tolist() if isinstance(cu_seqlens_qkv, Tensor) else list(cu_seqlens_qkv)
    if len(bounds) not in (2, 3) or bounds[0] != 0 or bounds[-1] != rows or not img_qkv_len <= bounds[1] <= rows:
        must = f"[0, {rows}] or [0, text end, {rows}], as q has {rows} rows of which {img_qkv_len} are image"
        raise validate.invalid("cu_seqlens_qkv", bounds, must)
    return int(bounds[1])

"""What a type checker sees: the result of each function follows from its flags."""

from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from torch_api import RingAttnWeight as RingAttnWeight
from torch_api import SequenceParallel as SequenceParallel
from torch_api import addcmul as addcmul
from torch_api import addcmul_ as addcmul_
from torch_api import block_density as block_density
from torch_api import causal_conv as causal_conv
from torch_api import dequantize as dequantize
from torch_api import enable_kernels as enable_kernels
from torch_api import enable_quantized_ddp as enable_quantized_ddp
from torch_api import enable_quantized_fsdp as enable_quantized_fsdp
from torch_api import estimate_block_mask as estimate_block_mask
from torch_api import flash_attn_func as flash_attn_func
from torch_api import flash_attn_kvpacked_func as flash_attn_kvpacked_func
from torch_api import flash_attn_qkvpacked_func as flash_attn_qkvpacked_func
from torch_api import flash_attn_varlen_func as flash_attn_varlen_func
from torch_api import flash_attn_varlen_kvpacked_func as flash_attn_varlen_kvpacked_func
from torch_api import flash_attn_varlen_qkvpacked_func as flash_attn_varlen_qkvpacked_func
from torch_api import flash_attn_with_kvcache as flash_attn_with_kvcache
from torch_api import from_ring_order as from_ring_order
from torch_api import gated_delta_rule as gated_delta_rule
from torch_api import linear_attention as linear_attention
from torch_api import lse_merge as lse_merge
from torch_api import lse_merge_ as lse_merge_
from torch_api import lse_merge_many as lse_merge_many
from torch_api import mean_pool as mean_pool
from torch_api import nosa_mean_pooling as nosa_mean_pooling
from torch_api import nosa_select_blocks as nosa_select_blocks
from torch_api import observe_density as observe_density
from torch_api import observe_selection as observe_selection
from torch_api import parallel_causal_conv as parallel_causal_conv
from torch_api import parallel_gated_delta_rule as parallel_gated_delta_rule
from torch_api import parallel_linear_attention as parallel_linear_attention
from torch_api import quantize as quantize
from torch_api import ring_flash_attn_func as ring_flash_attn_func
from torch_api import ring_flash_attn_kvpacked_func as ring_flash_attn_kvpacked_func
from torch_api import ring_flash_attn_qkvpacked_func as ring_flash_attn_qkvpacked_func
from torch_api import ring_flash_attn_varlen_func as ring_flash_attn_varlen_func
from torch_api import ring_flash_attn_varlen_kvpacked_func as ring_flash_attn_varlen_kvpacked_func
from torch_api import ring_flash_attn_varlen_qkvpacked_func as ring_flash_attn_varlen_qkvpacked_func
from torch_api import scaled_dot_product_attention as scaled_dot_product_attention
from torch_api import select_topk as select_topk
from torch_api import stripe_flash_attn_func as stripe_flash_attn_func
from torch_api import stripe_flash_attn_kvpacked_func as stripe_flash_attn_kvpacked_func
from torch_api import stripe_flash_attn_qkvpacked_func as stripe_flash_attn_qkvpacked_func
from torch_api import to_ring_order as to_ring_order
from torch_api import topk_attention as topk_attention
from torch_api import zigzag_ring_flash_attn_func as zigzag_ring_flash_attn_func
from torch_api import zigzag_ring_flash_attn_kvpacked_func as zigzag_ring_flash_attn_kvpacked_func
from torch_api import zigzag_ring_flash_attn_qkvpacked_func as zigzag_ring_flash_attn_qkvpacked_func
from torch_api import zigzag_ring_flash_attn_varlen_func as zigzag_ring_flash_attn_varlen_func
from torch_api import zigzag_ring_flash_attn_varlen_kvpacked_func as zigzag_ring_flash_attn_varlen_kvpacked_func
from torch_api import zigzag_ring_flash_attn_varlen_qkvpacked_func as zigzag_ring_flash_attn_varlen_qkvpacked_func
from torch_api._runtime.background import Pending
from torch_api._runtime.communicator import Group
from xkern.attention.keywords import CacheKeywords, LocalKeywords, ParallelKeywords, RingKeywords

class _Gathering(TypedDict, total=False):
    group: Group
    transport: str
    backend: str | None

class _Reducing(_Gathering, total=False):
    op: str

@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **_: Unpack[LocalKeywords[Tensor]]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **_: Unpack[LocalKeywords[Tensor]]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **_: Unpack[LocalKeywords[Tensor]]
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    return_lse: Literal[False] = False,
    **_: Unpack[RingKeywords[Tensor]],
) -> Tensor: ...
@overload
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    return_lse: Literal[True],
    **_: Unpack[RingKeywords[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: Group = None, return_lse: bool, **_: Unpack[RingKeywords[Tensor]]
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    return_lse: Literal[False] = False,
    **_: Unpack[ParallelKeywords[Tensor]],
) -> Tensor: ...
@overload
def parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    return_lse: Literal[True],
    **_: Unpack[ParallelKeywords[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: Group = None, return_lse: bool, **_: Unpack[ParallelKeywords[Tensor]]
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    return_lse: Literal[False] = False,
    **_: Unpack[CacheKeywords[Tensor]],
) -> Tensor: ...
@overload
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    return_lse: Literal[True],
    **_: Unpack[CacheKeywords[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    return_lse: bool,
    **_: Unpack[CacheKeywords[Tensor]],
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def parallel_cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    group: Group = None,
    return_lse: Literal[False] = False,
    **_: Unpack[CacheKeywords[Tensor]],
) -> Tensor: ...
@overload
def parallel_cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    group: Group = None,
    return_lse: Literal[True],
    **_: Unpack[CacheKeywords[Tensor]],
) -> tuple[Tensor, Tensor]: ...
@overload
def parallel_cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    group: Group = None,
    return_lse: bool,
    **_: Unpack[CacheKeywords[Tensor]],
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def quant_reduce_scatter(
    data: Tensor,
    scales: Tensor,
    format: str,
    *,
    out_dtype: torch.dtype = ...,
    async_op: Literal[False] = False,
    **_: Unpack[_Reducing],
) -> Tensor: ...
@overload
def quant_reduce_scatter(
    data: Tensor,
    scales: Tensor,
    format: str,
    *,
    out_dtype: torch.dtype = ...,
    async_op: Literal[True],
    **_: Unpack[_Reducing],
) -> Pending[Tensor]: ...
@overload
def reduce_scatter(
    x: Tensor, format: str = ..., *, residual: None = None, async_op: Literal[False] = False, **_: Unpack[_Reducing]
) -> Tensor: ...
@overload
def reduce_scatter(
    x: Tensor, format: str = ..., *, residual: Tensor, async_op: Literal[False] = False, **_: Unpack[_Reducing]
) -> tuple[Tensor, Tensor]: ...
@overload
def reduce_scatter(
    x: Tensor, format: str = ..., *, residual: None = None, async_op: Literal[True], **_: Unpack[_Reducing]
) -> Pending[Tensor]: ...
@overload
def reduce_scatter(
    x: Tensor, format: str = ..., *, residual: Tensor, async_op: Literal[True], **_: Unpack[_Reducing]
) -> Pending[tuple[Tensor, Tensor]]: ...
@overload
def all_reduce(
    x: Tensor, format: str = ..., *, residual: None = None, async_op: Literal[False] = False, **_: Unpack[_Reducing]
) -> Tensor: ...
@overload
def all_reduce(
    x: Tensor, format: str = ..., *, residual: Tensor, async_op: Literal[False] = False, **_: Unpack[_Reducing]
) -> tuple[Tensor, Tensor]: ...
@overload
def all_reduce(
    x: Tensor, format: str = ..., *, residual: None = None, async_op: Literal[True], **_: Unpack[_Reducing]
) -> Pending[Tensor]: ...
@overload
def all_reduce(
    x: Tensor, format: str = ..., *, residual: Tensor, async_op: Literal[True], **_: Unpack[_Reducing]
) -> Pending[tuple[Tensor, Tensor]]: ...
@overload
def all_gather(
    x: Tensor, format: str = ..., *, async_op: Literal[False] = False, **_: Unpack[_Gathering]
) -> Tensor: ...
@overload
def all_gather(
    x: Tensor, format: str = ..., *, async_op: Literal[True], **_: Unpack[_Gathering]
) -> Pending[Tensor]: ...

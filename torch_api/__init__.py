"""The PyTorch front-end. Import it as `xkern.torch`."""

from torch_api.addcmul import addcmul, addcmul_
from torch_api.attention import attention, from_ring_order, parallel_attention, ring_attention, to_ring_order
from torch_api.block_mask import block_density, estimate_block_mask, observe_density, observe_selection
from torch_api.cached import cached_attention, parallel_cached_attention
from torch_api.collectives import all_gather, all_reduce, quant_reduce_scatter, reduce_scatter
from torch_api.dropins import flash_impl  # noqa: F401  (it offers PyTorch the kernels, and activates nothing)
from torch_api.dropins.flash_attn import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from torch_api.dropins.kvcache import flash_attn_with_kvcache
from torch_api.dropins.lightx2v import RingAttnWeight
from torch_api.dropins.ring_flash_attn import (
    ring_flash_attn_func,
    ring_flash_attn_kvpacked_func,
    ring_flash_attn_qkvpacked_func,
    ring_flash_attn_varlen_func,
    ring_flash_attn_varlen_kvpacked_func,
    ring_flash_attn_varlen_qkvpacked_func,
    stripe_flash_attn_func,
    stripe_flash_attn_kvpacked_func,
    stripe_flash_attn_qkvpacked_func,
    zigzag_ring_flash_attn_func,
    zigzag_ring_flash_attn_kvpacked_func,
    zigzag_ring_flash_attn_qkvpacked_func,
    zigzag_ring_flash_attn_varlen_func,
    zigzag_ring_flash_attn_varlen_kvpacked_func,
    zigzag_ring_flash_attn_varlen_qkvpacked_func,
)
from torch_api.dropins.sdpa import scaled_dot_product_attention
from torch_api.hooks.kernels import enable_kernels
from torch_api.hooks.sequence_parallel import SequenceParallel
from torch_api.hooks.training import enable_quantized_ddp, enable_quantized_fsdp
from torch_api.linear import (
    causal_conv,
    gated_delta_rule,
    linear_attention,
    parallel_causal_conv,
    parallel_gated_delta_rule,
    parallel_linear_attention,
)
from torch_api.lse_merge import lse_merge, lse_merge_, lse_merge_many
from torch_api.mean_pool import mean_pool, nosa_mean_pooling
from torch_api.nosa import nosa_select_blocks
from torch_api.quantize import dequantize, quantize
from torch_api.topk import select_topk, topk_attention

__all__ = [
    "RingAttnWeight",
    "SequenceParallel",
    "addcmul",
    "addcmul_",
    "all_gather",
    "all_reduce",
    "attention",
    "block_density",
    "cached_attention",
    "causal_conv",
    "dequantize",
    "enable_kernels",
    "enable_quantized_ddp",
    "enable_quantized_fsdp",
    "estimate_block_mask",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "from_ring_order",
    "gated_delta_rule",
    "linear_attention",
    "lse_merge",
    "lse_merge_",
    "lse_merge_many",
    "mean_pool",
    "nosa_mean_pooling",
    "nosa_select_blocks",
    "observe_density",
    "observe_selection",
    "parallel_attention",
    "parallel_cached_attention",
    "parallel_causal_conv",
    "parallel_gated_delta_rule",
    "parallel_linear_attention",
    "quant_reduce_scatter",
    "quantize",
    "reduce_scatter",
    "ring_attention",
    "ring_flash_attn_func",
    "ring_flash_attn_kvpacked_func",
    "ring_flash_attn_qkvpacked_func",
    "ring_flash_attn_varlen_func",
    "ring_flash_attn_varlen_kvpacked_func",
    "ring_flash_attn_varlen_qkvpacked_func",
    "scaled_dot_product_attention",
    "select_topk",
    "stripe_flash_attn_func",
    "stripe_flash_attn_kvpacked_func",
    "stripe_flash_attn_qkvpacked_func",
    "to_ring_order",
    "topk_attention",
    "zigzag_ring_flash_attn_func",
    "zigzag_ring_flash_attn_kvpacked_func",
    "zigzag_ring_flash_attn_qkvpacked_func",
    "zigzag_ring_flash_attn_varlen_func",
    "zigzag_ring_flash_attn_varlen_kvpacked_func",
    "zigzag_ring_flash_attn_varlen_qkvpacked_func",
]

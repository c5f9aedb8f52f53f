"""The PyTorch front-end. Import it as `xkern.torch`."""

from torch_api.addcmul import addcmul, addcmul_
from torch_api.attention import attention, from_ring_order, ring_attention, to_ring_order
from torch_api.block_mask import block_density, estimate_block_mask, observe_density
from torch_api.collectives import all_reduce, quant_reduce_scatter, reduce_scatter
from torch_api.lse_merge import lse_merge, lse_merge_, lse_merge_many
from torch_api.mean_pool import mean_pool, nosa_mean_pooling
from torch_api.quantize import dequantize, quantize

__all__ = [
    "addcmul",
    "addcmul_",
    "all_reduce",
    "attention",
    "block_density",
    "dequantize",
    "estimate_block_mask",
    "from_ring_order",
    "lse_merge",
    "lse_merge_",
    "lse_merge_many",
    "mean_pool",
    "nosa_mean_pooling",
    "observe_density",
    "quant_reduce_scatter",
    "quantize",
    "reduce_scatter",
    "ring_attention",
    "to_ring_order",
]

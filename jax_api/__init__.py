"""The JAX front-end. Import it as `xkern.jax`."""

from jax_api.addcmul import addcmul
from jax_api.attention import attention, from_ring_order, parallel_attention, ring_attention, to_ring_order
from jax_api.block_mask import block_density, estimate_block_mask, observe_density, observe_selection
from jax_api.cached import cached_attention, parallel_cached_attention
from jax_api.collectives import all_gather, all_reduce, quant_reduce_scatter, reduce_scatter
from jax_api.dropins import dot_product_attention
from jax_api.flax_hook import flax_attention_fn
from jax_api.linear import (
    causal_conv,
    gated_delta_rule,
    linear_attention,
    parallel_causal_conv,
    parallel_gated_delta_rule,
    parallel_linear_attention,
)
from jax_api.lse_merge import lse_merge, lse_merge_many
from jax_api.mean_pool import mean_pool, nosa_mean_pooling
from jax_api.nosa import nosa_select_blocks
from jax_api.quantize import dequantize, quantize
from jax_api.sharded import sharded_attention
from jax_api.sharded_linear import sharded_causal_conv, sharded_gated_delta_rule, sharded_linear_attention
from jax_api.topk import select_topk, topk_attention

__all__ = [
    "addcmul",
    "all_gather",
    "all_reduce",
    "attention",
    "block_density",
    "cached_attention",
    "causal_conv",
    "dequantize",
    "dot_product_attention",
    "estimate_block_mask",
    "flax_attention_fn",
    "from_ring_order",
    "gated_delta_rule",
    "linear_attention",
    "lse_merge",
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
    "select_topk",
    "sharded_attention",
    "sharded_causal_conv",
    "sharded_gated_delta_rule",
    "sharded_linear_attention",
    "to_ring_order",
    "topk_attention",
]

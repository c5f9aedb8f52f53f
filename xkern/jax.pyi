"""What a type checker sees: the result of each function follows from its flags."""

from typing import Literal, TypedDict, Unpack, overload

from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jax_api import addcmul as addcmul
from jax_api import all_gather as all_gather
from jax_api import block_density as block_density
from jax_api import causal_conv as causal_conv
from jax_api import dequantize as dequantize
from jax_api import dot_product_attention as dot_product_attention
from jax_api import estimate_block_mask as estimate_block_mask
from jax_api import flax_attention_fn as flax_attention_fn
from jax_api import from_ring_order as from_ring_order
from jax_api import gated_delta_rule as gated_delta_rule
from jax_api import linear_attention as linear_attention
from jax_api import lse_merge as lse_merge
from jax_api import lse_merge_many as lse_merge_many
from jax_api import mean_pool as mean_pool
from jax_api import nosa_mean_pooling as nosa_mean_pooling
from jax_api import nosa_select_blocks as nosa_select_blocks
from jax_api import observe_density as observe_density
from jax_api import observe_selection as observe_selection
from jax_api import parallel_causal_conv as parallel_causal_conv
from jax_api import parallel_gated_delta_rule as parallel_gated_delta_rule
from jax_api import parallel_linear_attention as parallel_linear_attention
from jax_api import quant_reduce_scatter as quant_reduce_scatter
from jax_api import quantize as quantize
from jax_api import select_topk as select_topk
from jax_api import sharded_causal_conv as sharded_causal_conv
from jax_api import sharded_gated_delta_rule as sharded_gated_delta_rule
from jax_api import sharded_linear_attention as sharded_linear_attention
from jax_api import to_ring_order as to_ring_order
from jax_api import topk_attention as topk_attention
from jax_api._runtime.communicator import AxisName
from jax_api.collectives import Tree
from xkern.attention.keywords import CacheKeywords, LocalKeywords, ParallelKeywords, RingKeywords

class _Reducing(TypedDict, total=False):
    axis_name: AxisName | None
    op: str
    backend: str | None

@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **_: Unpack[LocalKeywords[Array]]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **_: Unpack[LocalKeywords[Array]]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **_: Unpack[LocalKeywords[Array]]
) -> Array | tuple[Array, Array]: ...
@overload
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: Literal[False] = False,
    **_: Unpack[RingKeywords[Array]],
) -> Array: ...
@overload
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: Literal[True],
    **_: Unpack[RingKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def ring_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: bool,
    **_: Unpack[RingKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
@overload
def parallel_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: Literal[False] = False,
    **_: Unpack[ParallelKeywords[Array]],
) -> Array: ...
@overload
def parallel_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: Literal[True],
    **_: Unpack[ParallelKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def parallel_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: bool,
    **_: Unpack[ParallelKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
@overload
def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    return_lse: Literal[False] = False,
    **_: Unpack[CacheKeywords[Array]],
) -> Array: ...
@overload
def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    return_lse: Literal[True],
    **_: Unpack[CacheKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    return_lse: bool,
    **_: Unpack[CacheKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
@overload
def parallel_cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: Literal[False] = False,
    **_: Unpack[CacheKeywords[Array]],
) -> Array: ...
@overload
def parallel_cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: Literal[True],
    **_: Unpack[CacheKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def parallel_cached_attention(
    q: Array,
    k: Array,
    v: Array,
    q_positions: Array,
    k_positions: Array,
    *,
    axis_name: AxisName | None = None,
    return_lse: bool,
    **_: Unpack[CacheKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
@overload
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    spec: P | None = None,
    order: str = "natural",
    return_lse: Literal[False] = False,
    **_: Unpack[ParallelKeywords[Array]],
) -> Array: ...
@overload
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    spec: P | None = None,
    order: str = "natural",
    return_lse: Literal[True],
    **_: Unpack[ParallelKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    spec: P | None = None,
    order: str = "natural",
    return_lse: bool,
    **_: Unpack[ParallelKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
@overload
def reduce_scatter(x: Tree, format: str = ..., *, residual: None = None, **_: Unpack[_Reducing]) -> Tree: ...
@overload
def reduce_scatter(x: Tree, format: str = ..., *, residual: Tree, **_: Unpack[_Reducing]) -> tuple[Tree, Tree]: ...
@overload
def all_reduce(x: Tree, format: str = ..., *, residual: None = None, **_: Unpack[_Reducing]) -> Tree: ...
@overload
def all_reduce(x: Tree, format: str = ..., *, residual: Tree, **_: Unpack[_Reducing]) -> tuple[Tree, Tree]: ...

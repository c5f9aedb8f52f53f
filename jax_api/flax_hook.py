"""Attention over a mesh axis for Flax's `MultiHeadAttention`, in NNX and in Linen."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import framework_for
from jax_api._runtime.placement import batch_and_heads, ring_axes
from jax_api.cached import cached_attention
from jax_api.sharded import ORDERS, sharded_attention
from xkern import docstrings, validate
from xkern.attention.checks import check_spec
from xkern.attention.spec import Sparse, Spec, parse_window
from xkern.extras import require
from xkern.parallel.attention import check_strategy
from xkern.scalars import plain_scalars

_ALTERNATIVES = {
    "mask": "use causal=True or window here, or call sharded_attention with segment_ids or block_mask",
    "bias": "put positions into q and k, as rotary embeddings do",
    "input_positions": "apply them to q and k in an attention_fn of your own, which then calls this one",
    "dropout": "set dropout_rate=0, and apply dropout to the layer's output",
    "sow_weights": "the weights are never formed; use Flax's own attention to see them",
    "a custom einsum": "use Flax's own attention",
    "this precision": "leave it out, and set jax.default_matmul_precision",
    "decoding": "a cache has no order, seq_len or joint_len; decode with an attention_fn made without them",
}


@docstrings.attention_over_mesh
@plain_scalars
def flax_attention_fn(
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    strategy: str = "ring",
    spec: P | None = None,
    order: str = "natural",
    ulysses_size: int | None = None,
    wire: str | None = None,
    sparse: Sparse | None = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    block_size: int | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> Callable[..., Array]:
    """An `attention_fn` that calls `sharded_attention` with these options, and `cached_attention` when Flax decodes."""
    options = {name: x for name, x in locals().items() if x is not None and name != "causal"}
    require("flax", "flax")
    ring = ring_axes(mesh, axis_name)
    if spec is not None:
        batch_and_heads(spec, mesh, ring)
    validate.one_of("order", order, ORDERS)
    left, right = parse_window(window)
    fields = {name: x for name, x in options.items() if name in Spec.__dataclass_fields__}
    check_spec(checked := Spec(**fields, causal=causal, left=left, right=right))
    check_strategy(checked, math.prod(mesh.shape[axis] for axis in ring))
    whole_sequence: Any = functools.partial(sharded_attention, **options)
    one_step = functools.partial(_decode, scale=scale, window=window, softcap=softcap, backend=backend)

    # Linen passes only the parameters that are named here, so all must be.
    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,  # matters only with dropout
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        force_fp32_for_softmax: bool = False,  # it always is
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        is_causal: bool = False,
        input_positions: Array | None = None,
    ) -> Array:
        dtype = functools.reduce(jnp.promote_types, (x.dtype for x in (query, key, value))) if dtype is None else dtype
        uses_tf32 = dtype == jnp.float32 and framework_for(query).tf32_allowed()
        # Flax's cache comes as one query, all the slots, and a mask of those that are filled.
        decodes = mask is not None and query.shape[-3] == 1 and math.prod(mask.shape[-3:-1]) == 1
        asked = {
            "mask": mask is not None and not decodes,
            "bias": bias is not None,
            "input_positions": input_positions is not None,
            "dropout": dropout_rate > 0 and not deterministic,
            "sow_weights": module is not None,
            "a custom einsum": qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None,
            "this precision": uses_tf32 and precision not in (None, lax.Precision.DEFAULT, lax.Precision.HIGH),
            "decoding": decodes and (order != "natural" or seq_len is not None or joint_len > 0),
        }
        for name in filter(asked.__getitem__, asked):
            raise NotImplementedError(f"xkern's Flax attention cannot honour {name}: {_ALTERNATIVES[name]}")
        if (is_causal or causal) and not decodes and query.shape[-3] != key.shape[-3]:
            raise validate.wrong_shape("key", key, "as long as query under a causal mask, which Flax aligns top-left")
        q, k, v = (x.astype(dtype).reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in (query, key, value))
        if decodes and mask is not None:
            out = one_step(q, k, v, jnp.broadcast_to(mask, (*key.shape[:-3], 1, 1, k.shape[1])).reshape(k.shape[:2]))
        else:
            out = whole_sequence(q, k, v, causal=causal or is_causal)
        return out.reshape(*query.shape[:-1], value.shape[-1])

    return attend


def _decode(q: Array, k: Array, v: Array, filled: Array, **options: Any) -> Array:
    """The query's own slot is the last that it may see."""
    positions = jnp.where(filled.astype(bool), lax.broadcasted_iota(jnp.int32, filled.shape, 1), -1)
    return cast(Array, cached_attention(q, k, v, positions.max(1, keepdims=True), positions, **options))

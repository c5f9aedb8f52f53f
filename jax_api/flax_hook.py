"""Ring attention for Flax's `MultiHeadAttention`, in NNX and in Linen."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import framework_for
from jax_api.sharded import ring_axes, sharded_attention
from xkern import validate
from xkern.attention.spec import LAYOUTS
from xkern.extras import require
from xkern.scalars import plain_scalars

_ALTERNATIVES = {
    "mask": "use causal=True here, or call sharded_attention with window, segment_ids or block_mask",
    "bias": "put positions into q and k, as rotary embeddings do",
    "dropout": "set dropout_rate=0, and apply dropout to the layer's output",
    "sow_weights": "the weights are never formed; use Flax's own attention to see them",
    "a custom einsum": "use Flax's own attention",
    "this precision": "leave it out, and set jax.default_matmul_precision",
}


@plain_scalars
def flax_attention_fn(
    *, mesh: Mesh | AbstractMesh, axis_name: AxisName, layout: str = "contiguous", causal: bool = False
) -> Callable[..., Array]:
    """An `attention_fn` that spreads the sequence of global arrays over the mesh axis `axis_name`."""
    require("flax", "flax")
    ring_axes(mesh, axis_name)
    validate.one_of("layout", layout, LAYOUTS)
    validate.flag("causal", causal)

    # Linen passes only the parameters that are named here, so all must be.
    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,  # noqa: ARG001  (matters only with dropout)
        dropout_rng: Array | None = None,  # noqa: ARG001
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: Any = None,
        precision: Any = None,
        module: Any = None,
        force_fp32_for_softmax: bool = False,  # noqa: ARG001  (it always is)
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
        is_causal: bool = False,
    ) -> Array:
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        uses_tf32 = dtype == jnp.float32 and framework_for(query).tf32_allowed()
        asked = {
            "mask": mask is not None,
            "bias": bias is not None,
            "dropout": dropout_rate > 0 and not deterministic,
            "sow_weights": module is not None,
            "a custom einsum": qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None,
            "this precision": uses_tf32 and precision not in (None, lax.Precision.DEFAULT, lax.Precision.HIGH),
        }
        for name in filter(asked.__getitem__, asked):
            raise NotImplementedError(f"xkern's Flax attention cannot honour {name}: {_ALTERNATIVES[name]}")
        if (causal or is_causal) and query.shape[-3] != key.shape[-3]:
            raise validate.wrong_shape("key", key, "as long as query under a causal mask, which Flax aligns top-left")
        q, k, v = (x.astype(dtype).reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in (query, key, value))
        out = sharded_attention(q, k, v, mesh=mesh, axis_name=axis_name, layout=layout, causal=causal or is_causal)
        return out.reshape(*query.shape[:-1], value.shape[-1])

    return attend

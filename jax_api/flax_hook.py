"""Attention on one device or over a mesh axis for Flax's `MultiHeadAttention`, in NNX and in Linen."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import framework_for
from jax_api._runtime.placement import batch_and_heads, ring_axes
from jax_api.attention import run
from jax_api.cached import cached_attention
from jax_api.dropins import DEFAULTS
from jax_api.sharded import ORDERS, run_over_mesh
from xkern import docstrings, validate
from xkern.attention import masks
from xkern.attention.checks import check_spec
from xkern.attention.spec import DEFAULT_BLOCK_SIZE, Sparse, Spec, parse_window
from xkern.extras import require
from xkern.parallel.attention import check_strategy
from xkern.scalars import plain_scalars

_FOR_ONE_DEVICE = ("causal", "scale", "window", "softcap", "deterministic", "backend")
_ALTERNATIVES = {
    "a mask over a mesh": "use causal=True or window here, or call sharded_attention with segment_ids or block_mask",
    "a bias over a mesh": "put positions into q and k, as rotary embeddings do",
    "input_positions": "apply them to q and k in an attention_fn of your own, which then calls this one",
    "a bias while decoding with a window": "put the window into the bias, as -inf",
    "dropout while decoding": "pass deterministic=True",
    "sow_weights": "the weights are never formed; use Flax's own attention to see them",
    "a custom einsum": "use Flax's own attention",
    "this precision": "leave it out, and set jax.default_matmul_precision",
    "decoding": "a cache has no order, seq_len or joint_len; decode with an attention_fn made without them",
}


@docstrings.attention_over_mesh
@plain_scalars
def flax_attention_fn(
    *,
    mesh: Mesh | AbstractMesh | None = None,
    axis_name: AxisName | None = None,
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
    """An `attention_fn` with these options. Without a mesh it calls `attention`, and takes Flax's mask and bias.

    With one it calls `sharded_attention`, and `cached_attention` when Flax decodes.
    """
    options = dict(locals())
    require("flax", "flax")
    if mesh is None:
        for name, x in inspect.signature(flax_attention_fn).parameters.items():
            if name not in _FOR_ONE_DEVICE and options.pop(name) != x.default:
                raise ValueError(f"{name} is given without a mesh, and is about a sequence that is spread over one")
        ranks = 1
    else:
        ring = ring_axes(mesh, axis_name)
        if spec is not None:
            batch_and_heads(spec, mesh, ring)
        validate.one_of("order", order, ORDERS)
        options["block_size"] = DEFAULT_BLOCK_SIZE if block_size is None else block_size
        ranks = math.prod(mesh.shape[axis] for axis in ring)
    left, right = parse_window(window)
    fields = {name: x for name, x in options.items() if name in Spec.__dataclass_fields__}
    check_spec(checked := Spec(**fields, left=left, right=right))
    check_strategy(checked, ranks)
    one_step = functools.partial(_decode, scale=scale, window=window, softcap=softcap, backend=backend)

    # Linen passes only the parameters that are named here, so all must be.
    def attend(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
        mask: Array | None = None,
        broadcast_dropout: bool = True,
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
        uses_cache = decodes and (mesh is not None or window is not None)
        dropout = 0.0 if deterministic else dropout_rate
        asked = {
            "a mask over a mesh": mesh is not None and mask is not None and not decodes,
            "a bias over a mesh": mesh is not None and bias is not None,
            "a bias while decoding with a window": uses_cache and bias is not None,
            "input_positions": input_positions is not None,
            "dropout while decoding": uses_cache and dropout > 0,
            "sow_weights": module is not None,
            "a custom einsum": qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None,
            "this precision": uses_tf32 and precision not in (None, lax.Precision.DEFAULT, lax.Precision.HIGH),
            "decoding": decodes and (order != "natural" or seq_len is not None or joint_len > 0),
        }
        for name in filter(asked.__getitem__, asked):
            raise NotImplementedError(f"xkern's Flax attention cannot honour {name}: {_ALTERNATIVES[name]}")
        is_causal = (is_causal or causal) and not decodes
        if is_causal and mesh is not None and query.shape[-3] != key.shape[-3]:
            raise validate.wrong_shape("key", key, "as long as query under a causal mask, which Flax aligns top-left")
        q, k, v = (x.astype(dtype).reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for x in (query, key, value))
        seed = jax.random.bits(dropout_rng, dtype="uint32") if dropout and dropout_rng is not None else None
        call = DEFAULTS | options | {"q": q, "k": k, "v": v, "causal": is_causal, "dropout": dropout, "seed": seed}
        if uses_cache and mask is not None:
            out = one_step(q, k, v, jnp.broadcast_to(mask, (*key.shape[:-3], 1, 1, k.shape[1])).reshape(k.shape[:2]))
        elif mesh is not None:
            out = run_over_mesh(call, broadcast_dropout)
        else:
            visible = None if mask is None else _with_4_axes(mask.astype(bool), query)
            call |= {"bias": None if bias is None else _with_4_axes(bias, query), "top_left": True}
            out = run(call | masks.keywords_for(framework_for(q), visible, q, k), None, broadcast_dropout)
        return out.reshape(*query.shape[:-1], value.shape[-1])

    return attend


def _with_4_axes(x: Array, query: Array) -> Array:
    """Flax takes any number of batch axes."""
    if math.prod(x.shape[:-3]) != 1:
        x = jnp.broadcast_to(x, (*query.shape[:-3], *x.shape[-3:]))
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) if x.ndim > 2 else x


def _decode(q: Array, k: Array, v: Array, filled: Array, **options: Any) -> Array:
    """The query's own slot is the last that it may see."""
    positions = jnp.where(filled.astype(bool), lax.broadcasted_iota(jnp.int32, filled.shape, 1), -1)
    return cast(Array, cached_attention(q, k, v, positions.max(1, keepdims=True), positions, **options))

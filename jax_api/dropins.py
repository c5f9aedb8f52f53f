"""A drop-in for `jax.nn.dot_product_attention`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_api._runtime.framework import framework_for
from jax_api.attention import run
from xkern import validate
from xkern.attention import masks
from xkern.scalars import plain_scalars

_BACKENDS = {None: None, "xla": "portable", "cudnn": "cudnn"}
DEFAULTS = {"scale": None, "window": None, "segment_ids": None, "seed": None, "return_lse": False, "backend": None}


@plain_scalars
def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn`'s function of this name. The arrays are [B, S, H, D] or [S, H, D], and masks align at the top left.

    Leave `implementation` out for xkern's kernels. "xla" and "cudnn" name the backends "portable" and "cudnn".
    """
    validate.one_of("implementation", implementation, tuple(_BACKENDS))
    q, k, v = (jnp.asarray(x)[(None,) * (4 - np.ndim(x))] for x in (query, key, value))
    fw, window = framework_for(q), local_window_size
    for name, x in (("query", q), ("key", k), ("value", v)):
        validate.array(fw, name, x, validate.FLOATS)
        validate.axes(name, x, "B", "S", "H", "D")
    for side in (window := (window, window) if isinstance(window, int) else window) or ():
        validate.integer("local_window_size", side, 0)
    keywords: dict[str, Any] = {"causal": bool(is_causal), "scale": scale, "window": window}
    keywords["backend"] = _BACKENDS[implementation]
    if bias is not None:
        bias = jnp.asarray(bias)
        keywords["bias"] = bias if bias.dtype.name in validate.FLOATS else bias.astype("float32")
    if mask is not None:
        validate.array(fw, "mask", mask := jnp.asarray(mask), ("bool",))
    if query_seq_lengths is None and key_value_seq_lengths is None:
        keywords |= masks.keywords_for(fw, mask, q, k)
    else:
        ids = _ids("query_seq_lengths", query_seq_lengths, q), _ids("key_value_seq_lengths", key_value_seq_lengths, k)
        keywords |= {"mask": mask, "segment_ids": ids}
    out, lse = run(DEFAULTS | keywords | {"q": q, "k": k, "v": v, "top_left": True, "return_lse": True}, None)
    out = out.reshape(*np.shape(query)[:-1], out.shape[3])
    return (out, lax.stop_gradient(lse.mT.astype(k.dtype).reshape(out.shape[:-1]))) if return_residual else out


def _ids(name: str, lengths: Any, x: Array) -> Array:
    lengths = jnp.full(len(x), x.shape[1]) if lengths is None else jnp.asarray(lengths)
    validate.array(framework_for(x), name, lengths, validate.INTEGERS, shape=x.shape[:1])
    return (jnp.arange(x.shape[1], dtype="int32")[None] < lengths[:, None].astype("int32")).astype("int32") - 1

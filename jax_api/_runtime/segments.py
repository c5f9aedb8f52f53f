"""Segment ids that JAX, without 64-bit types, would wrap around into other ids or into padding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from xkern import validate
from xkern.attention.spec import Operands


def with_signed_ids(operands: Operands) -> tuple[Operands, Array | None]:
    """Also which queries have an id that is too large, where only the device knows."""
    indices, pages = signed_ids(operands.block_indices, "a block index"), signed_ids(operands.page_table, "a page")
    operands = operands._replace(block_indices=indices, page_table=pages)
    unsigned = operands.q_ids is not None and operands.q_ids.dtype == np.uint32 and not jax.enable_x64.value
    signed = operands._replace(q_ids=signed_ids(operands.q_ids), k_ids=signed_ids(operands.k_ids))
    return signed, signed_ids(operands.q_ids) < 0 if unsigned else None


def spoiled(out: Array, lse: Array, too_large: Array | None) -> tuple[Array, Array]:
    """NaN for those queries. The others are right, since a key with such an id matches none of them."""
    if too_large is None:
        return out, lse
    nan = jnp.where(too_large, jnp.nan, 0.0)
    return out + nan[:, :, None, None], lse + nan[:, None]


def signed_ids(ids: Any, name: str = "a segment id or position") -> Any:
    if ids is None:
        return None
    if isinstance(ids, np.ndarray) and not jax.enable_x64.value and (ids != ids.astype(np.int32)).any():
        raise validate.invalid(name, max(ids.ravel().tolist(), key=abs), "an int32 without jax_enable_x64")
    return ids.astype(int) if ids.dtype.kind == "u" else ids

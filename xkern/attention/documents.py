"""What segment ids say about whole blocks, for the estimator."""

from typing import NamedTuple

from xkern.framework import Array, Framework


class Blocks(NamedTuple):
    labels: tuple[Array, Array]  # [B, Qb] and [B, Kb]: the id of all a block's tokens, or else a negative number
    meet: Array  # [B, Qb, Kb]: whether the ids may leave a pair
    forced: Array  # of those, a document's first block, and blocks without a label, whose cells would mix documents


def in_one_type(fw: Framework, q_ids: Array, k_ids: Array) -> tuple[Array, Array]:
    dtype = "int64" if {"int64", "uint32"} & {fw.dtype(q_ids), fw.dtype(k_ids)} else "int32"
    return fw.cast(q_ids, dtype), fw.cast(k_ids, dtype)


def blocks_of(fw: Framework, q_ids: Array, k_ids: Array, size: int) -> Blocks:
    q_ids, k_ids = in_one_type(fw, q_ids, k_ids)
    (q_low, q_high, q_label), (k_low, k_high, k_label) = _ranges(fw, q_ids, size), _ranges(fw, k_ids, size)
    meet = (k_low[:, None] <= q_high[:, :, None]) & (q_low[:, :, None] <= k_high[:, None])
    is_first = fw.pad(k_ids, 1, 1, 0, -1)[:, :-1:size] != k_label
    forced = (q_label < 0)[:, :, None] | ((k_label < 0) | is_first)[:, None]
    return Blocks((fw.dense(q_label), fw.dense(k_label)), meet, meet & forced)


def _ranges(fw: Framework, ids: Array, size: int) -> tuple[Array, Array, Array]:
    """Each block's lowest id that is not padding, its highest, and its label."""
    xp, (batch, length) = fw.xp, ids.shape
    blocks = xp.concat([ids, xp.broadcast_to(ids[:, -1:], (batch, -length % size))], axis=1).reshape((batch, -1, size))
    high = xp.max(blocks, axis=2)
    low = xp.min(xp.where(blocks >= 0, blocks, high[..., None]), axis=2)
    return xp.where(low >= 0, low, 0), high, xp.where(xp.min(blocks, axis=2) == high, high, -1)

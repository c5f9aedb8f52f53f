"""What can be checked of an attention call without knowing how its sequence is sharded."""

from typing import Any

from xkern import validate
from xkern.attention.spec import BLOCK_SIZES, LARGEST_HEAD, LAYOUTS, Operands, Spec
from xkern.framework import Array, Framework

_MOST_INDICES, _MOST_SELECTING_TOKENS = 2**29, 2**25  # so that the lists made of them count in 32 bits
PAGE_MULTIPLE = 16
_ID_NAMES = ("segment_ids", "segment_ids (of the keys)"), ("q_positions", "k_positions")


def check_qk(fw: Framework, q: Array, k: Array) -> None:
    _check_qk_types(fw, q, k)
    _check_qk_sizes(q, k)


def _check_qk_types(fw: Framework, q: Array, k: Array) -> None:
    validate.array(fw, "q", q, validate.FLOATS)
    validate.axes("q", q, "B", "Sq", "Hq", "D")
    validate.array(fw, "k", k, (fw.dtype(q),), beside=q)
    validate.axes("k", k, "B", "Sk", "Hkv", "D")


def _check_qk_sizes(q: Array, k: Array, is_paged: bool = False) -> None:
    (batch, _, heads, dim), (k_batch, _, kv_heads, k_dim) = q.shape, k.shape
    if not 1 <= dim <= LARGEST_HEAD:
        raise validate.wrong_shape("q", q, f"[B, Sq, Hq, D] with D from 1 to {LARGEST_HEAD}")
    divides = heads == 0 or (kv_heads != 0 and heads % kv_heads == 0)
    if (k_batch != batch and not is_paged) or k_dim != dim or not divides:
        first = "pages, page_size" if is_paged else f"{batch}, Sk"
        raise validate.wrong_shape("k", k, f"[{first}, Hkv, {dim}] with Hkv a divisor of {heads}")


def check_types(fw: Framework, operands: Operands, spec: Spec) -> None:
    """All that holds for any sizes."""
    q = operands.q
    _check_qk_types(fw, q, operands.k)
    validate.array(fw, "v", operands.v, (fw.dtype(q),), beside=q)
    if operands.q_ids is not None or spec.positions:
        for name, ids in zip(_ID_NAMES[int(spec.positions)], (operands.q_ids, operands.k_ids), strict=True):
            validate.array(fw, name, ids, validate.INTEGERS, beside=q)
    if operands.block_indices is not None:
        validate.array(fw, "block_indices", operands.block_indices, validate.INDICES, beside=q)
        if operands.block_mask is not None:
            raise ValueError("block_indices and block_mask are both given; a call takes one of them")
    if operands.block_mask is not None:
        validate.array(fw, "block_mask", operands.block_mask, ("bool",), beside=q)
        validate.axes("block_mask", operands.block_mask, "B or 1", "Hq or 1", "Qb", "Kb")
    if operands.sinks is not None:
        validate.array(fw, "sinks", operands.sinks, validate.FLOATS, beside=q)
    if operands.key_bias is not None:
        validate.array(fw, "key_bias", operands.key_bias, validate.FLOATS, beside=q)
    if operands.mask is not None:
        validate.array(fw, "mask", operands.mask, ("bool",), beside=q)
    if operands.bias is not None:
        validate.array(fw, "bias", operands.bias, validate.FLOATS, beside=q)
    if operands.page_table is not None:
        validate.array(fw, "page_table", operands.page_table, validate.INDICES, beside=q)
        validate.axes("page_table", operands.page_table, "B", "P")
    check_scale(fw, spec.scale, operands.scale_array)


def check_sizes(operands: Operands, spec: Spec) -> None:
    q, k, v = operands.q, operands.k, operands.v
    _check_qk_sizes(q, k, operands.page_table is not None)
    (batch, keys, kv_heads, _), v_shape = k.shape, tuple(v.shape)
    if v_shape[:-1] != (batch, keys, kv_heads) or not 1 <= v_shape[3] <= LARGEST_HEAD:
        raise validate.wrong_shape("v", v, f"[{batch}, {keys}, {kv_heads}, Dv] with Dv from 1 to {LARGEST_HEAD}")
    if (table := operands.page_table) is not None:
        batch, keys = _paged_sizes(q, k, table)
    if operands.mask is not None or operands.bias is not None:
        _check_pairs(operands)
    if operands.q_ids is not None:
        validate.has_shape(_ID_NAMES[int(spec.positions)][0], operands.q_ids, q.shape[:2])
        validate.has_shape(_ID_NAMES[int(spec.positions)][1], operands.k_ids, (batch, keys))
    if operands.block_indices is not None:
        _check_block_indices(operands)
    if operands.sinks is not None:
        validate.has_shape("sinks", operands.sinks, (q.shape[2],))
    bias = operands.key_bias
    if bias is not None and (bias.shape[:-1] != (batch, keys) or bias.shape[2] not in (1, kv_heads, q.shape[2])):
        must = f"[{batch}, {keys}, Hb] with Hb one of 1, {kv_heads} and {q.shape[2]}"
        raise validate.wrong_shape("key_bias", bias, must)


def _check_pairs(operands: Operands) -> None:
    whole = (operands.q.shape[0], operands.q.shape[2], operands.q.shape[1], operands.k.shape[1])
    for name, x in (("mask", operands.mask), ("bias", operands.bias)):
        if x is not None and (x.ndim != 4 or any(a != 1 and a != b for a, b in zip(x.shape, whole, strict=True))):
            raise validate.wrong_shape(name, x, f"broadcastable to {list(whole)}")


def _paged_sizes(q: Array, k: Array, table: Array) -> tuple[int, int]:
    """The batch, and the slots of each sequence."""
    batch, pages = table.shape
    if batch != q.shape[0]:
        raise validate.wrong_shape("page_table", table, f"[{q.shape[0]}, P]")
    if pages > 1 and k.shape[1] % PAGE_MULTIPLE:
        raise validate.wrong_shape("k", k, f"[pages, page_size, Hkv, D] with page_size a multiple of {PAGE_MULTIPLE}")
    return batch, pages * k.shape[1]


def check_pages(table: Any, k_positions: Any, count: int) -> None:
    """For arrays that the host can read. An unused entry may hold anything."""
    if 0 not in k_positions.shape:
        is_used = (k_positions >= 0).reshape(*table.shape, -1).any(-1)
        if len(outside := table[is_used & (table >= count)]):
            raise ValueError(f"page_table holds {int(outside[0])}; it must be under {count}, the pages of k")


def check_ids(fw: Framework, q: Array, k: Array, q_ids: Array, k_ids: Array) -> None:
    names = _ID_NAMES[0]
    validate.array(fw, names[0], q_ids, validate.INTEGERS, shape=q.shape[:2], beside=q)
    validate.array(fw, names[1], k_ids, validate.INTEGERS, shape=k.shape[:2], beside=q)


def check_scale(fw: Framework, scale: float | None, scale_array: Array | None) -> None:
    if scale is not None:
        validate.real("scale", scale)
        validate.fits("scale", scale, "float32")
    if scale_array is not None:
        validate.array(fw, "scale", scale_array, (*validate.FLOATS, "float64", *validate.INDICES), shape=())


def _check_block_indices(operands: Operands) -> None:
    indices, (batch, length, _, _), (_, keys, kv_heads, _) = operands.block_indices, operands.q.shape, operands.k.shape
    if tuple(indices.shape[:-1]) != (batch, kv_heads, length):
        raise validate.wrong_shape("block_indices", indices, f"[{batch}, {kv_heads}, {length}, top_k]")
    if (
        batch * kv_heads * (length + 32) * indices.shape[3] > _MOST_INDICES
        or max(length, keys) > _MOST_SELECTING_TOKENS
    ):
        raise validate.wrong_shape("block_indices", indices, "under 2^29 indices, for at most 2^25 queries and keys")


def check_spec(spec: Spec) -> None:
    validate.flag("causal", spec.causal)
    validate.flag("deterministic", spec.deterministic)
    if spec.softcap is not None:
        validate.real("softcap", spec.softcap)
        if spec.softcap <= 0:
            raise validate.invalid("softcap", spec.softcap, "positive, or None")
    validate.real("dropout", spec.dropout)
    if not 0 <= spec.dropout < 1:
        raise validate.invalid("dropout", spec.dropout, "at least 0, and under 1")
    validate.integer("block_size", spec.block_size)
    validate.one_of("block_size", spec.block_size, BLOCK_SIZES)
    validate.one_of("layout", spec.layout, LAYOUTS)
    check_lengths(spec)


def check_lengths(spec: Spec) -> None:
    validate.integer("joint_len", spec.joint_len, 0)
    if spec.joint_len and (spec.left >= 0 or spec.reach >= 0):
        raise validate.invalid("joint_len", spec.joint_len, "0 when causal or window is given")
    if spec.seq_len is not None:
        validate.integer("seq_len", spec.seq_len, 0)

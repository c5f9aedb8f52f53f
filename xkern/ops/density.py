"""Counts the blocks that a mask or a list of indices selects."""

from typing import NamedTuple

import numpy as np

from xkern import validate
from xkern.backends import check_backend, choose
from xkern.framework import Array, Framework
from xkern.launch.plan import Launch, Output, cdiv, planner

MASK_DTYPES = ("bool", *validate.INTEGERS)  # an integer selects unless it is 0


class Counts(NamedTuple):
    """What the observer is told."""

    selected: Array  # [B, H]
    shape: tuple[int, ...]  # of the mask
    total: int  # countable blocks of one head


def check(fw: Framework, mask: Array, causal: bool, q_offset: int | None, backend: str | None = None) -> int:
    """Returns `q_offset`. Left out, the last query block meets the last key block, as in attention."""
    validate.array(fw, "mask", mask, MASK_DTYPES)
    check_layout(mask, causal, 0 if q_offset is None else q_offset)
    check_backend(backend)
    return (mask.shape[3] - mask.shape[2] if causal else 0) if q_offset is None else q_offset


def check_layout(mask: Array, causal: bool, q_offset: int) -> None:
    validate.axes("mask", mask, "B", "H", "Qb", "Kb")
    validate.flag("causal", causal)
    validate.integer("q_offset", q_offset)
    if not causal and q_offset != 0:
        raise validate.invalid("q_offset", q_offset, "0 unless causal is True")


def reach(k_blocks: int, causal: bool, q_offset: int) -> int:
    """Block (i, j) counts where `j <= i + reach`."""
    return int(q_offset if causal else k_blocks)


def countable(q_blocks: int, k_blocks: int, offset: int) -> int:
    """How many blocks of one head count."""

    def staircase(rows: int) -> int:
        partial = min(max(rows, 0), k_blocks)
        return partial * (partial + 1) // 2 + max(rows - k_blocks, 0) * k_blocks

    return staircase(offset + q_blocks) - staircase(offset)


def block_density(fw: Framework, mask: Array, causal: bool, q_offset: int, backend: str | None) -> tuple[Array, Array]:
    _, _, q_blocks, k_blocks = shape = tuple(mask.shape)
    offset, mask = reach(k_blocks, causal, q_offset), fw.cast(mask, "bool")
    if choose(backend, fw.target(mask)) == "triton" and 0 not in shape:
        counts = fw.launch(_plan(shape, offset), [fw.dense(fw.bitcast(mask, "uint8"))])[0]
        selected = fw.xp.sum(counts, axis=2)
    else:
        selected = fw.xp.sum(fw.xp.tril(mask, k=offset), axis=(2, 3))
    return selected, fw.full(shape[:2], countable(q_blocks, k_blocks, offset), fw.dtype(selected), mask)


def check_selection(fw: Framework, indices: Array, k_length: int, block_size: int) -> None:
    validate.array(fw, "block_indices", indices, validate.INDICES)
    validate.axes("block_indices", indices, "B", "Hkv", "Sq", "top_k")
    validate.integer("k_length", k_length, 0)
    validate.integer("block_size", block_size, 1)


def selection_counts(fw: Framework, indices: Array, k_length: int, block_size: int) -> Counts:
    """A row is one query, which counts the blocks up to its own. A block that it names twice counts once."""
    xp, (batch, heads, length, _) = fw.xp, indices.shape
    own = (fw.arange(length, indices) + (k_length - length)) // block_size
    ordered = xp.sort(indices, axis=3)
    is_new = ordered != fw.pad(ordered, 3, 1, 0, -1)[..., :-1]
    selected = xp.sum(is_new & (ordered >= 0) & (ordered <= own[None, None, :, None]), axis=(2, 3))
    total = int(np.sum(np.arange(max(k_length - length, 0), k_length) // block_size + 1))
    return Counts(selected, (batch, heads, length, cdiv(k_length, block_size)), total)


def mask_counts(fw: Framework, mask: Array, causal: bool, q_offset: int) -> Counts:
    _, _, q_blocks, k_blocks = mask.shape
    total = countable(q_blocks, k_blocks, reach(k_blocks, causal, q_offset))
    return Counts(block_density(fw, mask, causal, q_offset, "portable")[0], tuple(mask.shape), total)


@planner
def _plan(shape: tuple[int, ...], offset: int) -> Launch:
    batch, heads, q_blocks, k_blocks = shape
    rows = 16
    arguments = {"q_blocks": q_blocks, "k_blocks": k_blocks, "q_offset": offset, "ROWS": rows, "COLUMNS": 128}
    outputs = (Output((batch, heads, cdiv(q_blocks, rows)), "int32"),)
    return Launch("block_mask.count_blocks", batch * heads * cdiv(q_blocks, rows), arguments, outputs)

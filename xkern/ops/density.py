"""Counts the blocks that a mask selects."""

from xkern import validate
from xkern.backends import check_backend, choose
from xkern.framework import Array, Framework
from xkern.launch.plan import Launch, Output, cdiv, planner

MASK_DTYPES = ("bool", *validate.INTEGERS)  # an integer selects unless it is 0


def check(fw: Framework, mask: Array, causal: bool, q_offset: int, backend: str | None = None) -> None:
    validate.array(fw, "mask", mask, MASK_DTYPES)
    check_layout(mask, causal, q_offset)
    check_backend(backend)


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


@planner
def _plan(shape: tuple[int, ...], offset: int) -> Launch:
    batch, heads, q_blocks, k_blocks = shape
    rows = 16
    arguments = {"q_blocks": q_blocks, "k_blocks": k_blocks, "q_offset": offset, "ROWS": rows, "COLUMNS": 128}
    outputs = (Output((batch, heads, cdiv(q_blocks, rows)), "int32"),)
    return Launch("block_mask.count_blocks", batch * heads * cdiv(q_blocks, rows), arguments, outputs)

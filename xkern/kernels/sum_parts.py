import triton
import triton.language as tl

from xkern.kernels.numerics import load_wide, store_narrow


@triton.jit
def _add(parts, total, at, mask, COUNT: tl.constexpr):
    acc = load_wide(parts[0] + at, mask)
    for slot in tl.static_range(1, COUNT):
        acc += load_wide(parts[slot] + at, mask)
    store_narrow(total + at, acc, mask)


@triton.jit
def sum_parts(part_0, part_1, part_2, part_3, size, total, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """One program adds BLOCK elements of the first COUNT dense parts."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    at = start + tl.arange(0, BLOCK)
    parts = (part_0, part_1, part_2, part_3)
    if start + BLOCK <= size:
        _add(parts, total, at, None, COUNT)
    else:
        _add(parts, total, at, at < size, COUNT)


@triton.jit
def sum_stacked(x, count, eighth, out, BLOCK: tl.constexpr):
    """One program gives BLOCK elements of `out` [A, 8 * eighth] from `x` [A, count, 8 * eighth]."""
    size = tl.cast(eighth, tl.int64) * 8
    row, index = (
        tl.program_id(0) // tl.cdiv(size, BLOCK),
        tl.program_id(0) % tl.cdiv(size, BLOCK) * BLOCK + tl.arange(0, BLOCK),
    )
    total = tl.zeros([BLOCK], tl.float32)
    for part in range(count):
        total += tl.load(x + (row * count + part) * size + index, index < size, 0.0)
    store_narrow(out + row * size + index, total, index < size)

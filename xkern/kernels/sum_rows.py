"""Sums over the middle axis of a dense fp32 array, in an order that is the same in every framework."""

import triton
import triton.language as tl

from xkern.kernels.numerics import store_narrow


@triton.jit
def sum_rows(x, count, rows, share, columns, out, ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    """One program gives BLOCK of the `count` elements of `out` [A, parts, columns] from `x` [A, rows, columns].

    Each part sums `share` consecutive rows. With WHOLE, the columns are a multiple of BLOCK.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    place = tl.program_id(0).to(tl.int64) * BLOCK if WHOLE else index  # one number shows that the loads are adjacent
    parts = tl.cdiv(rows, share)
    first = place // columns % parts * share
    start = (
        x
        + (place // columns // parts * rows + first) * columns
        + place % columns
        + (tl.arange(0, BLOCK) if WHOLE else 0)
    )
    remaining = tl.where(index < count, tl.minimum(rows - first, share), 0)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for step in range(0, share, ROWS):
        row = (step + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        total += tl.load(start[None, :] + row * columns, row < remaining[None, :], 0.0)
    store_narrow(out + index, tl.sum(total, 0), index < count)

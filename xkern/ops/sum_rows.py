"""An fp32 sum over one axis whose bits, unlike a framework's own, are the same in PyTorch and JAX."""

import math

from xkern.framework import Array, Framework
from xkern.launch.plan import Launch, Output, cdiv, planner

_MOST_ROWS = 1024  # that one program sums
_WIDE = 2**14  # columns that fill the GPU with 32 for each program


def sum_rows(fw: Framework, x: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """Sums dense fp32 `x` [A, rows, columns] over its rows with Triton, and gives the result `shape`."""
    leading, rows, columns = x.shape
    while rows > _MOST_ROWS:
        parts = Output((leading, cdiv(rows, _MOST_ROWS), columns), "float32")
        (x,), rows = fw.launch(_plan(rows, _MOST_ROWS, columns, parts), [x]), parts.shape[1]
    return fw.launch(_plan(rows, rows, columns, Output(shape, dtype)), [x])[0]


@planner
def _plan(rows: int, share: int, columns: int, result: Output) -> Launch:
    is_wide = columns >= _WIDE and columns % 32 == 0
    count, block = math.prod(result.shape), 32 if is_wide else 8 if columns > 1 else 256
    arguments = {
        "count": count,
        "rows": rows,
        "share": share,
        "columns": columns,
        "ROWS": 1024 // block,
        "BLOCK": block,
        "WHOLE": is_wide,
    }
    return Launch("sum_rows.sum_rows", cdiv(count, block), arguments, (result,))

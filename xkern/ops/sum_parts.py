"""An fp32 sum of a few arrays in one pass, for attention's gradients."""

import math
from collections.abc import Sequence

from xkern.backends import choose
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, planner

MAX_PARTS = 4


def sum_parts(fw: Framework, parts: Sequence[Array], dtype: str, backend: str) -> Array:
    if len(parts) == 1:
        return fw.cast(parts[0], dtype)
    if choose(backend, fw.target(parts[0])) == "portable":
        return fw.cast(sum((fw.cast(x, "float32") for x in parts[1:]), fw.cast(parts[0], "float32")), dtype)
    inputs = [*map(fw.dense, parts), *[None] * (MAX_PARTS - len(parts))]
    return fw.launch(_plan(tuple(parts[0].shape), len(parts), dtype), inputs)[0]


@planner
def _plan(shape: tuple[int, ...], count: int, dtype: str) -> Launch:
    tile, size = tiles.STREAMING["sum_parts"], math.prod(shape)
    arguments = {"size": size, "COUNT": count, "BLOCK": tile.elements}
    return Launch("sum_parts.sum_parts", cdiv(size, tile.elements), arguments, (Output(shape, dtype),), tile.warps)


def plan_stacked(shape: tuple[int, ...], dtype: str) -> Launch:
    """The sum over axis 1 of a dense fp32 array whose last axis is a multiple of 8."""
    (leading, count, *rest), tile = shape, tiles.STREAMING["sum_parts"]
    arguments = {"count": count, "eighth": math.prod(rest) // 8, "BLOCK": tile.elements}
    programs = leading * cdiv(math.prod(rest), tile.elements)
    return Launch("sum_parts.sum_stacked", programs, arguments, (Output((leading, *rest), dtype),), tile.warps)

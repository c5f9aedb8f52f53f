"""What every attention backend computes: one block of queries against one block of keys."""

import math
from typing import NamedTuple

from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv

Gradients = dict[str, Array]  # by the operand's name


class Band(NamedTuple):
    """Query i < rows sees key j < columns where `low <= j - i <= high`. Later rows are padding."""

    rows: int
    columns: int
    low: int
    high: int

    @property
    def cuts(self) -> bool:
        """Whether any pair of real tokens is masked."""
        return self.low > 1 - self.rows or self.high < self.columns - 1


def band_of(rows: int, columns: int, diagonal: int, left: int, right: int, pitch: int = 1) -> Band | None:
    """What a window leaves of a block whose first query is `diagonal` positions past its first key, if anything.

    Neighbouring rows are `pitch` positions apart.
    """
    low = 1 - rows if left < 0 else max(1 - rows, cdiv(diagonal - left, pitch))
    high = columns - 1 if right < 0 else min(columns - 1, (diagonal + right) // pitch)
    return Band(rows, columns, low, high) if rows and columns and low <= high else None


class Result(NamedTuple):
    """Attention over some or all of the keys."""

    out: Array
    lse: Array

    @staticmethod
    def empty(fw: Framework, q: Array, v_dim: int, dtype: str) -> "Result":
        batch, length, heads, _ = q.shape
        out = fw.full((batch, length, heads, v_dim), 0, dtype, q)
        return Result(out, fw.full((batch, heads, length), -math.inf, "float32", q))


class ResultAndGrad(NamedTuple):
    """For some queries: the result over all their keys, and the gradients that came for it."""

    out: Array
    lse: Array
    grad: Array
    lse_grad: Array | None

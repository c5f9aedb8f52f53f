"""Takes the queries some at a time, so that memory does not grow with queries times keys."""

from typing import Any

from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv


class Chunks:
    def __init__(self, fw: Framework, size: int, most: int, multiple: int = 1) -> None:
        self.fw, self.size, self.count = fw, size, cdiv(size, max(most // multiple, 1) * multiple)
        self.rows = min(cdiv(size, self.count * multiple) * multiple, size)

    def take(self, x: Array, number: Any, fill: float = 0) -> Array:
        """Of [B, Sq, ...], with `fill` past the end."""
        token = number * self.rows + self.fw.arange(self.rows, x)
        is_real = (token < self.size).reshape((1, -1) + (1,) * (x.ndim - 2))
        return self.fw.xp.where(is_real, x[:, self.fw.xp.clip(token, 0, self.size - 1)], fill)

    def join(self, stacked: Array) -> Array:
        joined = self.fw.xp.moveaxis(stacked, 0, 1).reshape((stacked.shape[1], -1, *stacked.shape[3:]))
        return self.fw.dense(joined[:, : self.size])

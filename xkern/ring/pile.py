"""A chunk's partial results."""

from collections.abc import Callable
from typing import Any


class Pile:
    """Holds a few results and folds them at once, which saves passes over the fp32 running total."""

    def __init__(self, fold: Callable[[Any, list[Any], str], Any], capacity: int) -> None:
        self.fold, self.capacity = fold, capacity
        self.total: Any = None
        self.waiting: list[Any] = []

    def make_room(self) -> None:
        if len(self.waiting) == self.capacity:
            self.total, self.waiting = self.fold(self.total, self.waiting, "float32"), []

    def finish(self, dtype: str) -> Any:
        result, self.total, self.waiting = self.fold(self.total, self.waiting, dtype), None, []
        return result

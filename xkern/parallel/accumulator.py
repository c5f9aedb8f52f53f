"""A chunk's partial results."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Accumulator(Generic[T]):
    """Collects a few results and folds them at once, which saves passes over the fp32 running total."""

    def __init__(self, fold: Callable[[T | None, list[T], str], T], capacity: int) -> None:
        self.fold, self.capacity = fold, capacity
        self.total: T | None = None
        self.waiting: list[T] = []

    def make_room(self) -> None:
        if len(self.waiting) == self.capacity:
            self.total, self.waiting = self.fold(self.total, self.waiting, "float32"), []

    def finish(self, dtype: str) -> T:
        result, self.total, self.waiting = self.fold(self.total, self.waiting, dtype), None, []
        return result

"""Holds a rank's keys and values, and notices when other code changes them."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat

_eagerly = torch.compiler.disable(reason="a spread cache whose keys or values were read needs fullgraph=False")


class Kept:
    """Compiled code cannot count the writes to a tensor. So they are counted only while other code has the tensors."""

    def __init__(self, keys: Any = None, values: Any = None) -> None:
        self.tensors = _ordinary(keys), _ordinary(values)
        self.lent: list[Any] | None = None
        self.versions: list[int] = []

    @_eagerly
    def lend(self) -> list[Any]:
        if self.lent is None:
            self.tensors = _ordinary(self.tensors[0]), _ordinary(self.tensors[1])
            self.lent, self.versions = list(self.tensors), self._versions()
        return self.lent

    def replace(self, index: int, x: Any) -> None:
        if x is not (self.lent or self.tensors)[index]:
            self.lend()[index] = x

    def own(self) -> tuple[Any, Any]:
        """The keys and values, which nobody else holds."""
        if self.lent is not None:
            self._take_back(self.lent)
        return self.tensors

    @_eagerly
    def _take_back(self, lent: list[Any]) -> None:
        if self._versions() != self.versions or any(x is not y for x, y in zip(lent, self.tensors, strict=True)):
            raise NotImplementedError(
                "the cache's keys or values were replaced or edited, but they hold only this rank's tokens, "
                "out of order; use the cache's own methods, such as crop"
            )
        # As with a stock cache, a later edit of what was read then has no effect.
        keys, values = (x if x is None else _ordinary(x.clone()) for x in self.tensors)
        self.tensors, self.lent = (keys, values), None

    def _versions(self) -> list[int]:
        return [compat.version(x) for x in self.tensors if x is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, self.own()


class Lent:
    """One of the tensors in a layer's `kept`. Compiled by PyTorch 2.11, a property would be set only after the call."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __get__(self, layer: Any, _: type) -> Any:
        return self if layer is None else layer.kept.lend()[self.index]

    def __set__(self, layer: Any, x: Any) -> None:
        layer.kept.replace(self.index, x)


def _ordinary(x: Tensor | None) -> Any:
    """A tensor made in inference mode counts no writes, and takes none outside that mode."""
    if x is None or torch.compiler.is_compiling() or not x.is_inference():
        return x
    with torch.inference_mode(False):
        return x.clone()

"""Follows which inputs each tensor was computed from, since two sequences may have shards of one shape."""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api._runtime import compat


class Origin(NamedTuple):
    number: int
    sizes: tuple[int, ...]  # of which one may count its tokens
    length: int | None  # of the whole sequence, if it is a result of `shard`


# By storage, so that views and a checkpoint's detached inputs are known too. The number is the tensor's version.
_known: "weakref.WeakKeyDictionary[Any, tuple[int, frozenset[Origin]]]" = weakref.WeakKeyDictionary()
_numbers = itertools.count()


def _is_followed(x: Any) -> bool:
    return type(x) is Tensor and x.layout is torch.strided and not compat.transforms_active()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else compat.version(x)


def start(x: Tensor, sizes: tuple[int, ...], length: int | None = None) -> frozenset[Origin]:
    assign(x, origins := frozenset([Origin(next(_numbers), sizes, length)]))
    return origins


def of(*given: Any) -> frozenset[Origin]:
    """A tensor that was made or changed out of sight is an origin itself. Weights are none."""
    found: frozenset[Origin] = frozenset()
    for x in filter(_is_followed, compat.tree_leaves(given)):
        version, origins = _known.get(x.untyped_storage(), (-1, found))
        found |= origins if version == _version(x) else start(x, tuple(x.shape))
    return found


def assign(result: Any, origins: frozenset[Origin]) -> None:
    for x in filter(_is_followed, compat.tree_leaves(result)):
        _known[x.untyped_storage()] = _version(x), origins


def of_tokens(x: Tensor) -> frozenset[Origin]:
    """Those of [B, S, ...] that have S tokens."""
    return frozenset(origin for origin in of(x) if x.shape[1] in origin.sizes)

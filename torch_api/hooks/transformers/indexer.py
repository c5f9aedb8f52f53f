"""Runs a model's indexer in `select_topk`, on this rank's queries and all keys.

The indexer's own code projects, rotates and pools. Its mask is transformers' running count of the real tokens,
[B, Sk + 1], and it numbers the keys by that count, without the padding.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api.hooks.transformers.watch import outside
from torch_api.topk import select_topk

_OTHER_FORMULA = "the model's indexer scores its keys in another way than select_topk"


class Scores:
    """Takes the place of the scores of queries by keys, and follows the only formula that `select_topk` has."""

    def __init__(self, q: Tensor, k: Tensor) -> None:
        self.q, self.k, self.is_rectified = q, k, False
        self.weights: Tensor | None = None

    def _refuse(self) -> NoReturn:
        raise NotImplementedError(_OTHER_FORMULA)

    def __mul__(self, factor: Any) -> "Scores":
        """A positive factor keeps their order."""
        return self if isinstance(factor, int | float) and factor > 0 else self._refuse()

    __truediv__ = __mul__

    def relu(self) -> "Scores":
        self.is_rectified = True
        return self if self.weights is None else self._refuse()

    def weighted(self, weights: Tensor) -> "Scores":
        if not self.is_rectified or self.weights is not None or weights.shape != self.q.shape[:3]:
            self._refuse()
        self.weights = weights
        return self

    def sum(self, dim: int) -> "Scores":
        return self.weighted(self.q.new_ones(self.q.shape[:3])) if dim == -2 else self._refuse()

    def squeeze(self, _dim: int) -> "Scores":
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), _kwargs: Any = None) -> "Scores":
        if func is torch.nn.functional.relu:
            return args[0].relu()
        if func is torch.matmul and isinstance(args[0], Tensor):
            return args[1].weighted(args[0].squeeze(-2))
        raise NotImplementedError(_OTHER_FORMULA)


class WithoutScores(TorchFunctionMode):
    """Stops the product of the queries and the keys. The kernel takes them as they were before `.float()`."""

    def __init__(self) -> None:
        super().__init__()
        self.widened: list[torch.dtype] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float:
            self.widened.append(args[0].dtype)
        elif func is Tensor.unflatten:
            func = torch.unflatten  # torch.compile cannot follow the method from inside a mode
        elif func is torch.matmul and isinstance(args[1], Scores):
            return Scores.__torch_function__(func, (), args)
        elif func is torch.nn.functional.relu and isinstance(args[0], Scores):
            return args[0].relu()
        elif func is torch.matmul and args[0].ndim == args[1].ndim == 4:
            dtype = torch.promote_types(*self.widened[-2:])
            return Scores(args[0].to(dtype), args[1].squeeze(1).transpose(1, 2).to(dtype))
        return func(*args, **kwargs or {})


def _whole(mixing: Any, x: Tensor) -> Tensor:
    return x if mixing.is_local else outside(mixing.call, mixing.call.tokens.gather, x, 1)


def _in_documents(counts: Tensor, documents: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """A document's last tokens may fill no group. Gives the counts without those, and both counts at each start."""
    if counts.shape[1] != documents.shape[1] + 1:
        raise NotImplementedError("packed documents cannot follow a cache")
    is_real, is_first = counts.diff(), torch.nn.functional.pad(documents.diff() != 0, (1, 0))
    run = is_first.cumsum(1)

    def at_start(x: Tensor) -> Tensor:
        return x[:, :-1].where(is_first, 0).cummax(1).values

    length, start = torch.zeros_like(is_real).scatter_add(1, run, is_real).gather(1, run), at_start(counts)
    is_pooled = is_real * (counts[:, 1:] - start <= length // group * group)
    pooled = torch.nn.functional.pad(is_pooled.cumsum(1), (1, 0))
    return pooled, at_start(pooled), start


def _keys(stock: Callable[..., Any], mixing: Any, keys: Tensor, counts: Tensor, **_: Any) -> Tensor:
    return _unwatched(mixing, stock, _whole(mixing, keys), counts)


def _groups(
    stock: Callable[..., Any], mixing: Any, states: Tensor, counts: Tensor, group_size: int, tail: Any = None, **_: Any
) -> Any:
    counts = counts if mixing.documents is None else _in_documents(counts, mixing.documents, group_size)[0]
    return _unwatched(mixing, stock, _whole(mixing, states), counts, group_size, tail)


def _unwatched(mixing: Any, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if mixing.is_local else outside(mixing.call, function, *args)


def _select(
    _stock: Any, mixing: Any, scores: Scores, counts: Tensor, budget: int,
    group_size: int = 1, include_tail: bool = True, **_: Any,
) -> Tensor:  # fmt: skip
    return _unwatched(mixing, _chosen, mixing, scores, counts, budget, group_size, include_tail)


def _chosen(mixing: Any, scores: Scores, counts: Tensor, budget: int, group: int, include_tail: bool) -> Tensor:
    """The tokens of each query's best groups, and then those that fill no group yet. Padding gets none."""
    if not isinstance(scores, Scores) or scores.weights is None:
        raise NotImplementedError(_OTHER_FORMULA)
    recent = counts[:, -1 - (scores.q.shape[1] if mixing.is_local else mixing.call.tokens.length) :]
    pooled, pooled_start, start = counts, *[torch.zeros_like(recent[:, 1:])] * 2
    if mixing.documents is not None:
        pooled, pooled_start, start = _in_documents(counts, mixing.documents, group)
    seen = (recent[:, 1:] - start) * recent.diff()
    ranges = pooled_start // group, (pooled_start + seen) // group, start + seen // group * group, start + seen
    first, last, tail, end = ranges if mixing.is_local else (mixing.call.tokens.shard(x, 1) for x in ranges)
    best = select_topk(scores.q, scores.k, scores.weights, first, last, max(budget // group, 1))[..., : budget // group]
    offsets = torch.arange(group, device=best.device, dtype=torch.int32)
    chosen = _positions(pooled, (best[..., None] * group + offsets).flatten(2).clamp(min=-1))
    if group == 1 or not include_tail:
        return chosen
    tail = tail[..., None] + offsets[:-1]
    return torch.cat([chosen, _positions(counts, tail.where(tail < end[..., None], -1).int())], 2)


def _positions(counts: Tensor, numbers: Tensor) -> Tensor:
    """Of the tokens that have these numbers, or -1. The counts of a static cache start with its empty slots."""
    found = torch.searchsorted(counts.int().contiguous(), numbers.flatten(1), right=True, out_int32=True)
    return found.view_as(numbers) + (counts[:1, :1, None].int() - 1)


# Each gets the stock function first.
TABLE: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": _keys,
    "prepare_compression_groups": _groups,
    "select_indexer_tokens": _select,
    "select_compression_indices": _select,
}

"""Finds out by experiment whether a plan gives the stock result.

The model runs twice on a sample of a real call's tokens, with attention replaced by a step that mixes nothing. The
second run has each of a stream's earlier tokens three times, which changes a token's index, the length and their ratio.
The values must agree, and a NaN must stay in its token. All ranks take the same sample, so they need not talk, and
neither run has more tokens than a shard.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api._runtime import compat
from torch_api.hooks.diffusers import caches
from torch_api.hooks.diffusers.streams import Streams
from torch_api.hooks.shards import Split
from torch_api.hooks.trials import BY_INDEX, MIXES, distances, without_traces

_FEWEST = 4  # tokens of a stream that has as many
_MOST_JOINED = 4  # streams in one attention


def _copies(count: int) -> Tensor:
    """Of each token in the second run. They add up to twice the count."""
    return torch.tensor([3] * (count // 2) + [2] * (count % 2) + [1] * (count // 2), dtype=torch.long, device="cpu")


class Trial(Streams):
    """Keeps what goes into attention and into a gather, with the tokens first."""

    def __init__(self, split: Split, has_copies: bool) -> None:
        super().__init__(split)
        self.has_copies = has_copies
        self.seen: list[tuple[str, Tensor]] = []
        self.counts: set[int] = set()  # of each stream, and of several joined
        self.sampled: set[int] = set()  # the counts of all that was cut

    def _index(self, length: int) -> Tensor:
        stride = max(min(2 * self.split.size, length // _FEWEST), 1)
        index = torch.arange(0, length, stride, device="cpu")
        self.sampled.add(len(index))
        return index.repeat_interleave(_copies(len(index))) if self.has_copies else index

    def _unspoilt(self, length: int) -> int:
        """How many tokens come before the sample's last one, which is NaN."""
        index = self._index(length)
        return int((index < index[-1:]).sum())

    def count_among(self, first: int, length: int) -> int:
        return int((self._index(length) < first).sum())

    def cut(self, x: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, self._index(x.shape[axis]).to(x.device))

    def shard(self, name: str | None, x: Tensor, axis: int) -> Tensor:
        unspoilt, x = self._unspoilt(x.shape[axis]), super().shard(name, x, axis)
        if name is not None and x.is_floating_point():
            self.counts |= {x.shape[axis] + other for other in (0, *self.counts)}
            x.movedim(axis, 0)[unspoilt:] = torch.nan
        return x

    def gather(self, x: Tensor, axis: int) -> Tensor:
        length = self.main_length()
        index, rows = self._index(length).to(x.device), x.movedim(axis, 0)
        if len(rows) != len(index):
            raise NotImplementedError("it gathers something other than the image's tokens")
        if rows[: self._unspoilt(length)].isnan().any():
            raise NotImplementedError(MIXES)
        self.seen.append(("result", rows.flatten(1)[:, :256].cpu()))
        return rows.new_zeros(length, *rows.shape[1:]).index_copy(0, index, rows.nan_to_num()).movedim(0, axis)

    def attend(self, local: Callable[[], Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Any, *_: Any) -> Tensor:
        if not self.lengths:
            return local()
        keys = torch.cat([k[:, :, 0], v[:, :, 0]], 2)
        if mask is not None:
            if mask.shape[-1] != k.shape[1]:
                raise NotImplementedError("it splits the keys, and not their mask")
            mask = mask[(None,) * (4 - mask.ndim)][:, 0]
            keys = keys * (mask[:, 0] if mask.dtype == torch.bool else mask[:, 0].sigmoid())[..., None]
        self.seen += [(name, x.transpose(0, 1).flatten(1).cpu()) for name, x in (("q", q[:, :, 0]), ("k", keys))]
        return q[..., torch.arange(v.shape[3]) % q.shape[3]].tanh() / 8


class _Slices(TorchFunctionMode):
    """A slice such as `:1000` takes all of a sample, whatever it would take of a shard."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial = trial

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[1], tuple):
            for size, part in zip(args[0].shape[:2], args[1], strict=False):
                bounds = (part.start, part.stop) if isinstance(part, slice) and size in self.trial.counts else ()
                if args[0].ndim > 2 and any(isinstance(x, int) and abs(x) > size for x in bounds):
                    raise NotImplementedError(BY_INDEX)
        return func(*args, **kwargs or {})


def check(model: Any, split: Split, device: torch.device, run: Callable[[Trial], Any]) -> None:
    """Raises `NotImplementedError` with the reason. `run` calls the model with a trial in place of its streams."""
    once, twice, shapes = Trial(split, False), Trial(split, True), []
    try:
        for trial in (once, twice):
            with without_traces(model, device, False), caches.bypassed(model), _Slices(trial):
                shapes.append([x.shape for x in compat.tree_leaves(run(trial)) if isinstance(x, Tensor)])
        if not once.lengths or shapes[0] != shapes[1]:
            raise NotImplementedError("it must split the tokens, and gather every result")
        for (name, single), (_, double) in zip(once.seen, twice.seen, strict=True):
            _compare(name, single, double, once.sampled)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = error if isinstance(error, NotImplementedError) else f"the model fails on a shard: {error!r}"
        raise NotImplementedError(f"the plan cannot split {type(model).__name__}: {reason}") from error


def _compare(name: str, single: Tensor, double: Tensor, counts: set[int]) -> None:
    """All but a few tokens must agree, since a last bit may send one to other experts."""
    if len(double) not in (len(single), 2 * len(single)):
        raise NotImplementedError("an attention joins split tokens with whole ones, so split the text too")
    # The model may have joined its streams in any order.
    orders = (x for n in range(1, _MOST_JOINED + 1) for x in itertools.product(counts, repeat=n))
    joined = (torch.cat([_copies(count) for count in order]) for order in orders if sum(order) == len(single))
    expected = [single] if len(double) == len(single) else (single.repeat_interleave(copies, 0) for copies in joined)
    tolerance = 0.1 if single.itemsize < 4 else 0.01
    if all((distances(double, x) > tolerance).float().mean() > 0.01 for x in expected):
        raise NotImplementedError(BY_INDEX)
    if name == "k" and len(double) == len(single) and single.isnan().any():
        raise NotImplementedError(MIXES)

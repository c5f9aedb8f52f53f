"""A diffusion model's streams of tokens, such as image and text, each cut into shards that differ by at most a token.

A model joins its streams before attention as it likes. No mask has an order, so the tokens' order does not matter.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_api._runtime import compat
from torch_api.hooks.padding import define_check
from torch_api.hooks.same_inputs import check_same
from torch_api.hooks.sdpa import KeyMask, read_mask
from torch_api.hooks.shards import Split, stack
from xkern.attention.spec import Sparse


class Streams:
    def __init__(self, split: Split) -> None:
        self.split, self.watching = split, contextlib.ExitStack()
        self.lengths: dict[str, int] = {}  # by the name of the stream's argument, or of the module that makes it
        self.whole: set[int] = set()  # the lengths of the keys that have been found the same on all ranks
        self.sparse: Sparse | None = None

    def start(self, sparse: Sparse | None) -> None:
        """A forward pass."""
        self.lengths, self.whole, self.sparse = {}, set(), sparse
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.watching.enter_context(self._for_checkpoints())

    def finish(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.watching.close()

    def _for_checkpoints(self) -> contextlib.AbstractContextManager[None]:
        """A block may be recomputed after a later pass, so it keeps the lengths of its own."""
        state = self.lengths, self.whole, self.sparse
        return compat.around_checkpointed(lambda block: functools.partial(self._recompute, state, block))

    def _recompute(self, state: Any, block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        latest, (self.lengths, self.whole, self.sparse) = (self.lengths, self.whole, self.sparse), state
        try:
            with self._for_checkpoints():
                return block(*args, **kwargs)
        finally:
            self.lengths, self.whole, self.sparse = latest

    def _sizes(self, length: int) -> list[int]:
        return [(length + self.split.size - 1 - rank) // self.split.size for rank in range(self.split.size)]

    def count_among(self, first: int, length: int) -> int:
        """How many of a stream's `first` tokens this rank has."""
        sizes = self._sizes(length)
        return min(max(first - sum(sizes[: self.split.rank]), 0), sizes[self.split.rank])

    def cut(self, x: Tensor, axis: int) -> Tensor:
        mine = x.split(self._sizes(x.shape[axis]), axis)[self.split.rank].contiguous()
        return mine if mine.shape[axis] else mine.as_subclass(_NoTokens)

    def shard(self, name: str | None, x: Tensor, axis: int) -> Tensor:
        """With a name it is a stream, and not just something for each of a stream's tokens."""
        if name is not None:
            self.lengths[name] = x.shape[axis]
        return self.cut(x, axis)

    def main_length(self) -> int:
        """The image's."""
        if not self.lengths:
            raise NotImplementedError("the model's plan gathers tokens before it has split any")
        return self.lengths["hidden_states"] if "hidden_states" in self.lengths else next(iter(self.lengths.values()))

    def gather(self, x: Tensor, axis: int) -> Tensor:
        sizes = self._sizes(self.main_length())
        if x.shape[axis] != sizes[self.split.rank]:
            raise NotImplementedError("the model's plan gathers something other than its hidden_states")
        shards = stack(padded(x, axis, sizes[0]), self.split.group)
        return torch.cat([shards[rank].narrow(axis, 0, size) for rank, size in enumerate(sizes)], axis)

    def attend(
        self,
        local: Callable[[], Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        dropout: float,
        scale: Any,
    ) -> Tensor:
        """`local` is the stock attention, for keys that the plan leaves whole."""
        if (keys := self._range(k.shape[1])) is None:
            if k.shape[1] not in self.whole:
                check_same({"keys where the model's plan leaves them whole": k}, self.split.group)
            if not torch.compiler.is_compiling():  # a checkpointed block may change nothing there
                self.whole.add(k.shape[1])
            return local()
        count, shown = q.shape[1], None
        if mask is not None and mask.dtype == torch.bool and mask.shape[1:] == (1, count, count) and count > 1:
            _check_is_padding(mask, count)
            shown = mask[:, 0].diagonal(dim1=1, dim2=2)
            mask = shown[:, None, None]
        real, bias = read_mask(mask, k)
        if keys[0] < keys[1]:
            real = padded(k.new_ones(k.shape[:2], dtype=torch.bool) if real is None else real, 1, keys[1])
        k, v = padded(k, 1, keys[1]), padded(v, 1, keys[1])
        q = padded(q, 1, (self._range(count) or (count, count))[1])
        masks = KeyMask(real, None if bias is None else padded(bias, 1, keys[1])).options(q)
        sparse = self.sparse if q.shape[1] == k.shape[1] else None
        out = self.split.attention(q, k, v, scale=scale, dropout=dropout, sparse=sparse, **masks)[:, :count]
        return out if shown is None else out * shown[:, :, None, None]

    def _range(self, count: int) -> tuple[int, int] | None:
        """The fewest and the most tokens that any rank may have where this one has `count`, or None if they are whole.

        Every rank finds the same range without asking the others. Whole keys that fall into one are counted once for
        each rank, which leaves the softmax as it is.
        """
        ranges = [(0, 0)]
        for sizes in map(self._sizes, self.lengths.values()):
            ranges += [(low + sizes[-1], high + sizes[0]) for low, high in ranges]
        found = None
        for _ in ranges:  # ranges that overlap become one
            for low, high in ranges[1:]:
                first, last = found or (count, count)
                if low <= last and first <= high:
                    found = min(low, first), max(high, last)
        return found


def _is_padding(mask: Tensor, count: int) -> None:
    """HunyuanVideo 1.5 hides its padding as keys and as queries."""
    real = mask.diagonal(dim1=2, dim2=3)
    if not mask.equal(real[..., None] & real[:, :, None]):
        raise NotImplementedError(f"attn_mask differs between the {count} queries, and does not just hide padding")


_check_is_padding = define_check("check_square_mask", "SymInt count", _is_padding)


def padded(x: Tensor, axis: int, size: int) -> Tensor:
    x = x.as_subclass(Tensor) if isinstance(x, _NoTokens) else x
    return x if x.shape[axis] == size else pad(x, (*(0, 0) * (x.ndim - 1 - axis), 0, size - x.shape[axis]))


class _NoTokens(Tensor):
    """A shard of a stream shorter than the group. PyTorch cannot work out a size of -1 for an empty tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.reshape, Tensor.view, torch.reshape) and not isinstance(args[1], torch.dtype):
            shape = list(args[1] if isinstance(args[1], tuple | list) else args[1:])
            if -1 in shape and 0 in shape:
                shape[shape.index(-1)] = math.prod(filter(None, args[0].shape)) // -math.prod(filter(None, shape))
            args = args[0], shape
        result = super().__torch_function__(func, types, args, kwargs)
        return result.as_subclass(Tensor) if isinstance(result, cls) and _has_elements(result) else result


def _has_elements(x: Tensor) -> bool:
    return x.as_subclass(Tensor).numel() > 0

"""A dynamic cache that is spread over the ranks. Importing this needs transformers."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from torch_api.hooks.shards import Split
from torch_api.hooks.transformers.enabled.kept import Kept, Lent

_GROWTH = 256  # slots, so that few steps copy the cache


class Slots(NamedTuple):
    """Where a rank keeps which token: first its shard of the prompt, and then every `size`-th later token."""

    split: Split
    rank: int  # as they were then, since a cache can be saved and loaded elsewhere
    size: int
    shard: Tensor  # the tokens in the first slots; -1 is padding
    prompt: int  # how many of the prompt's tokens are left
    length: int

    @property
    def capacity(self) -> int:
        return len(self.shard) - (self.prompt - self.length) // (self.size * _GROWTH) * _GROWTH

    def tokens(self, device: torch.device) -> Tensor:
        """The token in each slot, or -1."""
        turns = torch.arange(self.capacity - len(self.shard), device=device)
        later = self.prompt + self.rank + self.size * turns
        return torch.cat([x.where(x < end, -1) for x, end in ((self.shard, self.prompt), (later, self.length))])

    def resized(self, length: int) -> "Slots":
        return Slots(self.split, self.rank, self.size, self.shard, min(self.prompt, length), length)


class SpreadLayer(DynamicLayer):
    """One layer's keys and values, as [B, H, slots, D]. A sliding layer keeps all its tokens too."""

    keys, values = Lent(0), Lent(1)

    def __init__(self, window: int | None = None) -> None:
        self.kept = Kept()
        super().__init__()
        self.window, self.is_sliding = window, window is not None
        self.slots: Slots | None = None
        self.coming: Slots | None = None  # as they will be after the model's present call

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        before, now = self.slots, self.coming
        if now is None:
            raise NotImplementedError("the cache is spread over the ranks, so only an enabled model can add to it")
        self.slots, self.coming = now, None
        if before is None:
            self.kept = Kept(key_states, value_states)
            self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
            return key_states, value_states
        size, cached = now.size, before.length - now.prompt
        first = (now.rank - cached) % size
        start = len(now.shard) + (cached + first) // size
        keys, values = self.kept.own()
        keys = _written(keys, key_states[:, :, first::size], start, now.capacity)
        self.kept = Kept(keys, _written(values, value_states[:, :, first::size], start, now.capacity))
        return self.kept.own()

    def __copy__(self) -> "SpreadLayer":
        """Steps write in place, so two layers cannot share their tensors as stock ones can."""
        return copy.deepcopy(self)

    def _change_batch(self, change: Callable[[Tensor], Tensor]) -> None:
        if self.slots is not None:
            self.kept = Kept(*map(change, self.kept.own()))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_batch(lambda x: x.index_select(0, beam_idx.to(x.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batch(lambda x: x.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batch(lambda x: x[indices, ...])

    def get_seq_length(self) -> int:
        return 0 if self.slots is None else self.slots.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; it must be negative, or 0")
        length = self.get_seq_length() + int(tokens_to_remove)  # it may be a tensor
        self.slots = self.slots.resized(length) if self.slots is not None and length > 0 else None

    def reset(self) -> None:
        self.slots, self.kept, self.is_initialized = None, Kept(), False


def _written(cache: Tensor, new: Tensor, start: int, count: int) -> Tensor:
    if cache.shape[2] != count:
        cache = torch.nn.functional.pad(cache, (0, 0, 0, count - cache.shape[2]))
    cache[:, :, start : start + new.shape[2]] = new
    return cache


def _own_part(cache: Any) -> Any:
    """Without the part for cross-attention."""
    return getattr(cache, "self_attention_cache", cache)


def reach(cache: Any) -> float:
    """How many tokens the stock cache would keep in its longest layer."""
    return max(layer.window or math.inf for layer in _own_part(cache).layers)


def summary(cache: Any, split: Split) -> Tensor | None:
    """For `check_same`: it is the same on ranks that each hold their own share of one cache."""
    layers = getattr(_own_part(cache), "layers", None)
    slots = getattr(layers[0], "slots", None) if layers else None
    return None if slots is None else torch.tensor([slots.length, slots.rank == split.rank], device="cpu")


def extend(cache: Any, split: Split, length: int, layers: int, device: torch.device) -> Slots:
    """Makes room for a call's tokens. An empty stock cache becomes a spread one."""
    cache = _own_part(cache)
    if not isinstance(cache, DynamicCache) or cache.offloading:
        raise NotImplementedError(
            f"the cache is a {type(cache).__name__}; xkern needs a DynamicCache without offloading"
        )
    if cache.layer_class_to_replicate is not None:
        cache.layers += [SpreadLayer() for _ in range(len(cache.layers), layers)]
    for n, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            if layer.get_seq_length():
                raise NotImplementedError("the cache was filled by a model that is not enabled; start a new one")
            cache.layers[n] = SpreadLayer(getattr(layer, "sliding_window", None))
        elif not isinstance(layer, SpreadLayer):
            raise NotImplementedError(f"the cache has a {type(layer).__name__}, which xkern cannot spread over ranks")
        else:
            layer.kept.own()  # raises before any layer has changed
    before = cache.layers[0].slots
    if before is None:
        slots = Slots(split, split.rank, split.size, split.indices(length, device, pad_value=-1), length, length)
    elif before.split.group is not split.group:
        raise ValueError("the cache is spread over another group of ranks")
    elif (before.rank, before.size) != (split.rank, split.size):
        raise ValueError(f"the cache is the share of rank {before.rank} of {before.size}; each rank needs its own")
    else:
        slots = before.resized(before.length + length)
    for layer in cache.layers:
        layer.coming = slots
    return slots

"""A dynamic cache that is spread over the ranks."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionLayer,
)

from torch_api.hooks.shards import Split
from torch_api.hooks.transformers.call import current
from torch_api.hooks.transformers.lent import Kept, Lent
from torch_api.hooks.transformers.watch import unwatched
from xkern.launch.plan import cdiv
from xkern.parallel import layouts

_NAMES = ("cache", "past_key_values", "layer_past")
_GROWTH = 256  # slots, so that few steps copy the cache


@dataclass
class Slots:
    """Where a rank keeps which token: first its shard of the prompt, and then every `size`-th later token."""

    split: Split
    rank: int  # as they were then, since a cache can be saved and loaded elsewhere
    size: int
    shard: Tensor  # the tokens in the first slots
    prompt: int  # how many of the prompt's tokens a crop has left
    later: int  # the token from which the other slots count
    length: int
    capacity: int
    oldest: int  # a sliding layer may have dropped the tokens before this one
    dropped: int  # how many of the first slots the latest call has given up
    is_copy: bool = False  # loaded or copied since the last call

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, is_copy=True)

    def share(self, start: int, end: int) -> int:
        """How many of these later tokens are this rank's."""
        return cdiv(end - self.rank, self.size) - cdiv(start - self.rank, self.size)

    @property
    def tokens(self) -> Tensor:
        """The token in each slot, or -1."""
        turns = torch.arange(self.capacity - len(self.shard), device=self.shard.device)
        later = self.later + (self.rank - self.later) % self.size + self.size * turns
        return torch.cat([x.where(x < end, -1) for x, end in ((self.shard, self.prompt), (later, self.length))])

    def extended(self, count: int, window: int | None) -> "Slots":
        oldest = max(self.oldest, self.length - window + 1) if window else 0
        slots = replace(self, length=self.length + count, oldest=oldest, dropped=0, is_copy=False)
        if len(self.shard) + self.share(self.later, slots.length) <= self.capacity:
            return slots
        shard, later = self.shard if oldest < self.prompt else self.shard[:0], max(self.later, oldest)
        dropped = len(self.shard) - len(shard) + self.share(self.later, later)
        capacity = len(shard) + self.share(later, slots.length) + min(window or _GROWTH, _GROWTH)
        return replace(slots, shard=shard, later=later, capacity=capacity, dropped=dropped)


def _after_prefill(tokens: Any, window: int | None) -> Slots:
    """A shard's tokens are in ascending order, so those within the window are one run of it."""
    split, length = tokens.split, tokens.length
    oldest, layout = max(length - window + 1, 0) if window else 0, split.layout if split.size > 1 else "contiguous"
    origins, pitch = layouts.origins(layout, split.size, split.rank, tokens.count), layouts.pitch(layout, split.size)
    start, end = (
        sum(min(max(cdiv(token - origin, pitch), 0), tokens.count // len(origins)) for origin in origins)
        for token in (oldest, length)
    )
    shard = tokens.index[start:end]
    return Slots(split, split.rank, split.size, shard, length, length, length, max(end - start, 1), oldest, start)


class SpreadLayer(DynamicLayer):
    """One layer's keys and values, as [B, H, slots, D]."""

    keys, values = Lent(0), Lent(1)

    def __init__(self, window: int | None = None, record_past: bool = False) -> None:
        self.kept = Kept()
        super().__init__()
        self.window, self.is_sliding, self.record_past = window, window is not None, record_past
        self.slots: Slots | None = None
        self.coming: Slots | None = None  # as they will be after the model's present call

    def activate_past_recording(self, **_: Any) -> None:
        """`generate` may take back the last tokens of a prefill, which are drafts."""
        self.record_past = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        before, now = self.slots, self.coming
        if now is None:
            raise NotImplementedError("the cache is spread over the ranks, so only an enabled model can add to it")
        self.slots, self.coming = now, None
        if before is None:
            self.kept = Kept(*(unwatched(current(), _resized, x, now) for x in (key_states, value_states)))
            self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
            return key_states, value_states
        first, start = (now.rank - before.length) % now.size, now.shard.shape[0] + now.share(now.later, before.length)
        keys, values = self.kept.own()
        if now.dropped or keys.shape[2] != now.capacity:
            self.kept = Kept(_resized(keys, now), _resized(values, now))
            keys, values = self.kept.own()
        if count := now.share(before.length, now.length):
            for cached, new in ((keys, key_states), (values, value_states)):
                cached.narrow(2, start, count).copy_(new if now.size == 1 else new[:, :, first :: now.size])
        return keys, values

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
        if (slots := self.slots) is None or length <= 0:
            self.slots = None
        elif slots.oldest > max(length - (self.window or length) + 1, 0):
            raise RuntimeError(
                "a sliding layer has dropped tokens that this crop needs; take back only the last call's"
            )
        else:
            self.slots = replace(slots, prompt=min(slots.prompt, length), later=min(slots.later, length), length=length)

    def reset(self) -> None:
        self.slots, self.kept, self.is_initialized = None, Kept(), False


class RecurrentLayer(LinearAttentionLayer):
    """A mixer's states, which are the same on every rank."""

    is_compileable = False

    def update_conv_state(self, conv_states: Tensor, state_idx: int = 0, **options: Any) -> Tensor:
        """Of a shard it keeps the whole sequence's last inputs, and hands the shard back."""
        if (call := current()) is None or not call.is_split:
            return super().update_conv_state(conv_states, state_idx, **options)
        if self.record_past:
            raise NotImplementedError("drafts would need a recurrence's earlier states, which a split prefill lacks")
        last = unwatched(call, call.tokens.last, conv_states.mT, options["conv_kernel_size"]).mT
        super().update_conv_state(last, state_idx, **options)
        if state_idx == 0 and hasattr(self, "cumulative_length_linear"):
            self.cumulative_length_linear.fill_(call.tokens.length)
        return conv_states


class SpreadAndRecurrentLayer(RecurrentLayer, SpreadLayer):
    """For a layer in which attention runs beside a mixer."""

    def __init__(self, states: int) -> None:
        SpreadLayer.__init__(self)
        LinearAttentionLayer.__init__(self, states)

    get_seq_length = SpreadLayer.get_seq_length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        RecurrentLayer.reorder_cache(self, beam_idx)
        SpreadLayer.reorder_cache(self, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        RecurrentLayer.crop(self, tokens_to_remove)
        SpreadLayer.crop(self, tokens_to_remove)

    def reset(self) -> None:
        RecurrentLayer.reset(self)
        SpreadLayer.reset(self)

    def activate_past_recording(self, **options: Any) -> None:
        RecurrentLayer.activate_past_recording(self, **options)


def _resized(x: Tensor, slots: Slots) -> Tensor:
    if not slots.dropped and x.shape[2] == slots.capacity:
        return x
    kept = x[:, :, slots.dropped : slots.dropped + slots.capacity]
    return torch.cat([kept, x.new_zeros(*x.shape[:2], slots.capacity - kept.shape[2], x.shape[3])], 2)


def among(given: dict[str, Any]) -> Any:
    """The cache in a call's arguments, without its part for cross-attention."""
    cache = next((given[name] for name in _NAMES if given.get(name) is not None), None)
    return getattr(cache, "self_attention_cache", cache)


def length_of(cache: Any) -> int:
    if cache is None:
        return 0
    if not isinstance(cache, DynamicCache) or cache.offloading:
        raise NotImplementedError(
            f"the cache is a {type(cache).__name__}; xkern needs a DynamicCache without offloading"
        )
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            return layer.get_seq_length()
    return next((int(x.get_seq_length()) for x in cache.layers if isinstance(x, LinearAttentionLayer)), 0)


def is_spread(cache: Any) -> bool:
    return any(isinstance(x, SpreadLayer) for x in cache.layers)


def _slots_of(cache: Any) -> Slots | None:
    return next((x.slots for x in getattr(cache, "layers", ()) if isinstance(x, SpreadLayer)), None)


def is_copy(cache: Any) -> bool:
    """Then it may be another rank's."""
    return (slots := _slots_of(cache)) is not None and slots.is_copy


def summary(cache: Any, split: Split) -> Tensor | None:
    """For `check_same`: it is the same on ranks that each hold their own share of one cache."""
    slots = _slots_of(cache)
    return None if slots is None else torch.tensor([slots.length, slots.rank == split.rank], device="cpu")


def extend(cache: Any, tokens: Any, layers: int) -> None:
    """Makes room for a call's tokens. An empty stock cache becomes a spread one."""
    if cache.layer_class_to_replicate is not None and not tokens.past:
        cache.layers += [SpreadLayer() for _ in range(len(cache.layers), layers)]
    for n, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionAndFullAttentionLayer):
            if tokens.past:
                raise NotImplementedError(
                    "the cache was filled by a model that is not enabled, or by prefix tuning; "
                    "start with an empty cache, and use prompt tuning or LoRA"
                )
            cache.layers[n] = _spread_like(layer)
        elif type(layer) is LinearAttentionLayer:
            cache.layers[n] = RecurrentLayer()
            vars(cache.layers[n]).update(vars(layer))
        elif isinstance(layer, SpreadLayer):
            layer.kept.own()  # raises before any layer has changed
        elif type(layer).__name__ not in ("RecurrentLayer", "DummyLayer", "DynamicCompressedLayer"):
            raise NotImplementedError(f"the cache has a {type(layer).__name__}, which xkern cannot spread over ranks")
    spread: list[Any] = [x for x in cache.layers if isinstance(x, SpreadLayer)]
    before, split = spread[0].slots if spread else None, tokens.split
    if before is not None and before.split.group is not split.group:
        raise ValueError("the cache is spread over another group of ranks")
    if before is not None and (before.rank, before.size) != (split.rank, split.size):
        raise ValueError(f"the cache is the share of rank {before.rank} of {before.size}; each rank needs its own")
    coming: dict[int | None, Slots] = {}
    for layer in spread:
        if layer.window not in coming and layer.slots is None:
            coming[layer.window] = _after_prefill(tokens, None if layer.record_past else layer.window)
        elif layer.window not in coming:
            coming[layer.window] = layer.slots.extended(tokens.length, layer.window)
        layer.coming = coming[layer.window]
    tokens.cache = cache


def _spread_like(layer: Any) -> SpreadLayer:
    if not isinstance(layer, LinearAttentionLayer):
        return SpreadLayer(getattr(layer, "sliding_window", None), getattr(layer, "record_past", False))
    both: Any = SpreadAndRecurrentLayer(layer.number_of_states)
    vars(both).update({name: x for name, x in vars(layer).items() if name not in ("keys", "values")})
    return both

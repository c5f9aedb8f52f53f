"""Which tokens a rank computes in one call of a model, and how they attend to the others."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api._runtime.communicator import identify
from torch_api._runtime.dropout import seed_for
from torch_api.block_mask import estimate_block_mask, observe_density
from torch_api.cached import parallel_cached_attention
from torch_api.hooks.shards import Split, stack, total
from torch_api.hooks.transformers.masks import Mask
from xkern.density import DensityObserver


class Tokens:
    """The rank computes the tokens `index` of the `length` in each of `rows`, which follow `past` cached ones."""

    rows: int
    length: int
    index: Tensor
    is_real: Tensor  # false where `index` only fills the shard up
    is_split = False
    is_distinct = False  # whether no other axis can be taken for a shard's
    past = 0
    cache: Any = None

    @property
    def count(self) -> int:
        return self.index.shape[0]

    def axis_of(self, x: Tensor, count: int) -> int | None:
        """Where `x` holds `count` tokens of each row, going by transformers' layouts. At 0, the rows are joined."""
        if x.ndim > 3:
            return next((axis for axis in (1, 2) if x.shape[axis] == count), None)
        if x.ndim > 1 and x.shape[1] == count and x.shape[0] in (1, self.rows):
            return 1
        if x.ndim == 3 and x.shape[2] == count and not x.is_floating_point():  # positions in time and space
            return 2
        return 0 if x.ndim and x.shape[0] == count * self.rows else None

    def whole(self, _name: str, x: Tensor) -> Tensor:
        """Gathers `x` if it is a shard."""
        axis = self.axis_of(x, self.count) if self.is_split else None
        return x if axis is None else self._along(self.gather, x, axis)

    def mine(self, _name: str, x: Tensor) -> Tensor:
        """Shards `x` if it has all tokens."""
        axis = self.axis_of(x, self.length) if self.is_split and self.axis_of(x, self.count) is None else None
        return x if axis is None else self._along(self.shard, x, axis)

    def _along(self, function: Any, x: Tensor, axis: int) -> Tensor:
        return function(x, axis) if axis else function(torch.unflatten(x, 0, (self.rows, -1)), 1).flatten(0, 1)

    def shard(self, x: Tensor, axis: int) -> Tensor:
        return x.index_select(axis, self.index.to(x.device)) if self.is_split else x

    def gather(self, x: Tensor, axis: int) -> Tensor:
        return x

    def total(self, x: Tensor) -> Tensor:
        """The sum over the shards."""
        return x

    def last(self, x: Tensor, count: int) -> Tensor:
        """The last `count` tokens of each row of [B, S, ...], which may be a shard. 0 takes all."""
        if not self.is_split or x.shape[1] != self.count or not 0 < count < self.length:
            return self.whole("", x)[:, -count:] if count else self.whole("", x)
        place = torch.where(self.is_real, self.index - (self.length - count - 1), 0).clamp(min=0)
        slots = place.new_zeros(count + 1).scatter(0, place, torch.arange(self.count, device=place.device))[1:]
        is_mine = (place[slots] == torch.arange(1, count + 1, device=place.device)).view(-1, *[1] * (x.ndim - 2))
        return self.total(torch.where(is_mine.to(x.device), x[:, slots], 0))

    def note(self, name: Any, x: Tensor, axis: int) -> None:
        """For the probe."""

    def cross(self, call: Any, arrays: Any, kind: list[Any], ids: Any) -> None:
        """Tells the probe of a step that crosses between the ranks."""

    def options(self, mask: Mask) -> dict[str, Any]:
        """What all layers of one kind pass to attention."""
        return {}

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        raise NotImplementedError

    def mix(self, call: Any, function: Any, arrays: Any, documents: Tensor | None, options: dict[str, Any]) -> Any:
        """A convolution or a recurrence, given as its form over ranks."""
        raise NotImplementedError


class Shard(Tokens):
    """A training step or a prefill."""

    def __init__(self, split: Split, rows: int, length: int, count: int, device: torch.device) -> None:
        self.split, self.rows, self.length, self.is_split = split, rows, length, split.size > 1
        index = split.shard(torch.arange(count * split.size, device=device), 0)
        self.is_real = index < length
        self.index = torch.where(self.is_real, index, 0)  # the first token, since a row of zeros may give NaN
        self.seq_len = None if count * split.size == length else length

    def gather(self, x: Tensor, axis: int) -> Tensor:
        return self.split.gather(x, axis, self.length)

    def total(self, x: Tensor) -> Tensor:
        return total(x, self.split.group)

    def options(self, mask: Mask) -> dict[str, Any]:
        ids = self._ids(mask.documents, mask.real)
        return {"causal": mask.causal, "window": mask.window, "segment_ids": ids, "seq_len": self.seq_len}

    def _ids(self, runs: Tensor | None, real: Tensor | None) -> tuple[Tensor, Tensor] | None:
        """Padding is hidden as a key only, as in transformers."""
        if real is None:
            return None if runs is None else (self.shard(runs, 1),) * 2
        runs = torch.zeros_like(real, dtype=torch.int32) if runs is None else runs
        return self.shard(runs, 1), self.shard(torch.where(real, runs, -1), 1)

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        options |= mask.options
        call, sparse = mask.call, mask.call.settings.sparse
        if "dropout" in options and (mask.blocks is not None or call.settings.keep_attention):  # several calls share it
            options["seed"] = seed_for(None, q.device, identify(self.split.group)[0])
        if mask.blocks is not None:
            return self._attend_with_blocks(module, q, k, v, mask, options)
        if sparse is not None and mask.window is None and not module.training:
            options["sparse"] = sparse
            if DensityObserver.is_enabled():
                self._observe(module.layer_idx, q, k, options)
        if call.settings.keep_attention and call.records_gradients:
            return self._with_lse(call, module, q, k, v, options)[0]
        return self.split.attention(q, k, v, **options)

    def mix(self, call: Any, function: Any, arrays: Any, documents: Tensor | None, options: dict[str, Any]) -> Any:
        ids, split = None if documents is None else self.shard(documents, 1), self.split
        return function(
            *arrays, segment_ids=ids, group=split.group, layout=split.layout, seq_len=self.seq_len, **options
        )

    def _with_lse(self, call: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, options: Any) -> tuple[Tensor, Tensor]:
        """Under `keep_attention`, a checkpoint's first run saves the result as it saved its inputs, for its second."""
        options = options | {"return_lse": True}
        if torch.compiler.is_compiling() or not (call.settings.keep_attention and call.records_gradients):
            return self.split.attention(q, k, v, **options)  # the compiler never recomputes attention over ranks
        if call.is_over and call.kept.get(module):
            unpack, packed = call.kept[module].pop(0)
            return self.split.resume_attention((unpack(packed[0]), unpack(packed[1])), q, k, v, **options)
        with torch.no_grad():  # both runs then resume, and so save the same tensors
            result = self.split.attention(q, k, v, **options)
        is_checkpointed, hooks = compat.hooks_around_checkpoint()
        if not call.is_over and (is_checkpointed or compat.in_custom_function()):
            if len(set(call.visited)) < len(call.visited):
                raise NotImplementedError("the model runs a layer twice, which keep_attention cannot follow; drop it")
            pack, unpack = hooks or (Tensor.detach, Tensor.detach)
            call.kept.setdefault(module, []).append((unpack, [pack(x.detach()) for x in result]))
        return self.split.resume_attention(result, q, k, v, **options)

    def _attend_with_blocks(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Any) -> Tensor:
        """The earlier keys, and those of the query's block, less the ones that are both."""
        own_block = options | {"segment_ids": self._ids(mask.blocks, mask.real), "sinks": None}
        parts = options, own_block | {"causal": False, "window": mask.block_window}, own_block
        outs, lses = zip(*(self._with_lse(mask.call, module, q, k, v, x) for x in parts), strict=True)
        logits = torch.stack(lses).mT[..., None]
        weights = (logits - logits.detach().amax(0).nan_to_num(neginf=0)).exp()
        summed = weights[0] * outs[0] + weights[1] * outs[1] - weights[2] * outs[2]
        # The largest weight is 1, unless the query sees no key.
        return (summed / (weights[0] + weights[1] - weights[2]).clamp(min=0.5)).to(outs[0].dtype)

    def _observe(self, layer: int, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        """A rank estimates only its own heads' masks, so the whole mask has to be estimated again."""
        ids = options["segment_ids"] and tuple(self.gather(x, 1) for x in options["segment_ids"])
        keywords = {"causal": options["causal"], "segment_ids": ids, **options["sparse"]}
        blocks = estimate_block_mask(self.gather(q, 1), self.gather(k, 1), **keywords)
        observe_density(layer, blocks, causal=options["causal"])


class Step(Tokens):
    """Tokens that follow a cache. Every rank runs all of them, over its part of the cache."""

    def __init__(self, split: Split, rows: int, length: int, past: int, device: torch.device) -> None:
        self.split, self.rows, self.length, self.past = split, rows, length, past
        self.index = torch.arange(length, device=device)
        self.is_real = self.index >= 0

    def last(self, x: Tensor, count: int) -> Tensor:
        """Rank 0's, since a sum of experts' results may differ in its last bit, and then so might the next token."""
        return stack(x[:, -count:], self.split.group)[0]

    def options(self, mask: Mask) -> dict[str, Any]:
        """The positions of the queries, and for each window of the cache's layers those of its slots."""
        positions = torch.arange(self.past + self.length, device=self.index.device)[None]
        if mask.documents is not None:
            if mask.window is None:
                raise NotImplementedError("packed documents cannot follow a cache")
            positions = positions + mask.documents * (mask.window[0] + 1)  # sets the chunks a window apart
        keys = positions if mask.real is None else torch.where(mask.real, positions, -1)
        kinds = {layer.window: layer.coming or layer.slots for layer in self.cache.layers if hasattr(layer, "slots")}
        held = {window: slots.tokens for window, slots in kinds.items()}
        # Dense, so that no layer copies them, and the steps have the same strides and so share a plan.
        slots = {window: torch.where(x >= 0, keys[:, x].expand(self.rows, -1), -1) for window, x in held.items()}
        queries = positions[:, self.past :].expand(self.rows, -1).clone(memory_format=torch.contiguous_format)
        return {"queries": queries, "slots": slots}

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        if not mask.causal or mask.blocks is not None:
            raise NotImplementedError("tokens that follow a cache see later ones, as in an image; start a new cache")
        if "dropout" in options:
            raise NotImplementedError("tokens that follow a cache have no dropout; call model.eval()")
        slots, reach = mask.options["slots"], mask.window and mask.window[0] + 1
        if len(slots) == 1:
            (window,) = slots
        elif (index := getattr(module, "layer_idx", None)) in range(len(self.cache.layers)):
            window = self.cache.layers[index].window
        else:  # it reads the keys of an earlier layer of its kind
            window = reach
        if window is not None and window < min(reach or self.past + self.length, self.past + self.length):
            raise NotImplementedError(f"past {window} tokens, the model relies on its cache to forget, not on its mask")
        options |= {"group": self.split.group, "window": mask.window and (mask.window[0], 0)}
        return parallel_cached_attention(q, k, v, mask.options["queries"], slots[window], **options)

"""Which tokens a rank's layers see in one call of a model, and how they attend to the others."""

from typing import Any

import torch
from torch import Tensor

from torch_api.block_mask import estimate_block_mask, observe_density
from torch_api.cached import parallel_cached_attention
from torch_api.hooks.shards import Split, stack
from torch_api.hooks.transformers.attention import BYSTANDERS, OWN_MASK, refuse_options, refuse_two_orders
from torch_api.hooks.transformers.enabled.cache import Slots
from torch_api.hooks.transformers.enabled.masks import Mask
from xkern.attention.spec import Sparse
from xkern.density import DensityObserver

# The mask holds what the others say, as it does for transformers' own SDPA attention.
IN_THE_MASK = BYSTANDERS | {
    *("position_ids", "sliding_window", "is_causal", "ignore_index", "seq_idx", "token_type_ids", "mm_token_type_ids"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
}
CHANGED_LAYERS = "attention or a layer runs otherwise than xkern found it; add or drop layers before enabling the model"


class Tokens:
    """The layers see the tokens `index` of the call's `length`, which follow `past` cached ones."""

    index: Tensor
    length: int
    past = 0

    def shard(self, x: Tensor, axis: int) -> Tensor:
        return x

    def gather(self, x: Tensor, axis: int) -> Tensor:
        return x

    def options(self, mask: Mask) -> dict[str, Any]:
        """What all layers of one kind pass to attention."""
        return {}

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        raise NotImplementedError


class Shard(Tokens):
    """A training step or a prefill."""

    def __init__(self, split: Split, length: int, device: torch.device, sparse: Sparse | None) -> None:
        self.split, self.length, self.sparse = split, length, sparse
        # Padding repeats the first token, since a row of zeros may give NaN.
        self.index = split.indices(length, device)
        self.seq_len = None if len(self.index) * split.size == length else length

    def shard(self, x: Tensor, axis: int) -> Tensor:
        return x if self.split.size == 1 else x.index_select(axis, self.index)

    def gather(self, x: Tensor, axis: int) -> Tensor:
        return self.split.gather(x, axis, self.length)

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
        if mask.blocks is not None:
            return self._attend_with_blocks(q, k, v, mask, options)
        if self.sparse is not None and mask.window is None and not module.training:
            options["sparse"] = self.sparse
            if DensityObserver.is_enabled():
                self._observe(module.layer_idx, q, k, options)
        return self.split.attention(q, k, v, **options)

    def _attend_with_blocks(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: dict[str, Any]) -> Tensor:
        """The earlier keys, and those of the query's block, less the ones that are both."""
        own_block = options | {"segment_ids": self._ids(mask.blocks, mask.real), "sinks": None}
        parts = options, own_block | {"causal": False, "window": mask.block_window}, own_block
        outs, lses = zip(*(self.split.attention(q, k, v, return_lse=True, **x) for x in parts), strict=True)
        logits = torch.stack(lses).mT[..., None]
        weights = (logits - logits.detach().amax(0).nan_to_num(neginf=0)).exp()
        total = weights[0] * outs[0] + weights[1] * outs[1] - weights[2] * outs[2]
        # The largest weight is 1, unless the query sees no key.
        return (total / (weights[0] + weights[1] - weights[2]).clamp(min=0.5)).to(outs[0].dtype)

    def _observe(self, layer: int, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        """A rank estimates only its own heads' masks, so the whole mask has to be estimated again."""
        ids = options["segment_ids"] and tuple(self.gather(x, 1) for x in options["segment_ids"])
        keywords = {"causal": options["causal"], "segment_ids": ids, **options["sparse"]}
        blocks = estimate_block_mask(self.gather(q, 1), self.gather(k, 1), **keywords)
        observe_density(layer, blocks, causal=options["causal"])


class Step(Tokens):
    """Tokens that follow a cache. Every rank runs all of them, over its part of the cache."""

    def __init__(self, split: Split, length: int, device: torch.device, slots: Slots, reach: float) -> None:
        self.split, self.length, self.past, self.slots = split, length, slots.length - length, slots
        self.index, self.reach = torch.arange(length, device=device), reach

    def gather(self, x: Tensor, axis: int) -> Tensor:
        """Rank 0's, since a sum of experts' results may differ in its last bit, and then so might the next token."""
        return stack(x, self.split.group)[0]

    def options(self, mask: Mask) -> dict[str, Any]:
        positions = torch.arange(self.slots.length, device=self.index.device)[None]
        if mask.documents is not None:
            if mask.window is None:
                raise NotImplementedError("packed documents cannot follow a cache")
            positions = positions + mask.documents * (mask.window[0] + 1)  # sets the chunks a window apart
        keys = positions if mask.real is None else torch.where(mask.real, positions, -1)
        held = self.slots.tokens(self.index.device)
        keys = torch.where(held >= 0, keys[:, held], -1)
        return {"q_positions": positions[:, self.past :], "k_positions": keys, "window": mask.window}

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
        if not mask.causal or mask.blocks is not None:
            raise NotImplementedError("tokens that follow a cache see later ones, as in an image; start a new cache")
        if mask.window is None and self.slots.length > self.reach:
            raise NotImplementedError(
                f"past {self.reach} tokens, the model relies on its cache to forget; xkern's does not"
            )
        positions = (mask.options[name].expand(len(q), -1) for name in ("q_positions", "k_positions"))
        window = mask.window and (mask.window[0], 0)
        return parallel_cached_attention(q, k, v, *positions, group=self.split.group, window=window, **options)


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """The attention function that the layers call."""
    refuse_options(dropout, others, IN_THE_MASK)
    mask = attention_mask
    if not isinstance(mask, Mask):
        raise NotImplementedError(OWN_MASK)
    refuse_two_orders(module, others.get("is_causal"), mask.causal)
    if mask.call is None:
        raise NotImplementedError("this model shares its config with an enabled one; enable it too, or copy the config")
    tokens = mask.call.tokens
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if q.shape[1] != len(tokens.index):
        raise NotImplementedError(CHANGED_LAYERS)
    if getattr(module, "tunes_temperature_by_token", False):
        steps = torch.floor((tokens.index + tokens.past + 1.0) / module.floor_scale)
        q = (q * (torch.log1p(steps) * module.attn_scale + 1)[:, None, None]).to(q.dtype)
    return tokens.attend(module, q, k, v, mask, scale=scaling, softcap=softcap, sinks=s_aux), None


def take_over_temperature(module: Any) -> None:
    """Llama 4 scales its queries by their index in the call, which `attend` knows and a layer no longer does."""
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        module.attn_temperature_tuning, module.tunes_temperature_by_token = False, True

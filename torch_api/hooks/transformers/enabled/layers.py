"""Gives a model's layers this rank's tokens. What comes before the first and after the last sees all of them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api.hooks.transformers.attention import OWN_MASK
from torch_api.hooks.transformers.enabled.masks import Mask
from torch_api.hooks.transformers.enabled.tokens import CHANGED_LAYERS, IN_THE_MASK, Tokens
from torch_api.hooks.wrappers import as_given

Axes = Mapping[str, int | None]  # a tensor's name, such as "position_embeddings[0]" -> its axis of tokens
RESULT = "the result"


class Plan(NamedTuple):
    """What a probe has found out about the layers."""

    axes: Mapping[int, Axes]  # by layer, in the order of their calls
    is_chain: bool  # whether each layer's result goes straight to the next, so that it can stay a shard


class Call:
    """One call of the stack of layers."""

    def __init__(self, plan: Plan, start: Callable[[dict[str, Any], int], Tokens]) -> None:
        """`start` deals the tokens, from the first layer's arguments and their number."""
        self.plan, self.start, self.order = plan, start, list(plan.axes)
        self.tokens: Any = None
        self.is_split = False  # whether the last layer's result was a shard

    def run(self, layer: int, forward: Callable[..., Any], given: dict[str, Any], positional: int) -> Any:
        if layer not in self.plan.axes:
            raise NotImplementedError(f"layer {layer} does not run on text alone, so xkern cannot tell what it does")
        axes, stream = self.plan.axes[layer], next(iter(given))
        if self.tokens is None:
            if layer != self.order[0]:
                raise NotImplementedError(CHANGED_LAYERS)
            self.tokens = self.start(given, given[stream].shape[axes[stream]])
        self.claim_masks(given)
        arrives_split = self.plan.is_chain and layer != self.order[0]
        mine = {
            name: x if arrives_split and name == stream else map_tensors(self._shard, name, x, axes)
            for name, x in given.items()
        }
        args, kwargs = as_given(mine, positional)
        result = forward(*args, **kwargs)
        self.is_split = self.plan.is_chain and layer != self.order[-1]
        return result if self.is_split else map_tensors(self._gather, RESULT, result, axes)

    def claim_masks(self, given: dict[str, Any]) -> None:
        for mask in masks_among(given):
            if mask.call is not self:
                mask.call, mask.options = self, self.tokens.options(mask)

    def _shard(self, name: str, x: Tensor, axes: Axes) -> Tensor:
        length = self.tokens.length
        if name == "position_ids":
            axis = -1
        elif name in axes:
            axis = axes[name]  # type: ignore[assignment]
        elif name in IN_THE_MASK or length not in x.shape:
            return x
        elif name == "attention_mask":
            raise NotImplementedError(OWN_MASK)
        else:
            raise NotImplementedError(f"a layer gets {name}, and xkern cannot tell which of its axes holds the tokens")
        if axis is not None and x.shape[axis] != length:
            raise NotImplementedError(f"a layer gets {name} of shape {list(x.shape)} for {length} tokens")
        return x if axis is None else self.tokens.shard(x, axis)

    def _gather(self, name: str, x: Tensor, axes: Axes) -> Tensor:
        if axes.get(name) is None:
            raise NotImplementedError(f"{name} of a layer is not one for each token, so it would describe one shard")
        return self.tokens.gather(x, axes[name])

    def whole_outputs(self, outputs: Any) -> Any:
        """transformers collects the routers' logits from inside the layers, for the balancing loss."""
        if self.is_split:
            raise NotImplementedError(CHANGED_LAYERS)
        if logits := outputs.get("router_logits"):
            outputs["router_logits"] = tuple(map(self._whole_rows, logits))
        return outputs

    def _whole_rows(self, x: Tensor) -> Tensor:
        if x.ndim > 2:
            return self.tokens.gather(x, 1)
        return self.tokens.gather(torch.unflatten(x, 0, (-1, len(self.tokens.index))), 1).flatten(0, 1)


def map_tensors(function: Callable[..., Tensor], name: str, x: Any, *extra: Any) -> Any:
    """A dict is left alone, since layers share keys and values through one."""
    if isinstance(x, Tensor):
        return function(name, x, *extra)
    if type(x) in (tuple, list):
        return type(x)(map_tensors(function, f"{name}[{n}]", item, *extra) for n, item in enumerate(x))
    return x


def masks_among(given: dict[str, Any]) -> list[Mask]:
    values = [x for value in given.values() for x in (value.values() if type(value) is dict else [value])]
    return [x for x in values if isinstance(x, Mask)]

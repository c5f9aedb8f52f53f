"""Gives each layer this rank's tokens, also when it is recomputed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api.hooks.transformers import cache
from torch_api.hooks.transformers.attention import BYSTANDERS
from torch_api.hooks.transformers.call import RESULT, Axes, Call, current, within
from torch_api.hooks.transformers.masks import OWN_MASK, follow_flash_attention, masks_among
from torch_api.hooks.transformers.watch import unwatched, watched
from torch_api.hooks.wrappers import as_given, by_name, map_tensors, map_values, parameter_names, wrap_once

_CHECKPOINT = "_gradient_checkpointing_func"


def take_over(layers: list[Any]) -> None:
    for layer in layers:
        wrap_once(layer, "forward", _call, layer, parameter_names(layer))


def follow_checkpoints(layers: list[Any]) -> None:
    for layer in layers:
        if hasattr(layer, _CHECKPOINT):
            wrap_once(layer, _CHECKPOINT, _checkpoint)


def _checkpoint(stock: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return stock(functools.partial(within, current(), function), *args, **kwargs)


def _call(layer: Any, names: tuple[str, ...], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = by_name(names, args, kwargs)
    call = current() or next((mask.call for mask in masks_among(given)), None)
    if call is None or call.tokens is None:
        raise NotImplementedError("a layer of an enabled model was called on its own; call the model")
    if call.is_plain and call is current():  # a decoding step is all host time
        if not call.is_over:
            _meet(call, given)
        return forward(*args, **kwargs)
    return within(call, unwatched, call, _run, call, layer, forward, given, len(args))


def _run(call: Call, layer: Any, forward: Callable[..., Any], given: dict[str, Any], positional: int) -> Any:
    tokens, role = call.tokens, layer.xkern_role
    if not call.is_over:
        _meet(call, given)
        if call.settings.keep_attention and not torch.compiler.is_compiling():
            call.visited.append(role.index)
    if call.is_split:
        if role.index not in call.plan.axes:
            raise NotImplementedError("a layer does not run on text alone, so xkern cannot tell what it does")
        given = map_values(functools.partial(_shard, tokens, call.plan.axes[role.index]), given)
    args, kwargs = as_given(given, positional)
    result = watched(call, layer if role.is_users or call.is_probe else None, forward, *args, **kwargs)
    if call.is_probe:
        tokens.note_layer(role.index, given | {RESULT: result})
    if call.is_split and role.index in call.plan.gathered:
        return map_tensors(functools.partial(_gather, tokens, call.plan.axes[role.index]), result, RESULT)
    return result


def _meet(call: Call, given: dict[str, Any]) -> None:
    """The decoder makes its cache and its masks itself, so its layers are the first to show them."""
    tokens = call.tokens
    if tokens.cache is None and (past := cache.among(given)) is not None:
        if (
            tokens.past
            and torch.is_grad_enabled()
            and cache.is_spread(past)
            and next(iter(given.values())).requires_grad
        ):
            raise NotImplementedError("tokens that follow a cache have no gradient; call it under torch.no_grad()")
        cache.extend(past, tokens, len(call.decoder.layers))
    for mask in masks_among(given):
        if mask.call is not call:
            if call.decoder.was_flash:
                follow_flash_attention(mask, given, tokens.rows, tokens.length)
            mask.call, mask.options = call, tokens.options(mask)


def _shard(tokens: Any, axes: Axes, name: str, x: Tensor) -> Tensor:
    if name == "position_ids":
        axis: int | None = -1
    elif name.endswith(("attention_mask", "conv_mask")) and x.ndim == 2:  # a mixer's, of padding alone
        axis = 1
    elif name in axes:
        axis = axes[name]
    elif name in BYSTANDERS or not (tokens.length in x.shape or tokens.count in x.shape):
        return x
    elif name == "attention_mask":
        raise NotImplementedError(OWN_MASK)
    else:
        raise NotImplementedError(f"a layer gets {name}, and xkern cannot tell which of its axes holds the tokens")
    if axis is None or x.shape[axis] == tokens.count:
        return x
    if x.shape[axis] != tokens.length:
        raise NotImplementedError(f"a layer gets {name} of shape {list(x.shape)} for {tokens.length} tokens")
    return tokens.shard(x, axis)


def _gather(tokens: Any, axes: Axes, name: str, x: Tensor) -> Tensor:
    if (axis := axes.get(name)) is None:
        raise NotImplementedError(f"{name} of a layer is not one for each token, so it would describe one shard")
    return tokens.gather(x, axis) if x.shape[axis] == tokens.count else x

"""Sorts a decoder's modules by what a call does with them, and notices when they change."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_api._runtime import compat
from torch_api.hooks.transformers import embeddings, tiles, user_code
from torch_api.hooks.transformers.call import Settings, current, refusal
from torch_api.hooks.transformers.watch import unwatched, watched
from torch_api.hooks.wrappers import wrap_once

_ROUTING = re.compile("(Experts|Router|Gating|Gate)$")
_MLP = re.compile("MLP|Mlp|FeedForward|FFN|Experts$")


@dataclasses.dataclass
class Role:
    decoder: Any
    index: int
    in_layer: bool  # or a layer itself
    is_users: bool
    is_routing: bool  # a library's experts gather and scatter tokens, so they are judged by their values alone
    is_embedding: bool = False
    is_tiled: bool = False
    # The probe sets these.
    attends: bool = False
    needs_all: bool = False


def find_decoder(model: Any) -> Any:
    """The language model. An encoder of images or sound has a config of its own, and runs whole on every rank."""
    if getattr(model.config, "is_encoder_decoder", False):
        raise refusal(model, "it has an encoder and a decoder, and xkern splits one sequence")
    text = type(model.config.get_text_config())
    found = [x for x in model.modules() if isinstance(x, PreTrainedModel) and type(x.config) is text and layers_of(x)]
    if len(found) != 1:
        raise refusal(model, f"it has {len(found)} stacks of transformers' layers for text, and xkern splits one")
    return found[0]


def check_settings(stack: Any, settings: Settings) -> None:
    if settings.mlp_tile and not any(_outermost(layers_of(stack)[0], _is_mlp)):
        raise NotImplementedError(f"mlp_tile is given, but the layers of {type(stack).__name__} have no MLP module")


def _outermost(module: Any, is_wanted: Callable[[Any], Any]) -> Iterator[Any]:
    for child in module.children():
        if is_wanted(child):
            yield child
        elif not isinstance(child, PreTrainedModel):
            yield from _outermost(child, is_wanted)


def layers_of(stack: Any) -> list[Any]:
    return list(dict.fromkeys(_outermost(stack, lambda x: isinstance(x, GradientCheckpointingLayer))))


def _routes(module: Any) -> bool:
    return any(name == "experts" or _ROUTING.search(type(x).__name__) for name, x in module.named_children())


def _is_mlp(module: Any) -> bool:
    """Of a mixture, the experts, since transformers collects the router's logits for all tokens at once."""
    return bool(_MLP.search(type(module).__name__)) and not _routes(module)


def _is_tiled(module: Any) -> bool:
    """A norm too, since it saves its input in fp32."""
    return _is_mlp(module) or type(module).__name__.endswith("Norm")


def code_of(modules: list[Any]) -> list[Any]:
    """It changes when any module's code does."""
    return [(x, type(x), type(x).forward, vars(x).get("forward")) for x in modules]


def assign_roles(decoder: Any) -> None:
    stack, layers = decoder.module, decoder.layers
    inside, modules = {x for layer in layers for x in layer.modules()}, list(stack.modules())
    for index, x in enumerate(modules):
        is_users = user_code.is_users_module(x)
        is_routing = not is_users and (_routes(x) or bool(_ROUTING.search(type(x).__name__)))
        x.xkern_role = Role(decoder, index, x in inside, is_users, is_routing)
    first = embeddings.of_tokens(stack)
    for x in _outermost(stack, lambda x: x in inside or x is first or embeddings.takes_integers(x)):
        x.xkern_role.is_embedding = x not in inside
    for x in _outermost(stack, _is_tiled) if decoder.settings.mlp_tile else ():
        x.xkern_role.is_tiled = True
    for x in modules[1:]:
        role = x.xkern_role
        if x not in layers and (role.is_users or role.is_routing or role.is_embedding or role.is_tiled):
            wrap_once(x, "forward", _run, x)


def _run(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call, role = current(), module.xkern_role
    if call is None or call.decoder is not role.decoder:
        if role.needs_all and role.decoder.settings.split.size > 1:
            user_code.refuse_recomputation()
        return forward(*args, **kwargs)

    def run(args: Any, kwargs: Any) -> Any:
        if not (role.is_users or role.is_routing) or (role.needs_all and call.is_split):
            return forward(*args, **kwargs)
        return watched(call, module if role.is_users else None, _without_keeping, call, module, forward, args, kwargs)

    if role.is_embedding:
        return embeddings.run(call, module, run, args, kwargs)
    if role.needs_all and call.is_split:
        return unwatched(call, user_code.on_all_tokens, call, module, run, (args, kwargs), (args, kwargs))
    if role.is_tiled and call.tokens is not None and not call.is_probe and module not in role.decoder.untiled:
        return tiles.run(call, module, run, args, kwargs)
    return run(args, kwargs)


def _without_keeping(call: Any, module: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A module may keep its input or its scores for a later loss, which would then be one shard's."""
    result = forward(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling() and call.watch is not None:
        kept = compat.tree_leaves([x for name, x in vars(module).items() if not name.startswith("_")])
        if any(isinstance(x, Tensor) and call.watch.axes(x) for x in kept):
            call.watch.object_to("keeps its tokens")
    return result

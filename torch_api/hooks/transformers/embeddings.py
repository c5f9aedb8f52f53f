"""Makes the stream a shard from its start. Ids and positions stay whole until they are embedded."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api.hooks.transformers.call import Call, current
from torch_api.hooks.transformers.watch import unwatched
from torch_api.hooks.wrappers import map_tensors, map_values

# Arguments of a decoder, beside `inputs_embeds`, that `shard_arguments` knows.
SHARDED = frozenset({"per_layer_inputs", "visual_pos_masks", "deepstack_visual_embeds"})
_FACTS = ("shape", "size", "ndim", "dim", "dtype", "device", "is_floating_point", "requires_grad")


def of_tokens(stack: Any) -> Any:
    with contextlib.suppress(NotImplementedError):
        return stack.get_input_embeddings()


def takes_integers(module: Any) -> bool:
    name = type(module).__name__
    return isinstance(module, torch.nn.Embedding) or _is_rotary(module) or "PositionalEmbedding" in name


def _is_rotary(module: Any) -> bool:
    return "Rotary" in type(module).__name__


def run(call: Call, module: Any, forward: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """An embedding's `forward(args, kwargs)`."""
    if call.tokens is None:
        is_first = call.early is not None and module is of_tokens(call.decoder.module)
        if is_first and args and args[0].shape == (call.early.rows, call.early.length):
            call.embedded = True
            return forward((call.early.shard(args[0], 1), *args[1:]), kwargs)
        return forward(args, kwargs)
    tokens, is_flat = call.tokens, call.plan.is_flat and not call.is_over

    def mine(name: str, x: Tensor) -> Tensor:
        if x.is_floating_point() or not x.ndim or x.shape[-1] not in (tokens.length, tokens.count):
            return x
        if is_flat and x.shape[-1] == tokens.count:  # the model has counted its embeddings
            counts = (x.diff() == 1).all()
            # On the host in a probe, since a failed assertion would end all work on a GPU.
            compat.assert_on_device(counts.cpu() if call.is_probe else counts, "the model's positions are a shard's")
            x = x[..., :1] + torch.arange(tokens.length, device=x.device)
        shard = tokens.shard(x, -1) if is_flat else x
        tokens.note((module.xkern_role.index, name), shard, -1)
        # Some rotary frequencies follow the last position, so that comes along as one more token.
        return torch.cat([shard, x.amax(-1, keepdim=True)], -1) if is_flat and _is_rotary(module) else shard

    def without_last(_name: str, x: Tensor) -> Tensor:
        return x.narrow(-2, 0, tokens.count) if x.shape[-2] == tokens.count + 1 else x

    if not (is_flat or call.is_probe):
        return forward(args, kwargs)
    result = forward(*unwatched(call, lambda: (map_tensors(mine, args), map_values(mine, kwargs))))
    return unwatched(call, map_tensors, without_last, result) if is_flat and _is_rotary(module) else result


def shard_arguments(call: Call, given: dict[str, Any]) -> dict[str, Any]:
    """A flat decoder's."""
    tokens, plan, given = call.tokens, call.plan, dict(given)
    for name in ("inputs_embeds", "per_layer_inputs"):
        if (x := given.get(name)) is not None:
            given[name] = x.shard if isinstance(x, Embedded) and x.whole is None else tokens.shard(whole(x), 1)
    if plan.embeds_first and given.get("input_ids") is not None:
        given["input_ids"], given["inputs_embeds"] = None, of_tokens(call.decoder.module)(given["input_ids"])
    if plan.counts_positions and given.get("position_ids") is None:
        given["position_ids"] = torch.arange(tokens.length, device=tokens.index.device)[None]
    if (places := given.get("visual_pos_masks")) is not None:
        given["visual_pos_masks"], rows = _my_rows(tokens, places)
        given["deepstack_visual_embeds"] = [x[rows] for x in given["deepstack_visual_embeds"]]
    return given


def _my_rows(tokens: Any, places: Tensor) -> tuple[Tensor, Tensor]:
    """Images' features have a row for each true entry of `places` [B, S]. The shard's entries, and their rows."""
    mine = tokens.shard(places, 1)
    return mine, tokens.shard(places.flatten().cumsum(0).view(places.shape) - 1, 1)[mine]


def disguise(_module: Any, _args: Any, result: Tensor) -> Tensor | None:
    """The embedding's last forward hook, so that FSDP's and the others act on the shard."""
    if (call := current()) is None or not call.embedded:
        return None
    call.embedded = False
    return Embedded.of(result, call.early, call.decoder)


def whole(x: Any) -> Any:
    if not isinstance(x, Embedded):
        return x
    if x.whole is None:
        x.decoder.say("the model computes with its embeddings outside the decoder")
        x.whole = x.tokens.gather(x.shard, 1).clone()
    return x.whole


class Embedded(Tensor):
    """What a multimodal model embeds before it calls its decoder: the whole shape, but only this rank's values.

    Images can be placed into it. Any other use gathers it.
    """

    shard: Tensor
    whole: Tensor | None
    tokens: Any
    decoder: Any

    @staticmethod
    def of(shard: Tensor, tokens: Any, decoder: Any) -> "Embedded":
        x = shard.new_full((), torch.nan).expand(len(shard), tokens.length, *shard.shape[2:]).as_subclass(Embedded)
        x.shard, x.whole, x.tokens, x.decoder = shard, None, tokens, decoder
        return x

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, kwargs = args[0] if args else None, kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _FACTS or (name == "expand_as" and not isinstance(x, cls)):
            return Tensor.__torch_function__(func, (), args, kwargs)
        if isinstance(x, cls) and x.whole is None:
            if name in ("to", "clone", "mul") and not any(map(torch.is_tensor, (*args[1:], *kwargs.values()))):
                return cls.of(func(x.shard, *args[1:], **kwargs), x.tokens, x.decoder)
            if name == "masked_scatter" and len(args) == 3 and (places := args[1].expand(x.shape)).stride(2) == 0:
                mine, rows = _my_rows(x.tokens, places[..., 0])
                placed = x.shard.masked_scatter(mine[..., None], whole(args[2]).reshape(-1, x.shape[2])[rows])
                return cls.of(placed, x.tokens, x.decoder)
        return func(*map_tensors(lambda _, x: whole(x), args), **map_values(lambda _, x: whole(x), kwargs))

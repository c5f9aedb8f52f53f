"""The part of a model that holds its stack of layers, which is where the sequence is split."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_api.hooks.same_inputs import check_same, sample_weights
from torch_api.hooks.shards import Split
from torch_api.hooks.transformers import trials, user_hooks
from torch_api.hooks.transformers.attention import note_eager_only
from torch_api.hooks.transformers.enabled import cache, probe
from torch_api.hooks.transformers.enabled.layers import Call, Plan, map_tensors, masks_among
from torch_api.hooks.transformers.enabled.makeup import Makeup
from torch_api.hooks.transformers.enabled.masks import Mask, may_hold, runs
from torch_api.hooks.transformers.enabled.tokens import IN_THE_MASK, Shard, Step, Tokens, take_over_temperature
from torch_api.hooks.wrappers import by_name, parameter_names, wrap
from xkern.attention.spec import Sparse

ATTENTION = "xkern_enabled"
_USUAL = IN_THE_MASK | {"input_ids", "inputs_embeds", "attention_mask"}
_PER_RANK = ("logits_to_keep", "shift_labels", "num_items_in_batch")  # as the head sets them
_CACHES = ("cache", "past_key_values", "layer_past")


def find(model: Any) -> Any:
    """The language model. An encoder of images or sound has a config of its own, and runs whole on every rank."""
    if getattr(model.config, "is_encoder_decoder", False):
        raise trials.refusal(model, "it has an encoder and a decoder, and xkern splits one sequence")
    text = type(model.config.get_text_config())
    found = [
        x for x in model.modules() if isinstance(x, PreTrainedModel) and type(x.config) is text and any(_layers(x))
    ]
    if len(found) != 1:
        raise trials.refusal(
            model, f"it has {len(found)} stacks of transformers' layers for text, and xkern splits one"
        )
    return found[0]


def _layers(module: torch.nn.Module) -> Iterator[Any]:
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer):
            yield child
        elif not isinstance(child, PreTrainedModel):
            yield from _layers(child)


class Decoder:
    split: Split
    sparse: Sparse | None = None
    probed: Makeup  # of the layers that `plans` hold for

    def __init__(self, module: Any) -> None:
        self.module, self.layers, self.forward = module, list(dict.fromkeys(_layers(module))), module.forward
        parts = [x for layer in self.layers for x in layer.modules()]
        if any(kind in str(getattr(x, "rope_type", "")) for x in parts for kind in ("dynamic", "longrope")):
            raise trials.refusal(module, "its layers choose their rotary frequencies by the last position they see")
        self.was_flash = "flash" in str(module.config._attn_implementation)
        self.plans: dict[tuple[Any, ...], Plan] = {}
        self.call: Call | None = None
        note_eager_only(module)
        for x in (module, *parts):
            take_over_temperature(x)
            if hasattr(getattr(x, "config", None), "_attn_implementation"):
                x.config._attn_implementation = {"": ATTENTION}  # a plain name would reach the configs inside it
        wrap(module, "forward", functools.partial(self._call_decoder, parameter_names(module)))
        for index, layer in enumerate(self.layers):
            wrap(layer, "forward", functools.partial(self._call_layer, index, parameter_names(layer)))

    def run(self, call: Call, *args: Any, **kwargs: Any) -> Any:
        before, self.call = self.call, call
        try:
            outputs = self.forward(*args, **kwargs | {"return_dict": True})
        finally:
            self.call = before
        outputs = call.whole_outputs(outputs)
        wanted = kwargs.get("return_dict")
        return outputs if (self.module.config.return_dict if wanted is None else wanted) else outputs.to_tuple()

    def _call_decoder(self, names: tuple[str, ...], _forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.call is not None:  # a probe of the whole model
            return self.run(self.call, *args, **kwargs)
        given, config = by_name(names, args, kwargs), self.module.config
        tensors: dict[str, Tensor] = {}
        for name, x in given.items():
            map_tensors(tensors.setdefault, name, x)
        is_hooked = self.split.size > 1 and bool(user_hooks.of(self.layers))
        if self.split.size > 1:
            inputs = {name: x for name, x in tensors.items() if name not in _PER_RANK}
            others = {
                "the padding": [mask.real for mask in masks_among(given)][:1],
                "caches, or the same share of one": cache.summary(_cache_among(given), self.split),
                "hooks on their layers": torch.tensor(is_hooked, device="cpu"),
            }
            check_same(inputs | others | sample_weights(self.layers), self.split.group)
        if (name := config._attn_implementation) != ATTENTION:
            raise ValueError(f"attn_implementation was set to {name!r} after the model was enabled; leave it as it was")
        if self.module.training and (getattr(config, "layerdrop", 0) or getattr(config, "decoder_layerdrop", 0)):
            raise trials.refusal(self.module, "it drops layers at random; set layerdrop to 0")

        flags = tuple(
            x for x in ("output_router_logits", "output_hidden_states") if given.get(x) or getattr(config, x, 0)
        )
        key = (self.module.training, *flags)
        self._make_plan(key, next(iter(tensors.values())).device)
        plan = self.plans[key]
        # An argument that the probe did not pass, such as an image's features, may be added between the layers.
        # A hook on a layer runs there too.
        if is_hooked or "output_hidden_states" in flags or any(name not in _USUAL for name in tensors):
            plan = Plan(plan.axes, is_chain=False)
        return self.run(Call(plan, self._deal), *args, **kwargs)

    @torch.compiler.assume_constant_result
    def _make_plan(self, key: tuple[Any, ...], device: torch.device) -> None:
        """The compiler runs this as it traces. PyTorch 2.11 can hand it an object only as `self`."""
        if self.plans and Makeup(self.layers).outdates(self.probed, self.module):
            self.plans.clear()
        if key not in self.plans:
            self.plans[key] = probe.make_plan(self, dict.fromkeys(key[1:], True), device)
            self.probed = Makeup(self.layers)  # transformers adds hooks of its own as it runs

    def _call_layer(
        self, index: int, names: tuple[str, ...], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        given = by_name(names, args, kwargs)
        call = self.call or next((mask.call for mask in masks_among(given)), None)
        if call is None:
            raise NotImplementedError("a layer of an enabled model was called on its own; call the model")
        if self.was_flash:
            for mask in masks_among(given):
                _follow_flash_attention(mask, given)
        return call.run(index, forward, given, len(args))

    def _deal(self, given: dict[str, Any], length: int) -> Tokens:
        hidden = next(iter(given.values()))
        if (past := _cache_among(given)) is not None:
            if past.get_seq_length() and hidden.requires_grad:
                raise NotImplementedError("tokens that follow a cache have no gradient; call it under torch.no_grad()")
            slots = cache.extend(past, self.split, length, len(self.layers), hidden.device)
            if slots.length > length:
                return Step(self.split, length, hidden.device, slots, cache.reach(past))
        return Shard(self.split, length, hidden.device, self.sparse)


def _cache_among(given: dict[str, Any]) -> Any:
    return next((given[name] for name in _CACHES if given.get(name) is not None), None)


def _follow_flash_attention(mask: Mask, given: dict[str, Any]) -> None:
    """FlashAttention keeps packed documents apart also when there is a cache, where the other attentions do not."""
    if mask.call is not None or mask.real is not None or mask.documents is not None:
        return
    positions, ends = given.get("position_ids"), given.get("cu_seq_lens_q")
    rows, length = next(iter(given.values())).shape[:2]
    if ends is not None:
        apart = torch.isin(torch.arange(rows * length, device=ends.device), ends).view(rows, length)[:, 1:]
    elif positions is not None and positions.shape == (1, length) and rows == 1:
        apart = positions[:, 1:] == positions.amin()
    else:
        return
    mask.documents = runs(apart) if may_hold(apart) else None

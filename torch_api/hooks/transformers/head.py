"""The model around the decoder. Where it needs only a loss or the last logits, the decoder's result is not gathered."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from torch_api._runtime import compat
from torch_api.hooks.transformers import cache, embeddings, fsdp, loss, parts, probe, user_code
from torch_api.hooks.transformers.attention import BYSTANDERS
from torch_api.hooks.transformers.call import Call, current, refusal, seeded
from torch_api.hooks.transformers.decoder import Decoder
from torch_api.hooks.wrappers import as_given, by_name, parameter_names, wrap_once

_SCALARS = (bool, int, float, str)
_PER_CALL = ("num_items_in_batch", "logits_to_keep", "use_cache", "return_dict", "output_hidden_states")


class Head:
    needs_logits = False  # while a trainer may read them

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self.model, self.decoder, self.names = model, decoder, parameter_names(model)
        self.code: list[Any] = []
        self.rules: dict[Any, Any] = {}
        stock: Any = type(model)

        def set_attribute(model: Any, name: str, value: Any) -> None:
            """TRL and Liger put their loss in by setting `forward`, and xkern has to stay outside that."""
            stock.__setattr__(model, name, value)
            if name == "forward" and not _is_ours(inspect.unwrap(value, stop=_is_ours)):
                wrap_once(model, "forward", Head._call, model.xkern_head)

        known_by = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
        model.__class__ = type(stock.__name__, (stock,), known_by | {"__setattr__": set_attribute})
        wrap_once(model, "forward", Head._call, self)
        self._refresh()

    def _call(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        call = current()
        if loss.STAND_IN in kwargs or (call is not None and call.decoder is self.decoder and call.tokens is None):
            return forward(*args, **kwargs)

        def run(call: Call, given: dict[str, Any]) -> Any:
            return self._run(call, forward, given, len(args))

        return self.decoder.start(self.model, run, by_name(self.names, args, kwargs))

    def _run(self, call: Call, forward: Callable[..., Any], given: dict[str, Any], positional: int) -> Any:
        def run(**changes: Any) -> Any:
            args, kwargs = as_given(given | changes, positional)
            return forward(*args, **kwargs)

        ids, labels, last = given.get("input_ids"), given.get("labels"), given.get("logits_to_keep")
        stream = given.get("inputs_embeds") if ids is None else ids
        if stream is None or stream.ndim < 2 or cache.length_of(cache.among(given)):
            return run()
        self._refresh()
        is_split, is_hooked = call.settings.split.size > 1, self.is_hooked or self.decoder.is_hooked_outside
        if is_split and ids is not None and not (is_hooked or torch.compiler.is_compiling()):
            call.early = self.decoder.deal(len(ids), ids.shape[1], ids.device)
        if self.is_hooked or isinstance(last, Tensor) or (last and labels is not None):
            return run()
        if last and is_split:
            self._find_rule((), None, stream.device)
            call.wanted = last if self.rules[(), None] else 0
        if labels is None or not self._has_plain_labels(given, stream.shape[:2]):
            return run()

        scalars = {name: x for name, x in given.items() if isinstance(x, _SCALARS) and name not in _PER_CALL}
        if scalars.get("output_router_logits", getattr(self.model.config.get_text_config(), "output_router_logits", 0)):
            scalars["output_router_logits"] = True
        key = tuple(scalars.items()), given.get("shift_labels") is not None
        self._find_rule(*key, stream.device)
        rule = self.rules[key]
        if rule is None or (rule.has_logits and (call.settings.keep_logits or self.needs_logits)):
            outputs = run()
            if rule is None:  # only now, since the model may have been refused
                self.decoder.say("its head or its loss is your own, or does not treat each token alone")
            return outputs

        wants_dict = self.model.config.return_dict if given.get("return_dict") is None else given["return_dict"]
        if rule.has_logits and not is_split and loss.chunk_count(self.model, labels.numel()) == 1:
            outputs = run(return_dict=True)
            outputs["logits"] = None
            return outputs if wants_dict else tuple(outputs.values())

        # The model runs as it was called, but its head gets two tokens. That gives all outputs but the head's.
        call.wanted, call.to_backbone = None, {"return_dict": True}
        if scalars.get("output_router_logits"):
            call.to_backbone["output_router_logits"] = True
        head = self.model.get_output_embeddings() if rule.has_logits else None  # a fused loss only reads its weights
        outputs = fsdp.without_weights(head, run)(**loss.for_two_tokens(given, scalars))
        (hidden, routed), call.shards = call.shards, None
        if call.tokens.length != labels.shape[1]:
            raise refusal(self.model, "it has other tokens than labels; pass keep_logits=True")
        chunks = functools.partial(loss.in_chunks, self.model, rule, call.tokens, routed, given, scalars, self.chunks)
        with seeded(hidden.device, call.seed, f"head of rank {call.settings.split.rank}"):
            found = fsdp.in_one_call(head, chunks, forward, hidden)
        outputs = type(outputs)(**{**outputs, **found})
        if rule.has_logits:
            outputs["logits"] = None
        return outputs if wants_dict else tuple(outputs.values())

    def _has_plain_labels(self, given: dict[str, Any], shape: torch.Size) -> bool:
        """One for each token. Any other, or another tensor for the head, means something that only the model knows."""
        labels = [x for x in (given["labels"], given.get("shift_labels")) if x is not None]
        others = [x for name, x in given.items() if isinstance(x, Tensor) and name not in self.for_backbone]
        return all(x.shape == shape for x in labels) and not any(x.shape[:2] == shape for x in others)

    @torch.compiler.assume_constant_result
    def _refresh(self) -> None:
        """Follows changes of the head and its loss. The compiler runs this as it traces."""
        model, stack = self.model, self.decoder.module
        with probe.LOCK:
            around = list(_around(model, stack))
            losses = [getattr(model, "_loss_function", None), getattr(model, "loss_type", None)]
            if losses + parts.code_of(around) != self.code:
                head = model.get_output_embeddings()
                path = [x for x in around[1:] if stack in x.modules() and head not in x.modules()]
                self.for_backbone = {*BYSTANDERS, *(name for x in path for name in parameter_names(x))}
                related = [x for x in fsdp.units(model) if head and (head in x.modules() or x in head.modules())]
                self.chunks = 1 if set(related) - {model, head} else None  # as many on all of FSDP's ranks
                for module in path:
                    wrap_once(module, "forward", _call_backbone, module)
                    if module in fsdp.units(module):  # its hooks are to see the real call and result
                        wrap_once(module, compat.CALL_WITH_HOOKS, _call_backbone, module)
                # A short row cannot show what such code does with a long one, so it is never run in chunks.
                own = any(user_code.is_users_module(x) for x in around if x is not stack)
                self.has_user_code = own or user_code.is_users(losses[0])
                self.rules, self.code = {}, losses + parts.code_of(around)
            hooked = [x for x in around[1:] if user_code.adopt_hooks(x)]
            self.is_hooked = bool(hooked)
            if hooked:
                self.decoder.say(f"{type(hooked[0]).__name__} has a hook")
            if (embedding := embeddings.of_tokens(stack)) is not None:
                hooks = compat.forward_hooks(embedding)[1]
                key = next((key for key, hook in hooks.items() if hook is embeddings.disguise), None)
                hooks.move_to_end(embedding.register_forward_hook(embeddings.disguise).id if key is None else key)

    @torch.compiler.assume_constant_result
    def _find_rule(self, scalars: tuple[Any, ...], is_shifted: bool | None, device: torch.device) -> None:
        """Without labels, the rule is whether the last tokens' logits need no other token."""
        with probe.LOCK:
            if self.has_user_code:
                self.rules[scalars, is_shifted] = None
            elif (scalars, is_shifted) not in self.rules:
                rule = loss.find_rule(self.model, self.decoder, dict(scalars), is_shifted, device)
                self.rules[scalars, is_shifted] = rule


def _is_ours(forward: Any) -> bool:
    return getattr(forward, "func", None) is Head._call


def _around(module: Any, stack: Any) -> Any:
    """The modules that lead to the decoder or use its result, without other models, such as an encoder of images."""
    yield module
    for child in module.children() if module is not stack else ():
        if not isinstance(child, PreTrainedModel) or stack in child.modules():
            yield from _around(child, stack)


def _call_backbone(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For each module between the model and its decoder. The outermost one that is called acts."""
    if (stand_in := kwargs.get(loss.STAND_IN)) is not None and stand_in.replaces in (None, module):
        return stand_in.use()
    if (call := current()) is None or not call.to_backbone:
        return forward(*args, **kwargs)
    changes, call.to_backbone = call.to_backbone, {}
    outputs = forward(*args, **kwargs | changes)
    first = next(iter(outputs.keys()))
    call.shards = outputs[first], outputs.get("router_logits")
    others = {name: x for name, x in outputs.items() if name != "router_logits"}
    return type(outputs)(**others | {first: outputs[first][:, :1].repeat(1, 2, 1)})

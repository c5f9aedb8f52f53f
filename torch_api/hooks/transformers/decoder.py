"""The part of a model that holds its stack of layers, which is where the sequence is split."""

import collections
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api._runtime.agreement import DisagreementError
from torch_api._runtime.communicator import identify
from torch_api.hooks.same_inputs import check_same, sample_weights, settle
from torch_api.hooks.shards import MeanGradient, Split
from torch_api.hooks.transformers import (
    attention,
    cache,
    embeddings,
    fsdp,
    layers,
    masks,
    mixers,
    parts,
    probe,
    user_code,
)
from torch_api.hooks.transformers.call import KEYWORD, Call, Plan, Settings, current, next_seed, refusal, seeded, within
from torch_api.hooks.transformers.tokens import Shard, Step, Tokens
from torch_api.hooks.transformers.watch import Watch, distinct_prime, watched
from torch_api.hooks.wrappers import by_name, map_values, parameter_names, tensors_among, wrap
from xkern.launch.plan import cdiv

_USUAL = attention.BYSTANDERS | {"input_ids", "inputs_embeds", "attention_mask"}
_FLAGS = ("output_router_logits", "output_hidden_states")
_log = logging.getLogger("xkern")
_groups_in_use: dict[str | None, Any] = collections.defaultdict(threading.RLock)


@contextlib.contextmanager
def one_thread(split: Split) -> Iterator[None]:
    """The transfers of two threads would meet in another order on each rank."""
    if split.size == 1 or torch.compiler.is_compiling():
        yield
        return
    if not (lock := _groups_in_use[identify(split.group)[0]]).acquire(blocking=False):
        raise NotImplementedError("another thread is running a model on these ranks; call it from one thread at a time")
    try:
        yield
    finally:
        lock.release()


class Decoder:
    settings: Settings
    is_generating = False

    def __init__(self, module: Any) -> None:
        self.module, self.names, self.forward = module, parameter_names(module), module.forward
        self.was_flash = "flash" in str(module.config._attn_implementation)
        self.said: set[str] = set()
        wrap(module, "forward", self._call)

    def configure(self, settings: Settings) -> None:
        self.settings, self.code = settings, list[Any]()
        self.refresh()

    @torch.compiler.assume_constant_result
    def say(self, reason: str) -> None:
        if reason not in self.said and self.settings.split.size > 1:
            self.said.add(reason)
            _log.warning("%s: every rank holds all tokens there, since %s", type(self.module).__name__, reason)

    @torch.compiler.assume_constant_result
    def refresh(self) -> None:
        """Follows changes of the modules and their hooks. The compiler runs this as it traces."""
        with probe.LOCK:
            modules = list(self.module.modules())
            if parts.code_of(modules) != self.code:
                self.layers, self.plans = parts.layers_of(self.module), dict[tuple[Any, ...], Plan]()
                parts.assign_roles(self)
                attention.take_over(self.module, [x for x in modules if x.xkern_role.in_layer or x is self.module])
                layers.take_over(self.layers)
                self.has_mixers = mixers.take_over([x for x in modules if x.xkern_role.in_layer])
                self.sizes = {size for x in self.module.parameters() for size in x.shape}
                self.has_user_code = any(x.xkern_role.is_users for x in modules)
                self.tiled, self.code = [x for x in modules if x.xkern_role.is_tiled], parts.code_of(modules)
            layers.follow_checkpoints(self.layers)
            counts = {x: user_code.adopt_hooks(x) for x in modules if any(compat.forward_hooks(x))}
            self.hooked, self.hooks = [x for x, count in counts.items() if count], sum(counts.values())
            self.is_hooked_outside = any(not x.xkern_role.in_layer for x in self.hooked)
            self.is_training = any(x.training for x in modules)
            if self.settings.split.size > 1:
                user_code.refuse_other_hooks(modules[1:])
            if self.hooked:
                self.say(f"{type(self.hooked[0]).__name__} has a hook")

    def start(self, model: Any, run: Callable[..., Any], given: dict[str, Any]) -> Any:
        """`run(call, given)`, for the outermost enabled module that was called."""
        split, past = self.settings.split, cache.among(given)
        with one_thread(split):
            if is_first := not cache.length_of(past):  # later tokens are not split, so any code is right for them
                self.refresh()
            call = Call(self)
            if split.size > 1:
                tensors = {name: embeddings.whole(x) for name, x in tensors_among(given).items()}
                others = {
                    "the padding": [mask.real for mask in masks.masks_among(given)][:1],
                    "caches, or the same share of one": cache.summary(past, split),
                    "hooks on their layers": torch.tensor(self.hooks, device="cpu"),
                }
                others |= sample_weights(model) if is_first else {}
                # A step does not wait for the verdict. `generate` does as it ends, and any other caller gets NaN.
                inputs_agree = check_same(tensors | others, split.group, waits=is_first or cache.is_copy(past))
                call.inputs_agree = None if is_first or self.is_generating else inputs_agree
                given = map_values(self._with_mean_gradient, given)
            try:
                return within(call, run, call, given)
            except DisagreementError:
                settle(identify(split.group)[0])  # which may know the cause
                raise

    def _with_mean_gradient(self, _name: str, x: Tensor) -> Tensor:
        return MeanGradient.apply(x, *identify(self.settings.split.group)) if x.requires_grad else x

    def deal(self, rows: int, length: int, device: torch.device) -> Shard:
        """No shard has the length of the whole, so that the two can be told apart."""
        split = self.settings.split
        count, least = split.shard_length(length), split.shard_length(1)
        is_distinct = split.size > 1 and bool(self.has_user_code or self.hooked) and not torch.compiler.is_compiling()
        if is_distinct:
            count = least * distinct_prime(cdiv(count, least), self.sizes | {rows, length})
        elif split.size > 1 and count == length:
            count += least
        tokens = Shard(split, rows, length, count, device)
        tokens.is_distinct = is_distinct
        return tokens

    def _call(self, _forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        given, call = by_name(self.names, args, kwargs), current()
        if call is None or call.decoder is not self or call.tokens is not None:
            return self.start(self.module, self._prepare, given)
        return self._prepare(call, given)

    def _prepare(self, call: Call, given: dict[str, Any]) -> Any:
        config, split, tensors = self.module.config, self.settings.split, tensors_among(given)
        if (name := config._attn_implementation) != attention.NAME:
            raise ValueError(f"attn_implementation was set to {name!r} after the model was enabled; leave it as it was")
        if self.module.training and (getattr(config, "layerdrop", 0) or getattr(config, "decoder_layerdrop", 0)):
            raise refusal(self.module, "it drops layers at random; set layerdrop to 0")
        if (stream := tensors.get("inputs_embeds", tensors.get("input_ids"))) is None or stream.ndim < 2:
            raise ValueError("the model needs input_ids of shape [B, S], or inputs_embeds")
        (rows, length), past = stream.shape[:2], cache.length_of(cache.among(given))
        masks.check_padding(given.get("attention_mask"), rows, past + length)
        given.pop("logits_to_keep", None)  # with it, some decoders drop tokens between their layers
        if call.is_probe:
            return self.run(call, probe.Trial(stream.device), Plan({}), given)
        if past:
            return self.run(call, Step(split, rows, length, past, stream.device), Plan({}), given)

        flags = tuple(name for name in _FLAGS if given.get(name) or getattr(config, name, False))
        has_types = "token_type_ids" in tensors and "token_type_ids" in self.names
        key = (self.is_training, "inputs_embeds" in tensors, self.is_hooked_outside, flags)
        self._make_plan(key, stream.device)
        plan = self.plans[key]
        known = _USUAL | embeddings.SHARDED if plan.is_flat else _USUAL
        unknown = [name for name in tensors if name.partition("[")[0] not in known]
        if unknown or (has_types and plan.is_flat and (plan.embeds_first or key[1])):
            self.say(f"the decoder gets {unknown[0] if unknown else 'token_type_ids'}")
            plan = Plan(plan.axes, tuple(plan.axes), is_random=plan.is_random)
        tokens = self.deal(rows, length, stream.device)
        if tokens.is_distinct and self.has_user_code:
            call.watch = Watch(tokens.count, functools.partial(_refuse_change, call))
        if split.size > 1 and (plan.is_random if torch.compiler.is_compiling() else self.is_training):
            call.seed = next_seed(stream.device)
        if self.settings.keep_attention and split.size == 1 and torch.compiler.is_compiling():
            raise NotImplementedError("on one rank the compiler decides what to recompute; drop keep_attention")
        with seeded(stream.device, call.seed, f"rank {split.rank}"):
            return self.run(call, tokens, plan, given)

    @torch.compiler.assume_constant_result
    def _make_plan(self, key: tuple[Any, ...], device: torch.device) -> None:
        """The compiler runs this as it traces. PyTorch 2.11 can hand it an object only as `self`."""
        with probe.LOCK:
            # Compiled code is not watched, but it is traced again whenever it would take another branch.
            if key not in self.plans or (self.has_user_code and current() is None):
                _, is_embedded, is_hooked, flags = key
                may_be_flat = self.settings.split.size > 1 and not is_hooked
                self.plans[key] = probe.make_plan(self, dict.fromkeys(flags, True), is_embedded, may_be_flat, device)
            self.untiled = [x for x in self.tiled if self._holds_all(x)]

    def _holds_all(self, mlp: Any) -> bool:
        """Whether it has code inside that needs all tokens."""
        if any(x is not mlp for x in fsdp.units(mlp)):
            raise NotImplementedError("mlp_tile is given, but FSDP shards a part of an MLP; shard whole layers")
        return any(x.xkern_role.needs_all or (x in self.hooked and x is not mlp) for x in mlp.modules())

    def run(self, call: Call, tokens: Tokens, plan: Plan, given: dict[str, Any]) -> Any:
        call.tokens, call.plan, call.records_gradients = tokens, plan, torch.is_grad_enabled()
        call.is_plain = not (tokens.is_split or call.is_probe or call.watch or self.settings.keep_attention)
        wants_dict = self.module.config.return_dict if given.get("return_dict") is None else given["return_dict"]
        if self.has_mixers:
            documents = (
                None
                if tokens.past
                else mixers.documents_of(self.module, given, tokens.rows, tokens.length, self.was_flash)
            )
            given = given | {KEYWORD: mixers.Mixing(call, documents)}
        if plan.is_flat:
            given = embeddings.shard_arguments(call, given)
        given = map_values(lambda _, x: embeddings.whole(x), given) | {"return_dict": True}
        try:
            outputs = watched(call, self.module if self.module.xkern_role.is_users else None, self.forward, **given)
        finally:
            call.watch, call.is_over = None, True
        first = next(iter(outputs.keys()))
        for name, x in list(outputs.items()):
            if name == first:
                outputs[name] = tokens.mine(name, x) if call.wanted is None else tokens.last(x, call.wanted)
                if call.inputs_agree is not None:
                    outputs[name] = outputs[name].where(call.inputs_agree.to(x.device), torch.nan)
            else:
                to_shards = name == "router_logits" and call.wanted is None
                outputs[name] = map_values(tokens.mine if to_shards else tokens.whole, {name: x})[name]
        return outputs if wants_dict else outputs.to_tuple()


def _refuse_change(call: Call, module: Any, deed: str) -> None:
    user_code.refuse(call, module, f"now {deed}, which it did not at first; call enable again, on every rank")

"""Follows a model's `_cp_plan`, which says where its tensors are split and where they are joined again."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from torch_api.hooks.diffusers import refusals
from torch_api.hooks.diffusers.streams import Streams
from torch_api.hooks.same_inputs import check_same, sample_weights
from torch_api.hooks.shards import Split
from torch_api.hooks.wrappers import as_given, by_name, parameter_names

Axes = dict[int, int]  # a tensor's number of axes -> its axis of tokens
Rules = dict[str | int, Axes]  # by an argument's name, or a result's place

# What the plans leave out, though it too comes for each token.
_ROTARY: Rules = {0: {3: 1, 4: 2}, 1: {3: 1, 4: 2}}
_ADDITIONS: dict[str, Rules] = {
    "": {
        "timestep": {2: 1},
        "video_keyframes_mask": {3: 1},
        **{name: {2: 0, 3: 1} for name in ("img_ids", "txt_ids")},
        **{name: {3: 1} for name in ("controlnet_block_samples", "controlnet_single_block_samples")},
    },
    "cross_attn_rope": _ROTARY,
}


def enable(model: Any, split: Split) -> None:
    if not getattr(model, "_cp_plan", None):
        raise NotImplementedError(f"{type(model).__name__} has no _cp_plan, so xkern cannot tell where to split it")
    refusals.check_arguments(model.config)
    if not hasattr(model, "xkern_plan"):
        _take_over_native_attention()
        model.xkern_plan = _Plan(model, split)
    model.xkern_plan.streams.split = split


class _Plan:
    def __init__(self, model: Any, split: Split) -> None:
        self.model, self.streams = model, Streams(split)
        self.splits_text = "encoder_hidden_states" in str(model._cp_plan)
        self._connect()
        model.register_forward_pre_hook(functools.partial(self._start, parameter_names(model)), with_kwargs=True)
        model.register_forward_hook(self.streams.finish, always_call=True)
        for path, entry in ({path: {} for path in _ADDITIONS} | model._cp_plan).items():
            for module in _modules(model, path):
                if not isinstance(entry, dict):
                    module.register_forward_hook(functools.partial(self._gather, entry))
                    continue
                rules = _rules(path, entry)
                hook = functools.partial(self._split_arguments, rules, parameter_names(module))
                module.register_forward_pre_hook(hook, with_kwargs=True)
                module.register_forward_hook(functools.partial(self._split_results, rules))

    @torch.compiler.assume_constant_result
    def _connect(self) -> None:
        """At each call, since fusing weights or loading an adapter brings new processors, and a cache may come late."""
        processors = []
        for module in self.model.modules():
            if self.streams.split.size > 1:
                refusals.check_hooks(module)
            processor = refusals.processor_of(module)
            if processor is not None and (self.splits_text or not getattr(module, "is_cross_attention", False)):
                refusals.check_processor(processor)
                processors.append(processor)
        for processor in processors:
            processor._parallel_config = self.streams

    def _start(self, names: tuple[str, ...], _model: Any, args: Any, kwargs: Any) -> None:
        given = by_name(names, args, kwargs)
        if self.streams.split.size > 1:
            check_same(given | sample_weights(self.model), self.streams.split.group)
        refusals.check_arguments(given)
        self._connect()
        self.streams.start()

    def _split_arguments(self, rules: Rules, names: tuple[str, ...], _module: Any, args: Any, kwargs: Any) -> Any:
        given = by_name(names, args, kwargs)
        return as_given({name: self._shard(name, x, rules.get(name, {})) for name, x in given.items()}, len(args))

    def _split_results(self, rules: Rules, _module: Any, _args: Any, results: Any) -> Any:
        if not any(isinstance(place, int) for place in rules):
            return None
        if isinstance(results, Tensor):
            return self._shard("", results, rules[0])
        return tuple(self._shard("", x, rules.get(place, {})) for place, x in enumerate(results))

    def _shard(self, name: str, x: Any, axes: Axes) -> Any:
        if axes and isinstance(x, list | tuple):
            return [self._shard(name, item, axes) for item in x]
        if not isinstance(x, Tensor) or x.ndim not in axes or (name == "timestep" and x.shape[1] == 1):
            return x
        return self.streams.shard(name, x, axes[x.ndim])

    def _gather(self, entry: Any, _module: Any, _args: Any, results: Any) -> Any:
        if isinstance(results, Tensor):
            return self.streams.gather(results, entry.gather_dim)
        return tuple(
            x if e is None else self.streams.gather(x, e.gather_dim) for x, e in zip(results, entry, strict=True)
        )


def _rules(path: str, entry: dict[Any, Any]) -> Rules:
    rules = {name: dict(axes) for name, axes in _ADDITIONS.get(path, {}).items()}
    for name, split in entry.items():
        # A rotary table of [B, S, D] has a form with heads too.
        rules.setdefault(name, dict(_ROTARY[name]) if split.split_output and split.expected_dims == 3 else {})
        rules[name] |= dict.fromkeys([split.expected_dims] if split.expected_dims else range(1, 9), split.split_dim)
    return rules


def _modules(module: Any, path: str) -> Iterator[Any]:
    """A plan may name more blocks than a model has."""
    if not path:
        yield module
        return
    name, _, rest = path.partition(".")
    for child in module if name == "*" else [getattr(module, name, None)]:
        if child is not None:
            yield from _modules(child, rest)


@functools.cache
def _take_over_native_attention() -> None:
    """Only for the calls that carry one of our plans."""
    backends = _AttentionBackendRegistry._backends
    backends[AttentionBackendName.NATIVE] = functools.partial(_attention, backends[AttentionBackendName.NATIVE])


def _attention(native: Callable[..., Tensor], _parallel_config: Any = None, **given: Any) -> Tensor:
    if not isinstance(_parallel_config, Streams):
        return native(_parallel_config=_parallel_config, **given)
    if given["is_causal"] or given.get("return_lse"):
        raise NotImplementedError("the model asks for causal attention or the LSE; its shards have no order")
    q, k, v, mask, dropout, scale = (given[x] for x in ("query", "key", "value", "attn_mask", "dropout_p", "scale"))
    if mask is not None and mask.shape == k.shape[:2]:  # as diffusers reads it
        mask = mask[:, None, None]
    return _parallel_config.attend(functools.partial(native, **given), q, k, v, mask, dropout, scale)

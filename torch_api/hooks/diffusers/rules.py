"""Reads a plan: which modules it names, and what happens to their arguments and results."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput
from torch import Tensor

from torch_api._runtime import compat
from torch_api.hooks.diffusers.streams import Streams, padded
from torch_api.hooks.diffusers.table import Joined, Patches, Prefix
from torch_api.hooks.wrappers import parameter_names
from xkern import validate

Axes = dict[int, int]  # a tensor's number of axes -> its axis of tokens
Rules = dict[str | int, Any]  # by an argument's name, or a result's place: `Axes`, a gather, or one of table.py

# What the plans leave out, though it too comes for each token.
_ROTARY: Rules = {0: {3: 1, 4: 2}, 1: {3: 1, 4: 2}}
ADDITIONS: dict[str, Rules] = {
    "": {
        "timestep": {2: 1},
        "video_keyframes_mask": {3: 1},
        "video_self_attention_mask": {3: 2},
        **{name: {2: 0, 3: 1} for name in ("img_ids", "txt_ids")},
        **{name: {3: 1} for name in ("controlnet_block_samples", "controlnet_single_block_samples")},
    },
    "cross_attn_rope": _ROTARY,
}


def check_form(model: Any, plan: Any) -> None:
    if not isinstance(plan, dict):
        raise validate.wrong_type("plan", plan, "a dict, as diffusers' _cp_plan is")
    for path, entry in plan.items():
        if not (modules := list(modules_at(model, path))):
            raise validate.invalid("a key of plan", path, f"the name of a module of {type(model).__name__}")
        for name, rule in entry.items() if isinstance(entry, dict) else enumerate(compat.tree_leaves(entry)):
            if not isinstance(rule, ContextParallelInput | ContextParallelOutput | None):
                raise validate.wrong_type(f"plan[{path!r}][{name!r}]", rule, "a ContextParallelInput or Output")
            if isinstance(name, str):
                validate.one_of(f"an argument in plan[{path!r}]", name, arguments_of(modules[0]))


def arguments_of(module: Any) -> tuple[str, ...]:
    """Their names. A wrapper, as of an adapter, a checkpoint or the compiler, takes those of the module inside it."""
    names, inner = parameter_names(module), next(module.children(), None)
    is_wrapper = len(names) < 2 and inspect.getfullargspec(type(module).forward).varargs is not None
    return arguments_of(inner) if is_wrapper and inner is not None else names


def rules_for(path: str, entry: dict[Any, Any]) -> Rules:
    rules: Rules = {name: dict(axes) for name, axes in ADDITIONS.get(path, {}).items()}
    for name, split in entry.items():
        if not isinstance(split, ContextParallelInput):
            rules[name] = split
            continue
        # A rotary table of [B, S, D] has a form with heads too.
        rules.setdefault(name, dict(_ROTARY.get(name, {})) if split.split_output and split.expected_dims == 3 else {})
        rules[name] |= dict.fromkeys([split.expected_dims] if split.expected_dims else range(1, 9), split.split_dim)
    return rules


def modules_at(module: Any, path: str) -> Iterator[Any]:
    """A plan may name more blocks than a model has."""
    if not path:
        yield module
        return
    name, _, rest = path.partition(".")
    for child in module if name == "*" else [getattr(module, name, None)]:
        if child is not None:
            yield from modules_at(child, rest)


def apply(streams: Streams, config: Any, rule: Any, name: str, x: Any) -> Any:
    """A result has no `name`, unless it is a stream."""
    if x is None or not rule:
        return x
    if isinstance(rule, ContextParallelOutput):
        return streams.gather(x, rule.gather_dim)
    if isinstance(rule, Patches):
        length = streams.lengths.get("hidden_states", 0)
        return _own_patches(streams, config[rule.size], x) if name else x[..., : streams.count_among(length, length)]
    if isinstance(rule, Prefix):
        return streams.count_among(x, streams.lengths[rule.stream])
    if isinstance(rule, Joined):
        return torch.cat([streams.cut(y, -1) for y in x.split([streams.lengths[n] for n in rule.streams], -1)], -1)
    if isinstance(x, list | tuple):
        return [apply(streams, config, rule, name, item) for item in x]
    if not isinstance(x, Tensor) or x.ndim not in rule or (name == "timestep" and x.shape[1] == 1):
        return x
    return streams.shard(name if name.endswith("hidden_states") else None, x, rule[x.ndim])


def _own_patches(streams: Streams, size: tuple[int, ...], x: Tensor) -> Tensor:
    """Of [B, C, frames, height, width], side by side. A convolution needs at least one, even if the rank has none."""
    for axis, extent in enumerate(size, 2):
        x = x.unfold(axis, extent, extent)
    mine = streams.shard("hidden_states", x.flatten(2, 4), 2)
    return padded(mine, 2, max(mine.shape[2], 1)).movedim(2, 4).flatten(4)

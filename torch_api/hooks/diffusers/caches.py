"""diffusers' own hooks on a split model: its caches, and what moves its weights."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_api.hooks.shards import total

_WEIGHTS = ("group_offloading", "layerwise_casting")
# These go by the step, or by the model's whole input, so all ranks decide alike.
_ALIKE = (
    *("layer_skip", "text_kv_cache", "faster_cache", "mag_cache"),
    *("pyramid_attention_broadcast", "taylorseer_cache", "sea_cache"),
)


def hooks_of(module: Any) -> list[Any]:
    return list(getattr(getattr(module, "_diffusers_hook", None), "hooks", {}).values())


def _kind(hook: Any) -> str:
    return type(hook).__module__.removeprefix("diffusers.hooks.")


def connect(module: Any, streams: Any) -> None:
    """Raises for a hook that would treat a shard as the whole."""
    for hook in hooks_of(module):
        config = getattr(hook, "config", None)
        looks = getattr(config, "calibrate", False) or getattr(config, "raw_vision_callback", None)
        if _kind(hook) == "first_block_cache" and type(hook).__name__ == "FBCBlockHook":
            continue
        if hasattr(hook, "_should_compute_remaining_blocks") and _kind(hook) == "first_block_cache":
            hook._should_compute_remaining_blocks = functools.partial(_has_changed, hook, streams)
        elif looks or getattr(hook, "skip_attention_scores", False) or _kind(hook) not in _WEIGHTS + _ALIKE:
            name = type(hook).__name__
            raise NotImplementedError(f"{name} may judge the hidden states, of which a rank has one shard")


@torch.compiler.disable
def _has_changed(hook: Any, streams: Any, residual: Tensor) -> bool:
    """`FirstBlockCache`'s test, with its means over all ranks' tokens."""
    if (last := hook.state_manager.get_state().head_block_residual) is None:
        return True
    mine = [x.detach().abs().sum(dtype=torch.float32) for x in (residual - last, last)]
    sums = total(torch.stack([*mine, mine[0].new_tensor(last.numel())]), streams.split.group)
    change, size = (sums[:2] / sums[2]).to(last.dtype)
    return (change / size).item() > hook.threshold


@contextlib.contextmanager
def bypassed(model: Any) -> Iterator[None]:
    """So that no cache counts a trial as a step, or keeps its values."""
    links = [hook.fn_ref for module in model.modules() for hook in hooks_of(module) if _kind(hook) not in _WEIGHTS]
    saved = [dict(vars(link)) for link in links]
    try:
        for link in links:
            link.pre_forward, link.post_forward = lambda _, *args, **kwargs: (args, kwargs), lambda _, out: out
            link.forward = link.original_forward or link.forward
        yield
    finally:
        for link, attributes in zip(links, saved, strict=True):
            vars(link).update(attributes)

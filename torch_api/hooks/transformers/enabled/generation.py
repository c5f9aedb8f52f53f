"""Keeps the ranks in step while a model generates."""

from collections.abc import Callable
from typing import Any

import torch

from torch_api.hooks.shards import stack
from torch_api.hooks.transformers.enabled.head import Head


def generate(head: Head, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """All ranks sample from the random state of the group's first. The others get their own back."""
    split, device = head.split, head.model.device
    if split.size == 1:
        return stock(*args, **kwargs)
    configs = (*args, kwargs.get("generation_config"), head.model.generation_config)
    if kwargs.get("max_time") is not None or any(getattr(x, "max_time", None) is not None for x in configs):
        raise NotImplementedError("max_time would stop the ranks at different steps; use max_new_tokens")
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    own = generator.get_state()
    generator.set_state(stack(own.to(device), split.group)[0].cpu().clone())
    try:
        return stock(*args, **kwargs)
    finally:
        if split.rank:
            generator.set_state(own)

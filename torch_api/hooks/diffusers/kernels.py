"""Inside an attention module, PyTorch's attention becomes another function. `enable_kernels` is no more than that."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_api.dropins.sdpa import scaled_dot_product_attention
from torch_api.hooks.diffusers import caches, refusals
from torch_api.hooks.wrappers import names_in_code, wrap_once

_WAYS_TO_SDPA = {"scaled_dot_product_attention", "dispatch_attention_fn"}


def attention_modules(model: Any) -> list[Any]:
    """Those that `enable` takes. It raises for a model that would not use xkern."""
    found = [x for x in model.modules() if _WAYS_TO_SDPA & names_in_code(refusals.processor_of(x))]
    if not found:
        raise NotImplementedError(f"{type(model).__name__} has no attention processor that calls PyTorch's attention")
    for module in found:
        if hasattr(processor := refusals.processor_of(module), "_attention_backend"):
            refusals.check_backend(processor)
    return found


def enable(modules: list[Any]) -> None:
    for module in modules:
        redirect(module, getattr(module, "xkern_sdpa", scaled_dot_product_attention))  # a split one stays split


def redirect(module: Any, sdpa: Callable[..., Any]) -> None:
    module.xkern_sdpa = sdpa
    wrap_once(module, "forward", _call, module)


def _call(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(getattr(hook, "skip_attention_scores", False) for hook in caches.hooks_of(module)):
        return forward(*args, **kwargs)  # that hook replaces the same function, with no attention at all
    with _Redirect(module.xkern_sdpa):
        return forward(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __init__(self, sdpa: Callable[..., Any]) -> None:
        super().__init__()
        self.sdpa = sdpa

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = self.sdpa
        elif func is torch.Tensor.unflatten:
            func = torch.unflatten  # torch.compile cannot follow the method from inside a mode
        return func(*args, **kwargs or {})

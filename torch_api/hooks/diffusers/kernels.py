"""`enable_kernels` for diffusers: inside an attention module, PyTorch's attention becomes xkern's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_api.dropins.sdpa import scaled_dot_product_attention
from torch_api.hooks.diffusers import refusals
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
        wrap_once(module, "forward", _call, module)


def _call(module: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if any(getattr(hook, "skip_attention_scores", False) for hook in refusals.hooks_of(module)):
        return forward(*args, **kwargs)  # that hook replaces the same function, with no attention at all
    with _Redirect():
        return forward(*args, **kwargs)


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = scaled_dot_product_attention
        elif func is torch.Tensor.unflatten:
            func = torch.unflatten  # torch.compile cannot follow the method from inside a mode
        return func(*args, **kwargs or {})

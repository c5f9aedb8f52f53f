"""Code that no library ships: a module or a hook of the user's own. Where it needs all tokens, it gets them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api._runtime.communicator import tell_others
from torch_api.hooks.transformers.call import Call, current, refusal, seeded
from torch_api.hooks.transformers.watch import unwatched
from torch_api.hooks.wrappers import map_tensors, map_values

_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "trl", "liger_kernel", "bitsandbytes", "torch_api"}
_LIBRARIES |= {"builtins", "abc", "typing", "contextlib", "kernels"}


def is_users_name(module_name: str) -> bool:
    return module_name.partition(".")[0] not in _LIBRARIES


def _home(code: Any) -> str:
    """The module that defines it, whatever `functools.wraps` says."""
    while isinstance(code, functools.partial):
        code = code.func
    return getattr(code, "__globals__", {}).get("__name__") or type(code).__module__


def is_users(code: Any) -> bool:
    """Whether a function is, or any that it wraps."""
    return code is not None and (is_users_name(_home(code)) or is_users(getattr(code, "__wrapped__", None)))


def is_users_module(module: Any) -> bool:
    """Beside plain LoRA, peft has adapters that go by a token's index, such as aLoRA."""
    homes = [x.__module__ for x in type(module).__mro__]
    if homes[0].startswith("peft.") and not homes[0].startswith(("peft.tuners.lora", "peft.utils")):
        return True
    codes = module.forward, type(module).forward
    return any(map(is_users_name, homes)) or any(map(is_users, codes)) or bool(getattr(module, "lora_variant", None))


def refuse(call: Call, module: Any, deed: str) -> None:
    """A real call may take a branch on one rank only, so the others are told."""
    error = refusal(call.decoder.module, f"{type(module).__name__} {deed}")
    tell_others(call.settings.split.group, error)
    raise error


def refuse_recomputation() -> None:
    if not torch.compiler.is_compiling() and compat.in_backward():
        raise NotImplementedError(
            "code of yours that needs all tokens is in a checkpoint of PyTorch's; use gradient_checkpointing_enable"
        )


def on_all_tokens(call: Call, module: Any, function: Callable[..., Any], data: tuple[Any, ...], decides: Any) -> Any:
    """`function(*data)` with the shards gathered. Edits in place carry over. The result is a shard if `decides` was."""
    tokens, shards, wholes = call.tokens, list[Tensor](), list[Tensor]()

    def gathered(name: str, x: Tensor) -> Tensor:
        if tokens.axis_of(x, tokens.count) is not None and not any(x is shard for shard in shards):
            shards.append(x)
            wholes.append(tokens.whole(name, x).clone())
        return _counterpart(x, shards, wholes)

    def mine(name: str, x: Tensor) -> Tensor:
        return tokens.mine(name, _counterpart(x, wholes, shards))

    given = _map_all(gathered, data)
    tensors = [x for x in compat.tree_leaves(given) if isinstance(x, Tensor)]
    if tensors and all(tokens.axis_of(x, tokens.length) is None for x in tensors):
        refuse(call, module, "has code of yours that needs all tokens, but gets only some, as an expert does")
    versions = [_version(x) for x in wholes]
    with seeded(tokens.index.device, call.seed, f"all ranks, {module.xkern_role.index}"):
        result = function(*given)
    for shard, whole, version in zip(shards, wholes, versions, strict=True):
        if version is None or version != _version(whole):
            shard.copy_(tokens.mine("", whole))
    was_shard = any(x is shard for x in compat.tree_leaves(decides) for shard in shards)
    return _map_all(mine, (result,))[0] if was_shard else result


def _counterpart(x: Tensor, known: list[Tensor], others: list[Tensor]) -> Tensor:
    return next((other for one, other in zip(known, others, strict=True) if one is x), x)


def _map_all(function: Callable[[str, Tensor], Tensor], x: Any) -> Any:
    if type(x) is tuple:
        return tuple(_map_all(function, item) for item in x)
    return map_values(function, x) if type(x) is dict else map_tensors(function, x)


def _version(x: Tensor) -> int | None:
    return None if torch.compiler.is_compiling() or x.is_inference() else compat.version(x)


class Hook:
    """Stands in a module's dict of hooks for one of the user's, which then sees what it would without xkern."""

    def __init__(self, hook: Any, is_before: bool) -> None:
        self.hook, self.is_before = hook, is_before
        self.needs_all = not _home(hook).startswith("peft.")  # those only add the real call's adapters

    def __call__(self, module: Any, *data: Any) -> Any:
        call, role = current(), getattr(module, "xkern_role", None)
        if call is not None and call.is_probe:
            return None
        if not (self.needs_all and role and role.in_layer and role.decoder.settings.split.size > 1):
            return self.hook(module, *data)
        if call is None:
            refuse_recomputation()
        if call is None or not call.is_split:
            return self.hook(module, *data)
        hook = functools.partial(self.hook, module)
        return unwatched(call, on_all_tokens, call, module, hook, data, data if self.is_before else data[-1])


def adopt_hooks(module: Any) -> int:
    """Returns how many of its hooks need all tokens. NEFTune's noise goes by their number."""
    count = 0
    for hooks, is_before in zip(compat.forward_hooks(module), (True, False), strict=True):
        for key, hook in list(hooks.items()):
            name = getattr(getattr(hook, "func", hook), "__name__", "")
            if is_users(hook) or "neftune" in name or name.endswith("_pre_forward_hook"):
                hooks[key] = hook = Hook(hook, is_before)
            count += isinstance(hook, Hook) and hook.needs_all
    return count


def refuse_other_hooks(modules: Iterable[Any]) -> None:
    if any(map(is_users, compat.other_hooks(modules))):
        raise NotImplementedError(
            "a backward hook, or a hook for all modules, would see one rank's tokens; use a module's forward hook"
        )

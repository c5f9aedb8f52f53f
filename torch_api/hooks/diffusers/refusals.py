"""What a diffusers transformer may hold or be given that would treat a shard as the whole."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

# These make a model treat tokens by their index, which a plan does not foresee.
_BY_INDEX = ("is_amplify_history", "kv_cache", "kv_cache_mode", "num_ref_tokens")


def check_arguments(given: Mapping[str, Any]) -> None:
    for name in _BY_INDEX:
        if given.get(name) not in (None, False):
            raise NotImplementedError(f"with {name}, the model picks tokens by their index, and a rank has only some")


def processor_of(module: Any) -> Any:
    return vars(module).get("processor") or module._modules.get("processor")


def check_processor(processor: Any) -> None:
    name = type(processor).__name__
    if not (type(processor).__module__.startswith("diffusers.") and hasattr(processor, "_parallel_config")):
        raise TypeError(f"an attention processor is a {name}; it must be one of diffusers' that can cross ranks")
    check_backend(processor)


def check_backend(processor: Any) -> None:
    backend = AttentionBackendName(processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0])
    if backend is not AttentionBackendName.NATIVE:
        raise ValueError(f"diffusers' attention backend is {backend.value!r}; xkern takes the place of 'native' only")

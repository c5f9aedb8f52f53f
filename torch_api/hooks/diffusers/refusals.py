"""What a diffusers transformer may hold or be given that would treat a shard as the whole."""

from collections.abc import Mapping
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

# These go by the step alone, or move weights, so all ranks decide alike.
_SAFE_HOOKS = (
    *("group_offloading", "layerwise_casting", "layer_skip", "text_kv_cache"),
    *("faster_cache", "mag_cache", "pyramid_attention_broadcast", "taylorseer_cache"),
)
# These make a model treat tokens by their index, which a plan does not foresee.
_BY_INDEX = ("is_amplify_history", "kv_cache", "kv_cache_mode", "num_ref_tokens")


def check_arguments(given: Mapping[str, Any]) -> None:
    for name in _BY_INDEX:
        if given.get(name) not in (None, False):
            raise NotImplementedError(f"with {name}, the model picks tokens by their index, and a rank has only some")


def hooks_of(module: Any) -> list[Any]:
    return list(getattr(getattr(module, "_diffusers_hook", None), "hooks", {}).values())


def processor_of(module: Any) -> Any:
    return vars(module).get("processor") or module._modules.get("processor")


def check_hooks(module: Any) -> None:
    for hook in hooks_of(module):
        looks = getattr(getattr(hook, "config", None), "calibrate", False) or getattr(
            hook, "skip_attention_scores", False
        )
        if looks or type(hook).__module__.removeprefix("diffusers.hooks.") not in _SAFE_HOOKS:
            raise NotImplementedError(
                f"{type(hook).__name__} may judge the hidden states, of which a rank has one shard"
            )


def check_processor(processor: Any) -> None:
    name = type(processor).__name__
    if not (type(processor).__module__.startswith("diffusers.") and hasattr(processor, "_parallel_config")):
        raise TypeError(f"an attention processor is a {name}; it must be one of diffusers' that can cross ranks")
    check_backend(processor)


def check_backend(processor: Any) -> None:
    backend = AttentionBackendName(processor._attention_backend or _AttentionBackendRegistry.get_active_backend()[0])
    if backend is not AttentionBackendName.NATIVE:
        raise ValueError(f"diffusers' attention backend is {backend.value!r}; xkern takes the place of 'native' only")

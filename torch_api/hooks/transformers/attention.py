"""The attention function that an enabled model's layers call."""

from typing import Any

from torch import Tensor

from torch_api.hooks.transformers import topk
from torch_api.hooks.transformers.call import KEYWORD
from torch_api.hooks.transformers.masks import OWN_MASK, Mask
from torch_api.hooks.transformers.watch import outside

NAME = "xkern_enabled"
# Models hand all their keywords down to attention. These mean nothing to it, or the mask holds what they say.
BYSTANDERS = frozenset(
    {
        *("cache_position", "labels", "logits_to_keep", "num_items_in_batch", "shift_labels", "ignore_index"),
        *("output_hidden_states", "output_router_logits", "return_dict", "use_cache"),
        *("skip_logits", "return_token_accuracy", "use_token_scaling"),  # for Liger's loss
        *("position_ids", "sliding_window", "is_causal", "seq_idx", "token_type_ids", "mm_token_type_ids"),
        *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
        KEYWORD,
    }
)


def set_implementation(model: Any, modules: list[Any], name: str) -> None:
    for module in modules:
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = {"": name}  # a plain name would reach the configs inside it
        # Eager attention never reads `is_causal`, so a model that has no other may leave it wrong.
        if not (model._supports_sdpa or model._supports_flash_attn):
            module.xkern_eager_only = True


def take_over(model: Any, modules: list[Any]) -> None:
    """Makes these modules of `model` call `attend`."""
    set_implementation(model, modules, NAME)
    for module in modules:
        # Llama 4 scales its queries by their index in the call, which `attend` knows and a layer no longer does.
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning, module.tunes_temperature_by_token = False, True


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    mask = attention_mask
    check_arguments(module, mask, others)
    if "xkern_topk" in vars(module):  # a module's `hasattr` is slow to say no
        return topk.attend(module, query, key, value, others, dropout, scaling, softcap, s_aux), None
    if not isinstance(mask, Mask):
        raise NotImplementedError(OWN_MASK)
    if mask.call is None:
        raise NotImplementedError("this model shares its config with an enabled one; enable it too, or copy the config")
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux} | ({"dropout": dropout} if dropout else {})
    return outside(mask.call, _attend, module, q, k, v, mask, **options), None


def check_arguments(module: Any, mask: Any, others: dict[str, Any]) -> None:
    for name, given in others.items():
        is_honoured = name in BYSTANDERS or (name == "indices" and hasattr(module, "xkern_topk"))
        if not is_honoured and given is not None and given is not False:
            raise NotImplementedError(f"the model passes {name} to attention; xkern cannot honour it")
    # Which of the two wins in transformers depends on the attention and on the padding.
    sees_ahead = others.get("is_causal") is None and not getattr(module, "is_causal", True)
    if isinstance(mask, Mask) and mask.causal and sees_ahead and not hasattr(module, "xkern_eager_only"):
        raise NotImplementedError(
            "an attention module has is_causal=False, but its mask is causal; set is_causal in the model's config"
        )


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Mask, **options: Any) -> Tensor:
    tokens = mask.call.tokens
    if q.shape[1] != tokens.count:
        raise NotImplementedError("attention got other queries than the tokens of its layer")
    if "tunes_temperature_by_token" in vars(module):
        steps = ((tokens.index + tokens.past + 1.0) / module.floor_scale).floor()
        q = (q * (steps.log1p() * module.attn_scale + 1)[:, None, None]).to(q.dtype)
    return tokens.attend(module, q, k, v, mask, **options)

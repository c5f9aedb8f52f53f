"""The layers in which an indexer chooses each query's keys. Queries stay on their rank, and the keys are gathered.

Latent attention is absorbed: its projection moves into the queries and the output, so no key is expanded for each head.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api.hooks.transformers import cache, indexer
from torch_api.hooks.transformers.call import KEYWORD
from torch_api.hooks.transformers.masks import Mask
from torch_api.hooks.transformers.watch import outside
from torch_api.hooks.wrappers import wrap_once
from torch_api.topk import topk_attention

# Others have functions of the same names, and nothing has tested that those mean the same.
_FAMILIES = ("axk2", "deepseek_v32", "dots3_note", "glm_moe_dsa", "hy_v4", "qwen4", "qwen4_exp", "qwen4_moe")
_GATHERING = ("auto", "all_gather")


def is_served(source: Any) -> bool:
    return source.__name__.rpartition(".modeling_")[2] in _FAMILIES


def _is_enabled(config: Any) -> bool:
    return str(config._attn_implementation).startswith("xkern")


def take_over(layers: Iterable[Any]) -> None:
    for module in (x for layer in layers for x in layer.children() if hasattr(x, "indexer")):
        if module.config.layer_types[module.layer_idx] == "indexed_attention":
            module.xkern_topk = True
            wrap_once(module, "forward", _attention)
            if hasattr(module, "expand_kv"):
                wrap_once(module, "expand_kv", _latent, module)
            if module.indexer is not None:
                wrap_once(module.indexer, "forward", _index)


def _counts(stock: Callable[..., Any], mixing: Any, *, inputs_embeds: Tensor, **given: Any) -> Mask:
    """Inside a `Mask`, so that no layer cuts them. The documents come from `mixing`, by attention's rule."""
    if not mixing.is_local:
        inputs_embeds = inputs_embeds.new_empty(mixing.call.tokens.rows, mixing.call.tokens.length, 0)
    mask = Mask(None, True, None)
    mask.counts = stock(inputs_embeds=inputs_embeds, **given | {"cu_seq_lens_q": None})
    return mask


def no_mask(stock: Callable[..., Any]) -> Callable[..., Any]:
    """It would mark the chosen keys among all queries by all keys."""
    return functools.wraps(stock)(lambda config, **given: None if _is_enabled(config) else stock(config, **given))


def _attention(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mixing, past = kwargs.get(KEYWORD), cache.among(kwargs)
    if mixing is not None and not mixing.is_local and past is not None:
        kwargs = {name: _Gathering(past, mixing.call) if x is past else x for name, x in kwargs.items()}
    return forward(*args, **kwargs)


class _Gathering:
    """A cache that keeps all tokens on every rank, since any query may choose any key."""

    def __init__(self, past: Any, call: Any) -> None:
        self.past, self.call, self.get_compression_tail = past, call, past.get_compression_tail

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        whole = (outside(self.call, self.call.tokens.gather, x, 2) for x in (keys, values))
        return self.past.update(*whole, *args, **kwargs)

    def update_compressed_states(self, states: Tensor, layer: int, counts: Tensor, _length: int, **kwargs: Any) -> Any:
        return self.past.update_compressed_states(states, layer, counts, self.call.tokens.length, **kwargs)


def _index(forward: Callable[..., Any], /, *, attention_mask: Any, **given: Any) -> Tensor:
    if KEYWORD not in given:
        return forward(attention_mask=attention_mask, **given)
    counts = attention_mask.counts if isinstance(attention_mask, Mask) else attention_mask
    with torch.no_grad(), indexer.WithoutScores():
        return forward(attention_mask=counts, **given)


def _latent(module: Any, expand: Callable[..., Any], latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return (torch.cat([latent, rotary], 3), latent) if _is_enabled(module.config) else expand(latent, rotary)


def _matrix(projection: Any, like: Tensor) -> Tensor:
    """[heads * channels, latent]. With LoRA or quantized weights, that is what it makes of the identity."""
    if any(compat.forward_hooks(projection)):
        raise NotImplementedError("kv_b_proj has a hook, and xkern does not run it on the tokens")
    if type(projection) is torch.nn.Linear and projection.bias is None and "forward" not in vars(projection):
        return projection.weight
    is_known = isinstance(projection, torch.nn.Linear) or type(projection).__module__.startswith("peft.tuners.lora")
    drops = any(isinstance(x, torch.nn.Dropout) and x.training and x.p for x in projection.modules())
    has_bias = any(name.endswith("bias") for name, _ in projection.named_parameters())
    if not is_known or drops or has_bias or getattr(projection, "lora_variant", None):
        raise NotImplementedError(
            "xkern moves kv_b_proj into the queries, so it must be linear, without bias or dropout"
        )
    return projection(torch.eye(like.shape[3], dtype=like.dtype, device=like.device)).T


def attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, others: dict[str, Any],
    dropout: float, scale: float | None, softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """On transformers' [B, H, S, D]."""
    if dropout or softcap is not None:
        raise NotImplementedError("top-k attention has no dropout or softcap; set attention_dropout to 0")
    options = {"scale": q.shape[3] ** -0.5 if scale is None else scale, "sinks": sinks}
    call = None if KEYWORD not in others else others[KEYWORD].call
    if call is None:
        return _attend(None, module, q, k, v, others["indices"], options)
    settings = call.settings
    if settings.keep_attention or settings.sparse or settings.split.wire or settings.split.strategy not in _GATHERING:
        raise NotImplementedError("top-k attention gathers its keys; drop keep_attention, sparse, wire and strategy")
    return outside(call, _attend, call, module, q, k, v, others["indices"], options)


def _attend(call: Any, module: Any, q: Tensor, k: Tensor, v: Tensor, indices: Tensor, options: Any) -> Tensor:
    def whole(x: Tensor) -> Tensor:
        return call.tokens.gather(x, 1) if call and call.is_split and x.shape[1] == call.tokens.count else x

    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if call is not None:
        call.tokens.cross(call, [q], ["top-k"], [])
    if not hasattr(module, "expand_kv"):
        return topk_attention(q, whole(k), whole(v), indices, **options)
    own, matrix = module.qk_nope_head_dim, _matrix(module.kv_b_proj, v).unflatten(0, (q.shape[2], -1))
    absorbed = torch.einsum("bshd,hdc->bshc", q[..., :own], matrix[:, :own])
    q = torch.cat([absorbed, q[..., own:].to(absorbed.dtype)], 3)
    out = topk_attention(q, whole(k), None, indices, value_size=v.shape[3], **options)
    return torch.einsum("bshc,hdc->bshd", out, matrix[:, own:])


TABLE: dict[str, Callable[..., Any]] = {"create_compression_mask": _counts, **indexer.TABLE}

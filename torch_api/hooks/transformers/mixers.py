"""Convolutions, recurrences and indexers, as a table of the functions that transformers repeats in each model.

A replaced function acts only in a call that carries the keyword `KEYWORD`, so other models of the process fall through.
A global would not do, since a layer may be recomputed after its call.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.activations import ACT2FN

from torch_api import linear
from torch_api.hooks.transformers import cache, masks, topk
from torch_api.hooks.transformers.call import KEYWORD, current
from torch_api.hooks.transformers.watch import outside


class Mixing:
    """What a call of the model tells its mixers. Padding stays the model's own business: it zeroes those inputs."""

    def __init__(self, call: Any, documents: Tensor | None) -> None:
        self.call, self.documents = call, documents
        self.is_local = call is None or not (call.is_split or call.is_probe)

    def run(self, name: str, *arrays: Tensor | None, **options: Any) -> Any:
        if options.get("initial_state") is not None and torch.is_grad_enabled():
            options["initial_state"] = options["initial_state"].clone()  # the cache is about to overwrite it
        if not self.is_local:
            parallel = getattr(linear, f"parallel_{name}")
            return outside(self.call, self.call.tokens.mix, self.call, parallel, arrays, self.documents, options)
        ids, length = self.documents, arrays[0].shape[1]  # type: ignore[union-attr]
        if ids is not None and ids.shape[1] != length:  # a cache has padded a short row, or drafts have been cut off
            ids = torch.nn.functional.pad(ids, (max(length - ids.shape[1], 0), 0))[:, :length]
        return getattr(linear, name)(*arrays, segment_ids=ids, **options)


def documents_of(stack: Any, given: dict[str, Any], rows: int, length: int, was_flash: bool) -> Tensor | None:
    """By attention's rule, and wherever the stock mixers would be told of documents."""
    if (ids := given.get("seq_idx")) is not None:
        return ids.expand(rows, -1)
    mask, positions = masks.Mask(None, True, None), given.get("position_ids")
    positions = positions[0] if positions is not None and positions.ndim == 3 and len(positions) == 4 else positions
    uses_cache = getattr(stack.config, "use_cache", False) if given.get("use_cache") is None else given["use_cache"]
    has_cache = cache.among(given) is not None or (
        uses_cache and not (stack.training and stack.is_gradient_checkpointing)
    )
    if isinstance(padding := given.get("attention_mask"), Tensor):
        mask.real = masks.padding_in(padding.bool()) if was_flash and padding.ndim == 2 else None
    elif padding is None and not has_cache and positions is not None and positions.ndim == 2:
        mask.documents = masks.runs_of_positions(positions.expand(rows, -1))
    if was_flash or given.get("cu_seq_lens_q") is not None:
        masks.follow_flash_attention(mask, given | {"position_ids": positions}, rows, length)
    return mask.documents


def _convolve(
    mixing: Mixing, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None,
    activation: str | None = None, dilation: int = 1, **_: Any,
) -> Tensor:  # fmt: skip
    if dilation != 1:
        raise NotImplementedError("the model has a convolution with dilation, which xkern lacks")
    fused = "silu" if activation in ("silu", "swish") else None
    out = mixing.run("causal_conv", hidden_states.mT, weight, bias, activation=fused).mT
    return out if fused or activation is None else ACT2FN[activation](out)


def _delta_rule(
    mixing: Mixing, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *,
    initial_state: Tensor | None = None, output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    options = {"normalize_qk": use_qk_l2norm_in_kernel, "return_state": output_final_state}
    state = None if initial_state is None else initial_state.float()
    q, k = query.to(value.dtype), key.to(value.dtype)
    result = mixing.run("gated_delta_rule", q, k, value, g, beta, initial_state=state, **options)
    return result if output_final_state else (result, None)


def _mamba_2(
    mixing: Mixing, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, *,
    D: Tensor | None = None, z: Tensor | None = None, dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None, dt_softplus: bool = False, dt_limit: Any = (0.0, torch.inf),
    return_final_states: bool = False, **_: Any,
) -> Any:  # fmt: skip
    """Its state is the transpose of xkern's."""
    if z is not None:
        raise NotImplementedError("the model gates its scan inside the kernel, which xkern does not")
    x, dt = hidden_states, dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (torch.nn.functional.softplus(dt) if dt_softplus else dt).clamp(dt_limit[0], dt_limit[1])
    arrays = C.to(x.dtype), B.to(x.dtype), (x * dt[..., None]).to(x.dtype), dt * A
    state = None if initial_states is None else initial_states.mT.float()
    result = mixing.run("linear_attention", *arrays, scale=1.0, initial_state=state, return_state=return_final_states)
    out, state = result if return_final_states else (result, None)
    out = out if D is None else out + D[:, None] * x
    return (out, state.mT.contiguous()) if return_final_states and state is not None else out


def _decline(*_: Any, **__: Any) -> None:
    """A fused shortcut that gives None makes the model take its usual way."""


_TABLE: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_2,
    "mamba2_split_conv1d_scan_combined": _decline,
}
_PADDING = "create_recurrent_attention_mask"
_OLDEST = 5, 27  # before it, some layers do not hand `KEYWORD` on, and would mix documents
_replaced: set[str] = set()


def _sources(modules: Iterable[Any]) -> list[Any]:
    names = {kind.__module__ for x in modules for kind in type(x).__mro__}
    return [sys.modules[x] for x in names if x.startswith("transformers")]


def _is_served(source: Any) -> bool:
    return bool(vars(source).keys() & _TABLE) and not hasattr(source, "mamba_selective_scan")


def has_others(modules: Iterable[Any]) -> bool:
    """Whether the code of these modules has mixers that the table lacks, such as Mamba-1's."""
    return any(hasattr(x, _PADDING) and not _is_served(x) for x in _sources(modules))


def take_over(layers: list[Any]) -> bool:
    """Whether they have any of the table's."""
    found = [x for x in _sources(layers) if _is_served(x) or topk.is_served(x)]
    if found and tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise NotImplementedError(
            f"hybrid and top-k models need transformers {_OLDEST[0]}.{_OLDEST[1]} or later, "
            f"and this is {transformers.__version__}"
        )
    for source in (x for x in found if x.__name__ not in _replaced):
        _replaced.add(source.__name__)
        table = _TABLE.copy()
        if topk.is_served(source):
            table |= {x: functools.partial(ours, getattr(source, x, None)) for x, ours in topk.TABLE.items()}
            source.build_attention_mask_from_topk = topk.no_mask(source.build_attention_mask_from_topk)
        for name in vars(source).keys() & table:
            setattr(source, name, _switch(getattr(source, name), table[name]))
        if hasattr(source, _PADDING):
            setattr(source, _PADDING, _whole_padding(getattr(source, _PADDING)))
    topk.take_over(x for x in layers if any(map(topk.is_served, _sources([x]))))
    return bool(found)


def _switch(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        mixing = kwargs.pop(KEYWORD, None)
        return stock(*args, **kwargs) if mixing is None else ours(mixing, *args, **kwargs)

    return call


def _whole_padding(stock: Callable[..., Any]) -> Callable[..., Any]:
    """It cuts the mask to the length of the embeddings, which may be a shard's. The layers shard the mask."""

    @functools.wraps(stock)
    def call(**given: Any) -> Any:
        if (now := current()) is not None and now.is_split:
            given["inputs_embeds"] = given["inputs_embeds"].new_empty(now.tokens.rows, now.tokens.length, 0)
        return stock(**given)

    return call

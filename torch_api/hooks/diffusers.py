"""Ring attention for the Wan and Flux transformers of diffusers.

The hidden states are sharded before the first block and gathered after the last. The stock attention
processors still do the projections, so fused weights and LoRA keep working.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api._runtime.communicator import Group, identify
from torch_api.attention import ring_attention
from torch_api.hooks.shards import check_same, gather, shard
from xkern import validate
from xkern.extras import require


def enable_diffusers(transformer: torch.nn.Module, *, group: Group = None) -> None:
    """Spreads the transformer's tokens over the group. It takes and returns whole tensors as before."""
    diffusers = require("diffusers", "diffusers")
    identify(group)
    model: Any = transformer
    if isinstance(model, diffusers.WanTransformer3DModel):
        blocks, stock = list(model.blocks), "WanAttnProcessor"
        attentions = [block.attn1 for block in blocks]
    elif isinstance(model, diffusers.FluxTransformer2DModel):
        blocks, stock = [*model.transformer_blocks, *model.single_transformer_blocks], "FluxAttnProcessor"
        attentions = [block.attn for block in blocks]
    else:
        raise validate.wrong_type("transformer", model, "a WanTransformer3DModel or FluxTransformer2DModel")
    for attention in attentions:
        if type(attention.processor).__name__ != stock:
            raise validate.wrong_type("an attention processor", attention.processor, f"the stock {stock}")
    sharding = _Sharding(group, blocks[0], _parameter_names(model))
    for attention in attentions:
        attention.set_processor(RingProcessor(attention.processor, group))
    model.register_forward_pre_hook(sharding.before_model, with_kwargs=True)
    for block in blocks:
        hook = functools.partial(sharding.before_block, block is blocks[0], _parameter_names(block))
        block.register_forward_pre_hook(hook, with_kwargs=True)
    model.norm_out.register_forward_pre_hook(sharding.after_blocks)


def _parameter_names(module: torch.nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


class _Rope(NamedTuple):
    """This rank's rotary embedding. It carries the lengths, so that a recomputed block finds them too."""

    angles: tuple[Tensor, ...]
    seq_len: int
    text_len: int


class _Sharding:
    def __init__(self, group: Group, first_block: torch.nn.Module, names: tuple[str, ...]) -> None:
        self.group, self.first_block, self.names, self.seq_len = group, first_block, names, 0

    def before_model(self, _model: Any, args: Any, kwargs: Any) -> Any:
        if identify(self.group)[1] > 1:
            _refuse_caches_that_look(self.first_block)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        for name in given.get("joint_attention_kwargs") or {}:
            if name != "scale":
                raise NotImplementedError(f"joint_attention_kwargs has {name}; the ring cannot honour it")
        for name in ("controlnet_block_samples", "controlnet_single_block_samples"):
            if given.get(name) is not None:
                for x in given[name]:
                    check_same(x, name, self.group)
                given[name] = [shard(x, self.group) for x in given[name]]
        return tuple(given[name] for name in self.names[: len(args)]), {name: given[name] for name in kwargs}

    def before_block(self, is_first: bool, names: tuple[str, ...], _block: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        is_wan = "rotary_emb" in given
        name, axis = ("rotary_emb", 1) if is_wan else ("image_rotary_emb", 0)
        if is_first:
            # After the embeddings, so that weights from different seeds show too.
            for label in ("hidden_states", "encoder_hidden_states", "temb"):
                check_same(given[label], label, self.group)
            check_same(given[name][0], name, self.group)
        text_len = 0 if is_wan else given["encoder_hidden_states"].shape[1]
        seq_len = given[name][0].shape[axis] - text_len
        parts = (x.split([text_len, seq_len], axis) for x in given[name])
        angles = tuple(torch.cat([text, shard(image, self.group, axis=axis)], axis) for text, image in parts)
        given[name] = _Rope(angles, seq_len, text_len)
        if is_wan and given["temb"].ndim == 4:  # a timestep for each token
            given["temb"] = shard(given["temb"], self.group)
        if is_first:
            self.seq_len, given["hidden_states"] = seq_len, shard(given["hidden_states"], self.group)
        return tuple(given[name] for name in names[: len(given)]), {}

    def after_blocks(self, _norm: Any, args: Any) -> Any:
        return gather(args[0], self.group, seq_len=self.seq_len), *args[1:]


def _refuse_caches_that_look(first_block: Any) -> None:
    """Caches that go by the step alone decide alike on all ranks."""
    for name, hook in getattr(getattr(first_block, "_diffusers_hook", None), "hooks", {}).items():
        if name == "fbc_leader_block_hook" or getattr(getattr(hook, "config", None), "calibrate", False):
            raise NotImplementedError(f"{type(hook).__name__} judges the hidden states, of which a rank has one shard")


class RingProcessor:
    def __init__(self, stock: Any, group: Group) -> None:
        self.stock, self.group = stock, group

    def __call__(self, attention: Any, hidden_states: Tensor, text: Tensor | None, mask: Any, rope: _Rope) -> Any:
        calls: list[None] = []
        with _InRing(self.group, rope, calls):
            result = self.stock(attention, hidden_states, text, mask, rope.angles)
        if not calls:
            raise RuntimeError("diffusers ran an attention backend of its own; with xkern it must be 'native'")
        return result


class _InRing(TorchFunctionMode):
    """Turns the stock processor's `scaled_dot_product_attention` into the ring."""

    def __init__(self, group: Group, rope: _Rope, calls: list[None]) -> None:
        super().__init__()
        self.group, self.rope, self.calls = group, rope, calls

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            func = self._attend
        elif func is Tensor.unflatten:
            func = torch.unflatten  # torch.compile cannot follow the method from inside a mode
        return func(*args, **(kwargs or {}))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None = None, **others: Any) -> Tensor:
        for name, given in others.items():
            if isinstance(given, Tensor) or given:
                raise NotImplementedError(f"diffusers passes {name} to attention; the ring cannot honour it")
        self.calls.append(None)
        _, seq_len, text_len = self.rope
        q, k, v = (_rolled(x.transpose(1, 2), -text_len) for x in (query, key, value))
        out = ring_attention(q, k, v, group=self.group, seq_len=seq_len, joint_len=text_len, scale=scale)
        return _rolled(out, text_len).transpose(1, 2)


def _rolled(x: Tensor, rows: int) -> Tensor:
    """Flux puts its text first, and the ring takes it last."""
    return x.roll(rows, 1) if rows else x

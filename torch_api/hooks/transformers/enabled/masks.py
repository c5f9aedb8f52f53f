"""A model's mask over the whole sequence, as a window and as runs of tokens. It is never built in full."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api.hooks.transformers.attention import outside_graphs
from torch_api.hooks.transformers.masks import StandIn, conditions, kind_of, window_of
from xkern import validate

_PLAIN = ("causal_mask_function", "bidirectional_mask_function")


class Mask(StandIn):
    """There is one for each kind of layer in each forward pass."""

    def __init__(self, real: Tensor | None, causal: bool, window: tuple[int, int] | None) -> None:
        self.real, self.causal, self.window = real, causal, window  # `real` [B, S] is false for padding
        self.documents: Tensor | None = None  # [B, S]: a packed document or a chunk sees only itself
        self.blocks: Tensor | None = None  # [B, S]: the tokens of an image see each other, also the later ones
        self.block_window: tuple[int, int] | None = None
        # The first layer that meets the mask sets these. A layer that is recomputed later finds them here.
        self.call: Any = None
        self.options: dict[str, Any] = {}


def describe(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    device: torch.device,
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    **others: Any,
) -> Mask:
    """`torch.compile` cannot look into a mask function, so this reads what it can from the arguments."""
    if isinstance(q_offset, Tensor) or kv_offset or kv_length != q_offset + q_length:
        raise NotImplementedError(
            "the keys are not the tokens so far, as with cross-attention or a static cache; xkern needs a dynamic cache"
        )
    if attention_mask is not None and attention_mask.shape != (batch_size, kv_length):
        raise validate.wrong_shape("attention_mask", attention_mask, [batch_size, kv_length])
    causal, kind = "allow_is_bidirectional_skip" not in others, getattr(mask_function, "__name__", "")
    window = None if local_size is None else (local_size - 1, -1) if causal else (local_size, local_size)
    mask = Mask(attention_mask, causal, window)
    if use_vmap or kind not in (*_PLAIN, "and_mask", "or_mask"):  # the model has added conditions of its own
        outside_graphs(_read_conditions)(mask, mask_function)
    if attention_mask is not None and not may_hold(~attention_mask):
        mask.real = None
    if kind in _PLAIN:
        return mask

    rows, later = torch.arange(batch_size, device=device)[:, None], torch.arange(1, kv_length, device=device)[None]
    apart = ~mask_function(rows, 0, later, later - 1).expand(batch_size, -1)
    mask.documents = runs(apart) if may_hold(apart) else None
    if causal:
        joined = mask_function(rows, 0, later - 1, later).expand(batch_size, -1)
        if kind != "or_mask" and not use_vmap and torch.compiler.is_compiling():
            compat.assert_on_device(~joined.any(), "xkern cannot compile packed documents that hold images")
        elif may_hold(joined[:, q_offset:]):
            mask.blocks = runs(~joined)
    return mask


def may_hold(condition: Tensor) -> bool:
    """Like transformers' own masks, this waits for the GPU. A compiled graph cannot, so it assumes the worst."""
    return torch.compiler.is_compiling() or bool(condition.any())


def runs(apart: Tensor) -> Tensor:
    """Numbers the tokens' runs, from where a token is apart from the one before."""
    return torch.nn.functional.pad(apart, (1, 0)).cumsum(1, dtype=torch.int32)


def _read_conditions(mask: Mask, function: Any) -> None:
    for kind, bound in conditions(function):
        if (window := window_of(kind, bound)) and mask.window in (None, window):
            mask.window = mask.block_window = window
        elif kind == "or_masks" and [*map(kind_of, bound["mask_functions"])] == [_PLAIN[0], "blockwise_overlay"]:
            continue
        elif kind not in (_PLAIN[not mask.causal], "packed_sequence_mask_function"):
            raise NotImplementedError(
                f"the model asks for the mask {kind}; xkern has causal, window, chunks, documents, images and padding"
            )

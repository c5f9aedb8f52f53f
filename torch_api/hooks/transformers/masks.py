"""A model's mask over the whole sequence, as a window and as runs of tokens. It is never built in full."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api.hooks.transformers.call import current
from xkern import validate

OWN_MASK = (
    "the model or the caller made its own attention mask; xkern takes a [B, S] attention_mask, "
    "and position_ids for packed documents"
)
_PLAIN = ("causal_mask_function", "bidirectional_mask_function")


class _NotATensorError(NotImplementedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` still works."""


class Mask:
    """Takes the place of transformers' S x S mask, and raises if a model treats it as one.

    There is one for each kind of layer in each call.
    """

    ndim = 4

    def __init__(self, real: Tensor | None, causal: bool, window: tuple[int, int] | None) -> None:
        self.real, self.causal, self.window = real, causal, window  # `real` [B, S] is false for padding
        self.documents: Tensor | None = None  # [B, S]: a packed document or a chunk sees only itself
        self.blocks: Tensor | None = None  # [B, S]: the tokens of an image see each other, also the later ones
        self.block_window: tuple[int, int] | None = None
        self.counts: Tensor | None = None  # in place of all that, for an indexer
        self.queries: int | None = None  # these two say what it was made for, where that matters
        self.keys: int | None = None
        # The first layer that meets the mask sets these. A layer that is recomputed later finds them here.
        self.call: Any = None
        self.options: dict[str, Any] = {}

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotATensorError("the model computes with its attention mask, so it does its own attention")

    __getattr__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __invert__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]


def masks_among(given: dict[str, Any]) -> list[Mask]:
    found = []
    for value in given.values():
        if type(value) is Mask:
            found.append(value)
        elif type(value) is dict:
            found += [x for x in value.values() if type(x) is Mask]
    return found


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
    if (call := current()) is not None and call.plan.is_flat and q_length == call.tokens.count:
        # Only the embeddings are a shard. A mask of their length is the model's default, of ones.
        if attention_mask is not None and attention_mask.shape[-1] == q_length:
            attention_mask = None
        q_length = kv_length = call.tokens.length
    if isinstance(q_offset, Tensor) or kv_offset or kv_length != q_offset + q_length:
        raise NotImplementedError(
            "the keys are not the tokens so far, as with cross-attention or a static cache; xkern needs a dynamic cache"
        )
    check_padding(attention_mask, batch_size, kv_length)
    causal, kind = "allow_is_bidirectional_skip" not in others, getattr(mask_function, "__name__", "")
    window = None if local_size is None else (local_size - 1, -1) if causal else (local_size, local_size)
    mask = Mask(attention_mask, causal, window)
    mask.queries, mask.keys = q_length, kv_length
    if use_vmap or kind not in (*_PLAIN, "and_mask", "or_mask"):  # the model has added conditions of its own
        _read_conditions(mask, mask_function)
    is_step = q_length == 1 and q_offset > 0  # it assumes the worst, which costs less than a wait for the GPU
    mask.real = attention_mask if is_step else padding_in(attention_mask)
    if kind in _PLAIN:
        return mask

    rows, later = torch.arange(batch_size, device=device)[:, None], torch.arange(1, kv_length, device=device)[None]
    apart = ~mask_function(rows, 0, later, later - 1).expand(batch_size, -1)
    mask.documents = _runs(apart) if (is_step and mask.window) or _may_hold(apart) else None
    if causal and not is_step:
        joined = mask_function(rows, 0, later - 1, later).expand(batch_size, -1)
        if kind != "or_mask" and not use_vmap and torch.compiler.is_compiling():
            compat.assert_on_device(~joined.any(), "xkern cannot compile packed documents that hold images")
        elif _may_hold(joined[:, q_offset:]):
            mask.blocks = _runs(~joined)
    return mask


def padding_in(real: Tensor | None) -> Tensor | None:
    """None if all tokens are real, since kernels are faster without ids."""
    return real if real is not None and _may_hold(~real) else None


def check_padding(mask: Any, rows: int, length: int) -> None:
    if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape != (rows, length):
        raise validate.wrong_shape("attention_mask", mask, [rows, length])


def follow_flash_attention(mask: Mask, given: dict[str, Any], rows: int, length: int) -> None:
    """FlashAttention keeps packed documents apart also when there is a cache, where the other attentions do not."""
    if mask.real is not None or mask.documents is not None or length == 1:
        return
    positions, ends = given.get("position_ids"), given.get("cu_seq_lens_q")
    if ends is not None:
        apart = torch.isin(torch.arange(rows * length, device=ends.device), ends).view(rows, length)[:, 1:]
    elif positions is not None and positions.shape == (1, length) and rows == 1:
        apart = positions[:, 1:] == positions.amin()
    else:
        return
    mask.documents = _runs(apart) if _may_hold(apart) else None


def _may_hold(condition: Tensor) -> bool:
    """Like transformers' own masks, this waits for the GPU. A compiled graph cannot, so it assumes the worst."""
    return torch.compiler.is_compiling() or bool(condition.any())


def runs_of_positions(positions: Tensor) -> Tensor | None:
    """The documents that transformers finds in `position_ids`."""
    return _runs(apart) if _may_hold(apart := positions.diff() != 1) else None


def _runs(apart: Tensor) -> Tensor:
    """Numbers the tokens' runs, from where a token is apart from the one before."""
    return torch.nn.functional.pad(apart, (1, 0)).cumsum(1, dtype=torch.int32)


@torch.compiler.disable(reason="a mask with the model's own conditions needs fullgraph=False")
def _read_conditions(mask: Mask, function: Any) -> None:
    for kind, bound in _conditions(function):
        if (window := _window_of(kind, bound)) and mask.window in (None, window):
            mask.window = mask.block_window = window
        elif kind == "or_masks" and [*map(_kind_of, bound["mask_functions"])] == [_PLAIN[0], "blockwise_overlay"]:
            continue
        elif kind not in (_PLAIN[not mask.causal], "packed_sequence_mask_function"):
            raise NotImplementedError(
                f"the model asks for the mask {kind}; xkern has causal, window, chunks, documents, images and padding"
            )


def _kind_of(function: Any) -> str:
    """transformers builds masks from a few functions. Any other one keeps its whole name."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "of a callable object")
    return name.partition(".")[0] if module == "transformers.masking_utils" else f"{module}.{name}"


def _conditions(function: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The kind and the arguments of each function that must hold for a query to see a key."""
    kind = _kind_of(function)
    bound = {} if "." in kind else inspect.getclosurevars(function).nonlocals
    if kind in ("and_masks", "remap_positions_for_packed_sequence"):
        for inner in bound.get("mask_functions") or [bound["mask_function"]]:
            yield from _conditions(inner)
    else:
        yield kind, bound


def _window_of(kind: str, bound: Mapping[str, Any]) -> tuple[int, int] | None:
    if kind == "sliding_window_overlay":
        return bound["sliding_window"] - 1, -1
    return (bound["sliding_window"],) * 2 if kind == "sliding_window_bidirectional_overlay" else None

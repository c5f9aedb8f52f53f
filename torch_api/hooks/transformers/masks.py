"""Reads what a model wants its attention mask to be, without building it."""

import inspect
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from xkern import validate


class _NotATensorError(NotImplementedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` still works."""


@dataclass
class Mask:
    """Stands in for transformers' S x S mask. There is one for each kind of layer in each forward pass."""

    real: Tensor | None  # which keys are not padding
    causal: bool = False
    window: tuple[int, int] | None = None
    packed: bool = False
    found: dict[str, Any] = field(default_factory=dict)  # the segment ids, once a layer has worked them out

    def read(self, function: Any) -> None:
        """transformers builds masks from a few functions. Any other one is a mask that xkern lacks."""
        module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", repr(function))
        kind = name.partition(".")[0] if module == "transformers.masking_utils" else None
        bound = inspect.getclosurevars(function).nonlocals if kind else {}
        if kind in ("and_masks", "remap_positions_for_packed_sequence"):
            for inner in bound.get("mask_functions") or [bound["mask_function"]]:
                self.read(inner)
        elif kind == "causal_mask_function":
            self.causal = True
        elif kind == "packed_sequence_mask_function":
            self.packed = True
        elif kind == "sliding_window_overlay" and self.window is None:
            self.window = (bound["sliding_window"] - 1, -1)
        elif kind == "sliding_window_bidirectional_overlay" and self.window is None:
            self.window = (bound["sliding_window"],) * 2
        elif kind != "bidirectional_mask_function":
            raise NotImplementedError(f"the model asks for the mask {name}; xkern has causal, window and padding")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotATensorError("the model computes with its attention mask, so it does its own attention")

    __getattr__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __invert__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]


def describe(
    *,
    q_length: int,
    kv_length: int,
    mask_function: Any,
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    **_how_to_build_a_tensor: Any,
) -> Mask:
    end = kv_offset + kv_length
    mask = Mask(None if attention_mask is None else attention_mask[:, kv_offset:end])
    mask.read(mask_function)
    if (mask.causal or mask.window) and (isinstance(q_offset, Tensor) or q_offset + q_length != end):
        raise NotImplementedError("the cache has unused slots, as a static one does; xkern needs a dynamic cache")
    if attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.shape[1] != end):
        raise validate.wrong_shape("attention_mask", attention_mask, f"[B, {end}]")
    return mask

"""Reads what a model wants its attention mask to be, without building it."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from xkern import validate


class _NotATensorError(NotImplementedError, AttributeError):
    """An `AttributeError` too, so that `hasattr` still works."""


class StandIn:
    """Takes the place of transformers' S x S mask, and raises if a model treats it as one."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise _NotATensorError("the model computes with its attention mask, so it does its own attention")

    __getattr__ = __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __invert__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]


def kind_of(function: Any) -> str:
    """transformers builds masks from a few functions. Any other one keeps its whole name."""
    module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "of a callable object")
    return name.partition(".")[0] if module == "transformers.masking_utils" else f"{module}.{name}"


def conditions(function: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """The kind and the arguments of each function that must hold for a query to see a key."""
    kind = kind_of(function)
    bound = {} if "." in kind else inspect.getclosurevars(function).nonlocals
    if kind in ("and_masks", "remap_positions_for_packed_sequence"):
        for inner in bound.get("mask_functions") or [bound["mask_function"]]:
            yield from conditions(inner)
    else:
        yield kind, bound


def window_of(kind: str, bound: Mapping[str, Any]) -> tuple[int, int] | None:
    if kind == "sliding_window_overlay":
        return bound["sliding_window"] - 1, -1
    return (bound["sliding_window"],) * 2 if kind == "sliding_window_bidirectional_overlay" else None


@dataclass
class Mask(StandIn):
    """There is one for each kind of layer in each forward pass."""

    real: Tensor | None  # which keys are not padding
    causal: bool = False
    window: tuple[int, int] | None = None
    packed: bool = False
    found: dict[str, Any] = field(default_factory=dict)  # the segment ids, once a layer has worked them out

    def read(self, function: Any) -> None:
        for kind, bound in conditions(function):
            if kind == "causal_mask_function":
                self.causal = True
            elif kind == "packed_sequence_mask_function":
                self.packed = True
            elif self.window is None and (window := window_of(kind, bound)):
                self.window = window
            elif kind != "bidirectional_mask_function":
                raise NotImplementedError(f"the model asks for the mask {kind}; xkern has causal, window and padding")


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

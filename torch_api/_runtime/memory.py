"""Checks that writing a tensor in place cannot change what the kernel has yet to read."""

from torch import Tensor

from torch_api._runtime.framework import TORCH
from xkern.launch.plan import live_strides


def check_not_expanded(name: str, destination: Tensor) -> None:
    if any(size > 1 and stride == 0 for size, stride in zip(destination.shape, destination.stride(), strict=True)):
        raise ValueError(f"{name} is an expanded view; it must have one memory location for each element")


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return (
        a.data_ptr() == b.data_ptr()
        and (a.shape, a.dtype) == (b.shape, b.dtype)
        and live_strides(TORCH.describe(a)) == live_strides(TORCH.describe(b))
    )


def _span(x: Tensor) -> range:
    return range(x.data_ptr(), x.data_ptr() + TORCH.describe(x).extent * x.element_size())


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """Whether their address ranges meet. Interleaved views may still share no element."""
    if a.untyped_storage() is not b.untyped_storage() or 0 in (a.numel(), b.numel()):
        return False
    first, second = _span(a), _span(b)
    return first.start < second.stop and second.start < first.stop


def is_gapless(x: Tensor) -> bool:
    return TORCH.describe(x).extent <= x.numel()

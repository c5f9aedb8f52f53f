"""PyTorch's side of `xkern.framework`."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import array_api_compat.torch as xp
import torch
from torch import Tensor

from torch_api._runtime import vendors
from torch_api._runtime.launch import DTYPE_NAMES, launcher
from xkern.framework import Framework, Target
from xkern.launch.plan import ArraySpec, Launch
from xkern.launch.signature import gluon_obstacle, triton_obstacle


@functools.cache
def device_target(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(False, 0, triton_obstacle(False, 0))
    if device.type != "cuda" or torch.version.hip:
        return Target(False, 0, f"it runs on NVIDIA GPUs and CPUs, not on this {device.type} device")
    card = torch.cuda.get_device_properties(device)
    no_triton = triton_obstacle(True, arch := 10 * card.major + card.minor)
    return Target(True, arch, no_triton, no_triton or gluon_obstacle(arch), card.multi_processor_count)


class TorchFramework(Framework):
    xp = xp
    vendor_kernels = vendors.KERNELS

    def is_array(self, x: object) -> bool:
        return isinstance(x, Tensor)

    def is_unread(self, scalar: Tensor, beside: Any) -> bool:
        return torch.compiler.is_compiling() or not isinstance(beside, Tensor) or scalar.device == beside.device

    def dtype(self, x: Tensor) -> str:
        return DTYPE_NAMES[x.dtype]

    def dtype_name(self, dtype: Any) -> str:
        return DTYPE_NAMES[dtype] if isinstance(dtype, torch.dtype) else str(dtype)

    def device(self, x: Tensor) -> torch.device:
        return x.device

    def target(self, x: Tensor) -> Target:
        return device_target(x.device)

    def describe(self, x: Tensor) -> ArraySpec:
        return ArraySpec(x.shape, x.stride(), DTYPE_NAMES[x.dtype])

    def layouts(self, arrays: Iterable[Tensor | None]) -> Hashable:
        return tuple([None if x is None else (x.shape, x.stride(), x.dtype) for x in arrays])

    def unit_stride(self, x: Tensor) -> Tensor:
        return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()

    def starts_aligned(self, *arrays: Tensor) -> bool:
        return not math.gcd(16, *map(Tensor.data_ptr, arrays)) % 16

    def copy(self, x: Tensor) -> Tensor:
        return x.clone(memory_format=torch.contiguous_format)

    def dense(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def columns(self, rows: Tensor, count: int, start: int, heads: int, channels: int) -> Tensor:
        width = rows.shape[-1]
        shape, strides = (1, count, heads, channels), (count * width, width, channels, 1)
        return rows.as_strided(shape, strides, rows.storage_offset() + start)

    def launch(self, plan: Launch, inputs: Sequence[Tensor | None], into: Sequence[Tensor] | None = None) -> list[Any]:
        if into is not None:
            return launcher(plan, len(inputs))((*inputs, *into))
        return launcher(plan)(inputs)

    def launcher(self, plan: Launch) -> Callable[..., list[Any]]:
        return launcher(plan)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        wanted = getattr(torch, dtype)
        return x if x.dtype == wanted else x.to(wanted)

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        if (wanted := getattr(torch, dtype)) is x.dtype:
            return x
        if wanted.itemsize == x.element_size():
            return x.view(wanted)
        # A view of another width needs a unit stride and an aligned start, which a fresh copy has.
        flat = x.clone(memory_format=torch.contiguous_format).view(x.numel()).view(wanted)
        return flat.view(*x.shape[:-1], x.shape[-1] * x.element_size() // wanted.itemsize)

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Tensor) -> Tensor:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)

    def concat(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return (arrays[0] if len(arrays) == 1 else torch.cat(list(arrays), axis)).contiguous()

    def arange(self, count: int, like: Tensor) -> Tensor:
        return torch.arange(count, device=like.device)

    def pad(self, x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
        if before == 0 and after == 0:
            return x
        return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [before, after], value=value)

    def narrow(self, x: Tensor, axis: int, start: int, size: int) -> Tensor:
        return x if size == x.shape[axis] else x.narrow(axis, start, size)

    def sum_by_index(self, rows: Tensor, index: Tensor, count: int) -> Tensor:
        return rows.new_zeros((count, *rows.shape[1:])).index_add_(0, index, rows)

    def add_rows(self, x: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        return x.index_put_((self.arange(len(x), x)[:, None], index), rows, accumulate=True)

    def running_max(self, x: Tensor, axis: int) -> Tensor:
        return x.cummax(axis).values

    def exact_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return (a.double() @ b.double()).float()

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return a / b

    def einsum(self, equation: str, a: Tensor, b: Tensor) -> Tensor:
        with torch.autocast(a.device.type, enabled=False):
            return torch.einsum(equation, a, b)

    def switched_off(self) -> tuple[str, ...]:
        cuda = torch.backends.cuda
        return (() if cuda.cudnn_sdp_enabled() else ("cudnn",)) + (() if cuda.flash_sdp_enabled() else ("flash",))

    def wants_determinism(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def tf32_allowed(self) -> bool:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
        stacked: list[Tensor] = []
        for index in range(count):
            carry, outputs = step(carry, index)
            stacked = stacked or [x.new_empty((count, *x.shape)) for x in outputs]
            for whole, x in zip(stacked, outputs, strict=True):
                whole[index] = x
        return carry, tuple(stacked)


TORCH = TorchFramework()

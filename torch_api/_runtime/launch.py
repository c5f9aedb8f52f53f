"""The one place where PyTorch starts a Triton kernel."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from xkern.launch.plan import Launch, dense_strides
from xkern.launch.signature import scalar_dtype, signature_of

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_loaded: dict[Any, dict[Any, Any]] = {}  # kernels, by all that they are compiled for, which is never a length


def allocator(device: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """It takes a shape, strides and a dtype. On a GPU it skips the dispatcher, as compiled PyTorch code does."""
    return compat.empty_cuda if device >= 0 else lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cpu")


def launcher(plan: Launch, inputs: int | None = None) -> Callable[..., list[Any]]:
    return Launcher(plan, inputs).run


class Launcher:
    """Runs a plan on tensors like the first ones in presence, dtype and device. Any after `inputs` are the outputs."""

    __slots__ = ("allocate", "device", "forms", "given", "inputs", "loaded", "plan", "scalars")

    def __init__(self, plan: Launch, inputs: int | None = None) -> None:
        self.plan, self.inputs = plan, inputs
        self.loaded: dict[Any, Any] | None = None  # by which tensors are unaligned

    def run(self, tensors: Sequence[Any], changes: dict[str, int] | None = None) -> list[Any]:
        by_alignment = self._bind(tensors) if self.loaded is None else self.loaded
        if (device := self.device) >= 0 and device != compat.current_device():
            with torch.cuda.device(device):
                return self.run(tensors, changes)
        read: list[Any] = [0] * len(tensors)  # no kernel touches an absent array
        bits = 0
        for place in self.given:
            read[place] = address = tensors[place].data_ptr()
            bits |= address
        unaligned = bits % 16 and tuple([at % 16 > 0 for at in read])
        outputs: list[Any] = []
        written: list[Any] = []
        for form, zeroed, place in self.forms:
            x: Any = self.allocate(*form) if form else None if place is None else tensors[place]
            outputs.append(x.zero_() if zeroed else x)
            written.append(0 if x is None else x.data_ptr())
        if self.inputs:
            del read[self.inputs :]
        if not self.plan.programs:
            return outputs
        if device < 0:
            plan = dataclasses.replace(self.plan, arguments={**self.plan.arguments, **(changes or {})})
            _interpret(plan, [*tensors[: len(read)], *outputs], read + written)
            return outputs
        if (loaded := by_alignment.get(unaligned)) is None:
            loaded = by_alignment[unaligned] = _load(self.plan, [*tensors[: len(read)], *outputs], device)
        scalars = signature_of(self.plan).scalars({**self.plan.arguments, **changes}) if changes else self.scalars
        loaded.start(self.plan, compat.current_raw_stream(device), read, scalars, written)
        return outputs

    def _bind(self, tensors: Sequence[Any]) -> dict[Any, Any]:
        plan, forms, dtypes = self.plan, list[Any](), [None if x is None else x.dtype for x in tensors]
        signature, arguments = signature_of(plan), plan.arguments
        for place, x in enumerate(plan.outputs, self.inputs or 0):
            if self.inputs or x is None or x.reuses:
                forms.append((None, False, place if self.inputs else x and signature.places[x.reuses or ""]))
            else:
                forms.append(((tuple(x.shape), dense_strides(x.shape), _DTYPES[x.bitcast or x.dtype]), x.zeroed, None))
            dtypes.append(x and x.dtype)
        self.given = [n for n, x in enumerate(tensors) if x is not None]
        self.device = tensors[self.given[0]].get_device()
        self.allocate, self.forms, self.scalars = allocator(self.device), forms, signature.scalars(arguments)
        integers = signature.integers(arguments)
        wide = not -(2**31) <= min(integers) <= max(integers) < 2**31 and tuple(map(scalar_dtype, self.scalars))
        variant = plan.kernel, signature.constants(arguments), plan.warps, plan.stages, wide, self.device, *dtypes
        self.loaded = _loaded.setdefault(variant, {})
        return self.loaded


def _pointers(plan: Launch, tensors: Sequence[Tensor | None]) -> list[tuple[str, bool]]:
    """Each one's dtype, and whether it is aligned. An absent one has the first one's dtype, as in JAX."""
    names = [None if x is None else DTYPE_NAMES[x.dtype] for x in tensors[: len(tensors) - len(plan.outputs)]]
    names, first = names + [x and x.dtype for x in plan.outputs], next(filter(None, names))
    return [(name or first, x is None or x.data_ptr() % 16 == 0) for name, x in zip(names, tensors, strict=True)]


def _interpret(plan: Launch, tensors: Sequence[Tensor | None], addresses: list[int]) -> None:
    from xkern.launch.interpreter import interpret

    interpret(plan, [(at, dtype) for at, (dtype, _) in zip(addresses, _pointers(plan, tensors), strict=True)])


def _load(plan: Launch, tensors: Sequence[Tensor | None], device: int) -> Any:
    from xkern.launch.compiler import Pointer, compile_plan
    from xkern.launch.loaded import LoadedKernel

    major, minor = torch.cuda.get_device_capability(device)
    pointers = [Pointer(*x) for x in _pointers(plan, tensors)]
    return LoadedKernel(plan, compile_plan(plan, pointers, 10 * major + minor, device))

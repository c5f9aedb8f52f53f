"""The one place where PyTorch starts a Triton kernel."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api._runtime import compat
from xkern.launch.plan import Launch, dense_strides
from xkern.launch.signature import arguments_of, scalar_dtype, signature_of

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class _Loaded(NamedTuple):
    kernel: Any
    run: Callable[..., None]
    unhooked: tuple[Any, ...]  # what `run` takes before the kernel's own arguments
    constants: tuple[Any, ...]
    runtime: Any  # Triton's settings


class TensorDescriptor(NamedTuple):
    """The fields that Triton's launcher reads. Its own class would check the same shapes at each call."""

    base: Tensor
    shape: list[int]
    strides: list[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


_loaded: dict[Any, dict[Any, _Loaded]] = {}  # by all that a kernel is compiled for, which is never a length
_loading = threading.Lock()


def allocator(device: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """It takes a shape, strides and a dtype. On a GPU it skips the dispatcher, as compiled PyTorch code does."""
    return compat.empty_cuda if device >= 0 else lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cpu")


def launcher(plan: Launch, inputs: int | None = None) -> Callable[..., list[Any]]:
    return Launcher(plan, inputs).run


class Launcher:
    """Runs a plan on tensors with the dtypes and the device of the first ones. Any after `inputs` are the outputs."""

    __slots__ = ("allocate", "descriptors", "device", "forms", "inputs", "loaded", "plan", "scalars")

    def __init__(self, plan: Launch, inputs: int | None = None) -> None:
        self.plan, self.inputs = plan, inputs
        self.loaded: dict[Any, _Loaded] | None = None  # by which tensors are unaligned

    def run(self, tensors: Sequence[Any], changes: dict[str, int] | None = None) -> list[Any]:
        by_alignment = self._bind(tensors) if self.loaded is None else self.loaded
        if (device := self.device) >= 0 and device != compat.current_device():
            with torch.cuda.device(device):
                return self.run(tensors, changes)
        read: list[Any] = [0 if x is None else x.data_ptr() for x in tensors]  # no kernel touches an absent array
        unaligned = functools.reduce(operator.or_, read) % 16 and tuple([at % 16 > 0 for at in read])
        outputs: list[Any] = []
        written: list[Any] = []
        for form, zeroed, place in self.forms:
            x: Any = self.allocate(*form) if form else None if place is None else tensors[place]
            outputs.append(x.zero_() if zeroed else x)
            written.append(0 if x is None else x.data_ptr())
        if self.inputs:
            del read[self.inputs :]
        if not (programs := self.plan.programs):
            return outputs
        if device < 0:
            plan = dataclasses.replace(self.plan, arguments={**self.plan.arguments, **(changes or {})})
            _interpret(plan, [*tensors[: len(read)], *outputs], read + written)
            return outputs
        if (loaded := by_alignment.get(unaligned)) is None:
            loaded = by_alignment[unaligned] = _load(self.plan, [*tensors[: len(read)], *outputs], device)
        for place, shape, strides in self.descriptors:
            if place < len(read):
                read[place] = TensorDescriptor(tensors[place], shape, strides)
            else:
                written[place - len(read)] = TensorDescriptor(outputs[place - len(read)], shape, strides)
        kernel, start, unhooked, constants, runtime = loaded
        scalars = signature_of(self.plan).scalars({**self.plan.arguments, **changes}) if changes else self.scalars
        before, after, stream = runtime.launch_enter_hook, runtime.launch_exit_hook, compat.current_raw_stream(device)
        # Only profilers set these hooks, and describing a launch to them takes microseconds.
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            kernel[programs, 1, 1](*read, *scalars, *written, *constants, stream=stream)
        else:
            start(programs, 1, 1, stream, *unhooked, *read, *scalars, *written, *constants)
        return outputs

    def _bind(self, tensors: Sequence[Any]) -> dict[Any, _Loaded]:
        plan, forms, dtypes = self.plan, list[Any](), [None if x is None else x.dtype for x in tensors]
        signature, arguments = signature_of(plan), plan.arguments
        for place, x in enumerate(plan.outputs, self.inputs or 0):
            if self.inputs or x is None or x.reuses:
                forms.append((None, False, place if self.inputs else x and signature.places[x.reuses or ""]))
            else:
                forms.append(((tuple(x.shape), dense_strides(x.shape), _DTYPES[x.dtype]), x.zeroed, None))
            dtypes.append(x and x.dtype)
        self.device = (tensors[0] if tensors[0] is not None else _first(tensors)).get_device()
        self.allocate, self.forms, self.scalars = allocator(self.device), forms, signature.scalars(arguments)
        self.descriptors = [(signature.places[name], [*x.shape], [*x.strides]) for name, x in plan.descriptors.items()]
        integers = signature.integers(arguments)
        wide = not -(2**31) <= min(integers) <= max(integers) < 2**31 and tuple(map(scalar_dtype, self.scalars))
        variant = plan.kernel, signature.constants(arguments), plan.warps, plan.stages, wide, self.device, *dtypes
        self.loaded = _loaded.setdefault(variant, {})
        return self.loaded


def _first(tensors: Sequence[Tensor | None]) -> Tensor:
    return next(x for x in tensors if x is not None)


def _pointers(tensors: Sequence[Tensor | None]) -> list[tuple[str, bool]]:
    """Each one's dtype, and whether it is aligned. An absent one has the first one's dtype, as in JAX."""
    absent = DTYPE_NAMES[_first(tensors).dtype], True
    return [absent if x is None else (DTYPE_NAMES[x.dtype], x.data_ptr() % 16 == 0) for x in tensors]


def _interpret(plan: Launch, tensors: Sequence[Tensor | None], addresses: list[int]) -> None:
    from xkern.launch.interpreter import interpret

    interpret(plan, [(at, dtype) for at, (dtype, _) in zip(addresses, _pointers(tensors), strict=True)])


def _load(plan: Launch, tensors: Sequence[Tensor | None], device: int) -> _Loaded:
    import triton

    from xkern.launch.compiler import Pointer, compile_plan

    major, minor = torch.cuda.get_device_capability(device)
    kernel = compile_plan(plan, [Pointer(*x) for x in _pointers(tensors)], 10 * major + minor, device)
    with _loading:  # another thread would find `run` set, and `function` not yet
        run = kernel.run
    unhooked: tuple[Any, ...] = kernel.function, kernel.packed_metadata, None, None, None
    if triton.__version__.startswith("3.6.") and not (run.global_scratch_size or run.profile_scratch_size):
        unhooked = unhooked[0], run.launch_cooperative_grid, run.launch_pdl, None, None, *unhooked[1:]
        run = run.launch  # around which `run` only adds those four, in a tenth of a small call's time
    return _Loaded(kernel, run, unhooked, tuple(arguments_of(plan).constants.values()), triton.knobs.runtime)

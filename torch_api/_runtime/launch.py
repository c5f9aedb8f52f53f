"""The one place where PyTorch starts a Triton kernel."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api._runtime import compat, recording
from torch_api._runtime.recording import Recording, Start
from xkern.launch.plan import Descriptor, Launch, Output
from xkern.launch.signature import bind, scalar_dtype, signature_of

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_Pointers = tuple[tuple[torch.dtype, ...], tuple[bool, ...]]  # their types, and whether each is aligned


class _Loaded(NamedTuple):
    kernel: Any
    run: Callable[..., None]
    unhooked: tuple[Any, ...]  # what `run` takes before the kernel's own arguments
    constants: tuple[Any, ...]
    runtime: Any  # Triton's settings


class _Address(int):
    data_ptr = int.__int__


class _TensorDescriptor(NamedTuple):
    """The fields that Triton's launcher reads."""

    base: _Address
    shape: list[int]
    strides: list[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


_loaded: dict[Any, _Loaded] = {}


def allocate(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Callable[[], Tensor]:
    """For many such arrays on the current device. On a GPU it skips the dispatcher, as compiled PyTorch code does."""
    if like.is_cuda:
        strides = torch.empty(shape, device="meta").stride()
        return functools.partial(compat.empty_cuda, tuple(shape), strides, dtype)
    return functools.partial(allocate, shape, dtype, like.new_empty(0))


def launch(plan: Launch, inputs: Sequence[Tensor | None], into: Sequence[Tensor] | None = None) -> list[Any]:
    if (active := recording.current.get()) is None:
        return _launch(plan, inputs, into, None)
    active.failed |= into is not None
    with active.step():
        return _launch(plan, inputs, into, active)


def _launch(plan: Launch, inputs: Sequence[Any], into: Sequence[Tensor] | None, active: Recording | None) -> list[Any]:
    first = inputs[0] if inputs[0] is not None else next(x for x in inputs if x is not None)
    device = first.get_device()
    if device >= 0 and device != compat.current_device():
        if active is not None:
            active.failed = True
        with torch.cuda.device(device):
            return _launch(plan, inputs, into, None)
    outputs = [spec and _output(spec, inputs, first) for spec in plan.outputs] if into is None else list(into)
    if plan.programs == 0:
        return outputs
    # The kernel never touches an absent array, so any pointer can stand for it.
    arrays, stand_in, dtype = (*inputs, *outputs), first.data_ptr(), first.dtype
    addresses = [stand_in if x is None else x.data_ptr() for x in arrays]
    pointers = tuple([dtype if x is None else x.dtype for x in arrays]), tuple([at % 16 == 0 for at in addresses])
    start = plan.compiled.get((device, pointers))
    if start is None:
        start = _interpreted(plan, pointers[0]) if device < 0 else _compiled(plan, pointers, device)
        plan.compiled[device, pointers] = start
    start(addresses)
    if active is not None:
        pairs: Iterable[tuple[Any, Output | None]] = zip(outputs, plan.outputs, strict=True)
        made = [(x, spec.zeroed) for x, spec in pairs if spec and spec.reuses is None]
        active.launch(start, [first if x is None else x for x in arrays], made)
    return outputs


def _output(spec: Output, inputs: Sequence[Any], like: Tensor) -> Tensor:
    if spec.reuses is not None:
        return inputs[spec.reuses]
    x = allocate(spec.shape, _DTYPES[spec.dtype], like)
    return x.zero_() if spec.zeroed else x


def _interpreted(plan: Launch, dtypes: Sequence[torch.dtype]) -> Start:
    from xkern.launch.interpreter import interpret

    names = [DTYPE_NAMES[dtype] for dtype in dtypes]
    return lambda addresses: interpret(plan, list(zip(addresses, names, strict=True)))


def _compiled(plan: Launch, pointers: _Pointers, device: int) -> Start:
    """Binds once, so that later calls skip Triton's inspection of each argument."""
    signature = signature_of(plan)
    given = signature.scalars(plan.arguments)
    scalars, programs = [x if type(x) is int else float(x) for x in given], plan.programs
    wide = None if min(scalars) >= -(2**31) and max(scalars) < 2**31 else tuple(map(scalar_dtype, given))
    variant = plan.kernel, signature.constants(plan.arguments), plan.warps, plan.stages, pointers, wide, device
    if (loaded := _loaded.get(variant)) is None:
        loaded = _loaded[variant] = _load(plan, pointers, device)
    kernel, run, unhooked, constants, runtime = loaded
    split, current_stream = len(pointers[0]) - len(plan.outputs), compat.current_raw_stream
    descriptors = tuple(plan.descriptors.items())

    def start(addresses: Sequence[Any]) -> None:
        if descriptors:
            addresses = list(addresses)
            for n, descriptor in descriptors:
                addresses[n] = described(descriptor, addresses[n])
        inputs, outputs, stream = addresses[:split], addresses[split:], current_stream(device)
        before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
        # Only profilers set these hooks, and describing a launch to them takes microseconds.
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            kernel[programs, 1, 1](*inputs, *scalars, *outputs, *constants, stream=stream)
        else:
            run(programs, 1, 1, stream, *unhooked, *inputs, *scalars, *outputs, *constants)

    return start


@functools.lru_cache(maxsize=1024)
def described(descriptor: Descriptor, address: int) -> _TensorDescriptor:
    """Triton's form of a descriptor. Its own class would check the same shapes at each call."""
    return _TensorDescriptor(_Address(address), list(descriptor.shape), list(descriptor.strides))


def _load(plan: Launch, pointers: _Pointers, device: int) -> _Loaded:
    from triton import knobs

    from xkern.launch.compiler import Pointer, compile_plan

    major, minor = torch.cuda.get_device_capability(device)
    described = [Pointer(DTYPE_NAMES[dtype], aligned) for dtype, aligned in zip(*pointers, strict=True)]
    kernel = compile_plan(plan, described, 10 * major + minor, device)
    run = kernel.run  # this loads it, which sets `function`
    unhooked = kernel.function, kernel.packed_metadata, None, None, None
    return _Loaded(kernel, run, unhooked, tuple(bind(plan).constants.values()), knobs.runtime)

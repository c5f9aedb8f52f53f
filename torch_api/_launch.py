"""The one place where PyTorch starts a Triton kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_api import _compat, _tape
from torch_api._tape import Start
from xkern.launch.plan import Launch
from xkern.launch.signature import bind

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


def allocate(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def allocator(shape: tuple[int, ...], dtype: torch.dtype, like: Tensor) -> Callable[[], Tensor]:
    """For many such arrays on the current device. On a GPU it skips the dispatcher, as compiled PyTorch code does."""
    if like.is_cuda:
        strides = torch.empty(shape, device="meta").stride()
        return functools.partial(_compat.empty_cuda, tuple(shape), strides, dtype)
    return functools.partial(allocate, shape, dtype, like.new_empty(0))


def launch(plan: Launch, inputs: Sequence[Tensor | None], into: Sequence[Tensor] | None = None) -> list[Any]:
    first = inputs[0] if inputs[0] is not None else next(x for x in inputs if x is not None)
    if into is None:
        outputs = [spec and allocate(spec.shape, _DTYPES[spec.dtype], first) for spec in plan.outputs]
    else:
        outputs = list(into)
    if plan.programs == 0:
        return outputs
    # The kernel never touches an absent array, so any pointer can stand for it.
    tensors: list[Any] = [first if x is None else x for x in (*inputs, *outputs)]
    addresses = [x.data_ptr() for x in tensors]
    device = first.get_device()
    if device >= 0 and device != _compat.current_device():
        with torch.cuda.device(device):
            launch(plan, inputs, tensors[len(inputs) :])
        return outputs
    variant = (device, *[x.dtype for x in tensors], *[at % 16 == 0 for at in addresses])
    start = plan.compiled.get(variant)
    if start is None:
        start = plan.compiled[variant] = _interpreted(plan, tensors) if device < 0 else _compiled(plan, tensors, device)
    start(addresses)
    if (recording := _tape.current.get()) is not None:
        recording.failed |= into is not None
        recording.launch(start, tensors, [x for x in outputs if x is not None])
    return outputs


def _interpreted(plan: Launch, tensors: Sequence[Tensor]) -> Start:
    from xkern.launch.interpreter import interpret

    dtypes = [DTYPE_NAMES[x.dtype] for x in tensors]
    return lambda addresses: interpret(plan, list(zip(addresses, dtypes, strict=True)))


def _compiled(plan: Launch, tensors: Sequence[Tensor], device: int) -> Start:
    """Compiles and binds once, so that later calls skip Triton's inspection of each argument."""
    from triton import knobs

    from xkern.launch.compiler import Pointer, compile_plan

    pointers = [Pointer(DTYPE_NAMES[x.dtype], x.data_ptr() % 16 == 0) for x in tensors]
    major, minor = torch.cuda.get_device_capability(device)
    kernel = compile_plan(plan, pointers, 10 * major + minor, device)
    with_hooks, programs = kernel[plan.programs, 1, 1], plan.programs
    run, unhooked = kernel.run, (kernel.function, kernel.packed_metadata, None, None, None)
    bound = bind(plan)
    scalars = [x if isinstance(x, int) else float(x) for x in bound.scalars]
    constants, split = tuple(bound.constants.values()), len(tensors) - len(plan.outputs)
    current_stream, runtime = _compat.current_raw_stream, knobs.runtime

    def start(addresses: Sequence[int]) -> None:
        inputs, outputs, stream = addresses[:split], addresses[split:], current_stream(device)
        before, after = runtime.launch_enter_hook, runtime.launch_exit_hook
        # Only profilers set these hooks, and describing a launch to them takes microseconds.
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            with_hooks(*inputs, *scalars, *outputs, *constants, stream=stream)
        else:
            run(programs, 1, 1, stream, *unhooked, *inputs, *scalars, *outputs, *constants)

    return start

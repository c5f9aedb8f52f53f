"""A kernel on its device, and the shortest way into it. Triton's own wrappers take longer than the launch."""

import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.driver import make_tensordesc_arg

from xkern.launch.plan import Launch
from xkern.launch.signature import arguments_of, signature_of

_RUNTIME = triton.knobs.runtime
_loading = threading.Lock()


class TensorDescriptor(NamedTuple):
    """The fields that Triton's launcher reads. Its own class would check the same shapes at each call."""

    base: Any
    shape: list[int]
    strides: list[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


class LoadedKernel:
    def __init__(self, plan: Launch, kernel: Any) -> None:
        """`kernel` is compiled for `plan`."""
        with _loading:  # another thread would find `run` set, and `function` not yet
            run = kernel.run
        self.kernel, self.run, self.constants = kernel, run, tuple(arguments_of(plan).constants.values())
        self.unhooked: tuple[Any, ...] = kernel.function, kernel.packed_metadata, None, None, None
        places = sorted(signature_of(plan).places[name] for name in plan.descriptors)
        encoders: list[Callable[..., list[Any]] | None] = [None] * len(places)
        if triton.__version__.startswith("3.6.") and not (run.global_scratch_size or run.profile_scratch_size):
            # `run` only adds these four arguments, and `launch` searches all others for descriptors.
            added = run.launch_cooperative_grid, run.launch_pdl, None, None
            self.unhooked, self.run = (kernel.function, *added, *self.unhooked[1:]), run.launch
            if places:
                self.run = inspect.getclosurevars(run.launch).nonlocals["launcher"]
                encoders = [functools.partial(make_tensordesc_arg, metadata=x) for x in kernel.metadata.tensordesc_meta]
        self.descriptors = [*zip(places, encoders, strict=True)][::-1]  # an encoded one moves those after it

    def start(self, programs: int, stream: int, read: list[Any], scalars: Sequence[Any], written: list[Any]) -> None:
        """An array is its address, or else its descriptor's first three fields. This uses up both lists."""
        before, after, inputs = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook, len(read)
        # Only profilers set these hooks, and describing a launch to them takes microseconds.
        is_hooked = getattr(before, "calls", before) or getattr(after, "calls", after)
        for place, encode in self.descriptors:
            arrays, at = (read, place) if place < inputs else (written, place - inputs)
            descriptor = TensorDescriptor(*arrays[at])
            arrays[at : at + 1] = encode(descriptor) if encode and not is_hooked else [descriptor]
        if is_hooked:
            self.kernel[programs, 1, 1](*read, *scalars, *written, *self.constants, stream=stream)
        else:
            self.run(programs, 1, 1, stream, *self.unhooked, *read, *scalars, *written, *self.constants)

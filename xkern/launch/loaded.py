"""A kernel on its device, and the shortest way into it. Triton's own wrappers take longer than the launch."""

import functools
import inspect
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.driver import make_tensordesc_arg

from xkern.launch.plan import Descriptor, Launch
from xkern.launch.signature import arguments_of, signature_of

_RUNTIME = triton.knobs.runtime
_MOST_ENCODED = 128  # for each parameter. An allocator hands a model's layers the same addresses at each step
_loading = threading.Lock()


class _Base(NamedTuple):
    address: int

    def data_ptr(self) -> int:
        return self.address


class TensorDescriptor(NamedTuple):
    """The fields that Triton's launcher reads. Its own class would check the same shapes at each call."""

    base: _Base
    shape: list[int]
    strides: list[int]
    padding: str = "zero"
    round_f32_to_tf32: bool = False


def described(address: int, form: Descriptor) -> TensorDescriptor:
    return TensorDescriptor(_Base(address), [*form.shape], [*form.strides])


def _encoder(metadata: Any) -> Any:
    """It gives the arguments that stand for a descriptor in the compiled launcher."""
    return functools.lru_cache(_MOST_ENCODED)(lambda *given: make_tensordesc_arg(described(*given), metadata))


class LoadedKernel:
    def __init__(self, plan: Launch, kernel: Any) -> None:
        """`kernel` is compiled for `plan`."""
        with _loading:  # another thread would find `run` set, and `function` not yet
            run = kernel.run
        self.kernel, self.run, self.constants = kernel, run, tuple(arguments_of(plan).constants.values())
        self.unhooked: tuple[Any, ...] = kernel.function, kernel.packed_metadata, None, None, None
        places = [(name, place) for name, place in signature_of(plan).places.items() if name in plan.descriptors]
        encoders: list[Any] = [None] * len(places)
        if triton.__version__.startswith("3.6.") and not (run.global_scratch_size or run.profile_scratch_size):
            # `run` only adds these four arguments, and `launch` searches all others for descriptors.
            added = run.launch_cooperative_grid, run.launch_pdl, None, None
            self.unhooked, self.run = (kernel.function, *added, *self.unhooked[1:]), run.launch
            if places:
                self.run = inspect.getclosurevars(run.launch).nonlocals["launcher"]
                encoders = [*map(_encoder, kernel.metadata.tensordesc_meta)]
        self.descriptors = [*zip(places, encoders, strict=True)][::-1]  # an encoded one moves those after it

    def start(self, plan: Launch, stream: int, read: list[Any], scalars: Sequence[Any], written: list[Any]) -> None:
        """It takes the addresses of the inputs and of the outputs, and uses up both lists."""
        before, after, inputs = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook, len(read)
        # Only profilers set these hooks, and describing a launch to them takes microseconds.
        is_hooked = getattr(before, "calls", before) or getattr(after, "calls", after)
        for (name, place), encode in self.descriptors:
            arrays, at = (read, place) if place < inputs else (written, place - inputs)
            given = arrays[at], plan.descriptors[name]
            arrays[at : at + 1] = encode(*given) if encode and not is_hooked else [described(*given)]
        if is_hooked:
            self.kernel[plan.programs, 1, 1](*read, *scalars, *written, *self.constants, stream=stream)
        else:
            self.run(plan.programs, 1, 1, stream, *self.unhooked, *read, *scalars, *written, *self.constants)

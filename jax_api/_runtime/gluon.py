"""Starts a Gluon kernel. This hands the PTX and the descriptors to jaxlib's own Triton call, which is not public.

jax-triton can do the same from 0.4.1, but that needs a newer Triton than the one the kernels are tuned with.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib import version

from xkern.launch.plan import Descriptor, Launch
from xkern.launch.signature import TRITON_TYPES, arguments_of, gluon_obstacle, scalar_dtype, signature_of


def obstacle(arch: int) -> str | None:
    if version.__version_info__ < (0, 11, 1):
        needs = f"it needs jaxlib 0.11.1 or later, and so Python 3.12, and this is jaxlib {version.__version__}"
        return gluon_obstacle(arch) or needs
    return gluon_obstacle(arch)


def start(plan: Launch, specs: Sequence[jax.ShapeDtypeStruct], *inputs: jax.Array) -> Any:
    from jaxlib import gpu_triton

    from xkern.launch.compiler import Pointer, compile_plan

    arrays: list[Any] = [*inputs, *specs]
    outputs = (*[None] * len(inputs), *plan.outputs)
    # An absent output has the first input's type, as in PyTorch, so that both find one kernel in Triton's cache.
    dtypes = [x.dtype.name for x in inputs] + [x.dtype if x else inputs[0].dtype.name for x in plan.outputs]
    kernel = compile_plan(plan, list(map(Pointer, dtypes)), 90)
    facts, parameters = kernel.metadata, []
    encodings = iter(facts.tensordesc_meta)
    places = signature_of(plan).places
    for (name, place), x, output in zip(places.items(), arrays, outputs, strict=True):
        if place == len(inputs):
            parameters += [_scalar(gpu_triton, value) for value in arguments_of(plan).scalars]
        if name in plan.descriptors:
            parameters += _described(gpu_triton, plan.descriptors[name], next(encodings))
        else:
            zeroed = output is not None and output.zeroed
            parameters.append(gpu_triton.create_array_parameter(zeroed * math.prod(x.shape) * x.dtype.itemsize, 16))
    # `facts.num_warps` counts the warps of all partitions, and the plan only those of the first.
    binary = gpu_triton.TritonKernel(facts.name, facts.num_warps, 1, facts.shared, kernel.asm["ptx"], "", 90)
    call = gpu_triton.TritonKernelCall(binary, plan.programs, 1, 1, parameters).to_proto(plan.kernel, b"")
    reused = {places[x.reuses]: n for n, x in enumerate(plan.outputs) if x and x.reuses is not None}
    run = jax.ffi.ffi_call("triton_kernel_call_ffi", specs, input_output_aliases=reused)
    return run(*inputs, opaque=zlib.compress(call))


def _scalar(library: Any, value: Any) -> Any:
    number = value if isinstance(value, int) else float(value)
    return library.create_scalar_parameter(number, TRITON_TYPES[scalar_dtype(value)])


def _described(library: Any, descriptor: Descriptor, encoding: dict[str, Any]) -> list[Any]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    element, (shape, strides, _) = TMA_DTYPE_DEVICE_TO_HOST[encoding["elem_type"]], descriptor
    return [
        library.create_tma_descriptor_parameter(
            element, encoding["swizzle"], shape, strides, encoding["block_size"], 0
        ),
        *(library.create_scalar_parameter(size, "i32") for size in shape),
        *(library.create_scalar_parameter(stride, "i64") for stride in strides),
    ]

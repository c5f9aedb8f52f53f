"""Compiles a launch plan for a given GPU. Needs Triton, but no GPU."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from xkern.launch.plan import Launch
from xkern.launch.signature import TRITON_TYPES, bind, scalar_dtype


class Pointer(NamedTuple):
    dtype: str
    aligned: bool = True  # to 16 bytes


def compile_plan(plan: Launch, pointers: Sequence[Pointer], arch: int, device: int = 0) -> Any:
    """`pointers` describes the inputs and then the outputs."""
    bound = bind(plan)
    input_count = len(pointers) - len(plan.outputs)
    scalars = [scalar_dtype(value) for value in bound.scalars]
    parameters = (*pointers[:input_count], *scalars, *pointers[input_count:])
    constants = tuple(bound.constants.items())
    return compile_variant(bound.kernel, parameters, constants, plan.warps, plan.stages, arch, device)


@functools.cache
def compile_variant(
    kernel: Any,
    parameters: tuple[Pointer | str, ...],
    constants: tuple[tuple[str, Any], ...],
    warps: int,
    stages: int,
    arch: int,
    _device: int,  # a compiled kernel is loaded onto one device
) -> Any:
    types = ["*" + TRITON_TYPES[p.dtype] if isinstance(p, Pointer) else TRITON_TYPES[p] for p in parameters]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = [index for index, p in enumerate(parameters) if isinstance(p, Pointer) and p.aligned]
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    # Kernels ask for each FMA by name, so rounding does not depend on which ptxas assembles them.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
    source = ASTSource(kernel, signature, dict(constants), hints)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)

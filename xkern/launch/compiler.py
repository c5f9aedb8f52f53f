"""Compiles a launch plan for a given GPU. Needs Triton, but no GPU."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.cache import get_cache_manager

from xkern.launch.narrowing import narrowed
from xkern.launch.plan import ITEM_SIZE, Launch
from xkern.launch.signature import TRITON_TYPES, arguments_of, scalar_dtype, signature_of

_GLUON_PTX = 87  # jaxlib assembles the PTX again, so this is the oldest that the kernels allow, CUDA 12.8's


class Pointer(NamedTuple):
    dtype: str
    aligned: bool = True  # to 16 bytes


def compile_plan(plan: Launch, pointers: Sequence[Pointer], arch: int, device: int = 0) -> Any:
    """`pointers` describes the inputs and then the outputs."""
    given, input_count = arguments_of(plan), len(pointers) - len(plan.outputs)
    arrays: list[Pointer | str] = list(pointers)
    for name, descriptor in plan.descriptors.items():
        place = signature_of(plan).places[name]
        arrays[place] = _descriptor_type(pointers[place].dtype, descriptor.block)
    scalars = [TRITON_TYPES[scalar_dtype(value)] for value in given.scalars]
    parameters = (*arrays[:input_count], *scalars, *arrays[input_count:])
    # Kernels ask for each FMA by name, so rounding does not depend on which ptxas assembles them.
    options = {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": False}
    options |= {"maxnreg": plan.registers, "ptx_version": _GLUON_PTX} if plan.gluon else {}
    constants = tuple(given.constants.items())
    return compile_variant(given.kernel, parameters, constants, tuple(options.items()), plan.channels, arch, device)


def shared_layout(dtype: str, block: tuple[int, ...]) -> Any:
    """Of a descriptor's block. Only operands of products are swizzled, and none of those is fp32."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout(0 if dtype == "float32" else 128, 8 * ITEM_SIZE[dtype], len(block))


def _descriptor_type(dtype: str, block: tuple[int, ...]) -> str:
    return f"tensordesc<{TRITON_TYPES[dtype]}{list(block)},{shared_layout(dtype, block)!r}>"


@functools.cache
def compile_variant(
    kernel: Any,
    parameters: tuple[Pointer | str, ...],
    constants: tuple[tuple[str, Any], ...],
    options: tuple[tuple[str, Any], ...],
    channels: int,
    arch: int,
    _device: int,  # a compiled kernel is loaded onto one device
) -> Any:
    types = ["*" + TRITON_TYPES[p.dtype] if isinstance(p, Pointer) else p for p in parameters]
    signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
    aligned = [index for index, p in enumerate(parameters) if isinstance(p, Pointer) and p.aligned]
    hints = {(index,): [["tt.divisibility", 16]] for index in aligned}
    source = _source_type(kernel)(kernel, signature, dict(constants), hints)
    build = functools.partial(triton.compile, source, target=GPUTarget("cuda", arch, 32))
    compiled = build(options=dict(options))
    if not channels:
        return compiled
    ptx = narrowed(compiled.asm["ptx"], channels)
    path = get_cache_manager(hashlib.sha256(ptx.encode()).hexdigest()).put(ptx, "narrowed.ptx")
    return build(options=dict(options, ir_override=path))


def _source_type(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource

"""The one place where JAX starts a Triton kernel: through jax-triton on a GPU, in the interpreter on a CPU."""

import functools
import importlib.metadata
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_api._runtime import compat, gluon
from jax_api._runtime.transforms import vary_like
from xkern.framework import Target
from xkern.launch.plan import Launch, Output
from xkern.launch.signature import arguments_of

# jax-triton passes neither None nor a null pointer, so an absent output gets a small real one.
_UNUSED = Output((1,), "float32")


def _version(package: str) -> tuple[int, ...]:
    return tuple(int(part) for part in importlib.metadata.version(package).split(".")[:2])


def jax_triton_obstacle() -> str | None:
    if importlib.util.find_spec("jax_triton") is None:
        return "jax-triton is not installed (pip install jax-triton)"
    return None


@functools.cache
def _import_jax_triton() -> Any:
    from jaxlib import gpu_triton

    if not hasattr(gpu_triton, "TritonKernel"):
        raise ImportError("JAX's CUDA plugin is missing, or of another version than jaxlib; pip install 'jax[cuda13]'")
    # Its import empties or deletes this variable, which breaks PyTorch's Triton in the same process.
    cache = os.environ.get("TRITON_CACHE_DIR")
    try:
        import jax_triton
    finally:
        os.environ.pop("TRITON_CACHE_DIR", None)
        if cache:
            os.environ["TRITON_CACHE_DIR"] = cache
    return jax_triton


def launch(plan: Launch, inputs: Sequence[jax.Array | None], target: Target) -> list[Any]:
    first = next(x for x in inputs if x is not None)
    specs = [jax.ShapeDtypeStruct(*(spec or _UNUSED)[:2]) for spec in plan.outputs]
    if plan.programs == 0:
        results = [jax.numpy.zeros(spec.shape, spec.dtype) for spec in specs]
    else:
        start = functools.partial(_on_gpu, target.arch) if target.gpu else _in_interpreter
        # Ops that can fold a vmapped axis into their own batch do so before they come here.
        mapped = jax.custom_batching.sequential_vmap(
            functools.partial(gluon.start if plan.gluon else start, plan, specs)
        )
        results = mapped(*(first if x is None else x for x in inputs))
    # Custom calls lose the axes over which their results vary, and shard_map would sum their gradients.
    return [spec and vary_like(result, *inputs) for spec, result in zip(plan.outputs, results, strict=True)]


def _ptx_version(arch: int) -> int:
    """jaxlib assembles the PTX with a ptxas of its own, which may be older than Triton's.

    So this is what CUDA 12.6, the oldest that JAX takes, can read, or else the first CUDA for that GPU.
    """
    return 85 if arch < 100 else {100: 87, 120: 87, 103: 88, 121: 88}.get(arch, 90)


def _zeroed(plan: Launch) -> tuple[int, ...]:
    return tuple(n for n, x in enumerate(plan.outputs) if x is not None and x.zeroed)


def _on_gpu(arch: int, plan: Launch, specs: list[jax.ShapeDtypeStruct], *inputs: jax.Array) -> Any:
    jax_triton, given = _import_jax_triton(), arguments_of(plan)
    keywords: dict[str, Any]
    if _version("jax-triton") >= (0, 4):
        keywords = {
            "out_type": specs,
            "backend_options": {"enable_fp_fusion": False, "ptx_version": _ptx_version(arch)},
        }
    else:
        compat.pin_ptx_version(_ptx_version)
        keywords = {"out_shape": specs, "enable_fp_fusion": False}
    return jax_triton.triton_call(
        *inputs,
        *given.scalars,
        kernel=given.kernel,
        grid=plan.programs,
        name=plan.kernel,
        num_warps=plan.warps,
        num_stages=plan.stages,
        compute_capability=arch,
        zeroed_outputs=_zeroed(plan),
        **keywords,
        **given.constants,
    )


def _in_interpreter(plan: Launch, specs: list[jax.ShapeDtypeStruct], *inputs: jax.Array) -> Any:
    from xkern.launch.interpreter import interpret

    def run(*arrays: Any) -> list[np.ndarray]:
        outputs = [allocate(spec) for spec in specs]
        for n in _zeroed(plan):
            outputs[n].fill(0)
        buffers = [*(np.ascontiguousarray(x) for x in arrays), *outputs]
        interpret(plan, [(x.ctypes.data, x.dtype.name) for x in buffers])
        return outputs

    return jax.pure_callback(run, specs, *inputs)


def allocate(spec: jax.ShapeDtypeStruct) -> np.ndarray:
    return np.empty(spec.shape, spec.dtype)

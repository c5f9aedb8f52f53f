"""JAX's side of `xkern.framework`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_api._runtime import gluon
from jax_api._runtime.launch import jax_triton_obstacle, launch
from jax_api._runtime.transforms import vary_like
from jax_api._runtime.vendors import Cudnn
from xkern.framework import Framework, Target
from xkern.launch.plan import ArraySpec, Launch, dense_spec
from xkern.launch.signature import triton_obstacle

_TF32_SETTINGS = ("tensorfloat32", "high", "TF32_TF32_F32")


class JaxFramework(Framework):
    """A traced array has no device, so each instance stands for one kind of device."""

    xp = jnp

    def __init__(self, target: Target) -> None:
        self._target, self.vendor_kernels = target, {"cudnn": Cudnn}

    def is_array(self, x: object) -> bool:
        return isinstance(x, Array | np.ndarray)

    def is_unread(self, scalar: Array, beside: Array) -> bool:  # noqa: ARG002
        return isinstance(scalar, jax.core.Tracer)

    def dtype_name(self, dtype: Any) -> str:
        return np.dtype(dtype).name

    def device(self, x: Array) -> None:  # noqa: ARG002
        return None

    def target(self, x: Array) -> Target:  # noqa: ARG002
        return self._target

    def describe(self, x: Array) -> ArraySpec:
        return dense_spec(x.shape, x.dtype.name)

    def unit_stride(self, x: Array) -> Array:
        return x

    def dense(self, x: Array) -> Array:
        return x

    def launch(self, plan: Launch, inputs: Sequence[Array | None], into: Sequence[Array] | None = None) -> list[Any]:
        if into is not None:
            raise TypeError("JAX arrays cannot be written in place")
        return launch(plan, inputs, self._target)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def bitcast(self, x: Array, dtype: str) -> Array:
        return x.view(dtype)

    def full(self, shape: Sequence[int], value: float, dtype: str, like: Array) -> Array:
        return vary_like(jnp.full(shape, value, dtype), like)

    def arange(self, count: int, like: Array) -> Array:  # noqa: ARG002
        return jnp.arange(count, dtype=jnp.int32)

    def pad(self, x: Array, axis: int, before: int, after: int, value: float = 0) -> Array:
        widths = [(before, after) if index == axis else (0, 0) for index in range(x.ndim)]
        return jnp.pad(x, widths, constant_values=value) if before or after else x

    def narrow(self, x: Array, axis: int, start: int | Array, size: int) -> Array:
        if isinstance(start, int):
            return lax.slice_in_dim(x, start, start + size, axis=axis)
        return lax.dynamic_slice_in_dim(x, start, size, axis)

    def sum_by_index(self, rows: Array, index: Array, count: int) -> Array:
        return jax.ops.segment_sum(rows, index, count)

    def add_rows(self, x: Array, index: Array, rows: Array) -> Array:
        return x.at[self.arange(len(x), x)[:, None], index].add(rows)

    def running_max(self, x: Array, axis: int) -> Array:
        return lax.cummax(x, axis)

    def exact_matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)

    def divide(self, a: Array, b: Array) -> Array:
        # XLA's fp32 division is approximate. This product is close enough to round as the quotient does.
        with jax.enable_x64():
            return (a.astype(jnp.float64) * (1 / b.astype(jnp.float64))).astype(jnp.float32)

    def einsum(self, equation: str, a: Array, b: Array) -> Array:
        precision = lax.Precision.HIGH if self.tf32_allowed() else lax.Precision.HIGHEST
        return jnp.einsum(equation, a, b, precision=precision)

    def tf32_allowed(self) -> bool:
        return jax.default_matmul_precision.value in _TF32_SETTINGS

    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
        return lax.scan(step, carry, jnp.arange(count, dtype=jnp.int32))


@functools.cache
def device_framework(device: Any) -> JaxFramework:
    if device.platform == "cpu":
        return JaxFramework(Target(False, 0, triton_obstacle(False, 0)))
    if "cuda" not in device.client.platform_version.lower():
        return JaxFramework(Target(False, 0, f"it runs on NVIDIA GPUs and CPUs, not on {device.device_kind}"))
    arch = int(device.compute_capability.replace(".", ""))
    no_triton = triton_obstacle(True, arch) or jax_triton_obstacle()
    return JaxFramework(Target(True, arch, no_triton, no_triton or gluon.obstacle(arch), device.core_count))


def framework_for(x: object) -> JaxFramework:
    """For the device of `x`, or for JAX's default device where `x` is traced or on the host."""
    if isinstance(x, Array) and not isinstance(x, jax.core.Tracer):
        return device_framework(next(iter(x.sharding.addressable_devices)))
    default = jax.default_device.value
    is_device = default is not None and not isinstance(default, str)
    return device_framework(default if is_device else jax.local_devices(backend=default)[0])

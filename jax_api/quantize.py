"""Quantization for JAX. Neither function has a gradient."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_api._runtime.framework import JaxFramework, framework_for
from jax_api._runtime.partitioning import letters, without_gradient
from jax_api._runtime.transforms import over_leading_axes
from xkern import docstrings, validate
from xkern.backends import requested
from xkern.formats import FORMATS
from xkern.ops import quantize as shared
from xkern.scalars import plain_scalars


@docstrings.quantize
@plain_scalars
def quantize(
    x: Array, format: str = "int8", *, scale_rounding: str = "ceil", backend: str | None = None
) -> tuple[Array, Array]:
    """Returns `data` and `scales`, with one scale for each group along the last axis."""
    fw = framework_for(x)
    shared.check_quantize(fw, x, format, scale_rounding, backend)
    return _quantize(fw, format, scale_rounding == "ceil", requested(backend), x)


@docstrings.quantize
@plain_scalars
def dequantize(
    data: Array, scales: Array, format: str, *, dtype: DTypeLike = jnp.float32, backend: str | None = None
) -> Array:
    """`data * scale`, rounded to `dtype`."""
    fw = framework_for(data)
    shared.check_quantized(fw, data, scales, format, backend)
    validate.one_of("dtype", fw.dtype_name(dtype), validate.FLOATS)
    return _dequantize(fw, format, fw.dtype_name(dtype), requested(backend), data, scales)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _quantize(fw: JaxFramework, format: str, ceil: bool, backend: str, x: Array) -> tuple[Array, Array]:
    def axes(x: Array) -> tuple[Any, Any]:
        return _rows(x), (_rows(x),) * 2

    def compute(x: Array) -> tuple[Array, Array]:
        return shared.quantize(fw, x, FORMATS[format], ceil, backend)

    return without_gradient(fw, backend, compute, axes, over_leading_axes, x)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _dequantize(fw: JaxFramework, format: str, dtype: str, backend: str, data: Array, scales: Array) -> Array:
    def axes(data: Array, scales: Array) -> tuple[Any, Any]:
        return (_rows(data), _rows(data).ljust(scales.ndim, ".")), _rows(data)

    def compute(data: Array, scales: Array) -> Array:
        return shared.dequantize(fw, data, scales, FORMATS[format], dtype, backend)

    return without_gradient(fw, backend, compute, axes, over_leading_axes, data, scales)


def _rows(x: Array) -> str:
    return f"{letters(x.ndim - 1)}."

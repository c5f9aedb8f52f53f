"""Quantization for PyTorch. Neither function has a gradient."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.binding import bound
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings, validate
from xkern.formats import FORMATS
from xkern.launch.plan import Bound
from xkern.ops import quantize as shared


def _bind_dequantize(data: Tensor, scales: Tensor, format: str, dtype: torch.dtype, backend: str | None) -> Bound:
    return shared.bind_dequantize(TORCH, data, scales, format, TORCH.dtype_name(dtype), backend)


@docstrings.quantize
@bound(functools.partial(shared.bind_quantize, TORCH), ["x"])
@plain_scalars
def quantize(
    x: Tensor, format: str = "int8", *, scale_rounding: str = "ceil", backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `data` and `scales`, with one scale for each group along the last axis."""
    shared.check_quantize(TORCH, x, format, scale_rounding, backend)
    return _quantize(x.detach(), format, scale_rounding == "ceil", backend)


@docstrings.quantize
@bound(_bind_dequantize, ["data", "scales"])
@plain_scalars
def dequantize(
    data: Tensor, scales: Tensor, format: str, *, dtype: torch.dtype = torch.float32, backend: str | None = None
) -> Tensor:
    """`data * scale`, rounded to `dtype`."""
    shared.check_quantized(TORCH, data, scales, format, backend)
    validate.one_of("dtype", TORCH.dtype_name(dtype), validate.FLOATS)
    return _dequantize(*as_bytes(data, scales, format), format, TORCH.dtype_name(dtype), backend)


def as_bytes(data: Tensor, scales: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The same memory without gradients, in types that every part of PyTorch handles."""
    return data.detach().view(torch.uint8), scales.detach().view(getattr(torch, FORMATS[format].scale_dtype))


def _fake_quantize(x: Tensor, format: str, *_: Any) -> tuple[Tensor, Tensor]:
    fmt = FORMATS[format]
    data_shape, scale_shape = shared.quantized_shapes(tuple(x.shape), fmt)
    return (
        x.new_empty(data_shape, dtype=getattr(torch, fmt.dtype)),
        x.new_empty(scale_shape, dtype=getattr(torch, fmt.scale_dtype)),
    )


def _fake_dequantize(data: Tensor, _scales: Tensor, format: str, dtype: str, _backend: Any) -> Tensor:
    return data.new_empty(shared.decoded_shape(tuple(data.shape), FORMATS[format]), dtype=getattr(torch, dtype))


_quantize = define(
    "quantize(Tensor x, str format, bool ceil, str? backend) -> (Tensor, Tensor)",
    lambda x, format, *rest: shared.quantize(TORCH, x, FORMATS[format], *rest),
    _fake_quantize,
)
_dequantize = define(
    "dequantize(Tensor data, Tensor scales, str format, str dtype, str? backend) -> Tensor",
    lambda data, scales, format, *rest: shared.dequantize(TORCH, data, scales, FORMATS[format], *rest),
    _fake_dequantize,
)

"""Quantization of arrays, and of the messages that ranks exchange.

A message is one row of bytes: the data of whole groups, then their scales (`Format.message_bytes`).
"""

import math
from typing import Any, NamedTuple

import numpy as np

from xkern import formats, validate
from xkern.backends import check_backend, choose
from xkern.formats import MINIFLOAT, Format
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Bound, Launch, Output, Run, cdiv, planner, stride_unit
from xkern.ops import codecs


class Pieces(NamedTuple):
    """`total` elements cut into `rows` rows of `length`. The last rows may be short or empty."""

    total: int
    rows: int
    length: int

    def groups(self, fmt: Format) -> int:
        return cdiv(self.length, fmt.group)


class Reduction(NamedTuple):
    """How to add the rows up: in the order rank, rank + 1, and so on."""

    rank: int | Array
    mean: bool


def check_quantize(fw: Framework, x: Array, name: str, scale_rounding: str, backend: str | None) -> None:
    fmt = formats.lookup(name)
    validate.array(fw, "x", x, validate.FLOATS)
    _check_groups("x", x, fmt.group, name)
    validate.one_of("scale_rounding", scale_rounding, ("ceil", "floor"))
    if scale_rounding == "floor" and not fmt.power_of_two:
        raise validate.invalid("scale_rounding", scale_rounding, f"'ceil' for {name}, whose scales are not rounded")
    check_backend(backend)


def check_quantized(fw: Framework, data: Array, scales: Array, name: str, backend: str | None) -> None:
    fmt = formats.lookup(name)
    validate.array(fw, "data", data, (fmt.dtype,))
    validate.array(fw, "scales", scales, ("uint8", "float8_e8m0fnu") if fmt.power_of_two else ("float32",), beside=data)
    check_backend(backend)
    _check_scales(data, scales, name)


def _check_groups(argument: str, x: Array, size: int, name: str) -> None:
    if x.ndim == 0 or x.shape[-1] % size:
        raise validate.wrong_shape(argument, x, f"[..., H] with H a multiple of {size} for {name}")


def _check_scales(data: Array, scales: Array, name: str) -> None:
    fmt = formats.FORMATS[name]
    _check_groups("data", data, fmt.data_bytes(1), name)
    leading, groups = tuple(data.shape[:-1]), data.shape[-1] // fmt.data_bytes(1)
    paired = fmt.power_of_two and groups % 2 == 0 and tuple(scales.shape) == (*leading, groups // 2, 2)
    if not paired and tuple(scales.shape) != (*leading, groups):
        raise validate.wrong_shape("scales", scales, (*leading, groups))


def quantized_shapes(shape: tuple[int, ...], fmt: Format) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (*shape[:-1], shape[-1] * fmt.bits // 8), (*shape[:-1], shape[-1] // fmt.group)


def decoded_shape(data_shape: tuple[int, ...], fmt: Format) -> tuple[int, ...]:
    return (*data_shape[:-1], data_shape[-1] * 8 // fmt.bits)


def bind_quantize(fw: Framework, x: Array, format: str, scale_rounding: str, backend: str | None) -> Bound:
    check_quantize(fw, x, format, scale_rounding, backend)
    fmt, arch = formats.FORMATS[format], kernel_arch(fw, x, backend)

    def plan(x: Array) -> Run:
        _check_groups("x", x, fmt.group, format)
        return _quantizer(fw, x.shape, fmt, scale_rounding == "ceil", arch)

    return plan


def bind_dequantize(fw: Framework, data: Array, scales: Array, name: str, dtype: str, backend: str | None) -> Bound:
    check_quantized(fw, data, scales, name, backend)
    validate.one_of("dtype", dtype, validate.FLOATS)
    arch = kernel_arch(fw, data, backend)

    def plan(data: Array, scales: Array) -> Run:
        _check_scales(data, scales, name)
        return _dequantizer(fw, data.shape, formats.FORMATS[name], dtype, arch)

    return plan


def kernel_arch(fw: Framework, x: Array, backend: str | None) -> int | None:
    """What the kernels are planned for; None where the portable path serves."""
    target = fw.target(x)
    return target.arch if choose(backend, target) == "triton" else None


def quantize(fw: Framework, x: Array, fmt: Format, ceil: bool, backend: str | None) -> tuple[Array, Array]:
    return _quantizer(fw, x.shape, fmt, ceil, kernel_arch(fw, x, backend))(x)


def dequantize(fw: Framework, data: Array, scales: Array, fmt: Format, dtype: str, backend: str | None) -> Array:
    return _dequantizer(fw, data.shape, fmt, dtype, kernel_arch(fw, data, backend))(data, scales)


def _quantizer(fw: Framework, shape: tuple[int, ...], fmt: Format, ceil: bool, arch: int | None) -> Run:
    count, (data_shape, scale_shape) = math.prod(shape), quantized_shapes(tuple(shape), fmt)
    outputs = (Output(data_shape, "uint8", bitcast=fmt.dtype), Output(scale_shape, fmt.scale_dtype))
    launch = None if arch is None else fw.launcher(_plan_quantize(Pieces(count, 1, count), fmt, ceil, arch, outputs))

    def run(x: Array) -> tuple[Array, Array]:
        if launch is not None:
            data, scales = launch([fw.dense(x)])
        else:
            data, scales = codecs.encode(fw, fw.dense(x).reshape((count // fmt.group, fmt.group)), fmt, ceil)
            data, scales = data.reshape(data_shape), scales.reshape(scale_shape)
        return fw.bitcast(data, fmt.dtype), scales

    return run


def _dequantizer(fw: Framework, data_shape: tuple[int, ...], fmt: Format, dtype: str, arch: int | None) -> Run:
    count = math.prod(shape := decoded_shape(tuple(data_shape), fmt))
    pieces, groups = Pieces(count, 1, count), count // fmt.group
    result = Output(shape, dtype)
    launch = None if arch is None else fw.launcher(_plan_decode(pieces, fmt, arch, result, False, False, None))

    def run(data: Array, scales: Array) -> Array:
        data, scales = fw.dense(fw.bitcast(data, "uint8")), fw.dense(fw.bitcast(scales, fmt.scale_dtype))
        if launch is not None:
            return launch([data, scales, None, None])[0]
        values = codecs.decode(fw, data.reshape((groups, fmt.data_bytes(1))), scales.reshape((groups, 1)), fmt)
        return codecs.narrow(fw, values, dtype, codecs.saturation(fmt, dtype, False)).reshape(shape)

    return run


def pack(fw: Framework, data: Array, scales: Array, fmt: Format, rows: int) -> Array:
    """Quantized arrays as `rows` equal messages."""
    groups = math.prod(scales.shape) // rows
    parts = [
        fw.bitcast(data, "uint8").reshape((rows, fmt.data_bytes(groups))),
        fw.bitcast(scales, "uint8").reshape((rows, fmt.scale_bytes(groups))),
        fw.full((rows, fmt.message_bytes(groups) - fmt.data_bytes(groups) - fmt.scale_bytes(groups)), 0, "uint8", data),
    ]
    return fw.xp.concat(parts, axis=1)


def encoder(fw: Framework, pieces: Pieces, fmt: Format, arch: int | None) -> Run:
    """The result makes one message for each piece of an array. With the kernel, it also takes an array to write to."""
    if arch is None:
        return lambda x, _into=None: _encode_portable(fw, x, pieces, fmt)
    outputs = (Output((pieces.rows, fmt.message_bytes(pieces.groups(fmt))), "uint8"), None)
    plan = _plan_quantize(pieces, fmt, True, arch, outputs)
    launch = fw.launcher(plan)
    return lambda x, into=None: (
        launch([fw.dense(x)]) if into is None else fw.launch(plan, [fw.dense(x)], [into, None])
    )[0]


def decoder(
    fw: Framework, pieces: Pieces, fmt: Format, result: Output, arch: int | None, reduction: Reduction | None = None
) -> Run:
    """The result turns messages into the pieces one after another, or with `reduction` their fp32 sum, rounded once.

    With the kernel, it also takes an array that says where each message lies, in 16-byte units from the first.
    """
    if arch is None:
        return lambda messages, _peers=None: _decode_portable(fw, messages, pieces, fmt, result, reduction)
    rank, mean = reduction or Reduction(0, False)
    traced = None if isinstance(rank, int) else rank.reshape((1,))
    summing = reduction and _Summing(rank if traced is None else None, mean)
    launch = fw.launcher(_plan_decode(pieces, fmt, arch, result, True, False, summing))

    def run(messages: Array, peers: Array | None = None) -> Array:
        start = launch if peers is None else fw.launcher(_plan_decode(pieces, fmt, arch, result, True, True, summing))
        return start([messages, None, traced, peers])[0]

    return run


def _encode_portable(fw: Framework, x: Array, pieces: Pieces, fmt: Format) -> Array:
    groups = pieces.groups(fmt)
    flat = fw.pad(x.reshape((pieces.total,)), 0, 0, pieces.rows * pieces.length - pieces.total)
    padded = fw.pad(flat.reshape((pieces.rows, pieces.length)), 1, 0, groups * fmt.group - pieces.length)
    data, scales = codecs.encode(fw, padded.reshape((pieces.rows, groups, fmt.group)), fmt, True)
    return pack(fw, data, scales, fmt, pieces.rows)


def _decode_portable(
    fw: Framework, messages: Array, pieces: Pieces, fmt: Format, result: Output, reduction: Reduction | None
) -> Array:
    groups = pieces.groups(fmt)
    split = fmt.data_bytes(groups)
    data = messages[:, :split].reshape((pieces.rows, groups, fmt.data_bytes(1)))
    scales = fw.bitcast(messages[:, split : split + fmt.scale_bytes(groups)], fmt.scale_dtype)[..., None]
    if reduction is None:
        values = codecs.decode(fw, data, scales, fmt)
    else:
        order = [(reduction.rank + step) % pieces.rows for step in range(pieces.rows)]
        terms = (codecs.decode(fw, data[row], scales[row], fmt) for row in order)
        values = sum(terms, next(terms))[None]
        if reduction.mean:
            values = fw.divide(values, fw.full((), pieces.rows, "float32", values))
    cropped = values.reshape((values.shape[0], groups * fmt.group))[:, : pieces.length].reshape((-1,))
    saturation = codecs.saturation(fmt, result.dtype, True)
    return codecs.narrow(fw, cropped[: math.prod(result.shape)], result.dtype, saturation).reshape(result.shape)


class _Summing(NamedTuple):
    rank: int | None  # None where it comes as an array
    mean: bool


def _describe(pieces: Pieces, fmt: Format, arch: int, packed: bool, kernel: str) -> tuple[dict[str, Any], int]:
    groups, unit = pieces.groups(fmt), stride_unit([pieces.length])
    tile = tiles.STREAMING[f"{kernel}_{fmt.bits}_bits" if fmt.kind != formats.HIFLOAT else f"{kernel}_hifloat"]
    arguments = {
        "count": pieces.total,
        "length": pieces.length // unit,
        "groups": groups,
        "data_stride": fmt.message_bytes(groups) // 16,
        "fmt": fmt,
        # sm_89 has the instruction too, but some Triton releases round through fp16 on the way to it.
        "NATIVE": fmt.kind == MINIFLOAT and fmt.bits == 8 and arch >= (90 if kernel == "quantize" else 89),
        "PACKED": packed,
        "UNIT": unit,
        "GROUPS": tile.elements // fmt.group,
    }
    return arguments, tile.warps


@planner
def _plan_quantize(pieces: Pieces, fmt: Format, ceil: bool, arch: int, outputs: tuple[Output | None, ...]) -> Launch:
    arguments, warps = _describe(pieces, fmt, arch, outputs[1] is None, "quantize")
    arguments.update(LARGEST_BITS=fmt.largest_bits, CEIL=ceil)
    programs = pieces.rows * cdiv(arguments["groups"], arguments["GROUPS"])
    return Launch("quantize.quantize", programs, arguments, outputs, warps)


@planner
def _plan_decode(
    pieces: Pieces, fmt: Format, arch: int, result: Output, packed: bool, remote: bool, summing: _Summing | None
) -> Launch:
    arguments, warps = _describe(pieces, fmt, arch, packed, "dequantize")
    rank, mean = summing or _Summing(0, False)
    arguments.update(
        rank=rank or 0, PIECES=pieces.rows if summing else 1, MEAN=mean, TRACED=rank is None, REMOTE=remote
    )
    largest, limit = codecs.saturation(fmt, result.dtype, packed)
    arguments.update(OVERFLOWING=_least_overflowing_scale(fmt.top_code), LARGEST=largest, LIMIT=limit)
    if summing:
        arguments["count"] = pieces.length
    programs = (1 if summing else pieces.rows) * cdiv(arguments["groups"], arguments["GROUPS"])
    return Launch("quantize.dequantize_sum", programs, arguments, (result,), warps)


def _least_overflowing_scale(code: float) -> float:
    least = (2.0**128 - 2.0**103) / code  # from this product on, fp32 rounds to infinity
    nearest = np.float32(least)
    return float(nearest if float(nearest) >= least else np.nextafter(nearest, np.float32(np.inf)))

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
from xkern.launch.plan import Launch, Output, cdiv, planner, stride_unit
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
    if x.ndim == 0 or x.shape[-1] % fmt.group:
        raise validate.wrong_shape("x", x, f"[..., H] with H a multiple of {fmt.group} for {name}")
    validate.one_of("scale_rounding", scale_rounding, ("ceil", "floor"))
    if scale_rounding == "floor" and not fmt.power_of_two:
        raise validate.invalid("scale_rounding", scale_rounding, f"'ceil' for {name}, whose scales are not rounded")
    check_backend(backend)


def check_quantized(fw: Framework, data: Array, scales: Array, name: str, backend: str | None) -> None:
    fmt = formats.lookup(name)
    validate.array(fw, "data", data, (fmt.dtype,))
    if data.ndim == 0 or data.shape[-1] % fmt.data_bytes(1):
        raise validate.wrong_shape("data", data, f"[..., H] with H a multiple of {fmt.data_bytes(1)} for {name}")
    validate.array(fw, "scales", scales, ("uint8", "float8_e8m0fnu") if fmt.power_of_two else ("float32",), beside=data)
    leading, groups = tuple(data.shape[:-1]), data.shape[-1] // fmt.data_bytes(1)
    paired = fmt.power_of_two and groups % 2 == 0 and tuple(scales.shape) == (*leading, groups // 2, 2)
    if not paired and tuple(scales.shape) != (*leading, groups):
        raise validate.wrong_shape("scales", scales, (*leading, groups))
    check_backend(backend)


def quantized_shapes(shape: tuple[int, ...], fmt: Format) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (*shape[:-1], shape[-1] * fmt.bits // 8), (*shape[:-1], shape[-1] // fmt.group)


def decoded_shape(data_shape: tuple[int, ...], fmt: Format) -> tuple[int, ...]:
    return (*data_shape[:-1], data_shape[-1] * 8 // fmt.bits)


def quantize(fw: Framework, x: Array, fmt: Format, ceil: bool, backend: str | None) -> tuple[Array, Array]:
    count, target = math.prod(x.shape), fw.target(x)
    data_shape, scale_shape = quantized_shapes(tuple(x.shape), fmt)
    if choose(backend, target) == "triton":
        outputs = (Output(data_shape, "uint8"), Output(scale_shape, fmt.scale_dtype))
        plan = _plan_quantize(Pieces(count, 1, count), fmt, ceil, target.arch, outputs)
        data, scales = fw.launch(plan, [fw.dense(x)])
    else:
        data, scales = codecs.encode(fw, fw.dense(x).reshape((count // fmt.group, fmt.group)), fmt, ceil)
        data, scales = data.reshape(data_shape), scales.reshape(scale_shape)
    return fw.bitcast(data, fmt.dtype), scales


def dequantize(fw: Framework, data: Array, scales: Array, fmt: Format, dtype: str, backend: str | None) -> Array:
    shape, target = decoded_shape(tuple(data.shape), fmt), fw.target(data)
    count = math.prod(shape)
    data, scales = fw.dense(fw.bitcast(data, "uint8")), fw.dense(fw.bitcast(scales, fmt.scale_dtype))
    if choose(backend, target) == "triton":
        plan = _plan_decode(Pieces(count, 1, count), fmt, target.arch, Output(shape, dtype), False, False, None)
        return fw.launch(plan, [data, scales, None, None])[0]
    groups = count // fmt.group
    values = codecs.decode(fw, data.reshape((groups, fmt.data_bytes(1))), scales.reshape((groups, 1)), fmt)
    return codecs.narrow(fw, values, dtype, codecs.saturation(fmt, dtype, False)).reshape(shape)


def pack(fw: Framework, data: Array, scales: Array, fmt: Format, rows: int) -> Array:
    """Quantized arrays as `rows` equal messages."""
    groups = math.prod(scales.shape) // rows
    parts = [
        fw.bitcast(data, "uint8").reshape((rows, fmt.data_bytes(groups))),
        fw.bitcast(scales, "uint8").reshape((rows, fmt.scale_bytes(groups))),
        fw.full((rows, fmt.message_bytes(groups) - fmt.data_bytes(groups) - fmt.scale_bytes(groups)), 0, "uint8", data),
    ]
    return fw.xp.concat(parts, axis=1)


def encode_messages(
    fw: Framework, x: Array, pieces: Pieces, fmt: Format, backend: str | None, into: Array | None = None
) -> Array:
    """One message for each piece of `x`. `into` serves the Triton backend only."""
    groups, target = pieces.groups(fmt), fw.target(x)
    if choose(backend, target) == "triton":
        outputs = (Output((pieces.rows, fmt.message_bytes(groups)), "uint8"), None)
        plan = _plan_quantize(pieces, fmt, True, target.arch, outputs)
        return fw.launch(plan, [fw.dense(x)], None if into is None else [into, None])[0]
    flat = fw.pad(x.reshape((pieces.total,)), 0, 0, pieces.rows * pieces.length - pieces.total)
    padded = fw.pad(flat.reshape((pieces.rows, pieces.length)), 1, 0, groups * fmt.group - pieces.length)
    data, scales = codecs.encode(fw, padded.reshape((pieces.rows, groups, fmt.group)), fmt, True)
    return pack(fw, data, scales, fmt, pieces.rows)


def decode_messages(
    fw: Framework,
    messages: Array,
    peers: Array | None,
    pieces: Pieces,
    fmt: Format,
    result: Output,
    backend: str | None,
    reduction: Reduction | None = None,
) -> Array:
    """The pieces one after another, or with `reduction` their fp32 sum, rounded once.

    `peers`, for the Triton backend only, says where each message lies, in 16-byte units from `messages`.
    """
    target = fw.target(messages)
    if choose(backend, target) == "triton":
        rank, mean = reduction or Reduction(0, False)
        traced = None if isinstance(rank, int) else rank.reshape((1,))
        summing = reduction and _Summing(rank if traced is None else None, mean)
        plan = _plan_decode(pieces, fmt, target.arch, result, True, peers is not None, summing)
        return fw.launch(plan, [messages, None, traced, peers])[0]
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

"""k and v in 8 bits. Their owner quantizes them once, and every rank, the owner too, attends to what that decodes to.

A group of the format never spans two heads or tokens, so any strategy can cut the bytes and scales as it would cut k.
"""

import dataclasses
import math

from xkern.formats import FORMATS, Format
from xkern.ops.quantize import dequantize, quantize
from xkern.parallel.call import Arrays, AttentionPass

WIRE_FORMATS = tuple(name for name, fmt in FORMATS.items() if fmt.bits == 8)
_SMALLEST_GROUP = 8  # in a smaller one, the scales would take all the bytes that are saved


def encode(call: AttentionPass, arrays: Arrays) -> Arrays:
    if call.spec.wire is None:
        return arrays
    fw, encoded = call.fw, dict(arrays)
    for name, dim in zip("kv", call.dims, strict=True):
        x = fw.pad(arrays[name], 3, 0, -dim % _SMALLEST_GROUP)
        data, encoded[f"{name}_scales"] = quantize(fw, x, _format(call.spec.wire, dim), True, call.selector.helpers)
        encoded[name] = fw.bitcast(data, "uint8")
    return encoded


def decode(call: AttentionPass, arrays: Arrays, dtype: str) -> Arrays:
    if call.spec.wire is None:
        return arrays
    fw, decoded = call.fw, dict(arrays)
    for name, dim in zip("kv", call.dims, strict=True):
        fmt, scales = _format(call.spec.wire, dim), decoded.pop(f"{name}_scales")
        decoded[name] = fw.narrow(dequantize(fw, arrays[name], scales, fmt, dtype, call.selector.helpers), 3, 0, dim)
    return decoded


def head_bytes(wire: str, dim: int) -> int:
    fmt, padded = _format(wire, dim), dim + -dim % _SMALLEST_GROUP
    return padded + fmt.scale_bytes(padded // fmt.group)


def _format(wire: str, dim: int) -> Format:
    fmt = FORMATS[wire]
    return dataclasses.replace(fmt, group=math.gcd(fmt.group, dim + -dim % _SMALLEST_GROUP))

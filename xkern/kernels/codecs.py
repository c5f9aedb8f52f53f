"""Elements to codes and back. Codes are int32 in registers; `fmt` is an `xkern.formats.Format`."""

import triton
import triton.language as tl

from xkern import formats
from xkern.kernels.numerics import as_bits, as_float, in_mantissas

INTEGER = tl.constexpr(formats.INTEGER)
HIFLOAT = tl.constexpr(formats.HIFLOAT)
INF_BITS = tl.constexpr(0x7F800000)
NAN_BITS = tl.constexpr(0x7FC00000)

# A HiFloat8 code depends only on the exponent and the top four mantissa bits, from 2^-28 to 2^4.
_HIFLOAT_FIRST = tl.constexpr((127 - 28) << 4)


@triton.jit
def _encode_minifloat(x, fmt: tl.constexpr):
    magnitude = tl.minimum(tl.abs(x), fmt.largest)
    smallest_normal: tl.constexpr = (128 - fmt.bias) << 23
    exponent = tl.maximum(as_bits(magnitude) & INF_BITS, smallest_normal)
    # Adding a number whose last place is the format's step rounds to that step, and counts the steps.
    rounder = exponent + ((23 - fmt.mantissa_bits) << 23)
    steps = as_bits(magnitude + as_float(rounder)) - rounder
    sign = (as_bits(x) >> (32 - fmt.bits)) & (1 << (fmt.bits - 1))
    return steps + ((exponent - smallest_normal) >> (23 - fmt.mantissa_bits)) + sign


@triton.jit
def _decode_minifloat(code, fmt: tl.constexpr):
    # The second shift moves the code's fields onto fp32's, and leaves copies of the sign between them.
    fields: tl.constexpr = ((1 << (fmt.bits - 1)) - 1) << (23 - fmt.mantissa_bits)
    bits = ((code << (32 - fmt.bits)) >> (9 - fmt.bits + fmt.mantissa_bits)) & (fields - 2**31)
    value = as_float(bits) * 2.0 ** (127 - fmt.bias)
    if fmt.bits == 8:
        beyond = tl.abs(value) > fmt.largest
        is_inf = (bits & 0x7FFFFF) == 0
        value = tl.where(beyond, as_float(tl.where(is_inf, INF_BITS, NAN_BITS) | (bits & -(2**31))), value)
    return value


@triton.jit
def _hifloat_width(exponent):
    """The bits that HiFloat8 spends on an exponent beyond 3: 0, 1 or 2."""
    return (tl.abs(exponent) > 3).to(tl.int32) + (tl.abs(exponent) > 7).to(tl.int32)


@triton.jit
def _hifloat_codes():
    """The code of each magnitude that `_HIFLOAT_FIRST` indexes. Ties round away, so truncation loses nothing."""
    bits = (tl.arange(0, 512) + _HIFLOAT_FIRST) << 19
    unrounded = (bits >> 23) - 127
    bits += 1 << tl.where(unrounded < -15, 22, 19 + _hifloat_width(unrounded))
    exponent = (bits >> 23) - 127
    width, size, negative = _hifloat_width(exponent), tl.abs(exponent), (exponent < 0).to(tl.int32)
    fixed_point = ((size << 23) | (bits & 0x7FFFFF)) >> (20 + width)
    code = tl.where(size > 1, ((width + 1) << 5) | (negative << 4) | (fixed_point & 15), 0)
    code = tl.where(size <= 1, 8 + size * 8 + negative * 8 + (fixed_point & 7), code)
    code = tl.where(exponent < -15, tl.maximum(exponent + 23, 1), code)
    return tl.where(unrounded < -23, 0, code)


@triton.jit
def hifloat_values():
    """The value of each of the 256 codes."""
    code = tl.arange(0, 256)
    low = code & 127
    dot = low >> 5
    fixed_point = tl.where(dot > 0, (16 + (low & 15)) << (19 + dot), ((low & 7) | ((low & 16) >> 1)) << 20)
    negative = tl.where(dot > 0, (low & 16) != 0, low >= 24)
    bits = (127 << 23) + fixed_point - tl.where(negative, 2 * (fixed_point & INF_BITS), 0)
    bits = tl.where(low < 8, tl.where(low == 0, 0, (104 + low) << 23), bits)
    bits = tl.where(low == 0x6F, INF_BITS, bits) | ((code >> 7) << 31)
    return as_float(tl.where(code == 0x80, NAN_BITS, bits))


@triton.jit
def _look_up(table, index):
    return tl.reshape(tl.gather(table, tl.reshape(index, [index.numel]), 0), index.shape)


@triton.jit
def encode(x, fmt: tl.constexpr, NATIVE: tl.constexpr):
    """Rounds finite, scaled values. Only the low `fmt.bits` bits of the result count."""
    if fmt.kind == INTEGER:
        code = as_bits(x + 1.5 * 2**23)
    elif fmt.kind == HIFLOAT:
        index = tl.maximum(((as_bits(x) >> 19) & 0xFFF) - _HIFLOAT_FIRST, 0) & 511
        code = _look_up(_hifloat_codes().to(tl.uint8), index).to(tl.int32)
        # The code of minus zero is NaN.
        code = tl.where((x < 0) & (code != 0), code | 0x80, code)
    elif NATIVE:
        code = x.to(tl.float8e5 if fmt.has_inf else tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.int32)
    else:
        code = _encode_minifloat(x, fmt)
    return code


@triton.jit
def decode(byte, table, HIGH: tl.constexpr, fmt: tl.constexpr, NATIVE: tl.constexpr):
    """The fp32 value of each byte, or of its low or HIGH half. `table` is `hifloat_values()`."""
    code = byte.to(tl.int32) >> (4 if HIGH else 0)
    # Integer-to-float conversion is slow; writing the code into a mantissa is not.
    if fmt.kind == INTEGER and fmt.bits == 8:
        value = in_mantissas(byte) - (2.0**23 + 128)
    elif fmt.kind == INTEGER:
        value = as_float((code & 15) ^ 0x4B000008) - (2.0**23 + 8)
    elif fmt.kind == HIFLOAT:
        value = _look_up(table, code)
    elif NATIVE:
        value = byte.to(tl.float8e5 if fmt.has_inf else tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        value = _decode_minifloat(code, fmt)
    return value

"""The formats in framework arithmetic, on arrays whose last axis is one group.

XLA flushes subnormals on a CPU, so tiny values are read from their bits and carried times 2^64.
"""

import math

from xkern.formats import HIFLOAT, INTEGER, Format
from xkern.framework import Array, Framework
from xkern.validate import FLOAT32_MAX

_INF, _NAN, _MANTISSA = 0x7F800000, 0x7FC00000, 0x7FFFFF


def encode(fw: Framework, x: Array, fmt: Format, ceil: bool) -> tuple[Array, Array]:
    """Bytes [..., group * bits / 8] and scales [..., 1]."""
    xp = fw.xp
    bits = fw.bitcast(fw.cast(x, "float32"), "int32")
    negative, bits = bits < 0, bits & 0x7FFFFFFF
    peak = xp.max(bits, axis=-1, keepdims=True)
    finite, tiny = peak < _INF, peak < (127 - 40) << 23
    boosted = xp.where(bits <= _MANTISSA, fw.cast(bits, "float32") * 2.0**-85, _as_float(fw, bits + (64 << 23)))
    magnitude, boost = xp.where(tiny, boosted, _as_float(fw, bits)), fw.cast(tiny, "int32") * 64
    if fmt.power_of_two:
        clips = fw.cast((peak & _MANTISSA) > (fmt.largest_bits & _MANTISSA), "int32")
        exponent = xp.clip((peak >> 23) - (fmt.largest_bits >> 23) + 127 + (clips if ceil else 0), 0, 254)
        magnitude = magnitude * _as_float(fw, (254 - exponent - boost) << 23)
        scales = fw.cast(xp.where(finite, exponent, 255), "uint8")
    else:
        quotient = fw.divide(_as_float(fw, peak), fw.full((), fmt.largest, "float32", x))
        scale = xp.clip(fw.bitcast(quotient, "int32"), 1 << 23, _INF)
        magnitude = fw.divide(magnitude, _as_float(fw, scale + (boost << 23)))
        scales = _as_float(fw, xp.where(finite, scale, _NAN))
    magnitude = xp.clip(xp.where(finite, magnitude, 0.0), 0.0, fmt.largest)
    code = _round(fw, magnitude, negative & finite, fmt) & (2**fmt.bits - 1)
    return fw.cast(code if fmt.bits == 8 else code[..., 0::2] | (code[..., 1::2] << 4), "uint8"), scales


def decode(fw: Framework, data: Array, scales: Array, fmt: Format) -> Array:
    xp, code = fw.xp, fw.cast(data, "int32")
    if fmt.bits == 4:
        code = xp.stack([code & 15, code >> 4], axis=-1).reshape((*code.shape[:-1], fmt.group))
    values = _values(fw, code, fmt)
    if fmt.power_of_two:
        exponent = fw.cast(scales, "int32")
        values = xp.where(exponent == 0, values * 0.5, values)
        scales = _as_float(fw, xp.where(exponent == 255, _NAN, xp.clip(exponent, 1, 254) << 23))
    smaller = scales * (1 - 2.0**-24)
    product = values * xp.where(xp.isinf(scales * fmt.top_code) & xp.isfinite(smaller * fmt.top_code), smaller, scales)
    # The select keeps a compiler from fusing this product into the sum that follows, which rounds otherwise.
    return xp.where(xp.isnan(product), math.nan, product)


def saturation(fmt: Format, dtype: str, summed: bool) -> tuple[float, float]:
    """The largest value of `dtype`, and up to where a decoded value becomes that value and not inf.

    Rounding must not make a finite result infinite. It lifts one value to the next power of two at most, and a sum,
    whose terms are rounded and then perhaps the sum itself, by the format's overshoot each time.
    """
    if dtype == "float16":
        return 65504.0, 65536.0 * (fmt.overshoot**2 if summed else 1)
    return (2.0**128 - 2.0**120 if dtype == "bfloat16" else FLOAT32_MAX), FLOAT32_MAX


def narrow(fw: Framework, values: Array, dtype: str, saturation: tuple[float, float]) -> Array:
    largest, limit = saturation
    if largest < limit:
        values = fw.xp.where(fw.xp.abs(values) <= limit, fw.xp.clip(values, -largest, largest), values)
    return fw.cast(values, dtype)


def _as_float(fw: Framework, bits: Array) -> Array:
    return fw.bitcast(bits, "float32")


def _round(fw: Framework, magnitude: Array, negative: Array, fmt: Format) -> Array:
    xp = fw.xp
    if fmt.kind == INTEGER:
        whole = fw.cast(xp.round(magnitude), "int32")
        return xp.where(negative, -whole, whole)
    bits, sign = fw.bitcast(magnitude, "int32"), fw.cast(negative, "int32") << (fmt.bits - 1)
    if fmt.kind == HIFLOAT:
        code = _hifloat_code(fw, bits)
        return xp.where(code == 0, 0, code | sign)
    exponent = xp.clip((bits >> 23) - 127, 1 - fmt.bias, 127)
    steps = xp.round(magnitude * _as_float(fw, (127 + fmt.mantissa_bits - exponent) << 23))
    return fw.cast(steps, "int32") + ((exponent + fmt.bias - 1) << fmt.mantissa_bits) + sign


def _values(fw: Framework, code: Array, fmt: Format) -> Array:
    xp, half = fw.xp, 1 << (fmt.bits - 1)
    if fmt.kind == INTEGER:
        return fw.cast((code ^ half) - half, "float32")
    low = code & (half - 1)
    if fmt.kind == HIFLOAT:
        magnitude = xp.where(code == half, math.nan, _hifloat_magnitude(fw, low))
    else:
        normal = _as_float(fw, (low << (23 - fmt.mantissa_bits)) + ((127 - fmt.bias) << 23))
        subnormal = fw.cast(low, "float32") * 2.0 ** (1 - fmt.bias - fmt.mantissa_bits)
        magnitude = xp.where(low >> fmt.mantissa_bits == 0, subnormal, normal)
        special = _as_float(fw, _INF | (low & (2**fmt.mantissa_bits - 1)))
        magnitude = xp.where(magnitude > fmt.largest, special, magnitude)
    return xp.where(code >= half, -magnitude, magnitude)


def _hifloat_width(fw: Framework, exponent: Array) -> Array:
    size = fw.xp.abs(exponent)
    return fw.cast(size > 3, "int32") + fw.cast(size > 7, "int32")


def _hifloat_code(fw: Framework, bits: Array) -> Array:
    xp, unrounded = fw.xp, (bits >> 23) - 127
    bits = bits + xp.where(unrounded < -15, 1 << 22, (1 << 19) << _hifloat_width(fw, unrounded))
    exponent = (bits >> 23) - 127
    width, size, negative = _hifloat_width(fw, exponent), xp.abs(exponent), fw.cast(exponent < 0, "int32")
    fixed_point = ((size << 23) | (bits & _MANTISSA)) >> (20 + width)
    near_one = 8 + size * 8 + negative * 8 + (fixed_point & 7)
    code = xp.where(size > 1, ((width + 1) << 5) | (negative << 4) | (fixed_point & 15), near_one)
    return xp.where(unrounded < -23, 0, xp.where(exponent < -15, xp.clip(exponent + 23, 1, 7), code))


def _hifloat_magnitude(fw: Framework, low: Array) -> Array:
    xp, dot = fw.xp, low >> 5
    fixed_point = xp.where(dot > 0, (16 + (low & 15)) << (19 + dot), ((low & 7) | ((low & 16) >> 1)) << 20)
    negative = xp.where(dot > 0, (low & 16) != 0, low >= 24)
    bits = (127 << 23) + fixed_point - xp.where(negative, 2 * (fixed_point & _INF), 0)
    bits = xp.where(low < 8, xp.where(low == 0, 0, (104 + low) << 23), bits)
    return _as_float(fw, xp.where(low == 0x6F, _INF, bits))

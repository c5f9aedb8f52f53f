"""The quantized formats as ml_dtypes, gfloat and en-dtypes define them."""

import en_dtypes
import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np

# Group, largest magnitude and element type.
FORMATS = {
    "int8": (128, 127, np.int8),
    "e4m3": (128, 448, ml_dtypes.float8_e4m3fn),
    "e5m2": (128, 57344, ml_dtypes.float8_e5m2),
    "hif8": (128, 15, en_dtypes.hifloat8),
    "int4": (32, 7, ml_dtypes.int4),
    "mxfp8_e4m3": (32, 448, ml_dtypes.float8_e4m3fn),
    "mxfp8_e5m2": (32, 57344, ml_dtypes.float8_e5m2),
    "mxfp4": (32, 6, ml_dtypes.float4_e2m1fn),
}
_GFLOAT = {
    "mxfp8_e4m3": gfloat.formats.format_info_ocp_e4m3,
    "mxfp8_e5m2": gfloat.formats.format_info_ocp_e5m2,
    "mxfp4": gfloat.formats.format_info_ocp_e2m1,
}


def stored_dtype(name):
    return np.uint8 if name in ("hif8", "int4", "mxfp4") else FORMATS[name][2]


def encode(x, name, scale_rounding="ceil"):
    """For finite input."""
    size, largest, element = FORMATS[name]
    groups = x.astype(np.float32).reshape(*x.shape[:-1], -1, size)
    peak = np.abs(groups).max(-1, keepdims=True)
    if name in _GFLOAT:
        peak = np.maximum(peak.astype(np.float64), 2.0**-200)
        exponent = np.frexp(peak)[1] - np.frexp(largest)[1]
        exponent = np.maximum(exponent + (scale_rounding == "ceil") * (peak > largest * 2.0**exponent), -127)
        scaled = gfloat.round_ndarray(_GFLOAT[name], groups.astype(np.float64) / 2.0**exponent, sat=True)
        scales = (exponent + 127).astype(np.uint8)
    else:
        scales = np.maximum(peak / np.float32(largest), np.finfo(np.float32).tiny)
        scaled = np.clip(groups / scales, -largest, largest)
    codes = (np.rint(scaled) if name.startswith("int") else scaled).astype(element).view(np.uint8).reshape(x.shape)
    if name.endswith(("int4", "fp4")):
        codes = (codes[..., 0::2] & 15) | (codes[..., 1::2] << 4)
    return codes.view(stored_dtype(name)), scales[..., 0]


def decode(data, scales, name):
    size, _, element = FORMATS[name]
    codes = data.view(np.uint8)
    if name.endswith(("int4", "fp4")):
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    if name in _GFLOAT:
        scales = scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    with np.errstate(all="ignore"):
        return codes.view(element).astype(np.float32) * scales.repeat(size, -1)


def round_trip(x, name):
    """Any shape, flattened and padded with zeros to whole groups."""
    padded = np.pad(x.astype(np.float32).ravel(), (0, -x.size % FORMATS[name][0]))
    return decode(*encode(padded, name), name)[: x.size].reshape(x.shape)


def ring_sum(terms, first):
    """In fp32, in the order first, first + 1, and so on."""
    return sum((terms[(first + step) % len(terms)] for step in range(1, len(terms))), terms[first])

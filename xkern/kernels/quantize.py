"""Quantizes rows of a flat array, and decodes or sums them again.

The array has `count` elements in rows of `length`; each row is padded with zeros to `groups` groups.
With PACKED, `data` holds one message for each row, `data_stride` 16-byte units apart. Otherwise there is
one row, and its scales are an array of their own. `length` comes in multiples of UNIT.
"""

import triton
import triton.language as tl

from xkern.kernels.codecs import INF_BITS, NAN_BITS, decode, encode, hifloat_values
from xkern.kernels.numerics import as_bits, as_float, divide_by_shared, load, load_wide, peak_bits, store_narrow


@triton.jit
def _locate(groups, length, count, fmt: tl.constexpr, GROUPS: tl.constexpr):
    """The row, its first group in this tile, and how many real elements the row has from there on."""
    program, tiles = tl.program_id(0), tl.cdiv(groups, GROUPS)
    row, first = (program // tiles).to(tl.int64), (program % tiles).to(tl.int64) * GROUPS
    return row, first, tl.minimum(length, count - row * length) - first * fmt.group


@triton.jit
def _grid(GROUPS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.arange(0, GROUPS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _scale_pointer(bytes_, fmt: tl.constexpr):
    return bytes_.to(tl.pointer_type(tl.uint8 if fmt.power_of_two else tl.float32))


@triton.jit
def _scaled(x, fmt: tl.constexpr, LARGEST_BITS: tl.constexpr, CEIL: tl.constexpr):
    """Each group over its scale, the scale as stored, and whether the group is finite."""
    peak = peak_bits(x)
    finite = peak < INF_BITS
    if fmt.power_of_two:
        exponent = (peak >> 23) - (LARGEST_BITS >> 23) + 127
        if CEIL:
            exponent += ((peak & 0x7FFFFF) > (LARGEST_BITS & 0x7FFFFF)).to(tl.int32)
        exponent = tl.maximum(exponent, 0)
        x, stored = x * as_float((254 - exponent) << 23), tl.where(finite, exponent, 255).to(tl.uint8)
    else:
        scale = tl.maximum(tl.div_rn(as_float(peak), fmt.largest), 2.0**-126)
        x, stored = divide_by_shared(x, scale), as_float(tl.where(finite, as_bits(scale), NAN_BITS))
    return x, stored, finite


@triton.jit
def _quantize_tile(
    source, data, scales, element_mask, group_mask,
    fmt: tl.constexpr, LARGEST_BITS: tl.constexpr, CEIL: tl.constexpr, NATIVE: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    x, scale, finite = _scaled(load_wide(source + _grid(GROUPS, fmt.group), element_mask), fmt, LARGEST_BITS, CEIL)
    code = encode(x, fmt, NATIVE)
    if fmt.bits == 4:
        even, odd = tl.split(tl.reshape(code, [GROUPS, fmt.group // 2, 2]))
        code = (even & 15) | (odd << 4)
    # A second store, which hardly ever runs, costs less than a choice for each element.
    data += _grid(GROUPS, fmt.group * fmt.bits // 8)
    tl.store(data, code.to(tl.uint8), finite if group_mask is None else finite & group_mask)
    tl.store(data, 0, ~finite if group_mask is None else ~finite & group_mask)
    tl.store(scales + _grid(GROUPS, 1), scale, group_mask)


@triton.jit
def quantize(
    x,
    count, length, groups, data_stride,
    data, scales,
    fmt: tl.constexpr, LARGEST_BITS: tl.constexpr, CEIL: tl.constexpr, NATIVE: tl.constexpr,
    PACKED: tl.constexpr, UNIT: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """One program quantizes GROUPS groups."""
    group_bytes: tl.constexpr = fmt.group * fmt.bits // 8
    length = tl.cast(length, tl.int64) * UNIT
    row, first, remaining = _locate(groups, length, count, fmt, GROUPS)
    data = data.to(tl.pointer_type(tl.uint8)) + row * data_stride * 16
    if PACKED:
        scale_row = _scale_pointer(data + tl.cast(groups, tl.int64) * group_bytes, fmt)
        if first == 0:
            spare = (scale_row + groups).to(tl.pointer_type(tl.uint8)) + tl.arange(0, 16)
            tl.store(spare, 0, spare.to(tl.int64) < (data + tl.cast(data_stride, tl.int64) * 16).to(tl.int64))
    else:
        scale_row = scales
    source, data, scale_row = (x + row * length + first * fmt.group, data + first * group_bytes, scale_row + first)
    if remaining >= GROUPS * fmt.group:
        _quantize_tile(source, data, scale_row, None, None, fmt, LARGEST_BITS, CEIL, NATIVE, GROUPS)
    else:
        element_mask, group_mask = _grid(GROUPS, fmt.group) < remaining, _grid(GROUPS, 1) < groups - first
        _quantize_tile(source, data, scale_row, element_mask, group_mask, fmt, LARGEST_BITS, CEIL, NATIVE, GROUPS)


@triton.jit
def _scale_values(stored, fmt: tl.constexpr, OVERFLOWING: tl.constexpr):
    if fmt.power_of_two:
        exponent = stored.to(tl.int32)
        # Byte 0 is the subnormal 2^-127 and byte 255 a NaN: both have the top mantissa bit.
        stored = as_float((exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0))
    # The largest floats round up to 2^128. With one last place less, their scale makes them finite.
    return tl.where(stored == OVERFLOWING, OVERFLOWING * (1 - 2.0**-24), stored)


@triton.jit
def dequantize_sum(
    data, scales, traced_rank, peers,
    count, length, groups, data_stride, rank,
    out,
    fmt: tl.constexpr, NATIVE: tl.constexpr, PACKED: tl.constexpr, UNIT: tl.constexpr, GROUPS: tl.constexpr,
    PIECES: tl.constexpr, MEAN: tl.constexpr, TRACED: tl.constexpr, REMOTE: tl.constexpr,
    OVERFLOWING: tl.constexpr, LARGEST: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """One program decodes GROUPS groups of one row, or sums them over PIECES rows, starting with `rank`.

    With REMOTE, row r lies `peers[r]` 16-byte units from `data`, in another GPU's memory.
    OVERFLOWING is the least scale that makes a code infinite. Magnitudes from LARGEST to LIMIT become LARGEST.
    """
    group_bytes: tl.constexpr = fmt.group * fmt.bits // 8
    length = tl.cast(length, tl.int64) * UNIT
    row, first, remaining = _locate(groups, length, count, fmt, GROUPS)
    start = tl.load(traced_rank) if TRACED else tl.cast(rank, tl.int32)
    data = data.to(tl.pointer_type(tl.uint8))
    present = _grid(GROUPS, 1) < tl.minimum(groups - first, GROUPS).to(tl.int32)
    table = hifloat_values()
    # Minus zero is the sum of no terms that leaves every value as it is.
    low = as_float(tl.full([GROUPS, group_bytes], -(2**31), tl.int32))
    high = low
    for step in tl.range(PIECES, loop_unroll_factor=min(PIECES, 8)):
        turn = tl.where(start + step < PIECES, start + step, start + step - PIECES)
        piece = row if PIECES == 1 else turn.to(tl.int64)
        piece_data = data + (tl.load(peers + piece) if REMOTE else piece * data_stride) * 16
        if PACKED:
            piece_scales = _scale_pointer(piece_data + tl.cast(groups, tl.int64) * group_bytes, fmt)
        else:
            piece_scales = scales
        scale = _scale_values(load(piece_scales + first + _grid(GROUPS, 1), present), fmt, OVERFLOWING)
        byte = load(piece_data + first * group_bytes + _grid(GROUPS, group_bytes), present)
        low += decode(byte, table, False, fmt, NATIVE) * scale
        if fmt.bits == 4:
            high += decode(byte, table, True, fmt, NATIVE) * scale
    total = tl.interleave(low, high) if fmt.bits == 4 else low
    if MEAN:
        total = tl.div_rn(total, PIECES * 1.0)
    if LARGEST < LIMIT and LARGEST > 2.0**127:
        # Only inf is past the limit, and the product brings it back. That is cheaper than a comparison.
        total = tl.fma(total, 2.0**-64, tl.clamp(total, -LARGEST, LARGEST))
    elif LARGEST < LIMIT:
        total = tl.where(tl.abs(total) <= LIMIT, tl.clamp(total, -LARGEST, LARGEST), total)
    destination = out + row * length + first * fmt.group + _grid(GROUPS, fmt.group)
    if remaining >= GROUPS * fmt.group:
        store_narrow(destination, total, None)
    else:
        store_narrow(destination, total, _grid(GROUPS, fmt.group) < remaining)

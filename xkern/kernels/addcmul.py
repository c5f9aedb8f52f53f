"""`a + value * b * c` over strided and broadcast operands.

Axes are numbered from the innermost. The first four come as scalars, and any further ones in
`cfg.outer`. Operands are numbered a, b, c, then the output or its gradient. `cfg` is a `KernelConfig`.
"""

import triton
import triton.language as tl

from xkern.kernels.numerics import as_index, load, store_narrow, widen

# How an operand runs along an axis, where the compiler should know.
STILL = tl.constexpr(0)
ADJACENT = tl.constexpr(1)
DENSE = tl.constexpr(2)  # like the output's elements, along all axes


@triton.jit
def _offset(index, sizes, strides, OPERAND: tl.constexpr, FIRST: tl.constexpr, cfg: tl.constexpr):
    """Unravels `index` over the axes from FIRST outward."""
    offset = index * 0
    # Unsigned division takes fewer instructions.
    unsigned: tl.constexpr = tl.uint64 if cfg.wide else tl.uint32
    for axis in tl.static_range(FIRST, cfg.rank):
        if axis < 4:
            size, stride = as_index(sizes[axis], cfg.wide), as_index(strides[axis], cfg.wide)
        else:
            size = as_index(cfg.outer[(axis - 4) * 5], cfg.wide)
            stride = as_index(cfg.outer[(axis - 4) * 5 + 1 + OPERAND], cfg.wide)
        if axis == cfg.rank - 1:
            offset += index * stride
        else:
            rest = as_index(index.to(unsigned) // size.to(unsigned), cfg.wide)
            offset += (index - rest * size) * stride
            index = rest
    return offset


@triton.jit
def _read(pointers, mask, cfg: tl.constexpr):
    values = load(pointers, mask)
    if values.dtype != tl.float64:
        values = widen(values)
    return values.to(tl.float64 if cfg.double else tl.float32)


@triton.jit
def _flat_offsets(index, sizes, strides, OPERAND: tl.constexpr, cfg: tl.constexpr):
    """Axis 0 counts in vectors, so that a thread unravels one index for all its elements."""
    if cfg.along_0[OPERAND] == DENSE:
        offsets = index
    else:
        start = _offset(index // cfg.vector, sizes, strides, OPERAND, 0, cfg)
        if cfg.along_0[OPERAND] == ADJACENT:
            offsets = start * cfg.vector + index % cfg.vector
        elif cfg.along_0[OPERAND] == STILL:
            offsets = start
        else:
            offsets = start + index % cfg.vector * (strides[0] // cfg.vector)
    return offsets


@triton.jit
def _flat_tile(arrays, index, mask, sizes, strides, value, cfg: tl.constexpr):
    a = _read(arrays[0] + _flat_offsets(index, sizes, strides[0], 0, cfg), mask, cfg)
    b = _read(arrays[1] + _flat_offsets(index, sizes, strides[1], 1, cfg), mask, cfg)
    c = _read(arrays[2] + _flat_offsets(index, sizes, strides[2], 2, cfg), mask, cfg)
    store_narrow(arrays[3] + _flat_offsets(index, sizes, strides[3], 3, cfg), tl.fma(b * value, c, a), mask)


@triton.jit
def flat(
    a, b, c,
    value, count, size_0, size_1, size_2, size_3,
    a_0, a_1, a_2, a_3, b_0, b_1, b_2, b_3, c_0, c_1, c_2, c_3, out_0, out_1, out_2, out_3,
    out,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes `cfg.columns` consecutive elements of the output, or `cfg.remnant` of those left over."""
    sizes = (size_0, size_1, size_2, size_3)
    strides = ((a_0, a_1, a_2, a_3), (b_0, b_1, b_2, b_3), (c_0, c_1, c_2, c_3), (out_0, out_1, out_2, out_3))
    program, whole = as_index(tl.program_id(0), cfg.wide), count // cfg.columns
    if program < whole:
        _flat_tile((a, b, c, out), program * cfg.columns + tl.arange(0, cfg.columns), None, sizes, strides, value, cfg)
    else:
        index = whole * cfg.columns + (program - whole) * cfg.remnant + tl.arange(0, cfg.remnant)
        _flat_tile((a, b, c, out), index, index < count, sizes, strides, value, cfg)


@triton.jit
def _along(index, stride, HOW: tl.constexpr, UNIT: tl.constexpr):
    if HOW == STILL:
        offsets = index * 0
    elif HOW == ADJACENT:
        offsets = index
    else:
        offsets = index * stride * UNIT
    return offsets


@triton.jit
def _tile_offsets(place, sizes, strides, OPERAND: tl.constexpr, cfg: tl.constexpr):
    plane, row, column = place
    base = _offset(plane, sizes, strides, OPERAND, 2, cfg) * cfg.units[OPERAND]
    rows = _along(row, strides[1], cfg.along_1[OPERAND], cfg.units[OPERAND])
    return base + rows + _along(column, strides[0], cfg.along_0[OPERAND], cfg.units[OPERAND])


@triton.jit
def _locate_tile(width, row_tiles, cfg: tl.constexpr):
    """The plane of axes 0 and 1, and the tile's number along each."""
    program = as_index(tl.program_id(0), cfg.wide)
    column_tiles = tl.cdiv(width, cfg.columns)
    return program // column_tiles // row_tiles, program // column_tiles % row_tiles, program % column_tiles


@triton.jit
def tiled(
    a, b, c,
    value, size_0, size_1, size_2, size_3,
    a_0, a_1, a_2, a_3, b_0, b_1, b_2, b_3, c_0, c_1, c_2, c_3, out_0, out_1, out_2, out_3,
    out,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program computes a tile of axes 1 and 0, so that a transposed operand is read in whole lines too."""
    sizes = (size_0, size_1, size_2, size_3)
    width, height = as_index(size_0, cfg.wide) * cfg.vector, as_index(size_1, cfg.wide) * cfg.row_unit
    plane, row_tile, column_tile = _locate_tile(width, tl.cdiv(height, cfg.rows), cfg)
    row = row_tile * cfg.rows + tl.arange(0, cfg.rows)[:, None]
    column = column_tile * cfg.columns + tl.arange(0, cfg.columns)[None, :]
    place, mask = (plane, row, column), (row < height) & (column < width)
    a_tile = _read(a + _tile_offsets(place, sizes, (a_0, a_1, a_2, a_3), 0, cfg), mask, cfg)
    b_tile = _read(b + _tile_offsets(place, sizes, (b_0, b_1, b_2, b_3), 1, cfg), mask, cfg)
    c_tile = _read(c + _tile_offsets(place, sizes, (c_0, c_1, c_2, c_3), 2, cfg), mask, cfg)
    destination = out + _tile_offsets(place, sizes, (out_0, out_1, out_2, out_3), 3, cfg)
    store_narrow(destination, tl.fma(b_tile * value, c_tile, a_tile), mask)


@triton.jit
def _emit(array, total, term, place, extent, column_tile, OPERAND: tl.constexpr, cfg: tl.constexpr):
    """Adds a tile's term to the running total if rows are summed, and else writes it."""
    plane, row, column = place
    height, width = extent
    if cfg.sums_rows[OPERAND]:
        total += term
    elif cfg.sums_columns[OPERAND]:
        at = (plane * height + row) * tl.cdiv(width, cfg.columns) + column_tile
        store_narrow(array + at, tl.sum(term, 1, keep_dims=True), row < height)
    else:
        store_narrow(array + (plane * height + row) * width + column, term, (row < height) & (column < width))
    return total


@triton.jit
def _emit_total(array, total, strip, column, width, OPERAND: tl.constexpr, cfg: tl.constexpr):
    if cfg.wanted[OPERAND] and cfg.sums_rows[OPERAND]:
        if cfg.sums_columns[OPERAND]:
            tl.store(array + tl.program_id(0), tl.sum(total))
        else:
            tl.store(array + strip * width + column, tl.sum(total, 0, keep_dims=True), column < width)


@triton.jit
def backward(
    b, c, grad,
    value, strip_tiles, size_0, size_1, size_2, size_3,
    b_0, b_1, b_2, b_3, c_0, c_1, c_2, c_3, out_0, out_1, out_2, out_3,
    a_grad, b_grad, c_grad,
    cfg: tl.constexpr,
):  # fmt: skip
    """One program gives all wanted gradients for a column of `strip_tiles` tiles, in a single pass.

    Each gradient is dense [planes, rows, columns]. Along an axis on which its operand is broadcast it
    holds one partial sum for each program, which the caller adds up.
    """
    sizes = (size_0, size_1, size_2, size_3)
    width, height = as_index(size_0, cfg.wide) * cfg.vector, as_index(size_1, cfg.wide) * cfg.row_unit
    strips = tl.cdiv(height, strip_tiles * cfg.rows)
    plane, strip, column_tile = _locate_tile(width, strips, cfg)
    column = column_tile * cfg.columns + tl.arange(0, cfg.columns)[None, :]
    a_total = tl.zeros([cfg.rows, cfg.columns], tl.float64 if cfg.double else tl.float32)
    b_total, c_total = a_total, a_total
    for row_tile in range(strip * strip_tiles, tl.minimum((strip + 1) * strip_tiles, tl.cdiv(height, cfg.rows))):
        row = as_index(row_tile, cfg.wide) * cfg.rows + tl.arange(0, cfg.rows)[:, None]
        place, mask, extent = (plane, row, column), (row < height) & (column < width), (height, width)
        incoming = _read(grad + _tile_offsets(place, sizes, (out_0, out_1, out_2, out_3), 3, cfg), mask, cfg)
        if cfg.wanted[1]:
            c_tile = _read(c + _tile_offsets(place, sizes, (c_0, c_1, c_2, c_3), 2, cfg), mask, cfg)
        if cfg.wanted[2]:
            b_tile = _read(b + _tile_offsets(place, sizes, (b_0, b_1, b_2, b_3), 1, cfg), mask, cfg)
        if cfg.wanted[0]:
            a_total = _emit(a_grad, a_total, incoming, place, extent, column_tile, 0, cfg)
        if cfg.wanted[1]:
            b_total = _emit(b_grad, b_total, incoming * value * c_tile, place, extent, column_tile, 1, cfg)
        if cfg.wanted[2]:
            c_total = _emit(c_grad, c_total, incoming * value * b_tile, place, extent, column_tile, 2, cfg)
    _emit_total(a_grad, a_total, plane * strips + strip, column, width, 0, cfg)
    _emit_total(b_grad, b_total, plane * strips + strip, column, width, 1, cfg)
    _emit_total(c_grad, c_total, plane * strips + strip, column, width, 2, cfg)

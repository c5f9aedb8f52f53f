"""Launch plans for addcmul: the operands' strides, reduced to as few axes as describe them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from xkern.launch import tiles
from xkern.launch.plan import (
    ArraySpec,
    Launch,
    Output,
    cdiv,
    dense_spec,
    dense_strides,
    live_strides,
    needs_int64,
    next_power_of_2,
    planner,
    stride_unit,
)

STILL, ADJACENT, DENSE, STRIDED = range(4)
_NAMES = ("a", "b", "c", "out")
_SCALARS = [f"{name}_{axis}" for axis in range(4) for name in ("size", *_NAMES)]
_BACKWARD_PROGRAMS = 2048


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each array


@dataclass(frozen=True)
class KernelConfig:
    """What a kernel is compiled for. The tuples have one entry for each operand."""

    rank: int
    outer: tuple[int, ...]  # size and four strides of each axis past the fourth
    wide: bool
    double: bool
    columns: int
    vector: int  # axis 0 counts in this many elements
    along_0: tuple[int, ...]
    remnant: int = 512  # masked loads take more registers, and all programs would pay for them
    rows: int = 1
    row_unit: int = 1
    along_1: tuple[int, ...] = (0,)
    units: tuple[int, ...] = (0,)
    wanted: tuple[bool, ...] = (False,)
    sums_rows: tuple[bool, ...] = (False,)
    sums_columns: tuple[bool, ...] = (False,)


def collapse(shape: tuple[int, ...], arrays: Sequence[ArraySpec]) -> list[Axis]:
    """The axes, innermost first by the last array's strides, with neighbours joined where all arrays allow."""
    strides = [(0,) * (len(shape) - len(x.shape)) + live_strides(x) for x in arrays]
    axes = [Axis(size, tuple(column)) for size, *column in zip(shape, *strides, strict=True) if size != 1]
    joined: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: axis.strides[-1]):
        if joined and axis.strides == tuple(stride * joined[-1].size for stride in joined[-1].strides):
            joined[-1] = Axis(joined[-1].size * axis.size, joined[-1].strides)
        else:
            joined.append(axis)
    return joined or [Axis(1, (1,) * len(arrays))]


def _describe(
    axes: Sequence[Axis], arrays: Sequence[ArraySpec], dtype: str, value: float
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scalars and the config fields that all three kernels share."""
    numbers = [number for size, strides in axes for number in (size, *strides)]
    scalars: dict[str, Any] = dict(zip(_SCALARS, numbers + [0] * len(_SCALARS), strict=False))
    scalars["value"] = float(value) if dtype == "float64" else np.float32(value)
    fields = {
        "rank": len(axes),
        "outer": (*numbers[len(_SCALARS) :], 0),
        "wide": needs_int64(math.prod(arrays[3].shape), *(x.extent for x in arrays)),
        "double": dtype == "float64",
    }
    return scalars, fields


@planner
def plan_forward(a: ArraySpec, b: ArraySpec, c: ArraySpec, out: ArraySpec, value: float) -> Launch:
    arrays, count = (a, b, c, out), math.prod(out.shape)
    is_dense = a[:2] == b[:2] == c[:2] and a.shape == out.shape and out.strides == dense_strides(out.shape)
    is_dense = is_dense and (a.strides == out.strides or live_strides(a) == live_strides(out))
    if is_dense and count > 1 and not needs_int64(count):  # as most calls are, so a new length changes three integers
        flat = _dense_plan(out.dtype, value)
        arguments = {**flat.arguments, "size_0": count, "count": count}
        programs = _flat_programs(count, arguments["cfg"])
        return Launch(flat.kernel, programs, arguments, (Output(out.shape, out.dtype),), flat.warps)
    return _plan_any(arrays, value)


@planner
def _dense_plan(dtype: str, value: float) -> Launch:
    return _plan_any((dense_spec((2,), dtype),) * 4, value)


def _flat_programs(count: int, config: KernelConfig) -> int:
    return count // config.columns + cdiv(count % config.columns, config.remnant)


def _plan_any(arrays: Sequence[ArraySpec], value: float) -> Launch:
    out = arrays[3]
    axes = collapse(out.shape, arrays)
    outputs = (Output(out.shape, out.dtype),)
    across = _transposed_axis(axes)
    if across:
        axes.insert(1, axes.pop(across))
        tile = tiles.STREAMING["addcmul_transposed"]
        columns = min(next_power_of_2(axes[0].size), next_power_of_2(math.isqrt(tile.elements)))
        scalars, config = _tiled(axes, arrays, value, tile.elements // columns, columns)
        planes = math.prod(axis.size for axis in axes[2:])
        programs = planes * cdiv(axes[1].size, config.rows) * cdiv(axes[0].size, columns)
        return Launch("addcmul.tiled", programs, {**scalars, "cfg": config}, outputs, tile.warps)
    # With one operand to stream, a thread needs more elements to keep as many loads in flight.
    streamed = sum(all(axis.strides[operand] for axis in axes) for operand in range(3))
    tile, count = tiles.STREAMING["addcmul" if streamed > 1 else "addcmul_broadcast"], math.prod(out.shape)
    vector = stride_unit([axes[0].size]) if len(axes) > 1 else 1
    along = tuple(_flat_kind(axes, operand, vector) for operand in range(4))
    units = [vector if kind == ADJACENT else 1 for kind in along]
    axes[0] = Axis(axes[0].size // vector, tuple(stride * vector for stride in axes[0].strides))
    scalars, fields = _describe([_in_units(axis, units) for axis in axes], arrays, out.dtype, value)
    config = KernelConfig(**fields, columns=tile.elements, vector=vector, along_0=along)
    arguments = {**scalars, "count": count, "cfg": config}
    return Launch("addcmul.flat", _flat_programs(count, config), arguments, outputs, tile.warps)


def _transposed_axis(axes: Sequence[Axis]) -> int:
    """An outer axis along which some operand's elements are adjacent while they are not along axis 0."""
    scattered = [operand for operand in range(4) if axes[0].strides[operand] > 1]
    return next((n for n, axis in enumerate(axes) if any(axis.strides[operand] == 1 for operand in scattered)), 0)


def _flat_kind(axes: Sequence[Axis], operand: int, vector: int) -> int:
    strides = [axis.strides[operand] for axis in axes]
    if strides == [math.prod(axis.size for axis in axes[:number]) for number in range(len(axes))]:
        return DENSE
    if strides[0] == 0:
        return STILL
    return ADJACENT if strides[0] == 1 and all(stride % vector == 0 for stride in strides[1:]) else STRIDED


def _in_units(axis: Axis, units: Sequence[int]) -> Axis:
    return Axis(axis.size, tuple(stride // unit for stride, unit in zip(axis.strides, units, strict=False)))


def _tiled(
    axes: Sequence[Axis], arrays: Sequence[ArraySpec], value: float, rows: int, columns: int
) -> tuple[dict[str, Any], KernelConfig]:
    along_0, along_1 = (tuple(s if s in (STILL, ADJACENT) else STRIDED for s in axis.strides[:4]) for axis in axes[:2])
    units = tuple(
        stride_unit(axis.strides[operand] for n, axis in enumerate(axes) if n > 1 or axis.strides[operand] != 1)
        for operand in range(4)
    )
    vector = stride_unit([axes[0].size])
    row_unit = stride_unit([axes[1].size]) if ADJACENT in along_1 else 1
    scalars, fields = _describe([_in_units(axis, units) for axis in axes], arrays, arrays[3].dtype, value)
    scalars.update(size_0=axes[0].size // vector, size_1=axes[1].size // row_unit)
    return scalars, KernelConfig(
        **fields,
        columns=columns,
        vector=vector,
        along_0=along_0,
        rows=rows,
        row_unit=row_unit,
        along_1=along_1,
        units=units,
    )


def backward_axes(operands: Sequence[ArraySpec], grad: ArraySpec) -> list[Axis]:
    """Strides 0 to 3 are those that the kernel reads; 4 to 6 those of each operand's dense gradient."""
    dense = [dense_spec(x.shape, x.dtype) for x in (*operands, grad)]
    axes = collapse(grad.shape, [dense[0], *operands[1:], grad, *dense])
    return axes if len(axes) > 1 else [*axes, Axis(1, (axes[0].size,) * 8)]


@planner
def plan_backward(
    a: ArraySpec, b: ArraySpec, c: ArraySpec, grad: ArraySpec, value: float, wanted: tuple[bool, ...]
) -> Launch:
    axes = backward_axes((a, b, c), grad)
    width, height, planes = axes[0].size, axes[1].size, [axis.size for axis in axes[:1:-1]]
    tile = tiles.STREAMING["addcmul_backward"]
    widest = tile.elements if height == 1 else 64 if _transposed_axis(axes) == 1 else 256
    columns = widest if height == 1 else min(next_power_of_2(width), widest)
    scalars, config = _tiled(axes, (a, b, c, grad), value, tile.elements // columns, columns)
    sums_columns, sums_rows = (tuple(stride == 0 for stride in axis.strides[4:7]) for axis in axes[:2])
    config = replace(config, wanted=wanted, sums_rows=sums_rows, sums_columns=sums_columns)
    column_tiles, row_tiles = cdiv(width, columns), cdiv(height, config.rows)
    # Long strips keep the partial sums few; enough of them fill the GPU.
    tile_count = math.prod(planes) * column_tiles * row_tiles
    strip_tiles = min(cdiv(tile_count, _BACKWARD_PROGRAMS), row_tiles) if any(sums_rows) else 1
    strips = cdiv(row_tiles, strip_tiles)
    outputs = tuple(
        Output(
            (*planes, strips if sums_rows[n] else height, column_tiles if sums_columns[n] else width),
            x.dtype if math.prod(x.shape) == math.prod(grad.shape) else "float64" if config.double else "float32",
        )
        if wanted[n]
        else None
        for n, x in enumerate((a, b, c))
    )
    arguments = {name: x for name, x in scalars.items() if not name.startswith("a_")}
    arguments.update(strip_tiles=strip_tiles, cfg=config)
    return Launch("addcmul.backward", math.prod(planes) * strips * column_tiles, arguments, outputs, tile.warps)

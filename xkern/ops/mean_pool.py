"""Mean pooling over packed sequences, in the compact form and in NOSA's."""

import math
from typing import Any, NamedTuple

import numpy as np

from xkern import validate
from xkern.backends import check_backend, choose
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import (
    ArraySpec,
    Bound,
    Launch,
    Output,
    Run,
    cdiv,
    dense_strides,
    next_power_of_2,
    planner,
    stride_unit,
)
from xkern.ops.sum_rows import sum_rows

MOST_ELEMENTS = 2**36  # of a result; no GPU holds more
_LONG_WINDOW = 256  # a longer one is summed in parts, and its size is no constant of the kernels
_PROGRAMS = 1056  # eight on each of an H100's multiprocessors
_GATHERED = 2**22  # elements that the portable path reads in one step


class Options(NamedTuple):
    max_seqlen: int
    kernel_size: int
    stride: int
    keep_tail: bool
    fill: float
    nosa: bool
    backend: str | None

    @property
    def windows(self) -> int:
        length, kernel, stride = self.max_seqlen, self.kernel_size, self.stride
        if not self.keep_tail:
            return max((length - kernel) // stride + 1, 0)
        return min(max(cdiv(length - kernel, stride), 0) + 1, cdiv(length, stride))


def check(fw: Framework, x: Array, cu_seqlens: Array, options: Options) -> None:
    name = "cis_score" if options.nosa else "x"
    validate.array(fw, name, x, validate.FLOATS)
    validate.axes(name, x, "N", "H" if options.nosa else "...")
    validate.array(fw, "cu_seqlens", cu_seqlens, validate.INDICES, beside=x)
    validate.integer("kernel_size", options.kernel_size, 1)
    validate.integer("stride", options.stride, 1)
    validate.flag("keep_tail", options.keep_tail)
    validate.real("fill", options.fill, finite=False)
    check_backend(options.backend)
    _check_sizes(x, cu_seqlens, options)


def _check_sizes(x: Array, cu_seqlens: Array, options: Options) -> None:
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise validate.wrong_shape("cu_seqlens", cu_seqlens, "[B + 1]")
    validate.integer("max_seqlen", options.max_seqlen, 0)
    if math.prod(output_shape(tuple(x.shape), cu_seqlens.shape[0] - 1, options)) > MOST_ELEMENTS:
        raise validate.invalid("max_seqlen", options.max_seqlen, "small enough for a result of at most 2^36 elements")
    if options.max_seqlen >= 2**31:
        raise validate.invalid("max_seqlen", options.max_seqlen, "under 2^31")


def check_bounds(cu_seqlens: Any, tokens: int, max_seqlen: int) -> None:
    """Checks the values of `cu_seqlens`, which must be on the host."""
    bounds = np.asarray(cu_seqlens, np.int64)
    lengths = np.diff(bounds)
    if (lengths < 0).any():
        index = int(np.argmax(lengths < 0)) + 1
        raise validate.invalid(f"cu_seqlens[{index}]", int(bounds[index]), f"at least {bounds[index - 1]}")
    for index in (0, len(bounds) - 1):
        if not 0 <= bounds[index] <= tokens:
            raise validate.invalid(f"cu_seqlens[{index}]", int(bounds[index]), f"from 0 to {tokens}")
    if lengths.max(initial=0) > max_seqlen:
        raise validate.invalid("max_seqlen", max_seqlen, f"at least {lengths.max()}, the longest sequence")


def output_shape(x_shape: tuple[int, ...], sequences: int, options: Options) -> tuple[int, ...]:
    return (x_shape[1], x_shape[0], options.windows) if options.nosa else (sequences, options.windows, *x_shape[1:])


def bind(fw: Framework, example: Array, bounds: Array, bound_options: Options) -> Bound:
    check(fw, example, bounds, bound_options)
    uses_triton = choose(bound_options.backend, fw.target(example)) == "triton"
    is_one_kernel = uses_triton and bound_options.kernel_size <= _LONG_WINDOW and not bound_options.nosa

    def plan(x: Array, cu_seqlens: Array, max_seqlen: int) -> Run:
        _check_sizes(x, cu_seqlens, options := bound_options._replace(max_seqlen=max_seqlen))
        rows, sequences = _as_rows(fw.describe(x)), cu_seqlens.shape[0] - 1
        if not is_one_kernel or rows is None or 0 in (*x.shape, sequences, options.windows):
            return lambda x, cu_seqlens: forward(fw, x, cu_seqlens, options)
        launch = fw.launcher(_plan_forward(rows, sequences, options, rows.dtype, x.shape[1:]))
        return lambda x, cu_seqlens: launch((x, fw.dense(cu_seqlens)))[0]

    return plan


def _as_rows(x: ArraySpec) -> ArraySpec | None:
    """[N, channels], if a token's are adjacent."""
    is_adjacent = x.strides[1:] == dense_strides(x.shape[1:])
    return ArraySpec((x.shape[0], math.prod(x.shape[1:])), (x.strides[0], 1), x.dtype) if is_adjacent else None


def forward(fw: Framework, x: Array, cu_seqlens: Array, options: Options, dtype: str | None = None) -> Array:
    triton, dtype = choose(options.backend, fw.target(x)) == "triton", dtype or fw.dtype(x)
    tokens, sequences, cu_seqlens = x.shape[0], cu_seqlens.shape[0] - 1, fw.dense(cu_seqlens)
    shape = output_shape(tuple(x.shape), sequences, options)
    if 0 in (*x.shape, sequences, options.windows):
        return fw.full(shape, options.fill, dtype, x)
    rows = fw.unit_stride(x if x.ndim == 2 else x.reshape((tokens, -1)))
    if triton and options.kernel_size > _LONG_WINDOW:
        (shares,) = fw.launch(_plan_parts(fw.describe(rows), sequences, options), [rows, cu_seqlens])
        means = sum_rows(fw, shares, (sequences, options.windows, rows.shape[1]), dtype)
    elif triton:
        plan = _plan_forward(fw.describe(rows), sequences, options, dtype, rows.shape[1:])
        (means,) = fw.launch(plan, [rows, cu_seqlens])
    else:
        means = fw.cast(_forward_portable(fw, rows, cu_seqlens, options), dtype)
    if not options.nosa:
        return means.reshape(shape)
    if triton:
        return fw.launch(_plan_spread(shape, sequences, dtype), [means, cu_seqlens])[0]
    sequence, _, packed = _locate(fw, cu_seqlens, tokens)
    return fw.dense(fw.xp.where(packed[:, None], fw.xp.permute_dims(means, (2, 0, 1))[:, sequence], 0))


def of_batch(fw: Framework, x: Array, options: Options, dtype: str | None = None) -> Array:
    """Pools [B, max_seqlen, ...]."""
    batch, length, *rest = x.shape
    return forward(fw, x.reshape((batch * length, *rest)), fw.arange(batch + 1, x) * length, options, dtype)


def backward(fw: Framework, grad: Array, cu_seqlens: Array, x_shape: tuple[int, ...], options: Options) -> Array:
    triton, dtype = choose(options.backend, fw.target(grad)) == "triton", fw.dtype(grad)
    tokens, sequences, cu_seqlens = x_shape[0], cu_seqlens.shape[0] - 1, fw.dense(cu_seqlens)
    if 0 in (*x_shape, sequences, options.windows):
        return fw.full(x_shape, 0, dtype, grad)
    if options.nosa and triton:
        plan = _plan_collect(tuple(grad.shape), sequences, options.max_seqlen)
        grad = fw.xp.sum(fw.launch(plan, [fw.dense(grad), cu_seqlens])[0], axis=1)
    elif options.nosa:
        sequence, _, packed = _locate(fw, cu_seqlens, tokens)
        rows = fw.xp.where(packed[:, None, None], fw.xp.permute_dims(fw.cast(grad, "float32"), (1, 2, 0)), 0.0)
        grad = fw.sum_by_index(rows, sequence, sequences)
    if triton:
        return fw.launch(_plan_backward(x_shape, sequences, options, dtype), [fw.dense(grad), cu_seqlens])[0]
    flat = grad.reshape((sequences, options.windows, -1))
    return fw.dense(fw.cast(_backward_portable(fw, flat, cu_seqlens, tokens, options), dtype)).reshape(x_shape)


def _tiling(channels: int, options: Options) -> tuple[dict[str, Any], int]:
    tile = tiles.STREAMING["mean_pool"]
    columns = min(next_power_of_2(channels), 128)
    # Few channels mean little work, and then more programs matter more than wide loads.
    rows = min(tile.elements // columns, 32)
    arguments = {
        "windows": options.windows,
        "CHANNELS": channels,
        "KERNEL": options.kernel_size,
        "STRIDE": options.stride,
        "KEEP_TAIL": options.keep_tail,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    return arguments, tile.warps


def _search(sequences: int) -> dict[str, int]:
    return {"sequences": sequences, "search_steps": (sequences - 1).bit_length()}


def _row_stride(x: ArraySpec) -> dict[str, int]:
    unit = stride_unit(x.strides[:1])
    return {"row_stride": x.strides[0] // unit, "UNIT": unit}


@planner
def _plan_parts(x: ArraySpec, sequences: int, options: Options) -> Launch:
    (tokens, channels), tile = x.shape, tiles.STREAMING["long_mean_pool"]
    columns = min(next_power_of_2(channels), 128)
    rows, programs = tile.elements // columns, sequences * options.windows * cdiv(channels, columns)
    parts = max(min(_PROGRAMS // programs, cdiv(options.kernel_size, rows)), 1)
    arguments = {
        **_row_stride(x),
        "tokens": tokens,
        "windows": options.windows,
        "fill": np.float32(options.fill),
        "kernel_size": options.kernel_size,
        "stride": options.stride,
        "parts": parts,
        "CHANNELS": channels,
        "KEEP_TAIL": options.keep_tail,
        "ROWS": rows,
        "COLUMNS": columns,
    }
    outputs = (Output((sequences * options.windows, parts, channels), "float32"),)
    return Launch("mean_pool.forward_in_parts", programs * parts, arguments, outputs, tile.warps)


@planner
def _plan_forward(x: ArraySpec, sequences: int, options: Options, dtype: str, token_shape: tuple[int, ...]) -> Launch:
    tokens, channels = x.shape
    arguments, warps = _tiling(channels, options)
    arguments.update(tokens=tokens, fill=np.float32(options.fill), **_row_stride(x), DENSE=x.strides[0] == channels)
    programs = sequences * cdiv(options.windows, arguments["ROWS"]) * cdiv(channels, arguments["COLUMNS"])
    outputs = (Output((sequences, options.windows, *token_shape), dtype),)
    return Launch("mean_pool.forward", programs, arguments, outputs, warps)


@planner
def _plan_backward(shape: tuple[int, ...], sequences: int, options: Options, dtype: str) -> Launch:
    tokens, channels = shape[0], math.prod(shape[1:])
    arguments, warps = _tiling(channels, options)
    arguments.update(_search(sequences), tokens=tokens, kernel_size=options.kernel_size, stride=options.stride)
    if options.kernel_size > _LONG_WINDOW:
        arguments.update(KERNEL=0, STRIDE=0)
    programs = cdiv(tokens, arguments["ROWS"]) * cdiv(channels, arguments["COLUMNS"])
    return Launch("mean_pool.backward", programs, arguments, (Output(shape, dtype),), warps)


@planner
def _plan_spread(shape: tuple[int, ...], sequences: int, dtype: str) -> Launch:
    heads, tokens, windows = shape
    tile, columns = tiles.STREAMING["nosa_spread"], 128
    rows = tile.elements // columns
    arguments = {"tokens": tokens, "windows": windows, "heads": heads, "ROWS": rows, "COLUMNS": columns}
    programs = cdiv(heads * tokens, rows) * cdiv(windows, columns)
    return Launch("mean_pool.spread", programs, arguments | _search(sequences), (Output(shape, dtype),), tile.warps)


@planner
def _plan_collect(shape: tuple[int, ...], sequences: int, max_seqlen: int) -> Launch:
    heads, tokens, windows = shape
    splits, columns = min(cdiv(max_seqlen, 256), cdiv(64, sequences)), 128
    arguments = {"tokens": tokens, "windows": windows, "heads": heads, "splits": splits, "ROWS": 16, "COLUMNS": columns}
    outputs = (Output((sequences, splits, windows, heads), "float32"),)
    return Launch("mean_pool.collect", sequences * splits * heads * cdiv(windows, columns), arguments, outputs)


def _bounds(fw: Framework, cu_seqlens: Array, tokens: int) -> tuple[Array, Array]:
    bounds = fw.xp.clip(cu_seqlens, 0, tokens)
    return bounds[:-1], fw.xp.clip(bounds[1:] - bounds[:-1], 0, tokens)


def _locate(fw: Framework, cu_seqlens: Array, tokens: int) -> tuple[Array, Array, Array]:
    """Each token's sequence, its position there, and whether it really lies in that sequence."""
    starts, lengths = _bounds(fw, cu_seqlens, tokens)
    token = fw.cast(fw.arange(tokens, cu_seqlens), fw.dtype(cu_seqlens))
    sequence = fw.xp.clip(fw.xp.searchsorted(starts, token, side="right") - 1, 0, starts.shape[0] - 1)
    position = token - starts[sequence]
    return sequence, position, (position >= 0) & (position < lengths[sequence])


def _counts(fw: Framework, cu_seqlens: Array, tokens: int, options: Options) -> tuple[Array, Array]:
    """Each window's first token and how many it averages, both [B, M]."""
    xp, kernel, stride = fw.xp, options.kernel_size, options.stride
    starts, lengths = _bounds(fw, cu_seqlens, tokens)
    offset = fw.arange(options.windows, cu_seqlens)[None] * stride
    remaining = lengths[:, None] - offset
    exists = remaining >= kernel
    if options.keep_tail:
        exists = exists | (offset == 0) | (remaining + stride > kernel)
    return starts[:, None] + offset, xp.where(exists, xp.clip(remaining, 0, kernel), 0)


def _forward_portable(fw: Framework, x: Array, cu_seqlens: Array, options: Options) -> Array:
    xp = fw.xp
    first, count = _counts(fw, cu_seqlens, x.shape[0], options)
    count, shape = count[..., None], (*first.shape, x.shape[1])
    is_long = options.kernel_size > _LONG_WINDOW
    width = min(max(_GATHERED // math.prod(shape), 1), options.kernel_size) if is_long else 1

    def step(total: Array, number: Any) -> tuple[Array, tuple[()]]:
        token = (number * width + fw.arange(width, x))[None, None]
        rows = fw.cast(x[xp.clip(first[..., None] + token, 0, x.shape[0] - 1)], "float32")
        return total + xp.sum(xp.where((token < count)[..., None], rows, 0.0), axis=2), ()

    total, _ = fw.scan(step, fw.full(shape, 0, "float32", x), cdiv(options.kernel_size, width))
    return xp.where(count > 0, total / fw.cast(count, "float32"), options.fill)


def _backward_portable(fw: Framework, grad: Array, cu_seqlens: Array, tokens: int, options: Options) -> Array:
    xp, stride = fw.xp, options.stride
    _, counts = _counts(fw, cu_seqlens, tokens, options)
    sequence, position, packed = _locate(fw, cu_seqlens, tokens)

    def step(total: Array, earlier: Any) -> tuple[Array, tuple[()]]:
        window = xp.clip(position // stride, None, options.windows - 1) - earlier
        safe = xp.clip(window, 0, options.windows - 1)
        count = counts[sequence, safe]
        covers = packed & (window == safe) & (position - window * stride < count)
        share = fw.cast(grad[sequence, safe], "float32") / fw.cast(count, "float32")[:, None]
        return total + xp.where(covers[:, None], share, 0.0), ()

    zeros = fw.full((tokens, grad.shape[2]), 0, "float32", grad)
    return fw.scan(step, zeros, min(cdiv(options.kernel_size, stride), options.windows))[0]

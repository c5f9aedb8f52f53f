"""The LSE merge. A part is an `(out, lse)` pair; a stack is one with a leading axis of parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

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
    dense_spec,
    dense_strides,
    live_strides,
    needs_int64,
    next_power_of_2,
    planner,
    stride_unit,
)

Part = tuple[Array, Array]
MAX_LOOSE_PARTS = 4
PAIR, STACK = ("out_a", "lse_a", "out_b", "lse_b"), ("outs", "lses")


class Options(NamedTuple):
    lse_layout: str = "hs"
    log_base: float = math.e
    backend: str | None = None


def check_pair(fw: Framework, a: Part, b: Part, options: Options, names: Sequence[str] = PAIR) -> None:
    _check_part(fw, names[:2], a, options, "...")
    validate.array(fw, names[2], b[0], shape=a[0].shape, beside=a[0])
    _check_part(fw, names[2:], b, options, "...")


def check_stack(fw: Framework, stack: Part, options: Options) -> None:
    _check_part(fw, STACK, stack, options, "parts", "...")


def _check_part(fw: Framework, names: Sequence[str], part: Part, options: Options, *leading: str) -> None:
    validate.one_of("lse_layout", options.lse_layout, ("hs", "sh"))
    validate.real("log_base", options.log_base)
    if options.log_base <= 1:
        raise validate.invalid("log_base", options.log_base, "greater than 1")
    check_backend(options.backend)
    out, lse = part
    validate.array(fw, names[0], out, validate.FLOATS)
    validate.axes(names[0], out, *leading, "S", "H", "D")
    validate.array(fw, names[1], lse, ("float32",), shape=_lse_shape(out.shape, options.lse_layout), beside=out)


def bind_pair(fw: Framework, a: Part, b: Part, options: Options) -> Bound:
    check_pair(fw, a, b, options)
    dtype, uses_triton = validate.promoted(fw.dtype(a[0]), fw.dtype(b[0])), _uses_triton(fw, a[0], options)

    def plan(*arrays: Array) -> Run:
        shape, lse_shape = arrays[0].shape, _lse_shape(arrays[0].shape, options.lse_layout)
        for name, x, wanted in zip(PAIR[1:], arrays[1:], (lse_shape, shape, lse_shape), strict=True):
            validate.has_shape(name, x, wanted)
        if not (uses_triton and _is_flat(fw, arrays[0]) and _is_flat(fw, arrays[2])):
            return lambda *arrays: merge(fw, arrays[:2], [arrays[2:]], options)
        lead, other = ((fw.describe(out), fw.describe(lse)) for out, lse in (arrays[:2], arrays[2:]))
        launch, absent = fw.launcher(_plan(lead, other, None, 1, shape, dtype, *options[:2])), _absent(1)
        return lambda *arrays: tuple(launch(arrays + absent))

    return plan


def bind_stack(fw: Framework, stack: Part, options: Options) -> Bound:
    check_stack(fw, stack, options)
    dtype, uses_triton = fw.dtype(stack[0]), _uses_triton(fw, stack[0], options)

    def plan(outs: Array, lses: Array) -> Run:
        validate.has_shape(STACK[1], lses, _lse_shape(outs.shape, options.lse_layout))
        if not (uses_triton and outs.shape[0] and _is_flat(fw, outs, 1)):
            return lambda *stack: merge_stack(fw, stack, options)
        specs = fw.describe(outs), fw.describe(lses)
        launch = fw.launcher(_plan(None, specs, None, 1, outs.shape[1:], dtype, *options[:2]))
        return lambda *stack: tuple(launch((None, None, *stack, *_absent(1))))

    return plan


def _uses_triton(fw: Framework, out: Array, options: Options) -> bool:
    return choose(options.backend, fw.target(out)) == "triton"


def _is_flat(fw: Framework, out: Array, stacked: int = 0) -> bool:
    """Whether the kernel reads it as it is."""
    return out.ndim == 4 + stacked and fw.describe(out).strides[-1] == 1


def _absent(others: int) -> tuple[None, ...]:
    return (None, None) * (MAX_LOOSE_PARTS - others)


def _lse_shape(out_shape: Sequence[int], lse_layout: str) -> tuple[int, ...]:
    *batch, length, heads, _ = out_shape
    return (*batch, heads, length) if lse_layout == "hs" else (*batch, length, heads)


def merge(
    fw: Framework,
    lead: Part | None,
    others: Sequence[Part],
    options: Options,
    dtype: str | None = None,
    into: Part | None = None,
) -> Part:
    """Merges `lead` with up to MAX_LOOSE_PARTS `others` of one dtype.

    `into` may be the lead part itself. It serves the Triton backend only, and must flatten to
    [B, S, H, D] without a copy.
    """
    parts = [lead, *others] if lead else list(others)
    dtype = dtype or validate.promoted(*(fw.dtype(out) for out, _ in parts))
    if not _uses_triton(fw, parts[0][0], options):
        return _merge_portable(fw, parts, options, dtype)
    if len(others) > 1:
        others = [(fw.dense(out), fw.dense(lse)) for out, lse in others]
    return _merge_triton(fw, lead, others, False, options, dtype, into)


def merge_stack(fw: Framework, stack: Part, options: Options, dtype: str | None = None) -> Part:
    outs, dtype = stack[0], dtype or fw.dtype(stack[0])
    if _uses_triton(fw, outs, options) and outs.shape[0]:
        return _merge_triton(fw, None, [stack], True, options, dtype, None)
    parts = _unstack(stack) or [empty_part(fw, outs.shape[1:], dtype, outs, options.lse_layout)]
    return _merge_portable(fw, parts, options, dtype)


def empty_part(fw: Framework, shape: Sequence[int], dtype: str, like: Array, lse_layout: str = "hs") -> Part:
    return fw.full(shape, 0, dtype, like), fw.full(_lse_shape(shape, lse_layout), -math.inf, "float32", like)


def backward(fw: Framework, grads: Part, lead: Part | None, stack: Part, options: Options) -> tuple[Part | None, Part]:
    """The gradients of the lead part and of the stack."""
    if stack[0].shape[0] == 0:
        return None, (fw.xp.zeros_like(stack[0]), fw.xp.zeros_like(stack[1]))
    if not _uses_triton(fw, grads[0], options):
        results = _backward_portable(fw, grads, ([lead] if lead else []) + _unstack(stack), options)
        lead_grads = results.pop(0) if lead else None
        return lead_grads, (fw.xp.stack([r[0] for r in results]), fw.xp.stack([r[1] for r in results]))
    lead_dtype = fw.dtype(lead[0]) if lead else None
    plan = _plan_backward(tuple(stack[0].shape), lead_dtype, fw.dtype(stack[0]), *options[:2])
    inputs = [None if x is None else fw.dense(x) for x in (*grads, *(lead or (None, None)), *stack)]
    lead_grad, lead_lse_grad, stack_grad, stack_lse_grad = fw.launch(plan, inputs)
    return (lead_grad, lead_lse_grad) if lead else None, (stack_grad, stack_lse_grad)


def _unstack(stack: Part) -> list[Part]:
    return [(stack[0][index], stack[1][index]) for index in range(stack[0].shape[0])]


def _merge_triton(
    fw: Framework,
    lead: Part | None,
    others: Sequence[Part],
    stacked: bool,
    options: Options,
    dtype: str,
    into: Part | None,
) -> Part:
    shape = tuple(others[0][0].shape[stacked:])
    batch = math.prod(shape[:-3])

    def flatten(part: Part, kept: int = 0) -> Part:
        out, lse = part
        if out.ndim != 4 + kept:
            out = out.reshape((*out.shape[:kept], batch, *shape[-3:]))
            lse = lse.reshape((*lse.shape[:kept], batch, *lse.shape[-2:]))
        return fw.unit_stride(out), lse

    def specs(part: Part) -> tuple[ArraySpec, ArraySpec]:
        return fw.describe(part[0]), fw.describe(part[1])

    lead, into = lead and flatten(lead), into and flatten(into)
    others = [flatten(part, stacked) for part in others]
    plan = _plan(lead and specs(lead), specs(others[0]), into and specs(into), len(others), shape, dtype, *options[:2])
    inputs = [*(lead or (None, None)), *(x for part in others for x in part), *_absent(len(others))]
    out, lse = fw.launch(plan, inputs, into)
    return out, lse


def _tiling(shape: tuple[int, ...], log_base: float, elements: int) -> dict[str, int | np.float32]:
    length, heads, dim = shape[-3:]
    columns = min(next_power_of_2(dim), 512)
    return {
        "rows": math.prod(shape[:-1]),
        "length": length,
        "heads": heads,
        "to_log2": np.float32(math.log2(log_base)),
        "DIM": dim,
        "COLUMNS": columns,
        "ROWS": elements // columns,
    }


def _lse_strides(prefix: str, strides: Sequence[int], lse_layout: str) -> dict[str, int]:
    return dict(zip([f"{prefix}_{axis}" for axis in "b" + lse_layout], strides[-3:], strict=True))


@planner
def _plan(
    lead: tuple[ArraySpec, ArraySpec] | None,
    other: tuple[ArraySpec, ArraySpec],
    into: tuple[ArraySpec, ArraySpec] | None,
    other_count: int,
    shape: tuple[int, ...],
    dtype: str,
    lse_layout: str,
    log_base: float,
) -> Launch:
    flat = other[0].shape[-4:]
    stacked = len(other[0].shape) == 5
    result = into or (dense_spec(flat, dtype), dense_spec(_lse_shape(flat, lse_layout), "float32"))
    parts = {("lead", "lead_lse"): lead or result, ("stack", "stack_lse"): other, ("out", "lse"): result}
    unit = stride_unit(stride for out, _ in parts.values() for stride in live_strides(out)[:-1])
    tile = tiles.STREAMING["lse_merge"]
    arguments = _tiling(shape, log_base, tile.elements)
    for (out_name, lse_name), (out, lse) in parts.items():
        for axis, stride in zip("bsh", live_strides(out)[-4:-1], strict=True):
            arguments[f"{out_name}_{axis}"] = stride // unit
        arguments.update(_lse_strides(lse_name, lse.strides, lse_layout))
    arguments.update(
        count=other[0].shape[0] if stacked else 1,
        stack_n=live_strides(other[0])[0] // unit if stacked else 0,
        stack_lse_n=other[1].strides[0] if stacked else 0,
        from_log2=np.float32(1 / math.log2(log_base)),
        HAS_LEAD=lead is not None,
        STACKED=stacked,
        LOOSE=other_count - 1,
        UNIT=unit,
        WIDE=needs_int64(math.prod(shape), *(x.extent for part in parts.values() for x in part)),
    )
    outputs = (Output(shape, dtype), Output(_lse_shape(shape, lse_layout), "float32"))
    programs = cdiv(math.prod(shape[:-1]), int(arguments["ROWS"]))
    return Launch("lse_merge.merge", programs, arguments, outputs, tile.warps)


@planner
def _plan_backward(
    stack_shape: tuple[int, ...], lead_dtype: str | None, stack_dtype: str, lse_layout: str, log_base: float
) -> Launch:
    shape = stack_shape[1:]
    tile = tiles.STREAMING["lse_merge"]
    arguments = _tiling(shape, log_base, tile.elements)
    arguments.update(
        _lse_strides("lse", dense_strides(_lse_shape((1, *shape[-3:]), lse_layout)), lse_layout),
        count=stack_shape[0],
        to_ln=np.float32(math.log(log_base)),
        HAS_LEAD=lead_dtype is not None,
        WIDE=needs_int64(math.prod(stack_shape)),
    )
    outputs = (
        Output(shape, lead_dtype) if lead_dtype else None,
        Output(_lse_shape(shape, lse_layout), "float32") if lead_dtype else None,
        Output(stack_shape, stack_dtype),
        Output(_lse_shape(stack_shape, lse_layout), "float32"),
    )
    programs = cdiv(math.prod(shape[:-1]), int(arguments["ROWS"]))
    return Launch("lse_merge.merge_backward", programs, arguments, outputs, tile.warps)


def _reorder(lse: Array, options: Options) -> Array:
    """Between the caller's LSE layout and [..., S, H], in either direction."""
    return lse.mT if options.lse_layout == "hs" else lse


def _shares(fw: Framework, parts: Sequence[Part], options: Options) -> tuple[Array, Array, Array]:
    """Which parts are empty and each one's share, both [parts, ..., S, H], and the merged LSE."""
    xp, to_ln = fw.xp, math.log(options.log_base)
    lses = xp.stack([_reorder(lse, options) for _, lse in parts])
    empty = xp.isinf(lses)
    peak = xp.max(xp.where(empty, -math.inf, lses), axis=0)
    weights = xp.where(empty, 0.0, xp.exp((lses - peak[None]) * to_ln))
    total = xp.sum(weights, axis=0)
    return empty, xp.where(empty, 0.0, weights / total[None]), peak + xp.log(total) / to_ln


def _kept(fw: Framework, x: Array, empty: Array) -> Array:
    return fw.xp.where(empty[..., None], 0.0, fw.cast(x, "float32"))


def _merge_portable(fw: Framework, parts: Sequence[Part], options: Options, dtype: str) -> Part:
    empty, shares, lse = _shares(fw, parts, options)
    out = sum(_kept(fw, out, empty[i]) * shares[i][..., None] for i, (out, _) in enumerate(parts))
    return fw.dense(fw.cast(out, dtype)), fw.dense(_reorder(lse, options))


def _backward_portable(fw: Framework, grads: Part, parts: Sequence[Part], options: Options) -> list[Part]:
    xp, grad = fw.xp, fw.cast(grads[0], "float32")
    empty, shares, _ = _shares(fw, parts, options)
    agreement = xp.stack([xp.sum(_kept(fw, out, empty[i]) * grad, axis=-1) for i, (out, _) in enumerate(parts)])
    mean = xp.sum(agreement * shares, axis=0)
    pull = (agreement - mean[None]) * math.log(options.log_base) + _reorder(grads[1], options)[None]
    lse_grads = _reorder(xp.where(empty, 0.0, shares * pull), options)
    return [
        (fw.cast(_kept(fw, grad, empty[i]) * shares[i][..., None], fw.dtype(out)), lse_grads[i])
        for i, (out, _) in enumerate(parts)
    ]

"""Launch plans for the Triton attention kernels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from xkern.attention.backends import pair_plans, plans
from xkern.attention.backends.plans import Shapes, Task, WalkConfig
from xkern.attention.problem import PAIRWISE, Problem
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Launch, Output, cdiv, next_power_of_2
from xkern.launch.tiles import Case, MainKernel

_WAVE = 3 * 132 * 64  # query rows of all heads: three programs of 64 on each of an H100's multiprocessors
_LONG_WALK, _LONG_BANDED_WALK = 4096, 32768  # keys that a query sees
_CHOOSERS = 32  # queries in a tile, under a selection: one for each bit of an int32
_FAR = 2**30 // 128  # a row stride from which offsets within a tile need 64 bits


class Geometry(NamedTuple):
    """All that a kernel's code depends on of the shapes. No field changes with a length or the batch size."""

    heads: int
    unit: int
    dense_rows: bool
    far_rows: bool
    banded: bool
    mask_unit: int
    bias_unit: int


@dataclass(frozen=True, kw_only=True)
class KernelConfig(WalkConfig):
    narrowest: int  # the least width that either head size is padded to
    unit: int  # strides come in this many elements, which proves them aligned
    dense_rows: bool  # whether rows follow each other as in [B, S, H, D], so that their strides are constants
    far_rows: bool
    bias_unit: int
    dropped: bool
    page_size: int
    always_online: bool  # whether the forward pass keeps a running maximum throughout
    fp16_may_underflow: bool
    products: str
    in_registers: bool
    registers: int
    sweep: int
    continued: bool
    sinks: bool
    wants_keys: bool
    wants_values: bool

    def __hash__(self) -> int:
        return self.digest


def _case(kernel: MainKernel, problem: Problem, shapes: Shapes, banded: bool) -> Case:
    """The batch size plays no part, so that a sequence gets the same bits in any batch."""
    _, size, heads, _ = shapes.q.shape
    extra_work = "q_ids" in problem.uses or problem.softcap is not None or problem.fp16_may_underflow
    if problem.page_size or problem.uses & PAIRWISE:
        return Case.PAIRWISE
    if kernel is MainKernel.KEY_GRAD:
        grouped_lists = problem.block_size and heads > problem.kv_heads
        return Case.FEW_REGISTERS if extra_work or grouped_lists or problem.bias_heads else Case.USUAL
    if kernel is MainKernel.QUERY_GRAD:
        return Case.USUAL
    if problem.fp16_may_underflow:
        return Case.FP16_UNDERFLOW
    if problem.selected:
        return Case.SELECTED
    # Under a band, walks differ in length, and it takes a second wave to even them out.
    if size * problem.whole_heads <= _WAVE * (1 + banded) or problem.block_size == 64:
        return Case.SHORT_BANDED if banded else Case.SHORT
    if problem.bias_heads:
        return Case.BIASED
    band = shapes.band
    is_long = min(band.columns, band.high - band.low + 1) >= (_LONG_BANDED_WALK if banded else _LONG_WALK)
    return Case.LONG if is_long and not extra_work and not problem.block_size else Case.USUAL


def padded_width(problem: Problem) -> int:
    return max(next_power_of_2(problem.widest), 16)


def configure(task: Task, problem: Problem, geometry: Geometry, tile: tiles.AttentionTile, pack: int) -> KernelConfig:
    # With many loads in a step, their offsets crowd the registers, and loads then wait for each other's address.
    sweep = tile.warps * 32 * 8  # the elements that one load by every thread covers
    masks_any_tile = geometry.bias_unit or problem.page_size or (geometry.mask_unit and problem.selected)
    return KernelConfig(
        **geometry._asdict(),
        **{name: x for name, x in task._asdict().items() if name not in ("kernel", "result_dtype", "fresh")},
        **plans.walk_fields(problem, pack),
        kv_heads=problem.kv_heads,
        dim=problem.dim,
        v_dim=problem.v_dim,
        block_m=tile.block_m,
        block_n=tile.block_n,
        narrowest=min(padded_width(problem), tiles.NARROWEST),
        by_keys=task.kernel is MainKernel.KEY_GRAD,
        dropped=problem.dropout > 0,
        page_size=problem.page_size,
        always_online=problem.dtype == "float32" or problem.fp16_may_underflow or bool(masks_any_tile),
        fp16_may_underflow=problem.fp16_may_underflow,
        products=plans.products(problem),
        in_registers=tile.in_registers,
        registers=tile.registers,
        sweep=sweep if tile.block_n * padded_width(problem) >= 8 * sweep else 0,
    )


@functools.lru_cache(maxsize=1024)
def _variant(
    task: Task, problem: Problem, geometry: Geometry, case: Case, pack: int
) -> tuple[str, tiles.AttentionTile, dict[str, Any]]:
    """The kernel's name, its tile, and its fixed arguments."""
    tile = tiles.attention_tile(task.kernel, case, problem.target.arch, problem.dtype, padded_width(problem))
    if keys := problem.block_size:  # a tile never straddles two blocks
        queries = _CHOOSERS * pack if problem.selected else keys
        tile = tile.within(keys, queries) if task.kernel is MainKernel.KEY_GRAD else tile.within(queries, keys)
    fixed = plans.fixed_arguments(configure(task, problem, geometry, tile, pack), problem)
    return task.kernel.value, tile, fixed | pair_plans.fixed_arguments(problem)


def _outer_strides(x: ArraySpec) -> tuple[int, int, int]:
    """An axis of one element may have any stride, and gets 0."""
    (batch, size, heads, _), (b, s, h, _), _ = x
    return b if batch > 1 else 0, s if size > 1 else 0, h if heads > 1 else 0


def geometry_and_strides(problem: Problem, shapes: Shapes) -> tuple[Geometry, dict[str, int]]:
    q, k, v, _, band, _, mask, bias = shapes
    (_, q_size, heads, dim), (_, k_size, kv_heads, v_dim) = q.shape, v.shape
    (q_b, q_s, q_h), (k_b, k_s, k_h), (v_b, v_s, v_h) = _outer_strides(q), _outer_strides(k), _outer_strides(v)
    dense = (q_size == 1 or q_s == heads * dim) and (k_size == 1 or (k_s, v_s) == (kv_heads * dim, kv_heads * v_dim))
    unit = 1 if (q_b | q_h | k_b | k_h | v_b | v_h | (0 if dense else q_s | k_s | v_s)) % 8 else 8
    far = max(q_s, k_s, v_s, heads * dim, heads * v_dim) >= _FAR
    strides = {
        "q_b": q_b // unit, "q_s": q_s // unit, "q_h": q_h // unit,
        "k_b": k_b // unit, "k_s": k_s // unit, "k_h": k_h // unit,
        "v_b": v_b // unit, "v_s": v_s // unit, "v_h": v_h // unit,
    }  # fmt: skip
    units = (pair_plans.unit(mask, 16), pair_plans.unit(bias, 8)) if mask or bias else (0, 0)
    return Geometry(heads, unit, dense, far, band.cuts or problem.selected, *units), strides


def grown_arguments(config: KernelConfig, band: Any, k_b: int, k_h: int, v_b: int, v_h: int) -> dict[str, int]:
    (_, keys, low, high), unit = band, config.unit
    return {
        "k_b": k_b // unit, "k_h": k_h // unit, "v_b": v_b // unit, "v_h": v_h // unit,
        "k_size": keys, "k_length": keys, "low": low, "high": high,
    }  # fmt: skip


def main(task: Task, problem: Problem, shapes: Shapes, pack: int) -> Launch:
    (batch, q_size, heads, _), dtype = shapes.q.shape, task.result_dtype
    geometry, arguments = geometry_and_strides(problem, shapes)
    name, tile, fixed = _variant(task, problem, geometry, _case(task.kernel, problem, shapes, geometry.banded), pack)
    config = fixed["cfg"]
    arguments |= plans.walk_arguments(config, shapes, tile.l2_mebibytes if config.banded else 0)
    arguments |= fixed
    if config.mask_unit or config.bias_unit:
        arguments |= pair_plans.arguments(config, shapes)
    if config.page_size:
        arguments["page_count"] = shapes.k.shape[0]
    outputs: tuple[Output | None, ...]
    if task.kernel is MainKernel.FORWARD:
        outputs = Output((batch, q_size, heads, problem.v_dim), dtype), Output((batch, heads, q_size), "float32")
    elif task.kernel is MainKernel.QUERY_GRAD:
        corrections = Output((batch, heads, cdiv(q_size, plans.PADDING) * plans.PADDING), "float32")
        outputs = Output(shapes.q.shape, dtype), corrections if config.bias_unit else None
    else:
        outputs = (
            Output(shapes.k.shape, dtype) if task.wants_keys else None,
            Output(shapes.v.shape, dtype) if task.wants_values else None,
            Output((batch, shapes.k.shape[1], heads), "float32") if task.wants_keys and config.biased else None,
        )
    return Launch(name, plans.job_count(config, shapes), arguments, outputs, tile.warps, tile.stages)

"""Launch plans for the Triton attention kernels."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from xkern.attention.backends.plans import Features, Shapes, WalkConfig, job_count, walk_arguments, walk_fields
from xkern.attention.block import Problem
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, live_strides, next_power_of_2, planner
from xkern.launch.tiles import Case, Kernel

_WAVE = 3 * 132 * 64  # query rows of all heads: three programs of 64 on each of an H100's multiprocessors
_LONG_WALK, _LONG_BANDED_WALK = 4096, 32768  # keys that a query sees
# On Hopper, Triton 3.6 miscompiles products of narrower rows beside wider ones, such as heads of 64 and 32.
_FULL_WIDTH = 64
_CHOOSERS = 32  # queries in a tile, under a selection: one for each bit of an int32
_FAR = 2**30 // 128  # a row stride from which offsets within a tile need 64 bits


class Job(NamedTuple):
    """Which kernel runs, and what it gives."""

    kernel: Kernel
    result_dtype: str
    continued: bool = False  # whether it includes an earlier fp32 result
    sinks: bool = False
    wants_keys: bool = True
    wants_values: bool = True


class Geometry(NamedTuple):
    """All that a kernel's code depends on of the shapes. No field changes with a length or the batch size."""

    dtype: str
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    unit: int
    dense_rows: bool
    far_rows: bool
    banded: bool


@dataclass(frozen=True, kw_only=True)
class KernelConfig(WalkConfig):
    narrowest: int  # the least width that either head size is padded to
    unit: int  # strides come in this many elements, which proves them aligned
    dense_rows: bool  # whether rows follow each other as in [B, S, H, D], so that their strides are constants
    far_rows: bool
    faint: bool
    products: str
    in_registers: bool
    registers: int
    sweep: int
    continued: bool
    sinks: bool
    wants_keys: bool
    wants_values: bool


def exact_products(problem: Problem) -> str:
    """Tensor cores reach fp32's precision by splitting each operand, which takes room that large heads lack."""
    small = max(problem.operands.q.shape[3], problem.operands.v.shape[3]) <= 128
    return tiles.FP32_PRODUCTS if problem.target.arch == 90 and small else "ieee"


def _case(kernel: Kernel, features: Features, shapes: Shapes) -> Case:
    """The batch size plays no part, so that a sequence gets the same bits in any batch."""
    _, size, heads, _ = shapes.q.shape
    extra_work = features.segmented or features.softcap is not None or features.faint
    if features.choices and kernel is Kernel.FORWARD and not features.faint:
        return Case.SELECTED
    if kernel is Kernel.KEY_GRAD:
        grouped_lists = features.block_size and heads > shapes.k.shape[2]
        return Case.FEW_REGISTERS if extra_work or grouped_lists or features.bias_heads else Case.USUAL
    if kernel is Kernel.QUERY_GRAD:
        return Case.USUAL
    if features.faint:
        return Case.FAINT
    band = shapes.band
    banded = band.cuts
    # Under a band, walks differ in length, and it takes a second wave to even them out.
    if size * features.whole_heads <= _WAVE * (1 + banded) or features.block_size == 64:
        return Case.SHORT_BANDED if banded else Case.SHORT
    if features.bias_heads:
        return Case.BIASED
    is_long = min(band.columns, band.high - band.low + 1) >= (_LONG_BANDED_WALK if banded else _LONG_WALK)
    return Case.LONG if is_long and not extra_work and not features.block_size else Case.USUAL


def widest(geometry: Geometry) -> int:
    """The larger head size, padded."""
    return max(next_power_of_2(max(geometry.dim, geometry.v_dim)), 16)


@functools.lru_cache(maxsize=1024)
def configure(job: Job, features: Features, geometry: Geometry, tile: tiles.AttentionTile) -> KernelConfig:
    # With many loads in a step, their offsets crowd the registers, and loads then wait for each other's address.
    sweep = tile.warps * 32 * 8  # the elements that one load by every thread covers
    return KernelConfig(
        **{name: x for name, x in geometry._asdict().items() if name != "dtype"},
        **{name: x for name, x in job._asdict().items() if name not in ("kernel", "result_dtype")},
        block_m=tile.block_m,
        block_n=tile.block_n,
        narrowest=min(widest(geometry), _FULL_WIDTH),
        **walk_fields(features, geometry.dtype),
        by_keys=job.kernel is Kernel.KEY_GRAD,
        faint=features.faint,
        products=features.products,
        in_registers=tile.in_registers,
        registers=tile.registers,
        sweep=sweep if tile.block_n * widest(geometry) >= 8 * sweep else 0,
    )


def _tile(kernel: Kernel, features: Features, shapes: Shapes, geometry: Geometry) -> tiles.AttentionTile:
    """A tile never straddles two blocks."""
    tile = tiles.attention_tile(
        kernel, _case(kernel, features, shapes), features.arch, geometry.dtype, widest(geometry)
    )
    if not features.block_size:
        return tile
    keys, queries = features.block_size, _CHOOSERS * features.pack if features.choices else features.block_size
    return tile.within(keys, queries) if kernel is Kernel.KEY_GRAD else tile.within(queries, keys)


def geometry_and_strides(features: Features, shapes: Shapes) -> tuple[Geometry, dict[str, int]]:
    q, k, v, _, band = shapes
    (_, q_size, heads, dim), (_, k_size, kv_heads, v_dim) = q.shape, v.shape
    (q_b, q_s, q_h, _), (k_b, k_s, k_h, _), (v_b, v_s, v_h, _) = live_strides(q), live_strides(k), live_strides(v)
    dense = (q_size == 1 or q_s == heads * dim) and (k_size == 1 or (k_s, v_s) == (kv_heads * dim, kv_heads * v_dim))
    unit = 1 if (q_b | q_h | k_b | k_h | v_b | v_h | (0 if dense else q_s | k_s | v_s)) % 8 else 8
    far = max(q_s, k_s, v_s, heads * max(dim, v_dim)) >= _FAR
    strides = {
        "q_b": q_b // unit, "q_s": q_s // unit, "q_h": q_h // unit,
        "k_b": k_b // unit, "k_s": k_s // unit, "k_h": k_h // unit,
        "v_b": v_b // unit, "v_s": v_s // unit, "v_h": v_h // unit,
    }  # fmt: skip
    return Geometry(q.dtype, heads, kv_heads, dim, v_dim, unit, dense, far, band.cuts or features.choices > 0), strides


@planner
def main(job: Job, features: Features, shapes: Shapes) -> Launch:
    q, k, v, _, _ = shapes
    (batch, q_size, heads, _), (_, k_size, _, v_dim) = q.shape, v.shape
    geometry, strides = geometry_and_strides(features, shapes)
    tile = _tile(job.kernel, features, shapes, geometry)
    config = configure(job, features, geometry, tile)
    arguments = strides | walk_arguments(config, features, shapes, tile.l2_mebibytes if config.banded else 0)
    dtype, outputs = job.result_dtype, tuple[Output | None, ...]()
    if job.kernel is Kernel.FORWARD:
        outputs = Output((batch, q_size, heads, v_dim), dtype), Output((batch, heads, q_size), "float32")
    elif job.kernel is Kernel.QUERY_GRAD:
        outputs = (Output(q.shape, dtype),)
    else:
        outputs = (
            Output(k.shape, dtype) if job.wants_keys else None,
            Output(v.shape, dtype) if job.wants_values else None,
            Output((batch, k_size, heads), "float32") if job.wants_keys and config.biased else None,
        )
    return Launch(job.kernel.value, job_count(config, shapes), arguments, outputs, tile.warps, tile.stages)

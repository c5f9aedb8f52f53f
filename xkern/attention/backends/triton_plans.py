"""Launch plans for the Triton attention kernels."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xkern.attention.block import Band, Problem
from xkern.launch import tiles
from xkern.launch.plan import ITEM_SIZE, ArraySpec, Launch, Output, cdiv, live_strides, next_power_of_2, planner
from xkern.launch.tiles import Case, Kernel

_PADDING = 256  # of the row terms and the bias: a multiple of every tile
_WAVE = 3 * 132 * 64  # query rows of all heads: three programs of 64 on each of an H100's multiprocessors
_LONG_WALK, _LONG_BANDED_WALK = 4096, 32768  # keys that a query sees
_LARGEST_QUICK_SOFTCAP = 256  # the quick tanh is off by 1e-7, and the softcap multiplies that
# On Hopper, Triton 3.6 miscompiles products of narrower rows beside wider ones, such as heads of 64 and 32.
_FULL_WIDTH = 64
_FAR = 2**30 // 128  # a row stride from which offsets within a tile need 64 bits


class Job(NamedTuple):
    """Which kernel runs, and what it gives."""

    kernel: Kernel
    result_dtype: str
    continued: bool = False
    sinks: bool = False
    wants_keys: bool = True
    wants_values: bool = True


class Features(NamedTuple):
    arch: int
    products: str
    segmented: bool
    block_size: int  # 0 without a block mask
    bias_heads: int  # 0 without a bias
    scale: float | None  # None if it is an array
    softcap: float | None
    faint: bool


class Shapes(NamedTuple):
    q: ArraySpec
    k: ArraySpec
    v: ArraySpec
    mask: ArraySpec | None
    band: Band


class _Geometry(NamedTuple):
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
    case: Case


@dataclass(frozen=True)
class KernelConfig:
    """What a kernel is compiled for."""

    block_m: int
    block_n: int
    heads: int
    kv_heads: int
    bias_heads: int
    dim: int
    v_dim: int
    narrowest: int  # the least width that either is padded to
    unit: int  # strides come in this many elements, which proves them aligned
    dense_rows: bool  # whether rows follow each other as in [B, S, H, D], so that their strides are constants
    far_rows: bool
    banded: bool
    segmented: bool
    listed: bool  # whether tile lists say what to visit
    biased: bool
    capped: bool
    exact_tanh: bool
    scale_in_memory: bool
    faint: bool
    fp32: bool
    products: str
    in_registers: bool
    registers: int
    sweep: int
    continued: bool
    sinks: bool
    wants_keys: bool
    wants_values: bool
    padding: int = _PADDING


def exact_products(problem: Problem) -> str:
    """Tensor cores reach fp32's precision by splitting each operand, which takes room that large heads lack."""
    small = max(problem.operands.q.shape[3], problem.operands.v.shape[3]) <= 128
    return tiles.FP32_PRODUCTS if problem.target.arch == 90 and small else "ieee"


def _case(kernel: Kernel, features: Features, shapes: Shapes) -> Case:
    """The batch size plays no part, so that a sequence gets the same bits in any batch."""
    _, size, heads, _ = shapes.q.shape
    extra_work = features.segmented or features.softcap is not None or features.faint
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
    if size * heads <= _WAVE * (1 + banded) or features.block_size == 64:
        return Case.SHORT_BANDED if banded else Case.SHORT
    if features.bias_heads:
        return Case.BIASED
    is_long = min(band.columns, band.high - band.low + 1) >= (_LONG_BANDED_WALK if banded else _LONG_WALK)
    return Case.LONG if is_long and not extra_work and not features.block_size else Case.USUAL


@functools.lru_cache(maxsize=1024)
def _configure(job: Job, features: Features, geometry: _Geometry) -> tuple[KernelConfig, tiles.AttentionTile]:
    widths = [max(next_power_of_2(dim), 16) for dim in (geometry.dim, geometry.v_dim)]
    tile = tiles.attention_tile(
        job.kernel, geometry.case, features.arch, geometry.dtype, max(widths), features.block_size or None
    )
    # With many loads in a step, their offsets crowd the registers, and loads then wait for each other's address.
    sweep = tile.warps * 32 * 8  # the elements that one load by every thread covers
    config = KernelConfig(
        **{name: x for name, x in geometry._asdict().items() if name not in ("dtype", "case")},
        **{name: x for name, x in job._asdict().items() if name not in ("kernel", "result_dtype")},
        block_m=tile.block_m,
        block_n=tile.block_n,
        narrowest=min(max(widths), _FULL_WIDTH),
        bias_heads=features.bias_heads or 1,
        segmented=features.segmented,
        listed=features.segmented or features.block_size > 0,
        biased=features.bias_heads > 0,
        capped=features.softcap is not None,
        exact_tanh=geometry.dtype == "float32" or (features.softcap or 0) > _LARGEST_QUICK_SOFTCAP,
        scale_in_memory=features.scale is None,
        faint=features.faint,
        fp32=geometry.dtype == "float32",
        products=features.products,
        in_registers=tile.in_registers,
        registers=tile.registers,
        sweep=sweep if tile.block_n * max(widths) >= 8 * sweep else 0,
    )
    return config, tile


def _list_shape(job: Job, config: KernelConfig, shapes: Shapes) -> tuple[int, int, int, int]:
    outer, inner = (shapes.k, shapes.q) if job.kernel is Kernel.KEY_GRAD else (shapes.q, shapes.k)
    mask_batch, mask_heads = shapes.mask.shape[:2] if shapes.mask else (1, 1)
    batch = outer.shape[0] if config.segmented else mask_batch
    return batch, mask_heads, cdiv(outer.shape[1], config.block_m), 2 + cdiv(inner.shape[1], config.block_n)


def _swizzle(job: Job, shapes: Shapes, tile: tiles.AttentionTile) -> int:
    """How many heads run side by side: a divisor of their number whose walked rows fit the L2 cache."""
    outer, inner = (shapes.k, shapes.q) if job.kernel is Kernel.KEY_GRAD else (shapes.q, shapes.k)
    (batch, _, heads, _), (_, size, inner_heads, dim) = outer.shape, inner.shape
    bytes_per_head = size * (dim + shapes.v.shape[3]) * ITEM_SIZE[inner.dtype] * inner_heads // heads
    count = min(max(tile.l2_mebibytes * 2**20 // max(bytes_per_head, 1), 1), batch * heads)
    while batch * heads % count:
        count -= 1
    return count


@planner
def main(job: Job, features: Features, shapes: Shapes) -> Launch:
    q, k, v, _, band = shapes
    (batch, q_size, heads, dim), (_, k_size, kv_heads, v_dim) = q.shape, v.shape
    (q_b, q_s, q_h, _), (k_b, k_s, k_h, _), (v_b, v_s, v_h, _) = live_strides(q), live_strides(k), live_strides(v)
    dense = (q_size == 1 or q_s == heads * dim) and (k_size == 1 or (k_s, v_s) == (kv_heads * dim, kv_heads * v_dim))
    unit = 1 if (q_b | q_h | k_b | k_h | v_b | v_h | (0 if dense else q_s | k_s | v_s)) % 8 else 8
    far = max(q_s, k_s, v_s, heads * max(dim, v_dim)) >= _FAR
    case = _case(job.kernel, features, shapes)
    geometry = _Geometry(q.dtype, heads, kv_heads, dim, v_dim, unit, dense, far, band.cuts, case)
    config, tile = _configure(job, features, geometry)
    list_batch, list_heads, outer_tiles, list_width = _list_shape(job, config, shapes)
    arguments = {
        "q_b": q_b // unit, "q_s": q_s // unit, "q_h": q_h // unit,
        "k_b": k_b // unit, "k_s": k_s // unit, "k_h": k_h // unit,
        "v_b": v_b // unit, "v_s": v_s // unit, "v_h": v_h // unit,
        "q_size": q_size, "k_size": k_size,
        "q_length": band.rows, "k_length": band.columns, "low": band.low, "high": band.high,
        "list_b": list_heads * outer_tiles if list_batch > 1 else 0,
        "list_h": outer_tiles if list_heads > 1 else 0,
        "list_width": list_width,
        "swizzle": _swizzle(job, shapes, tile) if config.banded else 1,
        "scale": np.float32(features.scale or 0),
        "softcap": np.float32(features.softcap or 0),
        "cfg": config,
    }  # fmt: skip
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
    programs = batch * (kv_heads if job.kernel is Kernel.KEY_GRAD else heads) * outer_tiles
    return Launch(job.kernel.value, programs, arguments, outputs, tile.warps, tile.stages)


@planner
def lists(job: Job, features: Features, shapes: Shapes) -> Launch:
    config, band = main(job, features, shapes).arguments["cfg"], shapes.band
    shape = batch, heads, outer_tiles, width = _list_shape(job, config, shapes)
    mask_b, mask_h, mask_outer, mask_inner = live_strides(shapes.mask) if shapes.mask else (0, 0, 0, 0)
    if job.kernel is Kernel.KEY_GRAD:
        band = Band(band.columns, band.rows, -band.high, -band.low)
        mask_outer, mask_inner = mask_inner, mask_outer
    arguments = {
        "heads": heads,
        "outer_tiles": outer_tiles,
        "inner_tiles": width - 2,
        "outer_length": band.rows,
        "inner_length": band.columns,
        "low": band.low,
        "high": band.high,
        "mask_b": mask_b,
        "mask_h": mask_h,
        "mask_outer": mask_outer,
        "mask_inner": mask_inner,
        "BLOCK_SIZE": features.block_size,
        "CHUNK": 128,
        "cfg": config,
    }
    outputs = (Output(shape, "int32"),)
    return Launch("attention.tile_lists.list_tiles", batch * heads * outer_tiles, arguments, outputs, warps=1)


@planner
def ranges(ids: ArraySpec, rows: int) -> Launch:
    batch, length = ids.shape
    count = cdiv(length, rows)
    arguments = {"length": length, "tiles": count, "ROWS": rows}
    outputs = (Output((batch, count, 3), ids.dtype),)
    return Launch("attention.tile_lists.segment_ranges", batch * count, arguments, outputs, warps=1)


@planner
def pack_bias(bias: ArraySpec, length: int, segmented: bool) -> Launch:
    batch, size, heads = bias.shape
    padded_size = cdiv(size, _PADDING) * _PADDING
    arguments = dict(zip(("bias_b", "bias_s", "bias_h"), live_strides(bias), strict=True))
    arguments.update(heads=heads, size=size, length=length, padded_size=padded_size, SEGMENTED=segmented, ROWS=_PADDING)
    outputs = (Output((batch, heads, padded_size), "float32"),)
    return Launch("attention.scores.pack_bias", batch * heads * padded_size // _PADDING, arguments, outputs)


@planner
def row_terms(out: ArraySpec, has_lse_grad: bool, biased: bool, products: str) -> Launch:
    batch, size, heads, dim = out.shape
    tile, padded_size = tiles.STREAMING["attention_rows"], cdiv(size, _PADDING) * _PADDING
    rows = max(tile.elements // max(next_power_of_2(dim), 16), 16)
    arguments = {
        "size": size,
        "padded_size": padded_size,
        "HAS_LSE_GRAD": has_lse_grad,
        "HEADS": heads,
        "DIM": dim,
        "ROWS": rows,
        "NATURAL": biased or out.dtype == "float32",
        "PRODUCTS": "ieee" if products == "tf32" else products,
    }
    outputs = (Output((batch, heads, 2, padded_size), "float32"),)
    return Launch("attention.backward.row_terms", batch * heads * padded_size // rows, arguments, outputs, tile.warps)

"""The selection in the shared kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from xkern.attention.nosa.arguments import Arrays, Options
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Launch, Output, cdiv, live_strides, next_power_of_2, planner, stride_unit

_WEIGHTS_PER_CHUNK = 2**26
_CHUNK_UNIT = 128  # queries
_FEW_QUERIES, _PARTS = 16, 32  # so few queries split their windows into this many parts
_LEAST_WIDTH = 1024  # blocks that the choosing kernel is compiled for. Beyond it, each doubling compiles anew.


@dataclass(frozen=True, kw_only=True)
class ScoreConfig:
    block_m: int
    block_n: int
    pack: int  # heads of a group that share a tile, as adjacent rows
    parts: int
    group: int
    kv_heads: int
    dim: int
    unit: int
    kernel_size: int
    stride: int
    scale_in_memory: bool
    products: str
    registers: int


@dataclass(frozen=True, kw_only=True)
class ChoiceConfig:
    top_k: int
    query_top_k: int
    init_blocks: int
    local_blocks: int
    kernel_size: int
    stride: int
    block_size: int
    overlap: int
    kv_heads: int
    width: int


def chunks(fw: Framework, arrays: Arrays, options: Options) -> tuple[int, Callable[[Any], Array]]:
    """The queries in a chunk, and a function from its first query to its blocks."""
    q, keys, bias, scale = (
        fw.unit_stride(arrays.q),
        fw.unit_stride(arrays.pooled_k),
        arrays.pooled_bias,
        arrays.scale_array,
    )
    (batch, length, _, _), (_, windows, kv_heads, _), k_length = q.shape, keys.shape, arrays.k.shape[1]
    rows = min(_CHUNK_UNIT * max(_WEIGHTS_PER_CHUNK // (_CHUNK_UNIT * batch * kv_heads * windows), 1), length)
    products = "tf32" if fw.dtype(q) == "float32" and fw.tf32_allowed() else "ieee"
    problem = fw.describe(q), fw.describe(keys), k_length, options, scale is not None, products, fw.target(q).arch
    (lses,) = fw.launch(_plan_scores("normalizers", length, *problem), [q, keys, scale])

    def choose_from(first: Any) -> Array:
        start = fw.full((1,), first, "int32", q)
        (weights,) = fw.launch(_plan_scores("weights", rows, *problem), [q, keys, scale, lses, start])
        choosing = _plan_choice(fw.describe(bias), tuple(weights.shape), length, k_length, options, fw.target(q).gpu)
        return fw.launch(choosing, [weights, bias, start])[0]

    return rows, choose_from


@planner
def _plan_scores(
    step: str,
    rows: int,
    q: ArraySpec,
    k: ArraySpec,
    k_length: int,
    options: Options,
    has_scale: bool,
    products: str,
    arch: int,
) -> Launch:
    (batch, length, heads, dim), (_, windows, kv_heads, _) = q.shape, k.shape
    few, group, strides = length <= _FEW_QUERIES, heads // kv_heads, (*live_strides(q)[:3], *live_strides(k)[:3])
    tile, unit = tiles.nosa_tile(arch, q.dtype, next_power_of_2(dim), step, few), stride_unit(strides)
    config = ScoreConfig(
        block_m=tile.block_m,
        block_n=tile.block_n,
        pack=min(next_power_of_2(group), tile.block_m) if few else 1,
        parts=_PARTS if few and arch else 1 + few,
        group=group,
        kv_heads=kv_heads,
        dim=dim,
        unit=unit,
        kernel_size=options.kernel_size,
        stride=options.stride,
        scale_in_memory=has_scale,
        products=products,
        registers=tile.registers,
    )
    arguments: dict[str, Any] = dict(
        zip(("q_b", "q_s", "q_h", "k_b", "k_s", "k_h"), [x // unit for x in strides], strict=True)
    )
    arguments |= {
        "q_size": length,
        "k_size": k_length,
        "windows": windows,
        "scale": np.float32(options.scale),
        "cfg": config,
    }
    programs = batch * kv_heads * cdiv(rows * config.pack, tile.block_m)
    if step == "normalizers":
        programs *= cdiv(group, config.pack) * config.parts
        outputs = (Output((batch, heads, length, config.parts), "float32"),)
        return Launch("nosa.normalizers", programs, arguments, outputs, tile.warps, tile.stages)
    programs, arguments["rows"] = programs * cdiv(windows, tile.block_n), rows
    outputs = (Output((batch, kv_heads, rows, cdiv(windows, tile.block_n) * tile.block_n), "float32"),)
    return Launch("nosa.window_weights", programs, arguments, outputs, tile.warps, tile.stages)


@planner
def _plan_choice(
    bias: ArraySpec, weights: tuple[int, ...], length: int, k_length: int, options: Options, gpu: bool
) -> Launch:
    batch, kv_heads, rows, row_width = weights
    width = max(next_power_of_2(cdiv(k_length, options.block_size)), _LEAST_WIDTH if gpu else 16)
    sizes = {name: x for name, x in options._asdict().items() if name not in ("scale", "backend")}
    config = ChoiceConfig(**sizes, overlap=options.overlap, kv_heads=kv_heads, width=width)
    arguments: dict[str, Any] = dict(zip(("bias_b", "bias_s", "bias_h"), live_strides(bias), strict=True))
    arguments |= {"rows": rows, "row_width": row_width, "q_size": length, "k_size": k_length, "cfg": config}
    tile = tiles.STREAMING["nosa_choice"]
    warps = min(cdiv(width * tile.warps, tile.elements), 32)
    outputs = (Output((batch, kv_heads, rows, options.top_k), "int32"),)
    return Launch("nosa.choose_blocks", batch * kv_heads * rows, arguments, outputs, warps)

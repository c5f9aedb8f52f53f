"""What the launch plans of the Triton and Gluon kernels share, and those of the small kernels that prepare for them."""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from xkern.attention.block import Band
from xkern.attention.problem import Problem
from xkern.launch import tiles
from xkern.launch.plan import ITEM_SIZE, ArraySpec, Launch, Output, cdiv, live_strides, next_power_of_2

PADDING = 256  # of the row terms and the bias: a multiple of every tile
_SIDE_BY_SIDE = 8  # key heads, for packed documents
_LARGEST_QUICK_SOFTCAP = 256  # the quick tanh is off by 1e-7, and the softcap multiplies that


class Task(NamedTuple):
    """Which main kernel runs, and what it gives."""

    kernel: tiles.MainKernel
    result_dtype: str
    continued: bool = False  # whether it includes an earlier fp32 result
    sinks: bool = False
    wants_keys: bool = True
    wants_values: bool = True
    fresh: bool = False  # whether the Gluon kernel's sums for dQ start unwritten


class Shapes(NamedTuple):
    q: ArraySpec
    k: ArraySpec
    v: ArraySpec
    mask: ArraySpec | None
    band: Band
    choices: int = 0  # block indices for each query
    pair_mask: ArraySpec | None = None
    pair_bias: ArraySpec | None = None


@dataclass(frozen=True, kw_only=True)
class WalkConfig:
    """What the traversal, the masks and the scores are compiled for. No field changes with a length or the batch."""

    block_m: int
    block_n: int
    by_keys: bool  # whether the keys are the outer side
    heads: int
    kv_heads: int
    bias_heads: int
    dim: int
    v_dim: int
    banded: bool
    segmented: bool  # whether tokens have ids
    positions: bool  # whether those are positions in a cache
    lookback: int  # the window over the positions; -1 is unbounded
    selected: bool  # whether each query has its own block indices
    pack: int  # heads that share a tile, as adjacent rows
    block_size: int
    listed: bool  # whether tile lists say what to visit
    biased: bool
    capped: bool
    exact_tanh: bool
    scale_in_memory: bool
    fp32: bool
    natural: bool  # whether logits are in base e, and not in base 2
    mask_unit: int = 0  # of the dense mask, as `kernels/attention/pairs.py` defines it
    padding: int = PADDING

    @functools.cached_property
    def digest(self) -> int:
        """The hash, which each new length would compute again."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))


def walk_fields(problem: Problem, pack: int = 1) -> dict[str, Any]:
    """The fields of a `WalkConfig` that follow from the call's options."""
    return {
        "bias_heads": problem.bias_heads or 1,
        "segmented": "q_ids" in problem.uses,
        "positions": "positions" in problem.uses,
        "lookback": problem.lookback,
        "selected": problem.selected,
        "pack": pack,
        "block_size": problem.block_size,
        "listed": problem.is_listed,
        "biased": problem.bias_heads > 0,
        "capped": problem.softcap is not None,
        "exact_tanh": problem.dtype == "float32" or (problem.softcap or 0) > _LARGEST_QUICK_SOFTCAP,
        "scale_in_memory": problem.scale is None,
        "fp32": problem.dtype == "float32",
        "natural": problem.dtype == "float32" or "bias" in problem.uses,
    }


def fixed_arguments(config: WalkConfig, problem: Problem) -> dict[str, Any]:
    """A main kernel's arguments that no size changes."""
    return {"scale": np.float32(problem.scale or 0), "softcap": np.float32(problem.softcap or 0), "cfg": config}


def walk_arguments(config: WalkConfig, shapes: Shapes, l2_mebibytes: int) -> dict[str, Any]:
    rows, columns, low, high = shapes.band
    list_batch, list_heads, outer_tiles, list_width = list_shape(config, shapes) if config.listed else (0, 0, 0, 0)
    return {
        "q_size": shapes.q.shape[1], "k_size": shapes.k.shape[1],
        "q_length": rows, "k_length": columns, "low": low, "high": high,
        "list_b": list_heads * outer_tiles if list_batch > 1 else 0,
        "list_h": outer_tiles if list_heads > 1 else 0,
        "list_width": list_width,
        "swizzle": _swizzle(config, shapes, l2_mebibytes) if l2_mebibytes else 1,
    }  # fmt: skip


def products(problem: Problem) -> str:
    """How the kernels multiply fp32 operands. Tensor cores split each one, which takes room that large heads lack."""
    if problem.tf32:
        return "tf32"
    is_split = problem.dtype == "float32" and problem.target.arch == 90 and problem.widest <= 128
    return tiles.FP32_PRODUCTS if is_split else "ieee"


def job_count(config: WalkConfig, shapes: Shapes) -> int:
    """One for each outer tile of each head."""
    batch, size, heads, _ = (shapes.k if config.by_keys else shapes.q).shape
    return batch * heads * cdiv(size, config.block_m)


def mask_strides(config: WalkConfig, shapes: Shapes) -> dict[str, int]:
    batch, head, row, column = live_strides(shapes.mask) if shapes.mask else (0, 0, 0, 0)
    outer, inner = (column, row) if config.by_keys else (row, column)
    return {"mask_b": batch, "mask_h": head, "mask_outer": outer, "mask_inner": inner}


def list_shape(config: WalkConfig, shapes: Shapes) -> tuple[int, int, int, int]:
    outer, inner = (shapes.k, shapes.q) if config.by_keys else (shapes.q, shapes.k)
    batch, size, _, _ = outer.shape
    outer_tiles, inner_tiles = cdiv(size, config.block_m), cdiv(inner.shape[1], config.block_n)
    if config.selected and config.by_keys:
        return batch, config.kv_heads, cdiv(size, config.block_size), 1
    if config.selected:
        most = config.block_m // config.pack * shapes.choices * config.block_size // config.block_n
        return batch, config.kv_heads, outer_tiles, 2 + 2 * min(most, inner_tiles)
    mask_batch, mask_heads = shapes.mask.shape[:2] if shapes.mask else (1, 1)
    if shapes.pair_mask:
        mask_batch, mask_heads = map(max, (mask_batch, mask_heads), distinct_matrices(shapes.pair_mask))
    return batch if config.segmented else mask_batch, mask_heads, outer_tiles, 2 + inner_tiles


def distinct_matrices(x: ArraySpec) -> tuple[int, int]:
    """The batch and the heads of a dense mask, with 1 for an axis that has been expanded."""
    return x.shape[0] if x.strides[0] else 1, x.shape[1] if x.strides[1] else 1


def _swizzle(config: WalkConfig, shapes: Shapes, l2_mebibytes: int) -> int:
    """How many heads run side by side: a divisor of their number whose walked rows fit the L2 cache."""
    outer, inner = (shapes.k, shapes.q) if config.by_keys else (shapes.q, shapes.k)
    (batch, _, heads, _), (_, size, inner_heads, dim) = outer.shape, inner.shape
    bytes_per_head = size * (dim + shapes.v.shape[3]) * ITEM_SIZE[inner.dtype] * inner_heads // heads
    # Any document may be the longest. With one head at a time, the last head's could start when all else has ended.
    least = _SIDE_BY_SIDE * heads // config.kv_heads if config.segmented and not config.positions else 1
    count = min(max(l2_mebibytes * 2**20 // max(bytes_per_head, 1), least), batch * heads)
    while batch * heads % count:
        count -= 1
    return count


def lists(config: WalkConfig, shapes: Shapes) -> Launch:
    band = shapes.band
    shape = batch, heads, outer_tiles, width = list_shape(config, shapes)
    if config.by_keys:
        band = Band(band.columns, band.rows, -band.high, -band.low)
    states_batch, states_heads = distinct_matrices(shapes.pair_mask) if shapes.pair_mask else (1, 1)
    arguments = {
        "states_b": states_heads * outer_tiles * (width - 2) if states_batch > 1 else 0,
        "states_h": outer_tiles * (width - 2) if states_heads > 1 else 0,
        "heads": heads,
        "outer_tiles": outer_tiles,
        "inner_tiles": width - 2,
        "outer_length": band.rows,
        "inner_length": band.columns,
        "low": band.low,
        "high": band.high,
        **mask_strides(config, shapes),
        "CHUNK": 128,
        "cfg": config,
    }
    outputs = (Output(shape, "int32"),)
    return Launch("attention.tile_lists.list_tiles", batch * heads * outer_tiles, arguments, outputs, warps=1)


def ranges(shape: tuple[int, ...], dtype: str, rows: int) -> Launch:
    batch, length = shape
    count = cdiv(length, rows)
    arguments = {"length": length, "tiles": count, "ROWS": rows}
    outputs = (Output((batch, count, 3), dtype),)
    return Launch("attention.tile_lists.segment_ranges", batch * count, arguments, outputs, warps=1)


def pack_bias(bias: ArraySpec, length: int, segmented: bool) -> Launch:
    batch, size, heads = bias.shape
    padded_size = cdiv(size, PADDING) * PADDING
    arguments = dict(zip(("bias_b", "bias_s", "bias_h"), live_strides(bias), strict=True))
    arguments.update(heads=heads, size=size, length=length, padded_size=padded_size, SEGMENTED=segmented, ROWS=PADDING)
    outputs = (Output((batch, heads, padded_size), "float32"),)
    return Launch("attention.scores.pack_bias", batch * heads * padded_size // PADDING, arguments, outputs)


def row_terms(problem: Problem, shape: tuple[int, ...], dtype: str, has_lse_grad: bool, pack: int) -> Launch:
    batch, size, heads, dim = shape
    tile, padded_size = tiles.STREAMING["attention_rows"], cdiv(size, PADDING) * PADDING
    rows = max(tile.elements // max(next_power_of_2(dim), 16), 16)
    arguments = {
        "size": size,
        "padded_size": padded_size,
        "HAS_LSE_GRAD": has_lse_grad,
        "HEADS": heads,
        "DIM": dim,
        "ROWS": rows,
        "PACK": pack,
        "NATURAL": problem.bias_heads > 0 or dtype == "float32" or "bias" in problem.uses,
        "PRODUCTS": "ieee" if problem.tf32 else products(problem),
    }
    outputs = (Output((batch, heads, 2, padded_size), "float32"),)
    return Launch("attention.backward.row_terms", batch * heads * padded_size // rows, arguments, outputs, tile.warps)

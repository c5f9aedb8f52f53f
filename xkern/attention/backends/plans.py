"""What the launch plans of the Triton and Gluon kernels share, and those of the small kernels that prepare for them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xkern.attention.block import Band
from xkern.launch import tiles
from xkern.launch.plan import ITEM_SIZE, ArraySpec, Launch, Output, cdiv, live_strides, next_power_of_2, planner

PADDING = 256  # of the row terms and the bias: a multiple of every tile
_LARGEST_QUICK_SOFTCAP = 256  # the quick tanh is off by 1e-7, and the softcap multiplies that


class Features(NamedTuple):
    arch: int
    products: str
    segmented: bool
    block_size: int  # 0 without a block mask or block indices
    bias_heads: int  # 0 without a bias
    scale: float | None  # None if it is an array
    softcap: float | None
    faint: bool
    whole_heads: int
    positions: bool = False
    lookback: int = -1
    choices: int = 0  # block indices for each query
    pack: int = 1


class Shapes(NamedTuple):
    q: ArraySpec
    k: ArraySpec
    v: ArraySpec
    mask: ArraySpec | None
    band: Band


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
    padding: int = PADDING


def walk_fields(features: Features, dtype: str) -> dict[str, Any]:
    """The fields of a `WalkConfig` that follow from the call's options."""
    return {
        "bias_heads": features.bias_heads or 1,
        "segmented": features.segmented,
        "positions": features.positions,
        "lookback": features.lookback,
        "selected": features.choices > 0,
        "pack": features.pack,
        "block_size": features.block_size,
        "listed": features.segmented or features.block_size > 0,
        "biased": features.bias_heads > 0,
        "capped": features.softcap is not None,
        "exact_tanh": dtype == "float32" or (features.softcap or 0) > _LARGEST_QUICK_SOFTCAP,
        "scale_in_memory": features.scale is None,
        "fp32": dtype == "float32",
    }


def walk_arguments(config: WalkConfig, features: Features, shapes: Shapes, l2_mebibytes: int) -> dict[str, Any]:
    band, (list_batch, list_heads, outer_tiles, list_width) = shapes.band, list_shape(config, features, shapes)
    return {
        "q_size": shapes.q.shape[1], "k_size": shapes.k.shape[1],
        "q_length": band.rows, "k_length": band.columns, "low": band.low, "high": band.high,
        "list_b": list_heads * outer_tiles if list_batch > 1 else 0,
        "list_h": outer_tiles if list_heads > 1 else 0,
        "list_width": list_width,
        "swizzle": _swizzle(config, shapes, l2_mebibytes) if l2_mebibytes else 1,
        "scale": np.float32(features.scale or 0),
        "softcap": np.float32(features.softcap or 0),
        "cfg": config,
    }  # fmt: skip


def job_count(config: WalkConfig, shapes: Shapes) -> int:
    """One for each outer tile of each head."""
    batch, size, heads, _ = (shapes.k if config.by_keys else shapes.q).shape
    return batch * heads * cdiv(size, config.block_m)


def mask_strides(config: WalkConfig, shapes: Shapes) -> dict[str, int]:
    batch, head, row, column = live_strides(shapes.mask) if shapes.mask else (0, 0, 0, 0)
    outer, inner = (column, row) if config.by_keys else (row, column)
    return {"mask_b": batch, "mask_h": head, "mask_outer": outer, "mask_inner": inner}


def list_shape(config: WalkConfig, features: Features, shapes: Shapes) -> tuple[int, int, int, int]:
    outer, inner = (shapes.k, shapes.q) if config.by_keys else (shapes.q, shapes.k)
    batch, size, _, _ = outer.shape
    outer_tiles, inner_tiles = cdiv(size, config.block_m), cdiv(inner.shape[1], config.block_n)
    if config.selected and config.by_keys:
        return batch, config.kv_heads, cdiv(size, config.block_size), 1
    if config.selected:
        most = config.block_m // config.pack * features.choices * config.block_size // config.block_n
        return batch, config.kv_heads, outer_tiles, 2 + 2 * min(most, inner_tiles)
    mask_batch, mask_heads = shapes.mask.shape[:2] if shapes.mask else (1, 1)
    return batch if config.segmented else mask_batch, mask_heads, outer_tiles, 2 + inner_tiles


def _swizzle(config: WalkConfig, shapes: Shapes, l2_mebibytes: int) -> int:
    """How many heads run side by side: a divisor of their number whose walked rows fit the L2 cache."""
    outer, inner = (shapes.k, shapes.q) if config.by_keys else (shapes.q, shapes.k)
    (batch, _, heads, _), (_, size, inner_heads, dim) = outer.shape, inner.shape
    bytes_per_head = size * (dim + shapes.v.shape[3]) * ITEM_SIZE[inner.dtype] * inner_heads // heads
    count = min(max(l2_mebibytes * 2**20 // max(bytes_per_head, 1), 1), batch * heads)
    while batch * heads % count:
        count -= 1
    return count


@planner
def lists(config: WalkConfig, features: Features, shapes: Shapes) -> Launch:
    band = shapes.band
    shape = batch, heads, outer_tiles, width = list_shape(config, features, shapes)
    if config.by_keys:
        band = Band(band.columns, band.rows, -band.high, -band.low)
    arguments = {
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
    padded_size = cdiv(size, PADDING) * PADDING
    arguments = dict(zip(("bias_b", "bias_s", "bias_h"), live_strides(bias), strict=True))
    arguments.update(heads=heads, size=size, length=length, padded_size=padded_size, SEGMENTED=segmented, ROWS=PADDING)
    outputs = (Output((batch, heads, padded_size), "float32"),)
    return Launch("attention.scores.pack_bias", batch * heads * padded_size // PADDING, arguments, outputs)


@planner
def row_terms(out: ArraySpec, has_lse_grad: bool, biased: bool, products: str, pack: int) -> Launch:
    batch, size, heads, dim = out.shape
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
        "NATURAL": biased or out.dtype == "float32",
        "PRODUCTS": "ieee" if products == "tf32" else products,
    }
    outputs = (Output((batch, heads, 2, padded_size), "float32"),)
    return Launch("attention.backward.row_terms", batch * heads * padded_size // rows, arguments, outputs, tile.warps)

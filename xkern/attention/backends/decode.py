"""The Triton backend's forward pass for a few queries: split-KV, and a second kernel that merges the parts."""

import dataclasses
import functools
from typing import Any

from xkern.attention.backends import plans, selection, triton_plans
from xkern.attention.backends.base import Forward, Grown
from xkern.attention.backends.plans import Shapes, Task
from xkern.attention.backends.triton import TritonBackend, has_adjacent_channels
from xkern.attention.block import Band, Result
from xkern.attention.problem import Problem, Sizes
from xkern.attention.spec import Operands
from xkern.framework import Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, dense_spec, live_strides, next_power_of_2

_MOST_QUERIES, FEW_QUERIES = 128, 16
_FEWEST_KEYS = 512  # fewer do not repay a second launch
# Keys in a part. The batch size plays no part, so that a sequence gets the same bits in any batch.
_PARTS, _SHORTEST_PART, _LONGEST_PART = 32, 256, 1024
_KEYS_FOR_EACH_QUERY = 32  # so that the parts' results stay small beside their keys
_JOINED = 4096  # parts times channels, in one step of the merge


class DecodeBackend(TritonBackend):
    supports = frozenset({"q_ids", "positions", "block_indices", "key_bias", "scale_array", "softcap", "deterministic"})
    supports |= {"page_table"}

    def __init__(self, fw: Framework, problem: Problem) -> None:
        super().__init__(fw, problem)
        self.key_step = _tile(problem).block_n

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        return "it has no backward pass" if problem.context.backward else super().obstacle(problem)

    def size_obstacle(self, sizes: Sizes) -> str | None:
        uses = self.problem.uses
        takes_short = "positions" in uses or "block_indices" in uses
        if sizes.queries <= _MOST_QUERIES and len(sizes.bands) == 1:
            (band,) = sizes.bands
            is_long = "block_indices" not in uses and len(_span(band)) >= _fewest_keys(band.rows)
            if is_long or (takes_short and band.rows <= FEW_QUERIES):
                return None
        return "it takes a few queries against one block of many keys"

    def plan_forward(self, band: Band, block: Operands, dtype: str, continued: bool = False) -> Forward:
        if continued:
            return super().plan_forward(band, block, dtype, continued)
        fw, bias, shapes = self.fw, block.key_bias, self.shapes(band, block)
        if not has_adjacent_channels(shapes):
            return lambda block, *_: self.plan_forward(band, copy := self.adjacent(block), dtype)(copy)
        task = Task(tiles.MainKernel.FORWARD, dtype, False, block.sinks is not None)
        bias_strides = (0, 0, 0) if bias is None else live_strides(fw.describe(bias))
        listing, attending, joining = _plan(task, self.problem, shapes, bias_strides)
        list_tiles, attend, join = listing and fw.launcher(listing), fw.launcher(attending), fw.launcher(joining)

        def run(x: Operands, _earlier: None = None, grown: Grown | None = None) -> Result:
            q_ids, k_ids = (None, None) if x.q_ids is None else (fw.dense(x.q_ids), fw.dense(x.k_ids))
            lists = list_tiles([fw.dense(x.block_indices)])[0] if list_tiles else None
            changes = grown and triton_plans.grown_arguments(attending.arguments["cfg"], *grown)
            pages = None if x.page_table is None else fw.dense(x.page_table)
            outs, lses = attend((x.q, x.k, x.v, q_ids, k_ids, lists, x.key_bias, x.scale_array, pages), changes)
            return Result(*join((outs, lses, None if x.sinks is None else fw.dense(x.sinks))))

        return run


def _tile(problem: Problem) -> tiles.AttentionTile:
    width = triton_plans.padded_width(problem)
    return tiles.decode_tile(
        problem.target.arch, problem.dtype, width, problem.page_size > 0, "positions" in problem.uses
    )


def _span(band: Band) -> range:
    """The keys that any query sees."""
    return range(max(band.low, 0), min(band.columns, band.rows + band.high))


def _fewest_keys(queries: int) -> int:
    """That fill two parts."""
    return max(_FEWEST_KEYS, 2 * _KEYS_FOR_EACH_QUERY * queries)


@functools.lru_cache(maxsize=1024)
def _variant(
    task: Task, problem: Problem, geometry: triton_plans.Geometry, padded_queries: int
) -> tuple[tiles.AttentionTile, dict[str, Any]]:
    """The tile, and the fixed arguments."""
    tile = _tile(problem)
    pack = min(next_power_of_2(problem.heads // problem.kv_heads), tile.block_m)
    # A selection's tile visits the blocks of all its queries, so it takes as few as it can.
    tile = tile.within(max(pack if problem.selected else pack * padded_queries, 16), problem.block_size or tile.block_n)
    config = triton_plans.configure(task, problem, geometry, tile, pack)
    return tile, plans.fixed_arguments(dataclasses.replace(config, listed=problem.selected), problem)


def _plan(task: Task, problem: Problem, shapes: Shapes, bias: tuple[int, ...]) -> tuple[Launch | None, Launch, Launch]:
    """The launches that list a selection's tiles, that attend to the parts, and that merge them."""
    (batch, q_size, heads, dim), (_, k_size, kv_heads, v_dim), band = shapes.q.shape, shapes.v.shape, shapes.band
    geometry, strides = triton_plans.geometry_and_strides(problem, shapes)
    tile, fixed = _variant(task, problem, geometry, next_power_of_2(q_size))
    config, span, listing, list_width = fixed["cfg"], _span(band), None, 0
    key_tiles = cdiv(span.stop, tile.block_n) - span.start // tile.block_n
    if config.selected:
        rows = dense_spec((batch, q_size * config.pack, kv_heads, dim), problem.dtype)
        listing = selection.plan_by_queries(
            config, shapes._replace(q=rows, band=band._replace(rows=band.rows * config.pack))
        )
        list_width = listing.arguments["list_width"]
        key_tiles = list_width // 2 - 1
    keys = min(max(key_tiles * tile.block_n // _PARTS, _SHORTEST_PART), _LONGEST_PART)
    steps = cdiv(max(keys, _KEYS_FOR_EACH_QUERY * q_size), tile.block_n)
    parts = cdiv(key_tiles, steps)
    arguments = {
        **strides, **fixed, "bias_b": bias[0], "bias_s": bias[1], "bias_h": bias[2],
        "q_size": q_size, "k_size": k_size, "q_length": band.rows, "k_length": band.columns,
        "low": band.low, "high": band.high, "list_width": list_width, "parts": parts, "steps": steps,
        "page_count": shapes.k.shape[0] if problem.page_size else 0,
    }  # fmt: skip
    programs = (
        batch * parts * cdiv(q_size * config.pack, tile.block_m) * kv_heads * cdiv(heads // kv_heads, config.pack)
    )
    sums = Output((batch, q_size, heads, parts, v_dim), "float32"), Output((batch, q_size, heads, 2, parts), "float32")
    attend = Launch("attention.decode.attend_part", programs, arguments, sums, tile.warps, tile.stages)
    at_once = _PARTS if parts <= 2 * _PARTS else 4 * _PARTS
    joining = {"q_size": q_size, "parts": parts, "PARTS": at_once, "COLUMNS": _JOINED // at_once, "cfg": config}
    outputs = Output((batch, q_size, heads, v_dim), task.result_dtype), Output((batch, heads, q_size), "float32")
    programs = batch * q_size * heads * cdiv(v_dim, _JOINED // at_once)
    return listing, attend, Launch("attention.decode.join_parts", programs, joining, outputs)

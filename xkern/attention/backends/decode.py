"""The Triton backend's forward pass for a few queries."""

import dataclasses
from typing import NamedTuple

import numpy as np

from xkern.attention.backends import plans, selection, triton_plans
from xkern.attention.backends.plans import Features, Shapes
from xkern.attention.backends.triton import TritonBackend
from xkern.attention.backends.triton_plans import Job
from xkern.attention.block import Band, Problem, Result
from xkern.attention.spec import Operands
from xkern.framework import Array
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Launch, Output, cdiv, dense_spec, live_strides, next_power_of_2, planner

_MOST_QUERIES, _FEW_QUERIES = 128, 16
_FEWEST_KEYS = 512  # fewer do not repay a second launch
# Keys in a part. The batch size plays no part, so that a sequence gets the same bits in any batch.
_PARTS, _SHORTEST_PART, _LONGEST_PART = 32, 256, 1024
_KEYS_FOR_EACH_QUERY = 32  # so that the parts' results stay small beside their keys
_JOINED_COLUMNS = 32


class _Plans(NamedTuple):
    attend: Launch
    join: Launch
    features: Features
    rows: Shapes  # with the queries counted in rows


class DecodeBackend(TritonBackend):
    @classmethod
    def suits(cls, problem: Problem) -> bool:
        operands = problem.operands
        if problem.backward or operands.q.shape[1] > _MOST_QUERIES or operands.block_mask is not None:
            return False
        if len(problem.bands) != 1:
            return False
        (band,) = problem.bands
        if problem.spec.positions or operands.block_indices is not None:
            return band.rows <= _FEW_QUERIES or (problem.spec.positions and _is_long(band))
        return _is_long(band)

    @classmethod
    def merit(cls, problem: Problem) -> float | None:
        """Above all others, unless whole heads would fill both their tiles and the GPU."""
        batch, length, _, _ = problem.operands.q.shape
        fills_gpu = length > 2 * _FEW_QUERIES and batch * problem.heads >= problem.target.multiprocessors
        return super().merit(problem) if fills_gpu or not problem.target.gpu else 7

    def extend(self, band: Band, block: Operands, earlier: Result | None, sinks: Array | None, dtype: str) -> Result:
        if earlier is not None:
            return super().extend(band, block, earlier, sinks, dtype)
        fw, bias, lists = self.fw, block.key_bias, None
        block = block._replace(q=fw.unit_stride(block.q), k=fw.unit_stride(block.k), v=fw.unit_stride(block.v))
        job = Job(tiles.Kernel.FORWARD, dtype, sinks=sinks is not None)
        plan = _plan(job, self.features(block), self.shapes(band, block), None if bias is None else fw.describe(bias))
        if block.block_indices is not None:
            config = plan.attend.arguments["cfg"]
            lists = selection.lists_by_queries(fw, config, plan.features, plan.rows, block.block_indices)
        ids = [None if x is None else fw.dense(x) for x in (block.q_ids, block.k_ids)]
        parts = fw.launch(plan.attend, [block.q, block.k, block.v, *ids, lists, bias, block.scale_array])
        return Result(*fw.launch(plan.join, [*parts, None if sinks is None else fw.dense(sinks)]))


def _span(band: Band) -> range:
    """The keys that any query sees."""
    return range(max(band.low, 0), min(band.columns, band.rows + band.high))


def _is_long(band: Band) -> bool:
    """Whether the keys fill two parts."""
    return len(_span(band)) >= max(_FEWEST_KEYS, 2 * _KEYS_FOR_EACH_QUERY * band.rows)


@planner
def _plan(job: Job, features: Features, shapes: Shapes, bias: ArraySpec | None) -> _Plans:
    (batch, q_size, heads, dim), (_, k_size, kv_heads, v_dim), band = shapes.q.shape, shapes.v.shape, shapes.band
    geometry, strides = triton_plans.geometry_and_strides(features, shapes)
    tile = tiles.decode_tile(features.arch, geometry.dtype, triton_plans.widest(geometry))
    pack = min(next_power_of_2(heads // kv_heads), tile.block_m)
    # A selection's tile visits the blocks of all its queries, so it takes as few as it can.
    wanted_rows = pack if features.choices else pack * next_power_of_2(q_size)
    tile = tile.within(max(wanted_rows, 16), features.block_size or tile.block_n)
    features = features._replace(pack=pack)
    config = dataclasses.replace(triton_plans.configure(job, features, geometry, tile), listed=features.choices > 0)
    rows = shapes._replace(
        q=dense_spec((batch, q_size * pack, kv_heads, dim), geometry.dtype), band=band._replace(rows=band.rows * pack)
    )
    _, _, row_tiles, list_width = plans.list_shape(config, features, rows)
    span = _span(band)
    key_tiles = list_width // 2 - 1 if config.selected else cdiv(span.stop, tile.block_n) - span.start // tile.block_n
    keys = min(max(key_tiles * tile.block_n // _PARTS, _SHORTEST_PART), _LONGEST_PART)
    steps = cdiv(max(keys, _KEYS_FOR_EACH_QUERY * q_size), tile.block_n)
    parts = cdiv(key_tiles, steps)
    arguments = {
        **strides, **dict(zip(("bias_b", "bias_s", "bias_h"), live_strides(bias) if bias else (0, 0, 0), strict=True)),
        "q_size": q_size, "k_size": k_size, "q_length": band.rows, "k_length": band.columns,
        "low": band.low, "high": band.high, "list_width": list_width, "parts": parts, "steps": steps,
        "scale": np.float32(features.scale or 0), "softcap": np.float32(features.softcap or 0), "cfg": config,
    }  # fmt: skip
    programs = batch * parts * row_tiles * kv_heads * cdiv(heads // kv_heads, pack)
    sums = Output((batch, q_size, heads, parts, v_dim), "float32"), Output((batch, q_size, heads, 2, parts), "float32")
    attend = Launch("attention.decode.attend_part", programs, arguments, sums, tile.warps, tile.stages)
    joining = {"q_size": q_size, "parts": parts, "COLUMNS": _JOINED_COLUMNS, "cfg": config}
    outputs = Output((batch, q_size, heads, v_dim), job.result_dtype), Output((batch, heads, q_size), "float32")
    join = Launch(
        "attention.decode.join_parts", batch * q_size * heads * cdiv(v_dim, _JOINED_COLUMNS), joining, outputs
    )
    return _Plans(attend, join, features, rows)

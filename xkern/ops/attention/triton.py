"""Launch plans for the Triton attention kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from xkern.framework import Array
from xkern.launch import tiles
from xkern.launch.plan import (
    ITEM_SIZE,
    Launch,
    Layout,
    Output,
    cdiv,
    live_strides,
    next_power_of_2,
    planner,
    stride_unit,
)
from xkern.ops.attention.block import Band, Block, BlockAttention, Scores, Upstream

_TERM_PADDING = 256  # a multiple of every tile
_WAVE = 3 * 132 * 64  # query rows of all heads: three programs of 64 on each of an H100's multiprocessors
_LONG_WALK, _LONG_BANDED_WALK = 4096, 32768  # keys that a query sees
_WIDEST_FOR_ONE_PASS = 128  # beyond it, the sums for dK and dV do not fit the registers together
_LARGEST_QUICK_SOFTCAP = 256  # the quick tanh is off by 1e-7, and the softcap multiplies that


@dataclass(frozen=True)
class KernelConfig:
    """What a kernel is compiled for. No field depends on a sequence length."""

    own: int
    step: int
    heads: int
    kv_heads: int
    dim: int
    padded_dim: int
    q_row: int  # constant row strides turn a tile's addresses into immediates
    k_row: int
    v_row: int
    unit: int
    banded: bool
    segmented: bool
    listed: bool
    capped: bool
    exact_tanh: bool
    faint: bool
    precise: bool
    tf32: bool
    in_registers: bool
    registers: int
    sweep: int
    wants_keys: bool
    wants_values: bool
    continued: bool
    term_padding: int = _TERM_PADDING


class _Problem(NamedTuple):
    q: Layout
    k: Layout
    v: Layout
    mask: Layout | None
    segmented: bool
    band: Band
    scores: Scores
    block_size: int
    result_dtype: str
    arch: int
    tf32: bool
    wanted: tuple[bool, bool]  # dK and dV
    continued: bool


class TritonAttention(BlockAttention):
    def forward(self, block: Block) -> tuple[Array, Array]:
        return self.extend(None, block, self.result_dtype)

    def extend(self, earlier: tuple[Array, Array] | None, block: Block, dtype: str) -> tuple[Array, Array]:
        """The output and the LSE over this block's keys and those of an `earlier` fp32 result."""
        out, lse = self.run("forward", block, *(earlier or (None, None)), dtype=dtype)
        return out, lse

    def prepare(self, upstream: Upstream) -> tuple[Array, Array]:
        inputs = [None if x is None else self.fw.dense(x) for x in upstream]
        out, lse, grad, lse_grad = inputs
        plan = _plan_row_terms(self.fw.layout(out), lse_grad is not None)
        return grad, self.fw.launch(plan, [out, grad, lse, lse_grad])[0]

    def backward(self, block: Block, prepared: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        (q_grad,) = self.run("query_grad", block, *prepared)
        if block.q.shape[3] <= _WIDEST_FOR_ONE_PASS:
            k_grad, v_grad = self.run("key_grad", block, *prepared)
        else:
            k_grad, _ = self.run("key_grad", block, *prepared, wanted=(True, False))
            _, v_grad = self.run("key_grad", block, *prepared, wanted=(False, True))
        return q_grad, k_grad, v_grad

    def run(
        self,
        kernel: str,
        block: Block,
        *extra: Array,
        wanted: tuple[bool, bool] = (True, True),
        dtype: str | None = None,
    ) -> list[Array]:
        fw = self.fw
        q, k, v = map(fw.unit_stride, (block.q, block.k, block.v))
        ids = [None if x is None else fw.dense(x) for x in (block.q_ids, block.k_ids)]
        mask = None if block.block_mask is None else fw.bitcast(block.block_mask, "uint8")
        problem = _Problem(
            q_layout := fw.layout(q),
            fw.layout(k),
            fw.layout(v),
            None if mask is None else fw.layout(mask),
            block.q_ids is not None,
            block.band,
            self.scores,
            self.block_size,
            dtype or self.result_dtype,
            fw.target(q).arch,
            q_layout.dtype == "float32" and fw.tf32_allowed(),
            wanted,
            kernel == "forward" and extra[0] is not None,
        )
        plan = _plan(kernel, problem)
        config, lists = plan.arguments["cfg"], None
        if config.listed:
            sides = zip(ids[::-1] if kernel == "key_grad" else ids, (config.own, config.step), strict=True)
            ranges = [None if x is None else fw.launch(_plan_ranges(fw.layout(x), rows), [x])[0] for x, rows in sides]
            (lists,) = fw.launch(_plan_lists(kernel, problem), [*ranges, mask])
        return fw.launch(plan, [q, k, v, *ids, lists, *extra])


def _case(kernel: str, problem: _Problem) -> str:
    """The batch size plays no part, so that a sequence gets the same bits in any batch."""
    _, size, heads, _ = problem.q.shape
    if kernel == "key_grad":
        grouped_lists = problem.mask is not None and heads > problem.k.shape[2]
        return "crowded" if problem.segmented or _has_extra_work(problem) or grouped_lists else ""
    band, plain = problem.band, problem.mask is None and not problem.segmented and not _has_extra_work(problem)
    # Under a band, walks differ in length, and it takes a second wave to even them out.
    if size * heads <= _WAVE * (1 + band.cuts) or (problem.mask is not None and problem.block_size < 128):
        return "short banded" if band.cuts else "short"
    walk = min(band.columns, band.high - band.low + 1)
    return "long" if plain and walk >= (_LONG_BANDED_WALK if band.cuts else _LONG_WALK) else ""


def _has_extra_work(problem: _Problem) -> bool:
    return problem.scores.softcap is not None or problem.scores.faint


def _sweep(tile: tiles.AttentionTile, padded_dim: int) -> int:
    """The rows that one load by every thread covers, or 0 if a step takes few loads.

    With many, their offsets crowd the registers, and loads then wait for each other's address register.
    """
    rows = tile.warps * 32 * 8 // padded_dim
    return rows if tile.step >= 8 * rows else 0


def _configure(kernel: str, problem: _Problem) -> tuple[KernelConfig, tiles.AttentionTile]:
    q, k, v = problem[:3]
    _, _, heads, dim = q.shape
    padded_dim = max(next_power_of_2(dim), 16)
    largest = problem.block_size if problem.mask else None
    tile = tiles.attention_tile(kernel, _case(kernel, problem), problem.arch, q.dtype, padded_dim, largest)
    config = KernelConfig(
        own=tile.own,
        step=tile.step,
        heads=heads,
        kv_heads=k.shape[2],
        dim=dim,
        padded_dim=padded_dim,
        q_row=q.strides[1],
        k_row=k.strides[1],
        v_row=v.strides[1],
        unit=stride_unit(live_strides(x)[axis] for x in (q, k, v) for axis in (0, 2)),
        banded=problem.band.cuts,
        segmented=problem.segmented,
        listed=problem.segmented or problem.mask is not None,
        capped=problem.scores.softcap is not None,
        exact_tanh=q.dtype == "float32" or (problem.scores.softcap or 0) > _LARGEST_QUICK_SOFTCAP,
        faint=problem.scores.faint,
        precise=q.dtype == "float32",
        tf32=problem.tf32,
        in_registers=tile.in_registers,
        registers=tile.registers,
        sweep=_sweep(tile, padded_dim),
        wants_keys=problem.wanted[0],
        wants_values=problem.wanted[1],
        continued=problem.continued,
    )
    return config, tile


def _list_shape(kernel: str, problem: _Problem, config: KernelConfig) -> tuple[int, int, int, int]:
    own, other = (problem.k, problem.q) if kernel == "key_grad" else (problem.q, problem.k)
    mask_batch, mask_heads = problem.mask.shape[:2] if problem.mask else (1, 1)
    batch = own.shape[0] if problem.segmented else mask_batch
    return batch, mask_heads, cdiv(own.shape[1], config.own), 2 + cdiv(other.shape[1], config.step)


def _swizzle(problem: _Problem, kernel: str, tile: tiles.AttentionTile) -> int:
    """How many heads run side by side: a divisor of their number whose walked rows fit the L2 cache."""
    own, other = (problem.k, problem.q) if kernel == "key_grad" else (problem.q, problem.k)
    _, size, other_heads, dim = other.shape
    bytes_per_head = 2 * size * dim * ITEM_SIZE[other.dtype] * other_heads // own.shape[2]
    fitting = max(tile.l2_mebibytes * 2**20 // max(bytes_per_head, 1), 1) if problem.band.cuts else 1
    total = own.shape[0] * own.shape[2]
    return next(count for count in range(min(fitting, total), 0, -1) if total % count == 0)


@planner
def _plan(kernel: str, problem: _Problem) -> Launch:
    config, tile = _configure(kernel, problem)
    q, k, band = problem.q, problem.k, problem.band
    list_batch, list_heads, own_tiles, list_width = _list_shape(kernel, problem, config)
    arguments = {
        **{
            f"{name}_{letter}": live_strides(x)[axis] // config.unit
            for name, x in zip("qkv", problem[:3], strict=True)
            for letter, axis in (("b", 0), ("h", 2))
        },
        "q_size": q.shape[1],
        "k_size": k.shape[1],
        "q_length": band.rows,
        "k_length": band.columns,
        "low": band.low,
        "high": band.high,
        "list_b": list_heads * own_tiles if list_batch > 1 else 0,
        "list_h": own_tiles if list_heads > 1 else 0,
        "list_width": list_width,
        "swizzle": _swizzle(problem, kernel, tile),
        "scale": np.float32(problem.scores.scale),
        "softcap": np.float32(problem.scores.softcap or 0),
        "cfg": config,
    }
    batch, q_size, heads, _ = q.shape
    like_q, like_k = Output(q.shape, problem.result_dtype), Output(k.shape, problem.result_dtype)
    path, own_heads, outputs = {
        "forward": ("attention_forward", heads, (like_q, Output((batch, heads, q_size), "float32"))),
        "query_grad": ("attention_backward", heads, (like_q,)),
        "key_grad": ("attention_backward", config.kv_heads, tuple(like_k if x else None for x in problem.wanted)),
    }[kernel]
    return Launch(f"{path}.{kernel}", batch * own_heads * own_tiles, arguments, outputs, tile.warps, tile.stages)


@planner
def _plan_lists(kernel: str, problem: _Problem) -> Launch:
    config, _ = _configure(kernel, problem)
    shape = batch, heads, own_tiles, width = _list_shape(kernel, problem, config)
    band = problem.band
    mask_b, mask_h, mask_own, mask_other = live_strides(problem.mask) if problem.mask else (0, 0, 0, 0)
    if kernel == "key_grad":
        band = Band(band.columns, band.rows, -band.high, -band.low)
        mask_own, mask_other = mask_other, mask_own
    arguments = {
        "heads": heads,
        "own_tiles": own_tiles,
        "other_tiles": width - 2,
        "own_length": band.rows,
        "other_length": band.columns,
        "low": band.low,
        "high": band.high,
        "mask_b": mask_b,
        "mask_h": mask_h,
        "mask_own": mask_own,
        "mask_other": mask_other,
        "BLOCK_SIZE": problem.block_size if problem.mask else 0,
        "CHUNK": 128,
        "cfg": config,
    }
    outputs = (Output(shape, "int32"),)
    return Launch("attention_tiles.list_tiles", batch * heads * own_tiles, arguments, outputs, warps=1)


@planner
def _plan_ranges(ids: Layout, rows: int) -> Launch:
    batch, length = ids.shape
    count = cdiv(length, rows)
    arguments = {"length": length, "tiles": count, "ROWS": rows}
    outputs = (Output((batch, count, 3), ids.dtype),)
    return Launch("attention_tiles.segment_ranges", batch * count, arguments, outputs, warps=1)


@planner
def _plan_row_terms(out: Layout, has_lse_grad: bool) -> Launch:
    batch, size, heads, dim = out.shape
    tile = tiles.STREAMING["attention_rows"]
    padded_size, columns = cdiv(size, _TERM_PADDING) * _TERM_PADDING, max(next_power_of_2(dim), 16)
    rows = max(tile.elements // columns, 16)
    arguments = {
        "size": size,
        "padded_size": padded_size,
        "HAS_LSE_GRAD": has_lse_grad,
        "PRECISE": out.dtype == "float32",
        "HEADS": heads,
        "DIM": dim,
        "COLUMNS": columns,
        "ROWS": rows,
    }
    outputs = (Output((batch, heads, 2, padded_size), "float32"),)
    programs = batch * heads * padded_size // rows
    return Launch("attention_backward.row_terms", programs, arguments, outputs, tile.warps)

"""Launch plans for the Gluon kernels."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xkern.attention.backends import pair_plans, plans
from xkern.attention.backends.plans import Shapes, Task, WalkConfig
from xkern.attention.block import Band
from xkern.attention.problem import Problem
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Descriptor, Launch, Output, cdiv, dense_spec, live_strides

_REGISTERS = 512  # that one thread of each warpgroup has together
_MOST_REGISTERS = 240
_MANY_ROWS, _LONG_WALK = 2**18, 4096  # the queries of all heads, and the keys that one sees
_LONG_DOCUMENT, _MOST_SPLIT_JOBS = 8192, 2048  # those jobs' terms take 256 MiB
_SHORT_WALK = 1024  # the queries that see one key
_SQUARE = (16, 256)  # how TMA sees 64 queries and 64 channels of the sums for dQ
_WIDEST_WITH_QUERIES = 128
# Multiprocessors. The programs never leave theirs, so a transfer that starts after them would have to wait.
_FOR_TRANSFERS = 4


@dataclass(frozen=True, kw_only=True)
class HopperConfig(WalkConfig):
    groups: int  # the consumer warpgroups
    stages: int
    outer_stages: int
    registers: int
    producer_registers: int
    early: int
    stack: int
    parts: int  # of a head of q or k
    straddles: bool  # whether a tile covers several blocks of the block mask
    dropped: bool
    continued: bool
    sinks: bool
    wants_queries: bool
    ordered: bool
    fresh: bool
    half_square: bool  # whether the second square of dQ has only 32 channels

    def __hash__(self) -> int:
        return self.digest


def widths(dim: int, v_dim: int) -> tuple[int, int]:
    """What the head sizes are padded to."""
    if 128 < dim <= 192 and v_dim <= 128:
        return 192, 128
    width = next(width for width in (64, 128, 256) if width >= max(dim, v_dim))
    return width, width


def adds_queries(problem: Problem) -> bool:
    """Whether the backward kernel sums dQ. Wide heads leave no registers, and tile lists give its terms no order."""
    return problem.widest <= _WIDEST_WITH_QUERIES and not (problem.deterministic and problem.is_listed)


def starts_fresh(problem: Problem, band: Band) -> bool:
    """Whether storing the first terms of dQ beats zeroing the sums. On long walks, many jobs would wait for those."""
    return problem.deterministic or min(band.rows, band.high - band.low + 1) <= _SHORT_WALK


def _multiprocessors(problem: Problem) -> int:
    return max(problem.target.multiprocessors - _FOR_TRANSFERS * problem.context.beside_transfers, 1)


def _tile(problem: Problem, by_keys: bool, is_large: bool) -> tiles.GluonTile:
    width = widths(problem.dim, problem.v_dim)[0]
    tile = (tiles.GLUON_BACKWARD if by_keys else tiles.GLUON_FORWARD)[width]
    if by_keys and width == 128 and problem.dropout:
        return tile._replace(stages=2)  # the draws would not fit beside a third
    if problem.bias_heads or problem.uses & {"mask", "dropout"}:
        return tile._replace(registers=_MOST_REGISTERS)
    if not by_keys and ("q_ids" in problem.uses or problem.dim <= 96):
        tile = tiles.GLUON_DEEP_FORWARD.get(width, tile)
    if "q_ids" in problem.uses:
        return tile._replace(registers=_MOST_REGISTERS)
    if by_keys or problem.block_size or problem.softcap is not None:
        return tile
    if problem.widest == 72:
        return tiles.GLUON_FORWARD_OF_72
    if (stacked := tiles.GLUON_STACKED_FORWARD.get(width)) and problem.heads // problem.kv_heads % stacked.stack == 0:
        return stacked
    return tiles.GLUON_LARGE_FORWARD.get(width, tile) if is_large else tile


def _starting_registers(groups: int) -> int:
    """The producer is a warpgroup too, and registers come in eights."""
    return _REGISTERS // (groups + 1) // 8 * 8


@functools.lru_cache(maxsize=1024)
def _variant(task: Task, problem: Problem, is_large: bool, mask_unit: int) -> tuple[tiles.GluonTile, dict[str, Any]]:
    """The tile, and the fixed arguments."""
    by_keys = task.kernel is tiles.MainKernel.KEY_GRAD
    tile, wants_queries = _tile(problem, by_keys, is_large), by_keys and adds_queries(problem)
    groups = 2 if by_keys else tile.block_m // 64 * tile.stack
    config = HopperConfig(
        **plans.walk_fields(problem),
        **{name: x for name, x in tile._asdict().items() if name != "l2_mebibytes"},
        mask_unit=mask_unit,
        dropped=problem.dropout > 0,
        continued=task.continued,
        sinks=task.sinks,
        wants_queries=wants_queries,
        ordered=wants_queries and problem.deterministic,
        fresh=wants_queries and task.fresh,
        half_square=wants_queries and 64 < problem.widest <= 96,
        by_keys=by_keys,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        dim=problem.dim,
        v_dim=problem.v_dim,
        banded=True,  # only edges pay for a band, so one kernel serves all blocks of a ring
        groups=groups,
        producer_registers=(groups + 1) * _starting_registers(groups) - groups * tile.registers,
        parts=3 if widths(problem.dim, problem.v_dim)[0] == 192 else 1,
        straddles=0 < problem.block_size < max(tile.block_m, tile.block_n),
    )
    return tile, plans.fixed_arguments(config, problem) | pair_plans.dropout_arguments(problem) | pair_plans.NO_WORDS


def _splits(problem: Problem, config: HopperConfig, shapes: Shapes) -> int:
    """The fewest jobs for each group of heads that fill the GPU. Unequal walks need twice as many.

    One long document's job could outlast all others, so packed rows take as many as the memory for their terms allows.
    """
    group, wanted = config.heads // config.kv_heads, 0.9 * _multiprocessors(problem) * (1 + shapes.band.cuts)
    count = plans.job_count(config, shapes)
    divisors = [n for n in range(1, group + 1) if group % n == 0]
    if config.segmented and shapes.band.rows >= _LONG_DOCUMENT:
        wanted = max(wanted, *(n * count for n in divisors if n * count <= _MOST_SPLIT_JOBS), 0)
    return next((n for n in divisors if n * count >= wanted), group)


def _arguments(task: Task, problem: Problem, shapes: Shapes) -> dict[str, Any]:
    """The batch size plays no part in the tile, so that a sequence gets the same bits in any batch."""
    band = shapes.band
    is_long = min(band.columns, band.high - band.low + 1) >= _LONG_WALK
    is_large, mask = is_long and band.rows * problem.whole_heads >= _MANY_ROWS, shapes.pair_mask
    tile, fixed = _variant(task, problem, is_large, pair_plans.unit(mask, 16))
    config = fixed["cfg"]
    splits = _splits(problem, config, shapes) if config.by_keys else 1
    count = plans.job_count(config, shapes) * splits // config.stack
    walk = plans.walk_arguments(config, shapes, tile.l2_mebibytes if band.cuts or config.segmented else 0)
    return {
        **fixed,
        **walk,
        **plans.mask_strides(config, shapes),
        **(pair_plans.word_strides(config, shapes, mask) if mask else {}),
        **({"splits": splits} if config.by_keys else {}),
        "swizzle": math.lcm(walk["swizzle"], config.stack) * splits // config.stack,
        "job_count": count,
        "queued": int(count > _multiprocessors(problem) or config.ordered),
    }


def _rows(x: ArraySpec, length: int, rows: int, width: int) -> Descriptor:
    batch, _, heads, dim = x.shape
    return Descriptor((batch, length, heads, dim), live_strides(x), (1, rows, 1, 64 if width == 192 else width))


def _descriptors(shapes: Shapes, q_rows: int, k_rows: int) -> dict[str, Descriptor]:
    (q, k, v), band = shapes[:3], shapes.band
    width, v_width = widths(q.shape[3], v.shape[3])
    return {
        "q": _rows(q, band.rows, q_rows, width),
        "k": _rows(k, band.columns, k_rows, width),
        "v": _rows(v, band.columns, k_rows, v_width),
    }


def _launch(
    name: str,
    problem: Problem,
    arguments: dict[str, Any],
    outputs: tuple[Output | None, ...],
    descriptors: dict[str, Descriptor],
) -> Launch:
    kernel, programs = f"attention.hopper.{name}.{name}", min(arguments["job_count"], _multiprocessors(problem))
    config = arguments["cfg"]
    registers = _starting_registers(config.groups)
    # Elsewhere narrower products gain nothing, and they take a second compilation.
    channels = problem.widest if config.half_square or (config.groups == 4 and problem.widest == 72) else 0
    return Launch(
        kernel,
        programs,
        arguments,
        outputs,
        gluon=True,
        registers=registers,
        channels=channels,
        descriptors=descriptors,
    )


def forward(task: Task, problem: Problem, shapes: Shapes) -> Launch:
    arguments, (batch, size, heads, _) = _arguments(task, problem, shapes), shapes.q.shape
    config, in_place = (
        arguments["cfg"],
        task.continued and task.result_dtype == "float32",
    )  # or XLA's loop would copy it
    outputs = (
        Output((batch, size, heads, shapes.v.shape[3]), task.result_dtype, reuses="earlier_out" if in_place else None),
        Output((batch, heads, size), "float32", reuses="earlier_lse" if in_place else None),
        Output((1,), "int32", zeroed=bool(arguments["queued"])),
    )
    return _launch("forward", problem, arguments, outputs, _descriptors(shapes, config.block_m, config.block_n))


def query_sums_shape(q_shape: tuple[int, ...], v_dim: int) -> tuple[int, int]:
    batch, size, heads, dim = q_shape
    squares = batch * heads * cdiv(size, 128) * 2 * widths(dim, v_dim)[0] // 64
    return squares * _SQUARE[0], _SQUARE[1]


def backward(task: Task, problem: Problem, shapes: Shapes) -> Launch:
    (q, k, v), band = shapes[:3], shapes.band
    arguments, sums = _arguments(task, problem, shapes), query_sums_shape(q.shape, v.shape[3])
    config, splits = arguments["cfg"], arguments["splits"]
    states = (config.ordered or config.fresh) * sums[0] // _SQUARE[0]
    outputs = (
        Output(sums, "float32", reuses=None if config.fresh else "earlier_q") if config.wants_queries else None,
        # Neither pair is absent, since that would be another compilation.
        *(Output(x.shape if splits == 1 else (1,), task.result_dtype) for x in (k, v)),
        *(Output((1,) if splits == 1 else (x.shape[0], splits, *x.shape[1:]), "float32") for x in (k, v)),
        Output((*k.shape[:2], q.shape[2]), "float32") if config.biased else None,
        # The queue's counter, and each square's state.
        Output((1 + states,), "int32", zeroed=bool(arguments["queued"] or states)),
    )
    descriptors = _descriptors(shapes, config.block_n, config.block_m)
    grad = dense_spec((*q.shape[:3], v.shape[3]), q.dtype)
    descriptors["grad"] = _rows(grad, band.rows, config.block_n, widths(q.shape[3], v.shape[3])[1])
    if config.wants_queries:
        block = (_SQUARE[0] // 2, _SQUARE[1]) if config.half_square else _SQUARE
        descriptors["q_sums"] = Descriptor(sums, (sums[1], 1), block)
    return _launch("backward", problem, arguments, outputs, descriptors)


def query_grad(shape: tuple[int, ...], v_dim: int, dtype: str, scale: float | None, fresh: bool) -> Launch:
    batch, size, heads, dim = shape
    arguments = {
        "size": size,
        "padded_size": cdiv(size, plans.PADDING) * plans.PADDING,
        "scale": np.float32(scale or 0),
        "HEADS": heads,
        "DIM": dim,
        "WIDTH": widths(dim, v_dim)[0],
        "SCALE_IN_MEMORY": scale is None,
        "FRESH": fresh,
    }
    programs = batch * heads * cdiv(size, 64)
    return Launch("attention.hopper.query_sums.finish", programs, arguments, (Output(shape, dtype),), warps=8)

"""Launch plans for the Gluon kernels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xkern.attention.backends import plans
from xkern.attention.backends.plans import Features, Shapes, WalkConfig
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Descriptor, Launch, Output, cdiv, dense_spec, live_strides, planner

_REGISTERS = 512  # that one thread of each warpgroup has together
_MOST_REGISTERS = 240
_MANY_ROWS, _LONG_WALK = 2**18, 4096  # the queries of all heads, and the keys that one sees
_SQUARE = (16, 256)  # how TMA sees 64 queries and 64 channels of the sums for dQ
# Places among the backward kernel's arrays.
_GRAD, _EARLIER_Q, _Q_SUMS = 9, 11, 14
_EARLIER_OUT, _EARLIER_LSE = 9, 10  # and among the forward kernel's


class Job(NamedTuple):
    """What a kernel gives."""

    result_dtype: str
    multiprocessors: int  # that it may take
    continued: bool = False  # whether the output, or dK and dV, include earlier ones in fp32
    sinks: bool = False
    wants_queries: bool = False  # whether the backward kernel adds to the sums for dQ
    ordered: bool = False  # whether it does so in a fixed order


@dataclass(frozen=True, kw_only=True)
class HopperConfig(WalkConfig):
    groups: int  # the warpgroups that compute
    stages: int
    outer_stages: int
    registers: int
    loader_registers: int
    early: int
    parts: int  # of a head of q or k
    straddles: bool  # whether a tile covers several blocks of the block mask
    continued: bool
    sinks: bool
    wants_queries: bool
    ordered: bool


def widths(dim: int, v_dim: int) -> tuple[int, int]:
    """What the head sizes are padded to."""
    if 128 < dim <= 192 and v_dim <= 128:
        return 192, 128
    width = next(width for width in (64, 128, 256) if width >= max(dim, v_dim))
    return width, width


def _tile(features: Features, shapes: Shapes, by_keys: bool) -> tiles.GluonTile:
    """The batch size plays no part, so that a sequence gets the same bits in any batch."""
    band, width = shapes.band, widths(shapes.q.shape[3], shapes.v.shape[3])[0]
    tile = (tiles.GLUON_BACKWARD if by_keys else tiles.GLUON_FORWARD)[width]
    if features.bias_heads or features.segmented:
        return tile._replace(registers=_MOST_REGISTERS)
    if by_keys or features.block_size or features.softcap is not None:
        return tile
    is_long = min(band.columns, band.high - band.low + 1) >= _LONG_WALK
    is_large = is_long and band.rows * features.whole_heads >= _MANY_ROWS
    return tiles.GLUON_LARGE_FORWARD.get(width, tile) if is_large else tile


def _starting_registers(groups: int) -> int:
    """The loader is a warpgroup too, and registers come in eights."""
    return _REGISTERS // (groups + 1) // 8 * 8


@functools.lru_cache(maxsize=1024)
def _configure(
    job: Job, features: Features, tile: tiles.GluonTile, by_keys: bool, dtype: str, *sizes: int
) -> HopperConfig:
    heads, kv_heads, dim, v_dim = sizes
    groups = 2 if by_keys else tile.block_m // 64
    return HopperConfig(
        **plans.walk_fields(features, dtype),
        **{name: x for name, x in job._asdict().items() if name not in ("result_dtype", "multiprocessors")},
        **{name: x for name, x in tile._asdict().items() if name != "l2_mebibytes"},
        by_keys=by_keys,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        v_dim=v_dim,
        banded=True,  # only edges pay for a band, so one kernel serves all blocks of a ring
        groups=groups,
        loader_registers=(groups + 1) * _starting_registers(groups) - groups * tile.registers,
        parts=3 if widths(dim, v_dim)[0] == 192 else 1,
        straddles=0 < features.block_size < max(tile.block_m, tile.block_n),
    )


def _splits(job: Job, config: HopperConfig, shapes: Shapes) -> int:
    """The fewest jobs for each group of heads that fill the GPU. Unequal walks need twice as many."""
    group, wanted = config.heads // config.kv_heads, 0.9 * job.multiprocessors * (1 + shapes.band.cuts)
    count = plans.job_count(config, shapes)
    return next((n for n in range(1, group) if group % n == 0 and n * count >= wanted), group)


def _arguments(job: Job, features: Features, shapes: Shapes, by_keys: bool) -> dict[str, Any]:
    q, _, v, _, band = shapes
    tile = _tile(features, shapes, by_keys)
    config = _configure(job, features, tile, by_keys, q.dtype, q.shape[2], v.shape[2], q.shape[3], v.shape[3])
    splits = _splits(job, config, shapes) if by_keys else 1
    count = plans.job_count(config, shapes) * splits
    return {
        **plans.walk_arguments(config, features, shapes, tile.l2_mebibytes if band.cuts else 0),
        **plans.mask_strides(config, shapes),
        **({"splits": splits} if by_keys else {}),
        "job_count": count,
        "queued": int(count > job.multiprocessors or job.ordered),
    }


def _rows(x: ArraySpec, length: int, rows: int, width: int) -> Descriptor:
    batch, _, heads, dim = x.shape
    return Descriptor((batch, length, heads, dim), live_strides(x), (1, rows, 1, 64 if width == 192 else width))


def _descriptors(shapes: Shapes, q_rows: int, k_rows: int) -> dict[int, Descriptor]:
    q, k, v, _, band = shapes
    width, v_width = widths(q.shape[3], v.shape[3])
    keys = _rows(k, band.columns, k_rows, width), _rows(v, band.columns, k_rows, v_width)
    return dict(enumerate((_rows(q, band.rows, q_rows, width), *keys)))


def _launch(
    name: str,
    job: Job,
    arguments: dict[str, Any],
    outputs: tuple[Output | None, ...],
    descriptors: dict[int, Descriptor],
) -> Launch:
    kernel, programs = f"attention.hopper.{name}.{name}", min(arguments["job_count"], job.multiprocessors)
    registers = _starting_registers(arguments["cfg"].groups)
    return Launch(kernel, programs, arguments, outputs, gluon=True, registers=registers, descriptors=descriptors)


@planner
def forward(job: Job, features: Features, shapes: Shapes) -> Launch:
    arguments, (batch, size, heads, _) = _arguments(job, features, shapes, False), shapes.q.shape
    config, in_place = arguments["cfg"], job.continued and job.result_dtype == "float32"  # or XLA's loop would copy it
    outputs = (
        Output((batch, size, heads, shapes.v.shape[3]), job.result_dtype, reuses=_EARLIER_OUT if in_place else None),
        Output((batch, heads, size), "float32", reuses=_EARLIER_LSE if in_place else None),
        Output((1,), "int32", zeroed=bool(arguments["queued"])),
    )
    return _launch("forward", job, arguments, outputs, _descriptors(shapes, config.block_m, config.block_n))


def query_sums_shape(q_shape: tuple[int, ...], v_dim: int) -> tuple[int, int]:
    batch, size, heads, dim = q_shape
    squares = batch * heads * cdiv(size, 128) * 2 * widths(dim, v_dim)[0] // 64
    return squares * _SQUARE[0], _SQUARE[1]


@planner
def backward(job: Job, features: Features, shapes: Shapes) -> Launch:
    q, k, v, _, band = shapes
    arguments, sums = _arguments(job, features, shapes, True), query_sums_shape(q.shape, v.shape[3])
    config, splits = arguments["cfg"], arguments["splits"]
    outputs = (
        Output(sums, "float32", reuses=_EARLIER_Q) if job.wants_queries else None,
        # Neither pair is absent, since that would be another compilation.
        *(Output(x.shape if splits == 1 else (1,), job.result_dtype) for x in (k, v)),
        *(Output((1,) if splits == 1 else (x.shape[0], splits, *x.shape[1:]), "float32") for x in (k, v)),
        Output((*k.shape[:2], q.shape[2]), "float32") if config.biased else None,
        # The queue's counter, and each square's count of the terms that it has taken.
        Output((1 + job.ordered * sums[0] // _SQUARE[0],), "int32", zeroed=bool(arguments["queued"])),
    )
    descriptors = _descriptors(shapes, config.block_n, config.block_m)
    grad = dense_spec((*q.shape[:3], v.shape[3]), q.dtype)
    descriptors[_GRAD] = _rows(grad, band.rows, config.block_n, widths(q.shape[3], v.shape[3])[1])
    if job.wants_queries:
        descriptors[_Q_SUMS] = Descriptor(sums, (sums[1], 1), _SQUARE)
    return _launch("backward", job, arguments, outputs, descriptors)


@planner
def query_grad(shape: tuple[int, ...], v_dim: int, dtype: str, scale: float | None) -> Launch:
    batch, size, heads, dim = shape
    arguments = {
        "size": size,
        "padded_size": cdiv(size, plans.PADDING) * plans.PADDING,
        "scale": np.float32(scale or 0),
        "HEADS": heads,
        "DIM": dim,
        "WIDTH": widths(dim, v_dim)[0],
        "SCALE_IN_MEMORY": scale is None,
    }
    programs = batch * heads * cdiv(size, 64)
    return Launch("attention.hopper.query_sums.finish", programs, arguments, (Output(shape, dtype),), warps=8)

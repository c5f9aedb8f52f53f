"""Launch plans for the Gluon kernels."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xkern.attention.backends import plans
from xkern.attention.backends.plans import Features, Shapes, WalkConfig
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Descriptor, Launch, Output, cdiv, dense_spec, live_strides, planner

_REGISTERS = 504  # that one thread of each of the three warpgroups has together
_MOST_REGISTERS = 240
_SQUARE = (16, 256)  # how TMA sees 64 queries and 64 channels of the sums for dQ
# Places among the backward kernel's arrays.
_GRAD, _EARLIER_Q, _Q_SUMS = 9, 11, 14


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


@functools.lru_cache(maxsize=1024)
def _configure(
    job: Job, features: Features, by_keys: bool, dtype: str, *sizes: int
) -> tuple[HopperConfig, tiles.GluonTile]:
    heads, kv_heads, dim, v_dim = sizes
    width, _ = widths(dim, v_dim)
    tile = (tiles.GLUON_BACKWARD if by_keys else tiles.GLUON_FORWARD)[width]
    if features.bias_heads or features.segmented:
        tile = tile._replace(registers=_MOST_REGISTERS)
    config = HopperConfig(
        **plans.walk_fields(features, dtype),
        **{name: x for name, x in job._asdict().items() if name not in ("result_dtype", "multiprocessors")},
        **{name: x for name, x in tile._asdict().items() if name != "l2_mebibytes"},
        by_keys=by_keys,
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        v_dim=v_dim,
        banded=True,  # only edges pay for a band, so one kernel serves all blocks of a ring
        loader_registers=_REGISTERS - 2 * tile.registers,
        parts=3 if width == 192 else 1,
        straddles=0 < features.block_size < max(tile.block_m, tile.block_n),
    )
    return config, tile


def _splits(job: Job, config: HopperConfig, shapes: Shapes) -> int:
    """The fewest jobs for each group of heads that fill the GPU. Unequal walks need twice as many."""
    group, wanted = config.heads // config.kv_heads, 0.9 * job.multiprocessors * (1 + shapes.band.cuts)
    count = plans.job_count(config, shapes)
    return next((n for n in range(1, group) if group % n == 0 and n * count >= wanted), group)


def _arguments(job: Job, features: Features, shapes: Shapes, by_keys: bool) -> dict[str, Any]:
    q, _, v, _, band = shapes
    config, tile = _configure(job, features, by_keys, q.dtype, q.shape[2], v.shape[2], q.shape[3], v.shape[3])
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


@planner
def forward(job: Job, features: Features, shapes: Shapes) -> Launch:
    arguments, (batch, size, heads, _) = _arguments(job, features, shapes, False), shapes.q.shape
    config, programs = arguments["cfg"], min(arguments["job_count"], job.multiprocessors)
    outputs = (
        Output((batch, size, heads, shapes.v.shape[3]), job.result_dtype),
        Output((batch, heads, size), "float32"),
        Output((1,), "int32", zeroed=bool(arguments["queued"])),
    )
    descriptors = _descriptors(shapes, config.block_m, config.block_n)
    return Launch("attention.hopper.forward.forward", programs, arguments, outputs, gluon=True, descriptors=descriptors)


def query_sums_shape(q_shape: tuple[int, ...], v_dim: int) -> tuple[int, int]:
    batch, size, heads, dim = q_shape
    squares = batch * heads * cdiv(size, 128) * 2 * widths(dim, v_dim)[0] // 64
    return squares * _SQUARE[0], _SQUARE[1]


@planner
def backward(job: Job, features: Features, shapes: Shapes) -> Launch:
    q, k, v, _, band = shapes
    arguments, sums = _arguments(job, features, shapes, True), query_sums_shape(q.shape, v.shape[3])
    config, programs = arguments["cfg"], min(arguments["job_count"], job.multiprocessors)
    splits = arguments["splits"]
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
    return Launch(
        "attention.hopper.backward.backward", programs, arguments, outputs, gluon=True, descriptors=descriptors
    )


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

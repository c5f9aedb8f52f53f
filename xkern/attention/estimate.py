"""Estimates which blocks of attention matter.

Both methods take a softmax over a coarse grid of cells and sum it by block. A cell is `stride` tokens
scored by one antidiagonal, or a whole block scored by its mean query and mean key.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xkern import validate
from xkern.attention import documents
from xkern.attention.checks import check_ids, check_qk
from xkern.attention.spec import BLOCK_SIZES, ESTIMATE_DEFAULTS, ESTIMATE_METHODS, Spec
from xkern.backends import check_backend, choose
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import ArraySpec, Launch, Output, cdiv, live_strides, next_power_of_2, planner, stride_unit
from xkern.ops import mean_pool

DEFAULT_STRIDE: int = ESTIMATE_DEFAULTS["stride"]
_CELLS_PER_TILE = 2**22
_SCORING_PROGRAMS = 256  # enough to fill a GPU; each needs scratch memory

Labels = tuple[Array | None, Array | None]  # of the blocks of queries, and of keys


class Options(NamedTuple):
    method: str
    threshold: float
    stride: int
    block_size: int
    causal: bool
    backend: str | None

    @staticmethod
    def of(spec: Spec) -> "Options":
        return Options(*[getattr(spec, x if x == "block_size" else f"sparse_{x}") for x in Options._fields])


class _Grid(NamedTuple):
    q_length: int
    k_length: int
    stride: int  # rows of q or k in a cell
    span: int  # tokens that a cell stands for
    block_size: int
    causal: bool


@dataclass(frozen=True)
class KernelConfig:
    tile: int
    depth: int
    stride: int
    span: int
    pool: int
    causal: bool
    segmented: bool
    heads: int
    group: int
    dim: int
    unit: int


def check(fw: Framework, q: Array, k: Array, q_ids: Array | None, k_ids: Array | None, options: Options) -> None:
    check_qk(fw, q, k)
    if q_ids is not None:
        check_ids(fw, q, k, q_ids, k_ids)
    validate.one_of("method", options.method, ESTIMATE_METHODS)
    validate.real("threshold", options.threshold)
    if not 0 <= options.threshold <= 1:
        raise validate.invalid("threshold", options.threshold, "from 0 to 1")
    validate.integer("block_size", options.block_size)
    validate.one_of("block_size", options.block_size, BLOCK_SIZES)
    validate.integer("stride", options.stride, 1)
    if options.block_size % options.stride:
        raise validate.invalid("stride", options.stride, f"a divisor of block_size, {options.block_size}")
    if options.method == "mean_pool" and options.stride != DEFAULT_STRIDE:
        raise validate.invalid("stride", options.stride, "left out for method 'mean_pool', which pools whole blocks")
    validate.flag("causal", options.causal)
    check_backend(options.backend)


def mask_shape(q: Array, k: Array, block_size: int) -> tuple[int, int, int, int]:
    return q.shape[0], q.shape[2], cdiv(q.shape[1], block_size), cdiv(k.shape[1], block_size)


def estimate(fw: Framework, q: Array, k: Array, q_ids: Array | None, k_ids: Array | None, options: Options) -> Array:
    shape, triton = mask_shape(q, k, options.block_size), choose(options.backend, fw.target(q)) == "triton"
    if 0 in shape:
        return fw.full(shape, False, "bool", q)
    if q_ids is None:
        return _select(fw, block_scores(fw, q, k, options), _grid(q, k, options), options, triton)
    blocks = documents.blocks_of(fw, q_ids, k_ids, options.block_size)
    scores = block_scores(fw, q, k, options, blocks.labels)
    # A negative score keeps its block. On a GPU, XLA may negate 0 to +0.
    signed = fw.dense(fw.xp.where(blocks.forced[:, None], -1e-30 - scores, scores))
    return _select(fw, signed, _grid(q, k, options), options, triton) & blocks.meet[:, None]


def _select(fw: Framework, scores: Array, grid: _Grid, options: Options, triton: bool) -> Array:
    shape = tuple(scores.shape)
    if triton:
        return fw.bitcast(fw.launch(_plan_select(shape, grid, options.threshold), [scores])[0], "bool")
    rows = scores.reshape((-1, *shape[2:]))

    def one_head(_: None, index: Any) -> tuple[None, tuple[Array]]:
        return None, (_select_portable(fw, rows[index], grid, options.threshold),)

    return fw.scan(one_head, None, rows.shape[0])[1][0].reshape(shape)


def block_scores(fw: Framework, q: Array, k: Array, options: Options, labels: Labels = (None, None)) -> Array:
    """fp32 [B, H, Qb, Kb]: the coarse softmax's weight in each block."""
    shape, grid = mask_shape(q, k, options.block_size), _grid(q, k, options)
    if options.method == "mean_pool":
        q, k = _block_means(fw, q, options), _block_means(fw, k, options)
    if choose(options.backend, fw.target(q)) == "portable":
        return _scores_portable(fw, q, k, labels, grid, shape)
    q, k = fw.unit_stride(q), fw.unit_stride(k)
    plan = _plan_scores(fw.describe(q), fw.describe(k), grid, shape, labels[0] is not None, fw.target(q).arch)
    return fw.launch(plan, [q, k, *labels])[0]


def _grid(q: Array, k: Array, options: Options) -> _Grid:
    stride, span = (1, options.block_size) if options.method == "mean_pool" else (options.stride, options.stride)
    return _Grid(q.shape[1], k.shape[1], stride, span, options.block_size, options.causal)


def _block_means(fw: Framework, x: Array, options: Options) -> Array:
    pooling = mean_pool.Options(x.shape[1], options.block_size, options.block_size, True, 0.0, False, options.backend)
    return mean_pool.of_batch(fw, x, pooling, "float32")


@planner
def _plan_scores(q: ArraySpec, k: ArraySpec, grid: _Grid, shape: tuple[int, ...], segmented: bool, arch: int) -> Launch:
    batch, heads, q_blocks, k_blocks = shape
    dim, pool = q.shape[3], grid.block_size // grid.span
    tile = tiles.estimate_tile(arch, q.dtype)
    (q_b, q_s, q_h, _), (k_b, k_s, k_h, _) = live_strides(q), live_strides(k)
    unit = stride_unit((q_b, q_s, q_h, k_b, k_s, k_h))
    config = KernelConfig(
        tile=max(tile.block_m, pool),
        depth=min(tile.block_n, max(next_power_of_2(dim), 16)),
        stride=grid.stride,
        span=grid.span,
        pool=pool,
        causal=grid.causal,
        segmented=segmented,
        heads=heads,
        group=heads // k.shape[2],
        dim=dim,
        unit=unit,
    )
    arguments = {
        "q_b": q_b // unit,
        "q_s": q_s // unit,
        "q_h": q_h // unit,
        "k_b": k_b // unit,
        "k_s": k_s // unit,
        "k_h": k_h // unit,
        "q_size": q.shape[1],
        "k_size": k.shape[1],
        "q_length": grid.q_length,
        "k_length": grid.k_length,
        "batch_heads": batch * heads,
        "to_logit": np.float32(math.log2(math.e) / (math.sqrt(dim) * grid.stride)),
        "cfg": config,
    }
    programs = min(batch * heads * cdiv(q_blocks, config.tile // pool), _SCORING_PROGRAMS)
    outputs = (Output(shape, "float32"), Output((programs, k_blocks, config.tile), "float32"))
    return Launch("block_mask.score_blocks", programs, arguments, outputs, tile.warps, tile.stages)


@planner
def _plan_select(shape: tuple[int, ...], grid: _Grid, threshold: float) -> Launch:
    arguments = {
        "q_length": grid.q_length,
        "k_length": grid.k_length,
        "threshold": np.float32(threshold),
        "BLOCK_SIZE": grid.block_size,
        "CAUSAL": grid.causal,
        "CHUNK": 256,
    }
    outputs = (Output(shape, "uint8"),)
    return Launch("block_mask.select_blocks", math.prod(shape[:3]), arguments, outputs, warps=1)


def _last_visible(fw: Framework, row: Array, span: int, grid: _Grid, causal: bool) -> Array:
    """[rows, 1]: the last key that any query of each row sees."""
    own_end = fw.xp.clip(row * span + span, 0, grid.q_length) if causal else grid.q_length + row * 0
    return fw.xp.where(row * span < grid.q_length, own_end - 1 + grid.k_length - grid.q_length, -1)[:, None]


def _scores_portable(fw: Framework, q: Array, k: Array, labels: Labels, grid: _Grid, shape: tuple[int, ...]) -> Array:
    xp, (batch, heads, q_blocks, k_blocks) = fw.xp, shape
    dim, pool = q.shape[3], grid.block_size // grid.span
    blocks = min(max(_CELLS_PER_TILE // (batch * k_blocks * pool * pool), 1), q_blocks)
    count = cdiv(q_blocks, blocks)
    if labels[0] is not None:
        padded = fw.pad(labels[0], 1, 0, count * blocks - q_blocks, -1), labels[1]
        q_labels, k_labels = (xp.repeat(x, pool, axis=1) for x in padded)

    def cells(x: Array, head: Any, total: int) -> Array:
        rows = fw.cast(fw.narrow(x, 2, head, 1)[:, :, 0], "float32")
        return fw.pad(rows, 1, 0, total * grid.stride - x.shape[1]).reshape((batch, total, grid.stride, dim))

    def one_head(_: None, head: Any) -> tuple[None, tuple[Array]]:
        queries = xp.flip(cells(q, head, count * blocks * pool), axis=2)
        keys = cells(k, head // (heads // k.shape[2]), k_blocks * pool)

        def one_tile(_: None, index: Any) -> tuple[None, tuple[Array]]:
            first = index * blocks * pool
            logits = fw.einsum("bitd,bjtd->bij", fw.narrow(queries, 1, first, blocks * pool), keys)
            last = _last_visible(fw, first + fw.arange(blocks * pool, q), grid.span, grid, grid.causal)
            seen = (fw.arange(k_blocks * pool, q)[None] * grid.span <= last)[None]
            if labels[0] is not None:
                own = fw.narrow(q_labels, 1, first, blocks * pool)[:, :, None]
                seen = seen & (own >= 0) & (own == k_labels[:, None])
            logits = xp.where(seen, logits / (math.sqrt(dim) * grid.stride), -math.inf)
            weights = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
            weights = xp.where(seen, weights / xp.sum(weights, axis=-1, keepdims=True), 0.0)
            return None, (xp.sum(weights.reshape((batch, blocks, pool, k_blocks, pool)), axis=(2, 4)),)

        return None, fw.scan(one_tile, None, count)[1]

    _, (scores,) = fw.scan(one_head, None, heads)
    return xp.permute_dims(scores, (2, 0, 1, 3, 4)).reshape((batch, heads, count * blocks, k_blocks))[:, :, :q_blocks]


def _select_portable(fw: Framework, scores: Array, grid: _Grid, threshold: float) -> Array:
    xp, size = fw.xp, grid.block_size
    row, start = fw.arange(scores.shape[0], scores), fw.arange(scores.shape[1], scores)[None] * size
    visible = start <= _last_visible(fw, row, size, grid, grid.causal)
    if threshold >= 1:
        return visible & fw.full(scores.shape, True, "bool", scores)
    first_own = (row * size + grid.k_length - grid.q_length)[:, None]
    forced = (start == 0) | ((start <= _last_visible(fw, row, size, grid, True)) & (start + size > first_own))
    forced, scores = forced | (scores < 0), xp.abs(scores)
    optional = xp.where(forced, 0.0, scores)
    missing = threshold * xp.sum(scores, axis=-1, keepdims=True) - xp.sum(scores - optional, axis=-1, keepdims=True)
    order = xp.argsort(-optional, axis=-1, stable=True)
    ranked = xp.take_along_axis(optional, order, axis=-1)
    needed = xp.cumulative_sum(ranked, axis=-1, include_initial=True)[:, :-1] < missing
    chosen = xp.take_along_axis(needed, xp.argsort(order, axis=-1), axis=-1)
    return visible & (forced | chosen | xp.isnan(missing))

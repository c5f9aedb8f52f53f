"""A dense mask and dropout, which differ for each pair of a query and a key.

`summarize_mask` has packed the mask into one word for each row and thread of a tile. A consumer loads its words while
the tile's scores are computed. The producer tells it where they are, and brings the inner side's draws.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from xkern.kernels.hopper import pipes, tiles
from xkern.kernels.hopper.instructions import zero_below


class Pairs(NamedTuple):
    words: Any
    strides: Any  # in tiles: of the batch, the heads, the outer side and the inner side
    q_draws: Any
    k_draws: Any
    threshold: Any
    boost: Any


class Staged(NamedTuple):
    """Ring buffers in shared memory, with the same slots as the mask flags."""

    places: Any
    draws: Any


@gluon.jit
def make_staged(SLOTS: gl.constexpr, cfg: gl.constexpr):
    return Staged(pipes.vectors(gl.int32, SLOTS, 1), pipes.vectors(gl.int32, SLOTS, cfg.block_n))


@gluon.jit
def draws_at(pairs, batch, head, position, size, OF_QUERIES: gl.constexpr, cfg: gl.constexpr):
    draws = position
    if cfg.dropped:
        at = batch.to(gl.int64) * size + position
        draws = gl.load(pairs.q_draws + at * cfg.heads + head if OF_QUERIES else pairs.k_draws + at, position < size, 0)
    return draws


@gluon.jit
def fetch(pairs, job, start, size, cfg: gl.constexpr):
    """The producer's part, for the inner tile from `start`. That may lie past the end."""
    inner = gl.minimum(start, size - 1) // cfg.block_n
    place = job.batch * pairs.strides[0] + job.head * pairs.strides[1] + job.tile * pairs.strides[2]
    position = start + gl.arange(0, cfg.block_n, pipes.spread(1))
    return place + inner * pairs.strides[3], draws_at(pairs, job.batch, job.head, position, size, cfg.by_keys, cfg)


@gluon.jit
def stage(staged, slot, fetched, cfg: gl.constexpr):
    if cfg.mask_unit:
        pipes.put(staged.places.index(slot), fetched[0])
    if cfg.dropped:
        staged.draws.index(slot).store(fetched[1])


@gluon.jit
def mask_words(pairs, staged, slot, FIRST: gl.constexpr, cfg: gl.constexpr):
    """For the 64 rows from FIRST on, each pair has its thread's word."""
    words = -1
    if cfg.mask_unit:
        cells = tiles.zero_product(cfg.block_n).reshape([64, cfg.block_n // 8, 4, 2])
        BY_WORD: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, cells.type.layout))
        row, thread = gl.arange(0, 64, gl.SliceLayout(1, BY_WORD)), gl.arange(0, 4, gl.SliceLayout(0, BY_WORD))
        first = pairs.words + pipes.get(staged.places.index(slot)).to(gl.int64) * (4 * cfg.block_m)
        loaded = gl.load(first + ((row[:, None] + FIRST) * 4 + thread[None, :]))
        spread = loaded[:, None, :][:, :, :, None].broadcast_to(cells.shape).reshape([64, cfg.block_n])
        words = gl.convert_layout(spread, tiles.product_layout(cfg.block_n), assert_trivial=True)
    return words


@gluon.jit
def pair_draws(staged, slot, own_draws, like, cfg: gl.constexpr):
    """In the layout of `like`."""
    products = 0
    if cfg.dropped:
        own = gl.convert_layout(own_draws, gl.SliceLayout(1, like.type.layout), assert_trivial=True)
        theirs = staged.draws.index(slot).load(gl.SliceLayout(0, like.type.layout))
        products = gl.mul(own[:, None], theirs[None, :], sanitize_overflow=False)
    return products


@gluon.jit
def dropped(values, draws, pairs, cfg: gl.constexpr):
    """Without the boost."""
    return zero_below(values, draws, pairs.threshold) if cfg.dropped else values

"""dQ is a sum over all jobs. Each warpgroup has a warp that adds its terms to fp32 sums in global memory, by TMA.

The sums are squares of 64 queries and 64 channels, in the order of a product's registers, which has no bank conflicts.
Sending them limits the pass, so with `cfg.half_square` the second square leaves out its last 32 channels.
With `cfg.ordered`, a square takes its terms in the order of the keys, so that it repeats bit for bit.
With `cfg.fresh`, nothing has zeroed the sums, and a square's first term is stored. Its state then stops being 0.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from xkern.kernels.attention.hopper import jobs
from xkern.kernels.attention.traversal import earlier_visitors, tile_from_end
from xkern.kernels.hopper import pipes
from xkern.kernels.hopper.instructions import (
    await_additions,
    count_and_release,
    fetch_and_count,
    negate_and_release,
    read_and_acquire,
    reinterpret,
    tma_add,
    tma_store,
)
from xkern.kernels.numerics import INF, load_wide, store_narrow


class Staging(NamedTuple):
    pipe: Any
    square: Any


@gluon.jit
def make_staging(sums, CHANNELS: gl.constexpr):
    return Staging(pipes.make_pipe(1, 1), gl.allocate_shared_memory(gl.float32, [CHANNELS // 4, 256], sums.layout))


@gluon.jit
def stage(staging, count, terms):
    pipes.claim(staging.pipe, count)
    in_order = terms.reshape([4, 2, 8, terms.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    staging.square.store(in_order.reshape(staging.square.shape))


@gluon.jit
def announce(staging):
    fence_async_shared()
    pipes.publish(staging.pipe, 0)


@triton.jit
def _first_square(batch, head, start, size, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Of the rows from `start` on. A head's rows are padded to a multiple of 128."""
    return ((batch * HEADS + head) * (tl.cdiv(size, 128) * 2) + start // 64) * (WIDTH // 64)


@gluon.jit
def _send(staging, sums, square, is_first):
    ROWS: gl.constexpr = sums.block_shape[0]
    BLOCKS: gl.constexpr = staging.square.shape[0] // ROWS
    blocks = reinterpret(staging.square, gl.float32, [BLOCKS, ROWS, 256], sums.layout)
    for block in gl.static_range(BLOCKS):
        if is_first:
            tma_store(sums, [square * 16 + block * ROWS, 0], blocks.index(block))
        else:
            tma_add(sums, [square * 16 + block * ROWS, 0], blocks.index(block))
    tma.store_wait(0)
    pipes.release(staging.pipe, 0)


@gluon.jit
def _add_in_turn(staging, count, sums, square, state, turn, cfg: gl.constexpr):
    """The state counts the terms that the square has taken."""
    while read_and_acquire(state) != turn:
        pass
    pipes.acquire(staging.pipe, count)
    _send(staging, sums, square, turn == 0 if cfg.fresh else False)
    await_additions()
    count_and_release(state)


@gluon.jit
def _store_or_add(staging, count, sums, square, state):
    """Whoever counts the state up first stores. It has its terms by then, so the others' wait is short."""
    is_written, is_first = read_and_acquire(state) < 0, gl.to_tensor(False)
    pipes.acquire(staging.pipe, count)
    if not is_written:
        is_first = fetch_and_count(state) == 0
        if not is_first:
            while read_and_acquire(state) >= 0:
                pass
    _send(staging, sums, square, is_first)
    if is_first:
        await_additions()
        negate_and_release(state)


@gluon.jit
def add_up(mailbox, staging, sums, states, q_size, lists, band, GROUP: gl.constexpr, cfg: gl.constexpr):
    received, count = pipes.first_count(), pipes.first_count()
    while jobs.has_arrived(mailbox, received):
        job = jobs.read(mailbox, received)
        for head in range(job.head, job.head + jobs.head_count(job, cfg)):
            walk = jobs.walk_of(lists, job.batch, head, job.tile, band, cfg)
            for index in range(walk.edge_count + walk.full_count):
                start = tile_from_end(walk, index, cfg)[0]
                square = _first_square(job.batch, head, start, q_size, cfg.heads, 8192 // cfg.block_n) + GROUP
                if cfg.ordered:
                    turn = earlier_visitors(job.tile, start, band, cfg)
                    _add_in_turn(staging, count, sums, square, states + square, turn, cfg)
                elif cfg.fresh:
                    _store_or_add(staging, count, sums, square, states + square)
                else:
                    pipes.acquire(staging.pipe, count)
                    _send(staging, sums, square, False)
                count += 1
        received = jobs.close(mailbox, received)
    await_additions()


@triton.jit
def finish(
    sums, terms, scale_array, counters,
    size, padded_size, scale,
    q_grad,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE_IN_MEMORY: tl.constexpr, FRESH: tl.constexpr,
):  # fmt: skip
    """One program turns the squares of 64 queries into rows of dQ [B, size, HEADS, DIM]. This is plain Triton."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(size, 64)
    batch, head, start = program // HEADS // tiles, program % HEADS, program // HEADS % tiles * 64
    first = _first_square(batch, head, start, size, HEADS, WIDTH)
    place = tl.arange(0, 64 * WIDTH)
    squares = tl.load(sums + first * 4096 + place, place < 64 * DIM)
    squares *= load_wide(scale_array, None) if SCALE_IN_MEMORY else scale
    rows = squares.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH)
    row, column = start + tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)[None, :]
    sees_keys = tl.load(terms + (batch * HEADS + head) * 2 * padded_size + row) != -INF
    if FRESH:
        sees_keys &= tl.load(counters + 1 + first) != 0
    at = q_grad + ((batch * size + row) * HEADS + head) * DIM + column
    store_narrow(at, tl.where(sees_keys, rows, 0.0), (row < size) & (column < DIM))

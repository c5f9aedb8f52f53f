"""dQ is a sum over all jobs. Each warpgroup has a warp that adds its terms to fp32 sums in global memory, by TMA.

The sums are squares of 64 queries and 64 channels, in the order of a product's registers, which has no bank conflicts.
With `cfg.ordered`, a square takes its terms in the order of the keys, so that it repeats bit for bit.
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
    read_and_acquire,
    tma_add,
)
from xkern.kernels.numerics import INF, load_wide, store_narrow


class Staging(NamedTuple):
    pipe: Any
    square: Any


@gluon.jit
def make_staging(sums):
    return Staging(pipes.make_pipe(1, 1), gl.allocate_shared_memory(gl.float32, sums.block_type.shape, sums.layout))


@gluon.jit
def hand_over(staging, count, terms):
    slot = pipes.claim(staging.pipe, count)
    staging.square.store(terms.reshape([4, 2, 8, 8, 4, 2]).permute([3, 0, 2, 4, 1, 5]).reshape([16, 256]))
    fence_async_shared()
    pipes.publish(staging.pipe, slot)


@triton.jit
def _first_square(batch, head, start, size, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Of the rows from `start` on. A head's rows are padded to a multiple of 128."""
    return ((batch * HEADS + head) * (tl.cdiv(size, 128) * 2) + start // 64) * (WIDTH // 64)


@gluon.jit
def add_up(mailbox, staging, sums, turns, q_size, lists, band, GROUP: gl.constexpr, cfg: gl.constexpr):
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
                    while read_and_acquire(turns + square) != turn:
                        pass
                slot = pipes.acquire(staging.pipe, count)
                tma_add(sums, [square * 16, 0], staging.square)
                tma.store_wait(0)
                pipes.release(staging.pipe, slot)
                if cfg.ordered:
                    await_additions()
                    count_and_release(turns + square)
                count += 1
        received = jobs.close(mailbox, received)
    await_additions()


@triton.jit
def finish(
    sums, terms, scale_array,
    size, padded_size, scale,
    q_grad,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SCALE_IN_MEMORY: tl.constexpr,
):  # fmt: skip
    """One program turns the squares of 64 queries into rows of dQ [B, size, HEADS, DIM]. This is plain Triton."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(size, 64)
    batch, head, start = program // HEADS // tiles, program % HEADS, program // HEADS % tiles * 64
    squares = tl.load(sums + _first_square(batch, head, start, size, HEADS, WIDTH) * 4096 + tl.arange(0, 64 * WIDTH))
    squares *= load_wide(scale_array, None) if SCALE_IN_MEMORY else scale
    rows = squares.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(64, WIDTH)
    row, column = start + tl.arange(0, 64)[:, None], tl.arange(0, WIDTH)[None, :]
    sees_keys = tl.load(terms + (batch * HEADS + head) * 2 * padded_size + row) != -INF
    at = q_grad + ((batch * size + row) * HEADS + head) * DIM + column
    store_narrow(at, tl.where(sees_keys, rows, 0.0), (row < size) & (column < DIM))

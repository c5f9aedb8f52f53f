"""Rings of slots in shared memory, by which one partition of a program hands things to others.

Each side counts what it has passed, from `first_count()` on. The count gives the slot and the barrier's phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from xkern.kernels.hopper.instructions import sync_warps

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Pipe(NamedTuple):
    full: Any
    empty: Any


@gluon.constexpr_function
def spread(warps):
    """The layout of a vector over all threads."""
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(bars.index(index), count=ARRIVALS)
    return bars


@gluon.jit
def make_pipe(SLOTS: gl.constexpr, READERS: gl.constexpr):
    return Pipe(barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def first_count():
    return gl.to_tensor(0).to(gl.uint32)


@gluon.jit
def slot_of(count, SLOTS: gl.constexpr):
    return (count % SLOTS).to(gl.int32)


@gluon.jit
def only_slot(count):
    """A zero that the compiler cannot see. It would hoist the matrix descriptors out of the loop, and spill them."""
    return (count >> 31).to(gl.int32)


@gluon.jit
def _wait(bars, count, FLIP: gl.constexpr):
    slot = slot_of(count, bars.shape[0])
    mbarrier.wait(bars.index(slot), (count // bars.shape[0] & 1).to(gl.int32) ^ FLIP)
    return slot


@gluon.jit
def claim(pipe, count):
    """The writer waits for a slot to be empty."""
    return _wait(pipe.empty, count, 1)


@gluon.jit
def publish(pipe, slot):
    sync_warps()
    mbarrier.arrive(pipe.full.index(slot))


@gluon.jit
def acquire(pipe, count):
    """A reader waits for a slot to be full."""
    return _wait(pipe.full, count, 0)


@gluon.jit
def release(pipe, slot):
    sync_warps()
    mbarrier.arrive(pipe.empty.index(slot))


@gluon.jit
def vectors(dtype: gl.constexpr, COUNT: gl.constexpr, SIZE: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, SIZE], UNSWIZZLED)


@gluon.jit
def put(cell, number):
    """A cell is a vector of one int32."""
    cell.store(gl.full([1], number.to(gl.int32), gl.int32, spread(gl.num_warps())))


@gluon.jit
def get(cell):
    return gl.max(cell.load(spread(gl.num_warps())), 0)

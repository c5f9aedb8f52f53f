"""Which heads and keys a program takes, and their way into shared memory."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from xkern.kernels.hopper.instructions import (
    async_load,
)

OPERAND = gl.constexpr(gl.NVMMASharedLayout(128, 16))


class Place(NamedTuple):
    query: Any  # among all, and among the parts of split lists
    batch: Any
    token: Any
    kv_head: Any
    member: Any  # the first of its heads in their group


class Keys(NamedTuple):
    head: Any  # points at the first key
    stride: Any
    size: Any
    indices: Any  # points at the query's list
    first: Any
    end: Any


@gluon.constexpr_function
def by_rows(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def place_of(size, batches, cfg: gl.constexpr):
    BLOCKS: gl.constexpr = (cfg.group + 63) // 64
    program = gl.program_id(0).to(gl.int64)
    query = program // (BLOCKS * cfg.kv_heads)
    member = (program % BLOCKS * 64).to(gl.int32)
    return Place(query, query // size % batches, query % size, program // BLOCKS % cfg.kv_heads, member)


@gluon.jit
def listed(keys, start, LAYOUT: gl.constexpr):
    """64 entries of the list, with -1 for those that name no key."""
    slot = start + gl.arange(0, 64, LAYOUT)
    index = gl.load(keys.indices + slot, slot < keys.end, -1)
    return gl.where((index >= 0) & (index < keys.size), index, -1).to(gl.int32)


@gluon.jit
def members(place, LAYOUT: gl.constexpr, cfg: gl.constexpr):
    member = place.member + gl.arange(0, 64, LAYOUT)
    return gl.where(member < cfg.group, member, -1)


@gluon.jit
def gather(buffer, array, index, stride, FIRST: gl.constexpr):
    """Starts to copy these rows from channel FIRST on, and zeros for a negative index. `stride` counts in eights."""
    channel = FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, index.type.layout.parent))
    async_load(buffer, (array + index.to(gl.int64) * stride * 8)[:, None] + channel[None, :], (index >= 0)[:, None])


@gluon.jit
def make_buffer(CHANNELS: gl.constexpr):
    return gl.allocate_shared_memory(gl.bfloat16, [1, 64, CHANNELS], OPERAND)


@gluon.jit
def without_empty_end(keys):
    """The list up to its last key. A query near the start of its document lists few."""
    end = gl.to_tensor(keys.first)
    for first in range(keys.first, keys.end, 2048):
        slot = first + gl.arange(0, 2048, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        index = gl.load(keys.indices + slot, slot < keys.end, -1)
        end = gl.maximum(end, gl.max(gl.where((index >= 0) & (index < keys.size), slot + 1, 0), 0))
    return Keys(keys.head, keys.stride, keys.size, keys.indices, keys.first, end)

"""Hands out outer tiles as programs become free, so that none waits for a multiprocessor that NCCL holds."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from xkern.kernels.attention.traversal import plan_walk
from xkern.kernels.hopper.instructions import fetch_and_count, opaque
from xkern.kernels.hopper.pipes import acquire, claim, get, make_pipe, publish, put, release, slot_of, vectors


class Queue(NamedTuple):
    counter: Any  # points at a zero
    size: Any
    shared: Any  # 0 if each program has one job, and there is no counter


class Lists(NamedTuple):
    first: Any
    batch_stride: Any
    head_stride: Any
    width: Any


class Job(NamedTuple):
    batch: Any
    head: Any  # the first query head
    tile: Any
    size: Any  # its steps in the forward pass, and its query heads in the backward pass; negative when no job is left


class Mailbox(NamedTuple):
    """How the producer tells the other partitions of each job."""

    pipe: Any
    cells: Any


@gluon.jit
def next_ticket(queue, otherwise):
    """A job's number. Jobs start in that order, so one that waits for an earlier one cannot wait for ever."""
    ticket = otherwise
    if queue.shared != 0:
        ticket = fetch_and_count(queue.counter)
    return ticket


@gluon.jit
def walk_of(lists, batch, head, tile, band, cfg: gl.constexpr):
    row = batch.to(gl.int64) * lists.batch_stride + head * lists.head_stride
    return plan_walk(lists.first, row, lists.width, tile, band, cfg)


@gluon.jit
def head_count(job, cfg: gl.constexpr):
    return 1 if cfg.heads == cfg.kv_heads else job.size


@gluon.jit
def make_mailbox(READERS: gl.constexpr):
    return Mailbox(make_pipe(2, READERS), vectors(gl.int32, 8, 1))


@gluon.jit
def post(mailbox, count, job):
    slot = claim(mailbox.pipe, count)
    for field in gl.static_range(4):
        put(mailbox.cells.index(4 * slot + field), job[field])
    publish(mailbox.pipe, slot)


@gluon.jit
def post_end(mailbox, count):
    end = gl.to_tensor(-1)
    post(mailbox, count, Job(end, end, end, end))


@gluon.jit
def read(mailbox, count):
    """A job that has arrived. Reading it again is cheaper than keeping it in registers."""
    at, cells = opaque(4 * slot_of(count, 2)), mailbox.cells
    return Job(get(cells.index(at)), get(cells.index(at + 1)), get(cells.index(at + 2)), get(cells.index(at + 3)))


@gluon.jit
def has_arrived(mailbox, count):
    """Waits for a job, or for word that none is left."""
    acquire(mailbox.pipe, count)
    return read(mailbox, count).size >= 0


@gluon.jit
def close(mailbox, count):
    release(mailbox.pipe, slot_of(count, 2))
    return count + 1

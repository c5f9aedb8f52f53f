"""A shard as runs of adjacent tokens, and the documents that cross between them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xkern.framework import Array, Framework
from xkern.linear.conv import bounds_of, take_rows
from xkern.linear.spec import Options
from xkern.parallel import layouts
from xkern.parallel.communicator import Communicator


class Op(NamedTuple):
    """What a front-end needs of a recurrence or of the convolution. Each function takes `Pieces` and the operands."""

    name: str
    operands: Any  # their class
    forward: Callable[..., tuple[Array, Array, tuple[Array | None, ...]]]  # the output, the state, and three to save
    backward: Callable[..., dict[str, Array]]  # also takes those saved, and the gradients of the output and the state
    saved: Callable[..., list[tuple[tuple[int, ...], str] | None]]  # their shapes and dtypes


class Documents(NamedTuple):
    """For each of this rank's pieces."""

    numbers: Array  # of each token's document in the whole sequence, from 0; -1 for padding
    marks: Array  # 1 where a later document starts, -1 for padding, else 0
    ends: Array | None  # [B, all pieces, 2, 2]: the position and the number of each one's first and last real token


class Pieces:
    """A zigzag shard is two pieces, which pass as two sequences of the batch."""

    def __init__(self, fw: Framework, comm: Communicator, options: Options, batch: int, size: int) -> None:
        self.fw, self.comm, self.options, self.batch = fw, comm, options, batch
        self.layout = options.layout if comm.size > 1 else "contiguous"
        self.own = layouts.chunks_per_rank(self.layout)
        self.count, self.length = self.own * comm.size, size // self.own

    def split(self, x: Array | None) -> Array:
        return x if x is None or self.own == 1 else x.reshape((self.batch * self.own, self.length, *x.shape[2:]))

    def join(self, x: Array) -> Array:
        return x if self.own == 1 else x.reshape((self.batch, self.own * self.length, *x.shape[2:]))

    def gather(self, x: Array, extra: Array | None = None) -> tuple[Array, Array | None]:
        """From [B * own, ...], all pieces' in the sequence's order, [count, B, ...]. Also the ranks' sum of `extra`."""
        fw, xp, shape = self.fw, self.fw.xp, (self.batch, self.own, *x.shape[1:])
        message = fw.concat([y.reshape((1, -1)) for y in (x, extra) if y is not None], 1)
        every, size = self.comm.all_gather(message), message.shape[1] - (0 if extra is None else math.prod(extra.shape))
        by_rank = every[:, :size].reshape((self.comm.size, *shape))
        ordered = (
            by_rank[:, :, 0] if self.own == 1 else xp.concat([by_rank[:, :, 0], xp.flip(by_rank[:, :, 1], axis=0)])
        )
        return ordered, None if extra is None else xp.sum(every[:, size:], axis=0).reshape(extra.shape)

    def places(self, rank: int | Array) -> list[int | Array]:
        """Those of a rank's pieces in the sequence."""
        return [rank, self.count - 1 - rank][: self.own]

    def mine(self, x: Array) -> Array:
        """Undoes `gather`."""
        own = self.fw.xp.stack([self.fw.narrow(x, 0, n, 1)[0] for n in self.places(self.comm.rank)], axis=1)
        return own.reshape((self.batch * self.own, *x.shape[2:]))

    def positions(self, like: Array) -> Array:
        """Of this rank's tokens, [1, S]."""
        size, rows = self.own * self.length, self.fw.arange(self.own * self.length, like)[None]
        return layouts.positions(self.fw, rows, size, self.layout, self.comm.size, self.comm.rank)

    def has_documents(self, ids: Array | None) -> bool:
        return ids is not None or self.options.seq_len is not None

    def documents(self, ids: Array | None, like: Array) -> Documents:
        """Over ranks this takes one small collective, of each piece's two ends."""
        fw, xp = self.fw, self.fw.xp
        ids = fw.full((self.batch, self.own * self.length), 0, "int32", like) if ids is None else ids
        is_wide, is_unsigned = fw.dtype(ids) == "int64", fw.dtype(ids).startswith("u")
        ids = ids if is_wide else fw.cast(ids, "int32")  # a large unsigned one wraps, and stays distinct
        real = ids == ids if is_unsigned else ids >= 0
        if self.options.seq_len is not None:
            real = real & (self.positions(like) < self.options.seq_len)
        ids, real = self.split(ids), self.split(real)
        starts = _changes(fw, ids, ids, real)
        numbers = xp.where(real, fw.cast(xp.cumulative_sum(fw.cast(starts, "int32"), axis=1), "int32"), -1)
        if self.comm.size == 1:
            return Documents(numbers, xp.where(real, fw.cast(starts, "int32"), -1), None)

        bounds = bounds_of(fw, numbers)
        ends = (fw.cast(x, fw.dtype(ids)) for x in (take_rows(fw, ids, bounds), bounds, take_rows(fw, numbers, bounds)))
        every = xp.moveaxis(self.gather(xp.concat(list(ends), axis=1))[0], 0, 1)
        has_real, inner = every[..., 3] >= 0, xp.where(every[..., 3] >= 0, every[..., 5], 0)
        breaks = _changes(fw, every[..., 0], every[..., 1], has_real)
        last_numbers = xp.cumulative_sum(inner + fw.cast(breaks, fw.dtype(inner)), axis=1)
        first_numbers = fw.cast(last_numbers - inner, "int32")
        is_first = fw.arange(self.length, like)[None] == bounds[:, :1]
        marks = xp.where(real, fw.cast(starts | (is_first & self.mine(breaks.mT)[:, None]), "int32"), -1)
        positions = every[..., 2:4] + (fw.arange(self.count, like) * self.length)[None, :, None]
        by_end = xp.stack([first_numbers, fw.cast(last_numbers, "int32")], axis=2)
        table = xp.stack([xp.where(has_real[..., None], fw.cast(positions, "int32"), -1), by_end], axis=3)
        return Documents(xp.where(real, numbers + self.mine(first_numbers.mT)[:, None], -1), marks, table)


def _changes(fw: Framework, first_ids: Array, last_ids: Array, real: Array) -> Array:
    """Where a real entry's first id differs from the last id of the real entry before it."""
    latest = fw.running_max(fw.xp.where(real, fw.arange(real.shape[1], real)[None], -1), 1)
    before = fw.pad(latest, 1, 1, 0, -1)[:, :-1]
    return real & (before >= 0) & (take_rows(fw, last_ids, before) != first_ids)

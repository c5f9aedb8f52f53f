"""What both passes need to walk the schedule. Plain attention is a ring of one rank."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv
from xkern.ops.attention.block import BlockArrays
from xkern.ops.attention.dispatch import Vendors, select
from xkern.ops.attention.options import Inputs, Options
from xkern.ring import layouts, schedule
from xkern.ring.pile import Pile
from xkern.ring.ranks import Ranks


class Keys(NamedTuple):
    k: Array
    v: Array
    ids: Array | None = None


class RingPass:
    def __init__(
        self, fw: Framework, ranks: Ranks, vendors: Vendors, inputs: Inputs, options: Options, backward: bool
    ) -> None:
        self.fw, self.ranks, self.options = fw, ranks, options
        self.inputs = _with_common_ids(fw, inputs)
        self.dtype = fw.dtype(inputs.q)
        self.schedule = schedule.build(_geometry(inputs, options, ranks.size))
        backend, self.attention = select(fw, vendors, inputs, options, self.schedule, backward)
        self.helper_backend = backend if backend in ("triton", "portable") else "auto"
        self.idle = 0 in inputs.q.shape or not self.schedule.bands
        self.queries = [self.cut(inputs.q, chunk) for chunk in self.schedule.q_chunks]
        self._q_ids = [self.cut(self.inputs.q_ids, chunk) for chunk in self.schedule.q_chunks]
        self._block_mask = None if inputs.block_mask is None else self._padded_mask(inputs.block_mask)

    def rotate(self, piles: Sequence[Pile]) -> Iterator[tuple[schedule.Step, list[Keys]]]:
        """Yields each step with its keys, while those of the next step are in flight."""
        steps, chunks = self.schedule.steps, self.schedule.k_chunks
        travelling = (self.inputs.k, self.inputs.v, self.inputs.k_ids)
        keys = [Keys(*(self.cut(x, chunk) for x in travelling)) for chunk in chunks]
        moving = [index for index, chunk in enumerate(chunks) if chunk.travels]
        width = 2 if self.inputs.k_ids is None else 3
        for step, following in zip(steps, (*steps[1:], None), strict=True):
            if following is None:
                yield step, keys
                return
            arrival = self.ranks.shift([x for i in moving for x in keys[i][:width]], following.shift - step.shift)
            yield step, keys
            received = arrival([(pile.total, pile.waiting) for pile in piles])
            for index in moving:
                keys[index] = Keys(*received[index * width : (index + 1) * width])

    def arrays(self, step: schedule.Step, pairing: schedule.Pairing, keys: Sequence[Keys]) -> BlockArrays:
        mask, size = self._block_mask, self.options.block_size
        if mask is not None:
            chunks = self.schedule.q_chunks[pairing.q_chunk], self.schedule.k_chunks[pairing.k_chunk]
            for axis, chunk, shift in ((2, chunks[0], 0), (3, chunks[1], step.shift)):
                first = self.ranks.mine([chunk.origins[rank - shift] // size for rank in range(self.ranks.size)])
                mask = self.fw.narrow(mask, axis, first, cdiv(chunk.size, size))
        k, v, k_ids = keys[pairing.k_chunk]
        return self.queries[pairing.q_chunk], k, v, self._q_ids[pairing.q_chunk], k_ids, mask

    def cut(self, x: Array | None, chunk: schedule.Chunk, axis: int = 1) -> Array:
        return None if x is None else self.fw.narrow(x, axis, chunk.start, chunk.size)

    def join(self, pieces: Sequence[Array], axis: int) -> Array:
        return self.fw.dense(pieces[0] if len(pieces) == 1 else self.fw.xp.concat(list(pieces), axis=axis))

    def _padded_mask(self, mask: Array) -> Array:
        size, text = self.options.block_size, self.options.joint_len
        for axis, x in ((2, self.inputs.q), (3, self.inputs.k)):
            image_blocks = cdiv((x.shape[1] - text) * self.ranks.size, size)
            mask = layouts.pad_image_blocks(self.fw, mask, axis, image_blocks, cdiv(text, size))
        return mask


def _geometry(inputs: Inputs, options: Options, world_size: int) -> schedule.Geometry:
    q_size, k_size = (int(x.shape[1] - options.joint_len) for x in inputs[:2])
    return schedule.Geometry(
        world_size,
        options.layout,
        q_size,
        k_size,
        None if options.seq_len is None else int(options.seq_len),
        int(options.joint_len),
        int(options.left),
        0 if options.causal else int(options.right),
        inputs.block_mask is not None,
    )


def _with_common_ids(fw: Framework, inputs: Inputs) -> Inputs:
    if inputs.q_ids is None:
        return inputs
    dtype = "int64" if {"int64", "uint32"} & {fw.dtype(inputs.q_ids), fw.dtype(inputs.k_ids)} else "int32"
    return inputs._replace(q_ids=fw.cast(inputs.q_ids, dtype), k_ids=fw.cast(inputs.k_ids, dtype))

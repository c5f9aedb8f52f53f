"""Walks the schedule, forward and backward. Plain attention is a ring of one rank."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv
from xkern.ops import lse_merge
from xkern.ops.attention.block import Band, Block, Upstream
from xkern.ops.attention.dispatch import Vendors, select
from xkern.ops.attention.options import Inputs, Options
from xkern.ops.attention.triton import TritonAttention
from xkern.ops.sum_parts import sum_parts
from xkern.ring import layouts, schedule
from xkern.ring.ranks import Arrival, Ranks

# dQ terms wait in pairs only, because the backward pass sets a rank's peak memory.
_WAITING_GRADIENTS = 2


class _Keys(NamedTuple):
    k: Array
    v: Array
    ids: Array | None = None


class _Pile:
    """Holds a few results and folds them at once, which saves passes over the fp32 running total."""

    def __init__(self, fold: Callable[[Any, list[Any], str], Any], capacity: int) -> None:
        self.fold, self.capacity = fold, capacity
        self.total: Any = None
        self.waiting: list[Any] = []

    def make_room(self) -> None:
        if len(self.waiting) == self.capacity:
            self.total, self.waiting = self.fold(self.total, self.waiting, "float32"), []

    def finish(self, dtype: str) -> Any:
        result, self.total, self.waiting = self.fold(self.total, self.waiting, dtype), None, []
        return result


class RingPass:
    def __init__(self, fw: Framework, ranks: Ranks, vendors: Vendors, inputs: Inputs, options: Options) -> None:
        self.fw, self.ranks, self.options = fw, ranks, options
        self.inputs = _with_common_ids(fw, inputs)
        self.dtype = fw.dtype(inputs.q)
        self.schedule = schedule.build(_geometry(inputs, options, ranks.size))
        self.backend, self.attention = select(fw, vendors, inputs, options, self.schedule)
        self.helper_backend = self.backend if self.backend in ("triton", "portable") else "auto"
        self.idle = 0 in inputs.q.shape or not self.schedule.bands
        self.queries = [(self._cut(inputs.q, c), self._cut(self.inputs.q_ids, c)) for c in self.schedule.q_chunks]
        self.block_mask = None if inputs.block_mask is None else self._padded_mask(inputs.block_mask)

    def forward(self) -> tuple[Array, Array]:
        fw, q = self.fw, self.inputs.q
        if self.idle:
            return lse_merge.empty_part(fw, q.shape, self.dtype, q)
        piles = [_Pile(functools.partial(self._merge, x), lse_merge.MAX_LOOSE_PARTS) for x, _ in self.queries]
        last = {pairing.q_chunk: pairing for step in self.schedule.steps for pairing in step.pairings}
        for step, keys in self._rotate(piles):
            for pairing in step.pairings:
                block = functools.partial(self._block, step, pairing, keys[pairing.k_chunk])
                self._forward_block(pairing, block, piles[pairing.q_chunk], pairing is last[pairing.q_chunk])
        outs, lses = zip(*(pile.finish(self.dtype) for pile in piles), strict=True)
        return self._join(outs, 1), self._join(lses, 2)

    def backward(self, upstream: Upstream) -> tuple[Array, Array, Array]:
        """dK and dV follow their keys around the ring in fp32, one step behind, and then go home."""
        fw, steps, k_chunks = self.fw, self.schedule.steps, self.schedule.k_chunks
        if self.idle:
            q_grad, k_grad, v_grad = (fw.full(x.shape, 0, self.dtype, x) for x in self.inputs[:3])
            return q_grad, k_grad, v_grad
        prepared = [
            self.attention.prepare(Upstream(*map(self._cut, upstream, [chunk] * 4, (1, 2, 1, 2))))
            for chunk in self.schedule.q_chunks
        ]
        piles = [_Pile(functools.partial(self._sum, q), _WAITING_GRADIENTS) for q, _ in self.queries]
        moving = [index for index, chunk in enumerate(k_chunks) if chunk.travels and len(steps) > 1]
        slots = [(index, side) for index in moving for side in (0, 1)]
        finished: dict[tuple[int, int], Array] = {}
        arrival: Arrival | None = None
        for number, (step, keys) in enumerate(self._rotate(piles)):
            terms: dict[tuple[int, int], list[Array]] = {(i, side): [] for i in range(len(keys)) for side in (0, 1)}
            for pairing in step.pairings:
                q_index, k_index, _ = pairing
                self._backward_block(step, pairing, keys[k_index], prepared[q_index], piles[q_index], terms)
            if number == 0:
                staying = [slot for slot in terms if slot not in slots]
                finished = {slot: self._sum(keys[slot[0]].k, None, terms[slot], self.dtype) for slot in staying}
            if slots:
                carried = arrival(list(terms.values())) if arrival else [None] * len(slots)
                hops = steps[(number + 1) % len(steps)].shift - step.shift
                sums = [self._sum(keys[slot[0]].k, carried.pop(0), terms.pop(slot), "float32") for slot in slots]
                arrival = self.ranks.shift(sums, hops)
        q_grad = self._join([pile.finish(self.dtype) for pile in piles], 1)
        if arrival:
            finished.update(zip(slots, (fw.cast(x, self.dtype) for x in arrival(q_grad)), strict=True))
        k_grad, v_grad = (self._join([finished[i, side] for i in range(len(k_chunks))], 1) for side in (0, 1))
        return q_grad, k_grad, v_grad

    def _rotate(self, piles: Sequence[_Pile]) -> Iterator[tuple[schedule.Step, list[_Keys]]]:
        """Yields each step with its keys, while those of the next step are in flight."""
        steps, chunks = self.schedule.steps, self.schedule.k_chunks
        travelling = (self.inputs.k, self.inputs.v, self.inputs.k_ids)
        keys = [_Keys(*(self._cut(x, chunk) for x in travelling)) for chunk in chunks]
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
                keys[index] = _Keys(*received[index * width : (index + 1) * width])

    def _forward_block(
        self, pairing: schedule.Pairing, block: Callable[[Band], Block], pile: _Pile, last: bool
    ) -> None:
        attention, q = self.attention, self.queries[pairing.q_chunk][0]
        if isinstance(attention, TritonAttention):
            dtype = self.dtype if last else "float32"
            total = self.ranks.run_mine(
                pairing.bands,
                lambda band: attention.extend(pile.total, block(band), dtype),
                lambda: self._merge(q, pile.total, [], dtype),
            )
            pile.total = total or pile.total
            return

        def idle() -> lse_merge.Part:
            return lse_merge.empty_part(self.fw, q.shape, self.attention.result_dtype, q)

        pile.make_room()
        part = self.ranks.run_mine(pairing.bands, lambda band: attention.forward(block(band)), idle)
        if part is not None:
            pile.waiting.append(part)

    def _backward_block(
        self,
        step: schedule.Step,
        pairing: schedule.Pairing,
        keys: _Keys,
        prepared: Any,
        pile: _Pile,
        terms: dict[tuple[int, int], list[Array]],
    ) -> None:
        def idle() -> tuple[Array, ...]:
            operands = (self.queries[pairing.q_chunk][0], keys.k, keys.v)
            return tuple(self.fw.full(x.shape, 0, self.attention.result_dtype, x) for x in operands)

        pile.make_room()
        block = functools.partial(self._block, step, pairing, keys)
        grads = self.ranks.run_mine(pairing.bands, lambda band: self.attention.backward(block(band), prepared), idle)
        if grads is not None:
            pile.waiting.append(grads[0])
            terms[pairing.k_chunk, 0].append(grads[1])
            terms[pairing.k_chunk, 1].append(grads[2])

    def _block(self, step: schedule.Step, pairing: schedule.Pairing, keys: _Keys, band: Band) -> Block:
        q, q_ids = self.queries[pairing.q_chunk]
        mask, size = self.block_mask, self.options.block_size
        if mask is not None:
            chunks = self.schedule.q_chunks[pairing.q_chunk], self.schedule.k_chunks[pairing.k_chunk]
            for axis, chunk, shift in ((2, chunks[0], 0), (3, chunks[1], step.shift)):
                first = self.ranks.mine([chunk.origins[rank - shift] // size for rank in range(self.ranks.size)])
                mask = self.fw.narrow(mask, axis, first, cdiv(chunk.size, size))
        return Block(q, keys.k, keys.v, q_ids, keys.ids, mask, band)

    def _padded_mask(self, mask: Array) -> Array:
        size, text = self.options.block_size, self.options.joint_len
        for axis, x in ((2, self.inputs.q), (3, self.inputs.k)):
            image_blocks = cdiv((x.shape[1] - text) * self.ranks.size, size)
            mask = layouts.pad_image_blocks(self.fw, mask, axis, image_blocks, cdiv(text, size))
        return mask

    def _merge(self, q: Array, total: lse_merge.Part | None, parts: list[lse_merge.Part], dtype: str) -> Any:
        every = parts if total is None else [total, *parts]
        if not every:
            return lse_merge.empty_part(self.fw, q.shape, dtype, q)
        if len(every) == 1:
            return self.fw.cast(every[0][0], dtype), every[0][1]
        return lse_merge.merge(self.fw, total, parts, lse_merge.Options(backend=self.helper_backend), dtype)

    def _sum(self, like: Array, total: Array | None, terms: list[Array], dtype: str) -> Array:
        every = terms if total is None else [total, *terms]
        if not every:
            return self.fw.full(like.shape, 0, dtype, like)
        return sum_parts(self.fw, every, dtype, self.helper_backend)

    def _cut(self, x: Array | None, chunk: schedule.Chunk, axis: int = 1) -> Array:
        return None if x is None else self.fw.narrow(x, axis, chunk.start, chunk.size)

    def _join(self, pieces: Sequence[Array], axis: int) -> Array:
        return self.fw.dense(pieces[0] if len(pieces) == 1 else self.fw.xp.concat(list(pieces), axis=axis))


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
    dtype = "int64" if "int64" in (fw.dtype(inputs.q_ids), fw.dtype(inputs.k_ids)) else "int32"
    return inputs._replace(q_ids=fw.cast(inputs.q_ids, dtype), k_ids=fw.cast(inputs.k_ids, dtype))

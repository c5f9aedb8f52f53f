"""The ring's backward pass. dK and dV follow their keys around the ring in fp32, one step behind, and then go home."""

import functools
from collections.abc import Sequence
from typing import Any

from xkern.framework import Array, Framework
from xkern.ops.attention.block import Block, Upstream
from xkern.ops.attention.dispatch import Vendors
from xkern.ops.attention.options import Inputs, Options
from xkern.ops.sum_parts import sum_parts
from xkern.ring.driver import Keys, RingPass
from xkern.ring.pile import Pile
from xkern.ring.ranks import Arrival, Job, Ranks
from xkern.ring.schedule import Step, Turn

# dQ terms wait in pairs only, because the backward pass sets a rank's peak memory.
_WAITING_GRADIENTS = 2

Slot = tuple[int, int]  # a key chunk, and 0 for dK or 1 for dV


def backward(
    fw: Framework, ranks: Ranks, vendors: Vendors, inputs: Inputs, options: Options, upstream: Upstream
) -> tuple[Array, ...]:
    """dQ, dK and dV."""
    ring = RingPass(fw, ranks, vendors, inputs, options, backward=True)
    if ring.idle:
        return _zeros(fw, inputs[:3], ring.dtype)
    steps, k_chunks = ring.schedule.steps, ring.schedule.k_chunks
    prepared = [
        ring.attention.prepare(Upstream(*map(ring.cut, upstream, [chunk] * 4, (1, 2, 1, 2))))
        for chunk in ring.schedule.q_chunks
    ]
    piles = [Pile(functools.partial(_sum, ring, q), _WAITING_GRADIENTS) for q in ring.queries]
    moving = [index for index, chunk in enumerate(k_chunks) if chunk.travels and len(steps) > 1]
    slots = [(index, side) for index in moving for side in (0, 1)]
    finished: dict[Slot, Array] = {}
    arrival: Arrival | None = None
    for number, (step, keys) in enumerate(ring.rotate(piles)):
        terms: dict[Slot, list[Array]] = {(index, side): [] for index in range(len(keys)) for side in (0, 1)}
        for turn in step.turns:
            _add_terms(ring, step, turn, keys, prepared, piles, terms)
        if number == 0:
            staying = [slot for slot in terms if slot not in slots]
            finished = {slot: _sum(ring, keys[slot[0]].k, None, terms[slot], ring.dtype) for slot in staying}
        if slots:
            carried = arrival(list(terms.values())) if arrival else [None] * len(slots)
            hops = steps[(number + 1) % len(steps)].shift - step.shift
            sums = [_sum(ring, keys[slot[0]].k, carried.pop(0), terms.pop(slot), "float32") for slot in slots]
            arrival = ranks.shift(sums, hops)
    q_grad = ring.join([pile.finish(ring.dtype) for pile in piles], 1)
    if arrival:
        finished.update(zip(slots, (fw.cast(x, ring.dtype) for x in arrival(q_grad)), strict=True))
    return q_grad, *(ring.join([finished[index, side] for index in range(len(k_chunks))], 1) for side in (0, 1))


def _add_terms(
    ring: RingPass,
    step: Step,
    turn: Turn,
    keys: list[Keys],
    prepared: list[Any],
    piles: list[Pile],
    terms: dict[Slot, list[Array]],
) -> None:
    jobs = []
    for pairing in turn:
        piles[pairing.q_chunk].make_room()
        arrays = ring.arrays(step, pairing, keys)
        zeros = functools.partial(_zeros, ring.fw, arrays[:3], ring.attention.result_dtype)
        jobs.append(Job(pairing.bands, (arrays, prepared[pairing.q_chunk]), zeros))
    results = ring.ranks.run_mine(jobs, lambda band, arrays, rest: ring.attention.backward(Block(band, *arrays), rest))
    for pairing, grads in zip(turn, results, strict=True):
        if grads is not None:
            piles[pairing.q_chunk].waiting.append(grads[0])
            terms[pairing.k_chunk, 0].append(grads[1])
            terms[pairing.k_chunk, 1].append(grads[2])


def _zeros(fw: Framework, likes: Sequence[Array], dtype: str) -> tuple[Array, ...]:
    return tuple(fw.full(x.shape, 0, dtype, x) for x in likes)


def _sum(ring: RingPass, like: Array, total: Array | None, terms: list[Array], dtype: str) -> Array:
    every = terms if total is None else [total, *terms]
    if not every:
        return ring.fw.full(like.shape, 0, dtype, like)
    return sum_parts(ring.fw, every, dtype, ring.helper_backend)

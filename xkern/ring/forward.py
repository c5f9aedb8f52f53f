"""The ring's forward pass."""

import functools
from collections.abc import Sequence

from xkern.framework import Array, Framework
from xkern.ops import lse_merge
from xkern.ops.attention.block import Block
from xkern.ops.attention.dispatch import Vendors
from xkern.ops.attention.options import Inputs, Options
from xkern.ops.attention.triton import TritonAttention
from xkern.ring.driver import Keys, RingPass
from xkern.ring.pile import Pile
from xkern.ring.ranks import Job, Ranks
from xkern.ring.schedule import Step, Turn


def forward(fw: Framework, ranks: Ranks, vendors: Vendors, inputs: Inputs, options: Options) -> tuple[Array, Array]:
    ring = RingPass(fw, ranks, vendors, inputs, options, backward=False)
    if ring.idle:
        return lse_merge.empty_part(fw, inputs.q.shape, ring.dtype, inputs.q)
    piles = [Pile(functools.partial(_merge, ring, q), lse_merge.MAX_LOOSE_PARTS) for q in ring.queries]
    last = {pairing.q_chunk: turn for step in ring.schedule.steps for turn in step.turns for pairing in turn}
    for step, keys in ring.rotate(piles):
        for turn in step.turns:
            if isinstance(ring.attention, TritonAttention):
                final = all(last[pairing.q_chunk] is turn for pairing in turn)
                _extend_totals(ring, ring.attention, step, turn, keys, piles, ring.dtype if final else "float32")
            else:
                _add_parts(ring, step, turn, keys, piles)
    outs, lses = zip(*(pile.finish(ring.dtype) for pile in piles), strict=True)
    return ring.join(outs, 1), ring.join(lses, 2)


def _extend_totals(
    ring: RingPass, attention: TritonAttention, step: Step, turn: Turn, keys: list[Keys], piles: list[Pile], dtype: str
) -> None:
    """The kernel merges its block with the running total, which saves a pass."""
    jobs = []
    for pairing in turn:
        pile = piles[pairing.q_chunk]
        unchanged = functools.partial(pile.fold, pile.total, [], dtype)
        jobs.append(Job(pairing.bands, (ring.arrays(step, pairing, keys), pile.total), unchanged))
    totals = ring.ranks.run_mine(jobs, lambda band, arrays, total: attention.extend(total, Block(band, *arrays), dtype))
    for pairing, total in zip(turn, totals, strict=True):
        if total is not None:
            piles[pairing.q_chunk].total = total


def _add_parts(ring: RingPass, step: Step, turn: Turn, keys: list[Keys], piles: list[Pile]) -> None:
    jobs = []
    for pairing in turn:
        pile = piles[pairing.q_chunk]
        pile.make_room()
        empty = functools.partial(pile.fold, None, [], ring.attention.result_dtype)
        jobs.append(Job(pairing.bands, (ring.arrays(step, pairing, keys),), empty))
    parts = ring.ranks.run_mine(jobs, lambda band, arrays: ring.attention.forward(Block(band, *arrays)))
    for pairing, part in zip(turn, parts, strict=True):
        if part is not None:
            piles[pairing.q_chunk].waiting.append(part)


def _merge(
    ring: RingPass, q: Array, total: lse_merge.Part | None, parts: Sequence[lse_merge.Part], dtype: str
) -> lse_merge.Part:
    every = parts if total is None else [total, *parts]
    if not every:
        return lse_merge.empty_part(ring.fw, q.shape, dtype, q)
    if len(every) == 1:
        return ring.fw.cast(every[0][0], dtype), every[0][1]
    return lse_merge.merge(ring.fw, total, parts, lse_merge.Options(backend=ring.helper_backend), dtype)

"""How Ulysses deals heads out to ranks, and in which stages a rank takes its own.

Heads are a grid of key heads by the members of their groups. `repeats` adjacent ranks share a key head and take its
members in turn, and such sets of ranks take the key heads in turn. Padding evens up ranks that are left short.
"""

import functools
from typing import NamedTuple

from xkern.attention.spec import Spec
from xkern.launch.plan import cdiv

PIPELINED_BYTES = 2**25  # of a rank's q, k and v. Fewer take less time on NVLink than the launches of more stages.
STAGE_ROWS = 2**16  # of all heads of a stage: four tiles of queries for each of an H100's multiprocessors


class HeadSplit(NamedTuple):
    ranks: int
    repeats: int
    keys: int  # that each rank has, padding included
    members: int


class Stage(NamedTuple):
    """A rectangle of a rank's own heads."""

    keys: range
    members: range


@functools.lru_cache(maxsize=256)
def split_heads(heads: int, kv_heads: int, ranks: int) -> HeadSplit:
    """With the fewest query heads on a rank, and then the fewest repeats."""
    splits = [
        HeadSplit(ranks, repeats, cdiv(kv_heads * repeats, ranks), cdiv(heads // kv_heads, repeats))
        for repeats in range(1, ranks + 1)
        if ranks % repeats == 0
    ]
    return min(splits, key=lambda split: split.keys * split.members)


def has_short_walks(spec: Spec, segmented: bool) -> bool:
    return segmented or min(spec.left, spec.reach) >= 0


def stages(split: HeadSplit, shard_bytes: int, rows: int, short_walks: bool) -> list[Stage]:
    """Only the first stage's arrival and the last one's return have nothing to hide behind, so those two are small.

    `rows` counts a head's queries after the swap, in the whole batch. Stages that share a key head each visit all its
    keys and write its gradients, which only long walks repay.
    """
    count, heads_each = (split.keys, split.members) if split.keys > 1 else (split.members, 1)
    edge = max(count // 4, cdiv(STAGE_ROWS, rows * heads_each))
    if shard_bytes < PIPELINED_BYTES or count < 2 * edge or (split.keys == 1 and short_walks):
        parts = [range(count)]
    elif count < 3 * edge:
        parts = [range(count // 2), range(count // 2, count)]
    else:
        parts = [range(edge), range(edge, count - edge), range(count - edge, count)]
    return [Stage(part, range(split.members)) if split.keys > 1 else Stage(range(1), part) for part in parts]

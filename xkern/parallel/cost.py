"""A model of each strategy's time and memory on one rank, by which "auto" chooses.

    time = max(compute, host, hidden) + exposed

`compute` is the slowest rank's products, copies and sums, and `host` its launches. `hidden` and `exposed` are the bytes
on the link while attention runs, and while nothing does. Segment ids are data, so the model assumes that documents
leave 20% of the pairs, and that the slowest of N ranks has N^0.4 times the mean work, unless it is striped.
"""

import functools
from typing import NamedTuple

from xkern.attention.spec import Operands, Spec
from xkern.framework import Framework
from xkern.launch.plan import ITEM_SIZE, RECENT, cdiv
from xkern.parallel import all_gather, heads, layouts, wire

# An H100's, rounded.
_PRODUCT_RATE, _MEMORY_RATE = 700e12, 3e12  # operations and bytes a second
_KERNEL, _COLLECTIVE, _SHIFT = 25e-6, 25e-6, 100e-6  # seconds of host time
_HOST_RANKS = 8
_FULL_SUMS = 2**24  # bytes of dK and dV in fp32, from which their tiles fill the GPU
_MARGIN = 1.05  # on the memory of the strategies that are held to the ring's
_SPARE = 2**32  # bytes beyond the ring's that speed is ever worth
_LISTED = 4 / (128 * 64)  # bytes of tile lists for each query and key
# Segment ids are data, so these are assumed, from exact counts for documents of lognormal lengths.
_DOCUMENT_DENSITY, _DOCUMENT_IMBALANCE = 0.2, 0.4


class Links(NamedTuple):
    """Bytes a second in one direction."""

    within_host: float = 450e9
    between_hosts: float = 50e9


class Work(NamedTuple):
    """What all ranks know alike of one pass."""

    spec: Spec
    ranks: int
    batch: int
    queries: int  # rows of one rank, with the text
    keys: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    item_size: int
    segmented: bool
    backward: bool
    links: Links = Links()


class Choice(NamedTuple):
    strategy: str
    ulysses_size: int


class Cost(NamedTuple):
    compute: float  # seconds, as are the next three
    host: float
    hidden: float  # on the link, while attention runs
    exposed: float  # on the link, while nothing else does
    memory: float  # bytes

    @property
    def seconds(self) -> float:
        return max(self.compute, self.host, self.hidden) + self.exposed


def work_of(fw: Framework, operands: Operands, spec: Spec, ranks: int, backward: bool) -> Work:
    (batch, queries, q_heads, dim), (_, keys, kv_heads, v_dim) = operands.q.shape, operands.v.shape
    item_size, segmented = ITEM_SIZE[fw.dtype(operands.q)], operands.q_ids is not None
    return Work(spec, ranks, batch, queries, keys, q_heads, kv_heads, dim, v_dim, item_size, segmented, backward)


@functools.lru_cache(maxsize=RECENT)
def choose(work: Work) -> Choice:
    """The fastest of the choices that the options leave."""
    costs = {choice: cost(work, choice) for choice in choices(work)}
    if work.spec.strategy == "auto":
        least = costs[Choice("ring", 1)].memory
        costs = {choice: x for choice, x in costs.items() if x.memory <= least + min(least, _SPARE)}
    return min(costs, key=lambda choice: costs[choice].seconds)


def choices(work: Work) -> list[Choice]:
    spec, ranks = work.spec, work.ranks
    sizes = [size for size in range(2, ranks) if ranks % size == 0 and spec.ulysses_size in (None, size)]
    hybrids = [Choice("hybrid", size) for size in sizes if spec.layout != "striped"]
    plain = [Choice("ring", 1), Choice("ulysses", ranks), Choice("all_gather", 1)]
    if spec.strategy == "hybrid":
        return hybrids or [x for x in plain[:2] if spec.ulysses_size in (None, x.ulysses_size)]
    return plain + hybrids if spec.strategy == "auto" else [x for x in plain if x.strategy == spec.strategy]


class _Bytes(NamedTuple):
    """Of one rank's arrays."""

    q: float
    out: float
    kv: float
    sent_kv: float  # as they travel
    widening: float  # by what factor fp32 is larger

    def scaled(self, queries: float, keys: float) -> "_Bytes":
        return _Bytes(self.q * queries, self.out * queries, self.kv * keys, self.sent_kv * keys, self.widening)


def cost(work: Work, choice: Choice) -> Cost:
    q_rows, k_rows = work.batch * work.queries * work.heads, work.batch * work.keys * work.kv_heads
    dims, size, name = (work.dim, work.v_dim), work.item_size, work.spec.wire
    kv = k_rows * sum(dims) * size
    sent_kv = kv if name is None else k_rows * sum(wire.head_bytes(name, dim) for dim in dims)
    own = _Bytes(q_rows * work.dim * size, q_rows * work.v_dim * size, kv, sent_kv, 4 / size)
    if choice.strategy == "all_gather":
        return _all_gather(work, own)
    return _ring(work, own, work.ranks, 1) if choice.ulysses_size == 1 else _ulysses(work, own, choice.ulysses_size)


def _ring(work: Work, own: _Bytes, ranks: int, padding: float) -> Cost:
    """`padding` is the factor by which the split of the heads has grown the work."""
    spec, hops, sums = work.spec, ranks - 1, own.kv * own.widening
    chunks = _chunks(spec) if ranks > 1 else 1
    if min(spec.left, spec.reach) >= 0 and spec.layout != "striped":
        sides = [cdiv(side, max(work.keys * work.ranks // ranks // chunks, 1)) for side in (spec.left, spec.reach)]
        hops = min(hops, 2 * max(sides) if spec.layout == "zigzag" else sum(sides))
    travelling = own.sent_kv * (1 - spec.joint_len / work.keys)
    held = min(hops, 2) * travelling + (spec.wire is not None) * own.kv
    if work.backward:
        sent, passes = hops * travelling + (hops and hops + 1) * sums, hops * 3 * sums
        in_a_step = held + (hops and 3 * sums * travelling / own.sent_kv) + _head_sums(work, sums / chunks)
        memory = own.q * own.widening + max(own.q + own.kv, in_a_step)
    else:
        sent, passes = hops * travelling, hops * 2 * own.out * own.widening
        # The fp32 result grows in place. The last step receives nothing, and writes the output beside it.
        running = own.out * own.widening * (1 if hops > chunks else min(hops, 1) / chunks)
        memory = held + running + max(own.out / (chunks if hops else 1) - (hops > 1) * travelling, 0)
    memory += work.segmented * work.batch * work.queries * work.keys * (work.ranks / ranks / chunks) ** 2 * _LISTED
    host = (hops + 1) * 2 * _KERNEL + hops * _SHIFT * (1 + work.backward)
    compute = _products(work, ranks) * padding + passes / _MEMORY_RATE
    return Cost(compute, host, sent / _link(work, work.ranks), 0, memory)


def _ulysses(work: Work, own: _Bytes, ranks: int) -> Cost:
    split = heads.split_heads(work.heads, work.kv_heads, ranks)
    padding = ranks * split.keys * split.members / work.heads
    mine = own.scaled(padding, ranks * split.keys / work.kv_heads)
    short_walks = heads.has_short_walks(work.spec, work.segmented)
    stages = heads.stages(split, int(own.q + own.kv), work.batch * ranks * work.queries, short_walks)
    shares = [(len(x.keys) * len(x.members) / (split.keys * split.members), len(x.keys) / split.keys) for x in stages]
    (inward, outward), ring = _swapped(work, mine, split), _ring(work, mine, work.ranks // ranks, padding)
    seconds_a_byte = (ranks - 1) / ranks / _link(work, ranks)
    exposed = sum(_swapped(work, mine.scaled(*shares[0]), split)) * seconds_a_byte
    largest = mine.scaled(*max(shares))
    inside = _ring(work, largest, work.ranks // ranks, padding).memory
    if work.backward and (split.repeats > 1 or len(stages) > split.keys):
        inside += len(stages) * largest.kv * largest.widening
    # A stage is in memory twice while it is unpacked, and its results three times while they leave.
    stage_in, stage_out = _swapped(work, largest, split)
    memory = inward + max(stage_in, inside + outward - stage_out, outward + 2 * stage_out)
    return Cost(
        compute=ring.compute + 2 * (inward + outward) / _MEMORY_RATE,
        host=len(stages) * (ring.host + (2 + 2 * work.backward) * (_COLLECTIVE + 2 * _KERNEL)),
        hidden=ring.hidden + (inward + outward) * seconds_a_byte - exposed,
        exposed=exposed,
        memory=memory * _MARGIN,
    )


def _swapped(work: Work, mine: _Bytes, split: heads.HeadSplit) -> tuple[float, float]:
    """The bytes that go to the head side, and those that come back."""
    if not work.backward:
        return mine.q + mine.sent_kv, mine.out
    return mine.q + 2 * mine.out + mine.sent_kv, mine.q + mine.kv * (mine.widening if split.repeats > 1 else 1)


def _all_gather(work: Work, own: _Bytes) -> Cost:
    spec, whole = work.spec, own.scaled(1, work.ranks)
    count = all_gather.heads_at_once(work.kv_heads, int(whole.kv) // work.kv_heads, work.ranks)
    stages, one = cdiv(work.kv_heads, count), whole.scaled(count / work.kv_heads, count / work.kv_heads)
    moved = whole.sent_kv + work.backward * whole.kv * whole.widening
    on_link = moved * (work.ranks - 1) / work.ranks / _link(work, work.ranks)
    blocks = work.ranks if spec.layout == "striped" else _chunks(spec) + (spec.joint_len > 0)
    memory = 2 * one.sent_kv + (spec.wire is not None) * one.kv
    if work.backward:
        sums, q_sums = one.kv * one.widening, one.q * one.widening
        memory += own.q + own.kv + max(own.q + own.kv, q_sums + 2 * sums + max(sums, _head_sums(work, sums)))
    elif blocks > _chunks(spec):
        memory += own.out + max(own.out, 2 * one.out * one.widening)
    else:
        memory += own.out * (1 + (stages * blocks > 1))
    return Cost(
        compute=_products(work, work.ranks) + 2 * moved / _MEMORY_RATE,
        host=stages * ((1 + work.backward) * (_COLLECTIVE + 2 * _KERNEL) + 2 * blocks * _KERNEL),
        hidden=on_link * (1 - 1 / stages),
        exposed=on_link / stages,
        memory=memory * _MARGIN,
    )


def _chunks(spec: Spec) -> int:
    """Without a mask that reads positions, a shard is one block in any layout."""
    return layouts.chunks_per_rank(spec.layout) if max(spec.left, spec.reach) >= 0 else 1


def _head_sums(work: Work, sums: float) -> float:
    """Where few keys would leave the GPU idle, the backward kernel keeps dK and dV apart for each query head."""
    group, wanted = work.heads // work.kv_heads, (1 + (work.spec.reach >= 0)) * _FULL_SUMS
    parts = next((n for n in range(1, group) if group % n == 0 and n * sums >= wanted), group)
    return parts * sums if parts > 1 else 0


def _products(work: Work, ranks: int) -> float:
    """Seconds on the slowest rank, where `ranks` divide the queries among them."""
    spec, keys = work.spec, work.keys * work.ranks
    density = min(sum(0.5 if side < 0 else (side + 0.5) / keys for side in (spec.left, spec.reach)), 1)
    imbalance = 1.0
    if spec.layout == "contiguous" and spec.reach == 0 and spec.left < 0:
        imbalance = 2 - 1 / ranks
    if work.segmented:
        density = min(density, _DOCUMENT_DENSITY / (1 + (spec.reach == 0)))
        imbalance = 1 if spec.layout == "striped" else ranks**_DOCUMENT_IMBALANCE
    operations = 2 * work.batch * work.heads * work.queries * keys * density * (work.dim + work.v_dim)
    return operations * (2.5 if work.backward else 1) * imbalance / _PRODUCT_RATE


def _link(work: Work, ranks: int) -> float:
    """The slowest among that many adjacent ranks."""
    in_one_host = ranks <= (work.spec.ulysses_size or _HOST_RANKS)
    return work.links.within_host if in_one_host else work.links.between_hosts

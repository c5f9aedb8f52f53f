"""The ring's schedule as a table: which rows meet which, at which step, on which rank, under which band."""

import functools
import itertools
from typing import NamedTuple

from xkern.attention.block import Band, band_of
from xkern.launch.plan import RECENT, cdiv
from xkern.parallel import layouts


class Geometry(NamedTuple):
    world_size: int
    layout: str
    q_size: int  # sharded rows on one rank, without the text
    k_size: int
    seq_len: int | None = None
    joint_len: int = 0
    left: int = -1
    right: int = -1  # 0 under a causal mask
    block_masked: bool = False
    gathered: bool = False  # whether each rank has all keys: in natural order, or if striped one shard after another
    rolled: bool = False  # whether steps that are alike become one


class Chunk(NamedTuple):
    """Local rows whose global positions are evenly spaced. The tuples have one entry for each rank."""

    start: int
    size: int
    origins: tuple[int, ...]
    real_rows: tuple[int, ...]  # the rest is padding
    travels: bool = True


class Pairing(NamedTuple):
    q_chunk: int
    k_chunk: int
    bands: tuple[Band | None, ...]  # for each of the step's shifts, for each rank; None where it skips this block


# Blocks of one shape that share no rows, of which each rank computes one at most. One launch can serve them all.
Alternatives = tuple[Pairing, ...]


class Step(NamedTuple):
    """One step, or a loop over several that differ only in their bands."""

    shifts: tuple[int, ...]  # rank r works on the keys of rank r - shift
    blocks: tuple[Alternatives, ...]
    hops_before: int = 0  # from the step before
    hops_after: int = 0  # to the next step, or from the last one home


class Schedule(NamedTuple):
    q_chunks: tuple[Chunk, ...]
    k_chunks: tuple[Chunk, ...]
    steps: tuple[Step, ...]  # shifts at which no rank has work are left out, and the keys jump them
    bands: frozenset[Band]
    partial: bool  # whether any result is a sum over several blocks


@functools.lru_cache(maxsize=RECENT)
def build(geometry: Geometry) -> Schedule:
    size = geometry.world_size
    q_chunks = _chunks(geometry, geometry.q_size, queries=True)
    k_chunks = _gathered_chunks(geometry) if geometry.gathered else _chunks(geometry, geometry.k_size, queries=False)
    steps = []
    for shift in range(1 if geometry.gathered else size):
        pairings = []
        for (q_index, q), (k_index, k) in itertools.product(enumerate(q_chunks), enumerate(k_chunks)):
            bands = tuple(_band(geometry, q, rank, k, (rank - shift) % size) for rank in range(size))
            if any(bands) and (k.travels or shift == 0):
                pairings.append(Pairing(q_index, k_index, bands))
        if pairings or shift == 0:
            steps.append(Step((shift,), _grouped(pairings, q_chunks, k_chunks)))
    hops = [after.shifts[0] - step.shifts[0] for step, after in zip(steps, [*steps[1:], steps[0]], strict=True)]
    steps = [step._replace(hops_before=hops[n - 1], hops_after=hops[n]) for n, step in enumerate(steps)]
    every = [pairing for step in steps for blocks in step.blocks for pairing in blocks]
    distinct = frozenset(band for pairing in every for band in pairing.bands if band)
    return Schedule(q_chunks, k_chunks, _rolled(steps) if geometry.rolled else tuple(steps), distinct, len(every) > 1)


def _rolled(steps: list[Step]) -> tuple[Step, ...]:
    """The first step starts the results and the last rounds them, so both stay apart."""
    started: set[int] = set()

    def kind(step: Step) -> object:
        pairs = tuple(tuple(pairing[:2] for pairing in blocks) for blocks in step.blocks)
        chunks = {q_chunk for blocks in pairs for q_chunk, _ in blocks}
        is_apart = step is steps[0] or step is steps[-1] or not chunks <= started
        started.update(chunks)
        return step.shifts if is_apart else (pairs, step.hops_before, step.hops_after)

    def joined(pairings: tuple[Pairing, ...]) -> Pairing:
        return pairings[0]._replace(bands=tuple(band for pairing in pairings for band in pairing.bands))

    loops = []
    for _, alike in itertools.groupby(steps, kind):
        run = list(alike)
        blocks = [tuple(map(joined, zip(*x, strict=True))) for x in zip(*(step.blocks for step in run), strict=True)]
        loops.append(run[0]._replace(shifts=tuple(step.shifts[0] for step in run), blocks=tuple(blocks)))
    return tuple(loops)


def _grouped(
    pairings: list[Pairing], q_chunks: tuple[Chunk, ...], k_chunks: tuple[Chunk, ...]
) -> tuple[Alternatives, ...]:
    def alternate(a: Pairing, b: Pairing) -> bool:
        shapes = {(q_chunks[x.q_chunk].size, k_chunks[x.k_chunk].size) for x in (a, b)}
        apart = a.q_chunk != b.q_chunk and a.k_chunk != b.k_chunk
        return apart and len(shapes) == 1 and not any(map(all, zip(a.bands, b.bands, strict=True)))

    groups: list[list[Pairing]] = []
    for pairing in pairings:
        group = next((group for group in groups if all(alternate(pairing, other) for other in group)), None)
        if group is None:
            groups.append([pairing])
        else:
            group.append(pairing)
    return tuple(map(tuple, groups))


def _chunks(geometry: Geometry, shard: int, queries: bool) -> tuple[Chunk, ...]:
    size, text = geometry.world_size, geometry.joint_len
    layout = geometry.layout if size > 1 else "contiguous"
    length = shard * size if geometry.seq_len is None else geometry.seq_len
    rows, pitch = shard // layouts.chunks_per_rank(layout), layouts.pitch(layout, size)
    by_chunk = zip(*(layouts.origins(layout, size, rank, shard) for rank in range(size)), strict=True)
    chunks = [
        Chunk(index * rows, rows, origins, tuple(min(max(cdiv(length - at, pitch), 0), rows) for at in origins))
        for index, origins in enumerate(by_chunk)
    ]
    if geometry.left < 0 and geometry.right < 0 and not geometry.block_masked:
        # No mask reads positions and padding comes last on every rank, so one chunk serves.
        real_rows = tuple(map(sum, zip(*(chunk.real_rows for chunk in chunks), strict=True)))
        chunks = [Chunk(0, shard, chunks[0].origins, real_rows)]
        if length == shard * size and (queries or size == 1):
            chunks, text = [Chunk(0, shard + text, chunks[0].origins, (shard + text,) * size)], 0
    chunks.append(Chunk(shard, text, (shard * size,) * size, (text,) * size, travels=False))
    return tuple(chunk for chunk in chunks if chunk.size)


def _gathered_chunks(geometry: Geometry) -> tuple[Chunk, ...]:
    size, text, rows = geometry.world_size, geometry.joint_len, geometry.k_size * geometry.world_size
    length, pitch = rows if geometry.seq_len is None else geometry.seq_len, layouts.pitch(geometry.layout, size)
    each = rows // pitch
    chunks = [Chunk(at * each, each, (at,) * size, (max(cdiv(length - at, pitch), 0),) * size) for at in range(pitch)]
    chunks.append(Chunk(rows, text, (rows,) * size, (text,) * size))
    return tuple(chunk for chunk in chunks if chunk.size)


def _band(geometry: Geometry, q: Chunk, rank: int, k: Chunk, source: int) -> Band | None:
    rows, columns = q.real_rows[rank], k.real_rows[source]
    pitch = layouts.pitch(geometry.layout, geometry.world_size)
    diagonal = (geometry.k_size - geometry.q_size) * geometry.world_size + q.origins[rank] - k.origins[source]
    return band_of(rows, columns, diagonal, geometry.left, geometry.right, pitch)

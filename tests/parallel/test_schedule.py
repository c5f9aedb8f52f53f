import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.oracles import shard_positions, visibility
from xkern.parallel.schedule import Geometry, build


@settings(max_examples=400)
@given(data=st.data(), size=st.integers(1, 8), layout=st.sampled_from(["contiguous", "zigzag", "striped"]))
def test_each_visible_pair_is_covered_exactly_once(data, size, layout):
    q_size = 2 * data.draw(st.integers(1, 5))
    k_size = data.draw(st.just(q_size) | st.sampled_from([2, 6, 14]))
    seq_len = data.draw(st.none() | st.integers(0, q_size * size)) if q_size == k_size else None
    window = data.draw(st.tuples(*[st.just(-1) | st.integers(0, 25)] * 2))
    text = data.draw(st.integers(0, 3)) if window == (-1, -1) else 0
    flags = {name: data.draw(st.booleans()) for name in ("block_masked", "rolled")}
    schedule = build(Geometry(size, layout, q_size, k_size, seq_len, text, *window, **flags))
    turns = [(step, turn * size, shift) for step in schedule.steps for turn, shift in enumerate(step.shifts)]
    for (step, _, shift), (after, _, next_shift) in zip(turns, [*turns[1:], turns[0]], strict=True):
        assert step.hops_after == after.hops_before == next_shift - shift

    def rows(shard):
        return [np.r_[x, shard * size : shard * size + text] for x in shard_positions(layout, size, shard * size)]

    q_rows, k_rows = rows(q_size), rows(k_size)
    visible = visibility((1, q_size * size + text, 1, 1), k_size * size + text, window=window)[0, 0]
    if seq_len is not None:
        visible[seq_len : q_size * size] = visible[:, seq_len : q_size * size] = False
    for rank in range(size):
        covered = np.zeros((q_size + text, visible.shape[1]), int)
        for step, first, shift in turns:
            assert all(sum(x.bands[first + rank] is not None for x in blocks) <= 1 for blocks in step.blocks)
            for q_chunk, k_chunk, bands in itertools.chain(*step.blocks):
                if band := bands[first + rank]:
                    i, j = np.indices((band.rows, band.columns))
                    inside = (band.low <= j - i) & (j - i <= band.high)
                    assert inside.any(), "a block without work was scheduled"
                    keys = k_rows[rank - shift][schedule.k_chunks[k_chunk].start + j]
                    np.add.at(covered, (schedule.q_chunks[q_chunk].start + i, keys), inside)
        np.testing.assert_array_equal(covered, visible[q_rows[rank]])


def test_a_window_shortens_the_ring():
    def shifts(layout):
        return [step.shifts[0] for step in build(Geometry(16, layout, 100, 100, left=40, right=0)).steps]

    assert shifts("contiguous") == [0, 1]
    assert shifts("zigzag") == [0, 1, 15]


def test_a_rolled_ring_has_three_steps():
    for layout in ("contiguous", "zigzag", "striped"):
        steps = build(Geometry(16, layout, 100, 100, right=0, rolled=True)).steps
        assert [step.shifts for step in steps] == [(0,), tuple(range(1, 15)), (15,)]


def test_causal_zigzag_is_balanced():
    steps = build(Geometry(8, "zigzag", 100, 100, right=0)).steps
    groups = [blocks for step in steps for blocks in step.blocks]
    counts = np.sum([[band is not None for band in pairing.bands] for blocks in groups for pairing in blocks], 0)
    assert counts.tolist() == [17] * 8 and len(groups) == 17

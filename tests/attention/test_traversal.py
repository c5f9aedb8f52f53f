"""The parts of the traversal and the masks that only the Gluon kernels use, in the interpreter."""

import types

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st

from xkern.attention.block import band_of
from xkern.kernels.attention.masks import BlockMask, kept_blocks, masked_by_blocks
from xkern.kernels.attention.traversal import Band, earlier_visitors, plan_walk, tile_from_end

pytestmark = pytest.mark.cpu


@triton.jit
def walk_backwards(turns, edges, rows, columns, low, high, width, cfg: tl.constexpr):
    tile, band = tl.program_id(0), Band(rows, columns, low, high)
    walk = plan_walk(turns, 0, 0, tile, band, cfg)
    for index in range(walk.edge_count + walk.full_count):
        start, is_edge = tile_from_end(walk, index, cfg)
        tl.store(turns + tile * width + start // cfg.block_n, earlier_visitors(tile, start, band, cfg))
        tl.store(edges + tile * width + start // cfg.block_n, is_edge.to(tl.int32))


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(-45, 45), st.integers(-1, 20), st.integers(-1, 20))
def test_each_inner_tile_numbers_its_visitors_without_a_gap(rows, columns, diagonal, left, right):
    """At a gap, the deterministic backward pass would wait for ever."""
    band = band_of(rows, columns, diagonal, left, right) or band_of(rows, columns, 0, -1, -1)
    turns, edges = torch.full((2, 5, 10), -1, dtype=torch.int32)
    walk_backwards[(5,)](
        turns, edges, *band, 10, types.SimpleNamespace(block_m=8, block_n=4, listed=False, selected=False, pack=1)
    )
    row, column = np.indices((40, 40))
    visible = (band.low <= column - row) & (column - row <= band.high) & (row < rows) & (column < columns)
    assert (turns.numpy() >= 0)[visible.reshape(5, 8, 10, 4).any((1, 3))].all()
    assert (visible | (row >= rows)).reshape(5, 8, 10, 4).all((1, 3))[edges.numpy() == 0].all()
    for visitors in turns.T:
        assert visitors[visitors >= 0].tolist() == list(range((visitors >= 0).sum()))


@triton.jit
def apply_block_mask(blocks, seen, length, cfg: tl.constexpr):
    outer, inner = tl.program_id(0) * cfg.block_m, tl.program_id(1) * cfg.block_n
    bits = kept_blocks(BlockMask(blocks, 5, 1), outer, inner, outer >= 0, Band(length, length, 0, 0), cfg)
    row, column = outer + tl.arange(0, cfg.block_m), tl.arange(0, cfg.block_n)
    ones = tl.full([cfg.block_m, cfg.block_n], 1.0, tl.float32)
    tl.store(seen + row[:, None] * 24 + inner + column[None, :], masked_by_blocks(ones, 0.0, bits, row, column, cfg))


@pytest.mark.parametrize(("block_m", "block_n"), [(8, 8), (8, 4), (4, 8)])
def test_a_tile_over_several_blocks_takes_each_ones_mask(rng, block_m, block_n):
    blocks, seen = rng.random((5, 5)) < 0.5, torch.empty(24, 24)
    config = types.SimpleNamespace(block_m=block_m, block_n=block_n, block_size=4)
    apply_block_mask[24 // block_m, 24 // block_n](torch.tensor(blocks).view(torch.uint8), seen, 18, config)
    np.testing.assert_array_equal(seen, np.pad(blocks, (0, 1)).repeat(4, 0).repeat(4, 1))

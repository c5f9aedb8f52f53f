"""The packing kernel and the portable path make the same messages, and the same arrays of them."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fronts import to_torch
from tests.oracles import normal
from torch_api._runtime.framework import TORCH
from xkern.parallel.heads import split_heads
from xkern.parallel.repack import portable, triton
from xkern.parallel.repack.messages import Field, Rows, array_shape, side_by_side


def both(name, *arguments):
    ours, theirs = (getattr(module, name)(TORCH, *arguments)(arguments[0]) for module in (triton, portable))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    return ours


@given(seed=st.integers(0, 2**16))
def test_there_and_back(seed):
    rng = np.random.default_rng(seed)
    ranks, batch, half, kv_heads, group, text = map(int, rng.integers((2, 1, 1, 1, 1, 0), (5, 3, 4, 4, 4, 3)))
    layout, is_lse = ["contiguous", "zigzag", "striped"][rng.integers(3)], bool(rng.random() < 0.3)
    split = split_heads(kv_heads * group, kv_heads, ranks)
    rows = Rows(ranks, layout, 2 * half, text, int(rng.integers(1, 2 * half * ranks + 1)))
    fields = side_by_side(
        [
            Field(
                keys=kv_heads,
                members=members,
                first_key=0,
                local_keys=split.keys,
                first_member=0,
                local_members=split.members if members > 1 else 1,
                channels=1 if is_lse else int(rng.choice([3, 8])),
                is_gradient=bool(rng.integers(2)),
                heads_first=is_lse,
            )
            for members in (group, 1, 1)[: 1 if is_lse else rng.integers(1, 4)]
        ]
    )
    shapes = [array_shape(x, batch, 2 * half + text, x.keys * x.members) for x in fields]
    # Whole numbers, whose sums are exact in any order, in views with gaps.
    arrays = [to_torch(np.round(9 * normal(rng, (*shape[:2], 2, *shape[2:]))))[:, :, 0] for shape in shapes]
    on_head_side = both("join_rows", both("split_heads", arrays, fields, split), fields, rows)
    message = both("split_rows", on_head_side, fields, rows)
    for field in fields:
        if field.is_gradient or field.members > 1 or split.repeats == 1:
            both("join_heads", [message], (field,), split, "float32")

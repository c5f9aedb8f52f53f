import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xkern.torch as xk
from tests.fronts import JAX, TORCH, to_torch
from tests.linear.cases import check
from tests.linear.oracles import make_convolution, ragged_ids
from tests.oracles import assert_same_bits

# Padding in front, in the middle and throughout; a document shorter than the window; an id that comes again.
IDS = np.int32(
    [
        [-1] * 7 + [3] * 2 + [-1] + [3] * 8 + [-1] * 6,
        [-1] * 24,
        [1] * 11 + [2] + [1] * 11 + [0],
        [-1] * 11 + [5] + [-1] * 12,
    ]
)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_documents_and_padding_from_both_frameworks(backend, dtype):
    def results(front):
        rng = np.random.default_rng(0)
        return check(
            front, rng, make_convolution(rng, dtype, 24, 4), backend=backend, segment_ids=IDS, activation="silu"
        )

    for a, b in zip(results(TORCH), results(JAX), strict=True):
        if backend == "triton":
            assert_same_bits(a, b)


@settings(max_examples=15)
@given(st.data())
def test_any_sizes(backend, data):
    rng, size = np.random.default_rng(data.draw(st.integers(0, 9))), data.draw(st.sampled_from([1, 2, 17, 270]))
    arrays = make_convolution(
        rng, "float32", size, 1, data.draw(st.sampled_from([1, 33])), data.draw(st.integers(1, 5))
    )
    arrays[2] = arrays[2] if data.draw(st.booleans()) else None
    check(
        TORCH, rng, arrays, backend=backend, segment_ids=ragged_ids(rng, 1, size) if data.draw(st.booleans()) else None
    )


def test_cutting_a_document_into_calls_changes_nothing(backend, rng):
    x, weight, bias, _ = map(to_torch, make_convolution(rng, "bfloat16", 9))
    outs, state, options = [], None, {"activation": "silu", "return_state": True, "backend": backend}
    for part in x.split([1, 5, 0, 1, 2], 1):
        out, state = xk.causal_conv(part, weight, bias, initial_state=state, **options)
        outs.append(out)
    whole = xk.causal_conv(x.mT.contiguous().mT, weight.T.contiguous().T, bias, **options)
    torch.testing.assert_close((torch.cat(outs, 1), state), whole, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("ranks", "width", "options"),
    [
        (2, 4, {"layout": "zigzag", "segment_ids": IDS, "backend": "triton", "activation": "silu"}),
        (4, 9, {"layout": "zigzag", "segment_ids": IDS}),
        (3, 3, {"seq_len": 9}),
        (2, 1, {}),
    ],
    ids=range(4),
)
def test_over_ranks_also_where_the_halo_spans_several(ranked, rng, ranks, width, options):
    check(ranked, rng, make_convolution(rng, "float32", 24, 4, 5, width), ranks, **options)

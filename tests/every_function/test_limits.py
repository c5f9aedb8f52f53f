"""A huge number among the arguments gives a quick result, or a quick refusal that states the limit."""

import tracemalloc

import numpy as np
import pytest

from tests.oracles import normal


@pytest.mark.parametrize("name", ["kernel_size", "block_size", "stride"])
def test_nosas_sizes_beyond_the_keys(front, rng, name):
    q = normal(rng, (1, 4, 2, 16))
    huge, small = (front("nosa_select_blocks", q, q, q[..., 0], **{name: size}) for size in (2**28, 64))
    np.testing.assert_array_equal(huge, small)


def test_a_ring_of_a_million_ranks(front):
    x = np.arange(4, dtype=np.float32)[None]
    tracemalloc.start()  # a list of the ranks would show
    ordered = front("to_ring_order", x, 10**6, "zigzag", pad_value=-1)
    back, peak = front("from_ring_order", ordered, 10**6, "zigzag", seq_len=4), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ordered[0, :8].tolist() == [0, -1, 1, -1, 2, -1, 3, -1] and back.tolist() == x.tolist() and peak < 2**26
    with pytest.raises(ValueError, match=r"world_size is .* at most 2\^20"):
        front("to_ring_order", x, 2**40, "zigzag")


@pytest.mark.parametrize("function", ["mean_pool", "nosa_mean_pooling"])
def test_a_result_that_no_gpu_holds(front, rng, function):
    with pytest.raises(ValueError, match="max_seqlen is 1099511627776"):
        front(function, normal(rng, (64, 2)), np.array([0, 64], np.int32), 2**40, kernel_size=8, stride=4)

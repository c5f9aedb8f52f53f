import math

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xkern.torch
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.oracles import assert_rounded_once, assert_same_bits, normal, wide

INF = math.inf


def exact_merge(outs, lses, grads, lse_layout="hs", log_base=math.e):
    outs, lses = leaves = [torch.tensor(wide(x), requires_grad=True) for x in (outs, lses)]
    natural = lses * math.log(log_base)
    weights = natural.softmax(0)
    out = (outs * (weights.mT if lse_layout == "hs" else weights)[..., None]).sum(0)
    results = out, natural.logsumexp(0) / math.log(log_base)
    gradients = torch.autograd.grad(results, leaves, [torch.tensor(wide(x)) for x in grads])
    return [x.detach().numpy() for x in (*results, *gradients)]


def make_part(rng, shape, dtype, lse_layout="hs"):
    *leading, length, heads, _ = shape
    return normal(rng, shape, dtype), 3 * normal(
        rng, (*leading, *((heads, length) if lse_layout == "hs" else (length, heads)))
    )


@given(
    shape=st.tuples(
        st.lists(st.integers(1, 3), max_size=2),
        st.integers(0, 9),
        st.integers(1, 3),
        st.sampled_from([1, 20, 128, 600]),
    ),
    dtypes=st.tuples(st.sampled_from(FLOATS), st.sampled_from(FLOATS)),
    lse_layout=st.sampled_from(["hs", "sh"]),
    log_base=st.sampled_from([math.e, 2, 10.0]),
)
def test_pair(front, backend, shape, dtypes, lse_layout, log_base):
    rng, shape = np.random.default_rng(0), (*shape[0], *shape[1:])
    dtype = dtypes[0] if dtypes[0] == dtypes[1] else "float32"
    a, b, grads = (make_part(rng, shape, name, lse_layout) for name in (*dtypes, dtype))
    options = {"lse_layout": lse_layout, "log_base": log_base}
    (out, lse), gradients = front("lse_merge", *a, *b, grads=grads, backend=backend, **options)
    exact = exact_merge([wide(a[0]), wide(b[0])], [a[1], b[1]], grads, **options)
    assert_rounded_once(out, exact[0], dtype)
    assert_rounded_once(lse, exact[1], "float32")
    for part in (0, 1):
        assert_rounded_once(gradients[2 * part], exact[2][part], dtypes[part], 4)
        assert_rounded_once(gradients[2 * part + 1], exact[3][part], "float32", 8 * math.sqrt(shape[-1]))


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("lse_layout", ["hs", "sh"])
def test_many(front, backend, rng, count, lse_layout):
    stack, grads = (make_part(rng, shape, "bfloat16", lse_layout) for shape in ((count, 2, 9, 3, 40), (2, 9, 3, 40)))
    results, gradients = front("lse_merge_many", *stack, grads=grads, lse_layout=lse_layout, backend=backend)
    exact = exact_merge(*stack, grads, lse_layout)
    for actual, truth, dtype in zip((*results, *gradients), exact, ["bfloat16", "float32"] * 2, strict=True):
        assert_rounded_once(actual, truth, dtype)


def test_no_parts(front, backend, rng):
    out, lse = front("lse_merge_many", *make_part(rng, (0, 3, 2, 8), "float16"), backend=backend)
    assert out.shape == (3, 2, 8) and not out.any() and (lse == -INF).all()


@pytest.mark.parametrize(
    ("a", "b", "log_base", "expected", "gradients"),
    [
        ((0, -INF), (0, -INF), math.e, (0, -INF), [0, 0, 0, 0]),
        ((math.nan, INF), (INF, -INF), math.e, (0, -INF), [0, 0, 0, 0]),
        ((3, 1), (math.nan, INF), math.e, (3, 1), [1, 1, 0, 0]),
        ((1, 0), (2, 100), math.e, (2, 100), [0, 0, 1, 1]),
        (
            (0, 0),
            (1, math.log2(3)),
            2,
            (0.75, 2),
            [0.25, 0.25 - 3 * math.log(2) / 16, 0.75, 0.75 + 3 * math.log(2) / 16],
        ),
        ((1, math.nan), (2, 0), math.e, (math.nan, math.nan), [math.nan] * 4),
    ],
)
def test_known_pairs(front, backend, a, b, log_base, expected, gradients):
    arrays = [np.full((1,) * rank, x, np.float32) for x, rank in zip((*a, *b, 1, 1), [3, 2] * 3, strict=True)]
    results = front("lse_merge", *arrays[:4], grads=tuple(arrays[4:]), log_base=log_base, backend=backend)
    np.testing.assert_allclose([x.item() for x in jax.tree.leaves(results)], [*expected, *gradients], atol=2**-21)


def test_frameworks_agree_bit_for_bit(rng):
    a, b, grads = (make_part(rng, (2, 50, 3, 64), dtype) for dtype in ("float32", "bfloat16", "float32"))
    jax.tree.map(assert_same_bits, *(one("lse_merge", *a, *b, grads=grads, backend="triton") for one in (TORCH, JAX)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("leading", [(2,), (2, 3)])
def test_in_place_on_a_view(backend, rng, dtype, leading):
    before, block = (make_part(rng, (*leading, 9, 3, 40), dtype), make_part(rng, (*leading, 4, 3, 40), "float32"))
    out, lse = map(to_torch, before)
    view = out[..., 5:, :, :], lse[..., 5:]
    returned = xkern.torch.lse_merge_(*view, *map(to_torch, block), backend=backend)
    assert returned[0] is view[0] and returned[1] is view[1] and out._version > 0
    exact = exact_merge([wide(before[0][..., 5:, :, :]), block[0]], [before[1][..., 5:], block[1]], block)
    assert_rounded_once(to_numpy(view[0]), exact[0], dtype)
    assert_rounded_once(to_numpy(view[1]), exact[1], "float32")
    assert_same_bits(to_numpy(out)[..., :5, :, :], before[0][..., :5, :, :])
    assert_same_bits(to_numpy(lse)[..., :5], before[1][..., :5])


def test_in_place_with_an_overlapping_block(backend, rng):
    out, lse = map(to_torch, make_part(rng, (300, 2, 16), "float32"))
    views = out[1:], lse[:, 1:], out[:-1], lse[:, :-1]
    expected = xkern.torch.lse_merge(*views, backend=backend)
    torch.testing.assert_close(xkern.torch.lse_merge_(*views, backend=backend), expected, rtol=0, atol=0)


def test_in_place_has_gradients(backend, rng):
    a, b, grads = (make_part(rng, (5, 2, 8), "float32") for _ in range(3))
    leaves = [to_torch(x).requires_grad_() for x in (*a, *b)]
    results = xkern.torch.lse_merge_(leaves[0].clone(), leaves[1].clone(), *leaves[2:], backend=backend)
    gradients = torch.autograd.grad(results, leaves, list(map(to_torch, grads)))
    exact = exact_merge([a[0], b[0]], [a[1], b[1]], grads)
    assert_rounded_once(to_numpy(torch.stack(gradients[0::2])), exact[2], "float32")
    assert_rounded_once(to_numpy(torch.stack(gradients[1::2])), exact[3], "float32")

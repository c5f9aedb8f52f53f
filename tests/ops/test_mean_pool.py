import itertools

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xkern.torch
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.machine import GPU
from tests.oracles import assert_rounded_once, assert_same_bits, normal, wide


def bounds_of(lengths, first=0):
    return np.cumsum([first, *lengths]).astype(np.int32)


def window_means(rows, kernel_size, stride, keep_tail):
    means = rows[:0]
    if len(rows) >= kernel_size:
        means = torch.nn.functional.avg_pool1d(rows.flatten(1).T[None], kernel_size, stride)[0].T.reshape(
            -1, *rows.shape[1:]
        )
    covered = (len(means) - 1) * stride + kernel_size if len(means) else 0
    if keep_tail and covered < len(rows) and len(means) * stride < len(rows):
        means = torch.cat([means, rows[len(means) * stride :].mean(0, keepdim=True)])
    return means


def check_pool(front, rng, x, bounds, max_seqlen, nosa, backend, kernel_size=32, stride=16, **options):
    leaf = torch.tensor(wide(x), requires_grad=True)
    pooling = kernel_size, stride, options.get("keep_tail", False)
    windows = len(window_means(torch.zeros(max_seqlen, 1), *pooling))
    shape = (x.shape[1], len(x), windows) if nosa else (len(bounds) - 1, windows, *x.shape[1:])
    exact = torch.full(shape, options.get("fill", 0.0), dtype=torch.float64) + 0 * leaf.sum()
    for sequence, (start, end) in enumerate(itertools.pairwise(bounds)):
        means = window_means(leaf[start:end], *pooling)
        if nosa:
            exact[:, start:end, : len(means)] = means.T[:, None]
        else:
            exact[sequence, : len(means)] = means
    grad = normal(rng, shape, x.dtype)
    options.update(kernel_size=kernel_size, stride=stride, backend=backend, grads=grad)
    out, (x_grad,) = front("nosa_mean_pooling" if nosa else "mean_pool", x, bounds, max_seqlen, **options)
    assert_rounded_once(out, exact.detach().numpy(), x.dtype.name)
    assert_rounded_once(x_grad, torch.autograd.grad(exact, leaf, torch.tensor(wide(grad)))[0].numpy(), x.dtype.name)
    return out, x_grad


@pytest.mark.parametrize("nosa", [False, True])
def test_nosas_example(backend, nosa):
    results = []
    for one in (TORCH, JAX):
        rng = np.random.default_rng(0)
        results.append(
            check_pool(one, rng, normal(rng, (1499, 4), "bfloat16"), bounds_of([67, 1432]), 1432, nosa, backend)
        )
    if backend == "triton":
        jax.tree.map(assert_same_bits, *results)


@given(
    lengths=st.lists(st.integers(0, 70), max_size=4),
    margins=st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 9)),
    pooling=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    form=st.sampled_from(["nosa", "full", "tail"]),
    dtype=st.sampled_from(FLOATS),
    trailing=st.sampled_from([(3,), (2, 80)]),
)
def test_any_lengths_and_windows(front, backend, lengths, margins, pooling, form, dtype, trailing):
    rng, bounds = np.random.default_rng(0), bounds_of(lengths, margins[0])
    x = normal(rng, (bounds[-1] + margins[1], *trailing[: 1 if form == "nosa" else 2]), dtype)
    options = {} if form == "nosa" else {"keep_tail": form == "tail", "fill": -3.0}
    check_pool(
        front, rng, x, bounds, max(lengths, default=0) + margins[2], form == "nosa", backend, *pooling, **options
    )


def test_sums_do_not_overflow_fp16(front, backend):
    assert front("mean_pool", np.full(32, 4096, np.float16), bounds_of([32]), 32, backend=backend).item() == 4096


@pytest.mark.parametrize("lengths", [[32] * 65536, [40000]], ids=["many", "long"])
def test_no_size_limits(front, lengths):
    x = np.ones((sum(lengths), 1), np.float16)
    for function in ("mean_pool", "nosa_mean_pooling")[: 2 if GPU or len(lengths) > 1 else 1]:
        out = front(function, x, bounds_of(lengths), lengths[0])
        assert out.size >= 2499 and (out == 1).all()


def test_window_counts_with_strided_arguments(backend):
    bounds = to_torch(bounds_of([0, 31, 32, 47, 48]).astype(np.int64).repeat(2))[::2]
    x = to_torch(np.ones((158, 6), np.float32))[:, 1::2]
    out = to_numpy(xkern.torch.mean_pool(x, bounds, 48, backend=backend))
    assert out[..., 0].sum(1).tolist() == [0, 0, 1, 1, 2]


WRONG = [
    ([0, 50, 40, 64], 64, r"cu_seqlens\[2\] is 40; it must be at least 50"),
    ([0, 2**30], 64, r"cu_seqlens\[1\] is 1073741824; it must be from 0 to 64"),
    ([-(2**30), 64], 64, r"cu_seqlens\[0\] is -1073741824"),
    ([0, 64], 40, "max_seqlen is 40; it must be at least 64"),
]


@pytest.mark.parametrize(("bounds", "max_seqlen", "message"), WRONG)
def test_wrong_bounds_raise(front, monkeypatch, bounds, max_seqlen, message):
    if GPU:
        monkeypatch.setenv("XKERN_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        front("mean_pool", np.ones((64, 2), np.float32), np.array(bounds, np.int32), max_seqlen)


@pytest.mark.parametrize("function", ["mean_pool", "nosa_mean_pooling"])
@pytest.mark.parametrize(("bounds", "max_seqlen"), [case[:2] for case in WRONG])
def test_unchecked_wrong_bounds_stay_inside_the_arrays(backend, monkeypatch, function, bounds, max_seqlen):
    monkeypatch.setattr("xkern.ops.mean_pool.check_bounds", lambda *_: None)
    fenced = to_torch(np.pad(np.ones((64, 2), np.float32), [(64, 64), (0, 0)], constant_values=np.nan))
    x = fenced[64:128].requires_grad_()
    out = getattr(xkern.torch, function)(x, to_torch(np.array(bounds, np.int32)), max_seqlen, backend=backend)
    assert out.isfinite().all() and torch.autograd.grad(out.sum(), x)[0].isfinite().all()

from unittest import mock

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xkern.jax
import xkern.torch as xk
from tests.fronts import JAX, TORCH, to_numpy, to_torch
from tests.machine import GPU
from tests.oracles import assert_attention, assert_same_bits, normal, wide
from xkern.attention.topk import portable, triton
from xkern.launch import tiles


def problem(rng, dtype, size=3, keys=20, count=19, heads=(4, 2), dims=(24, 8), latent=False, batch=2):
    """The lists have empty, repeated, unordered and out-of-range entries, and the first has no key at all."""
    q, k = normal(rng, (batch, size, heads[0], dims[0]), dtype), normal(rng, (batch, keys, heads[1], dims[0]), dtype)
    indices = rng.integers(-2, keys + 2, (batch, size, count), np.int32)
    indices[0, 0] = -1
    return q, k, None if latent else normal(rng, (*k.shape[:3], dims[1]), dtype), indices


def check(front, rng, arrays, v_dim, spoil=False, grad_size=1.0, **options):
    """A key that is listed n times is one with a bias of log n."""
    q, k, v, indices = arrays
    times = (indices[..., None] == np.arange(k.shape[1])).sum(2)[:, None]
    grads = normal(rng, (*q.shape[:3], v_dim)), normal(rng, (len(q), q.shape[2], q.shape[1]))
    grads = (grads[0] * grad_size).astype(q.dtype), grads[1] * np.float32(grad_size)
    unlisted = (times.sum((1, 2)) == 0)[..., None, None] & spoil
    given = [x if x is None else np.where(unlisted, np.nan, x).astype(q.dtype) for x in (k, v)]
    options |= {"value_size": v_dim} if v is None else {}
    results, found = front("topk_attention", q, *given, indices, return_lse=True, grads=grads, **options)
    actual = [*results, *found[:2], *([None] if v is None else []), *found[2:]]
    mask, bias = np.repeat(times > 0, q.shape[2], 1), np.log(np.maximum(times, 1))
    assert_attention(actual, q, k, k[..., :v_dim] if v is None else v, mask, grads, bias=bias, **options)
    return actual


@pytest.mark.parametrize(("dtype", "latent"), [("bfloat16", True), ("float32", False), ("float16", False)])
def test_any_list_from_both_frameworks(backend, dtype, latent):
    def results(front):
        rng = np.random.default_rng(0)
        arrays, sinks = problem(rng, dtype, keys=60, latent=latent, size=2), normal(rng, 4)
        return check(front, rng, arrays, 8, spoil=True, backend=backend, **({} if latent else {"sinks": sinks}))

    for n, (a, b) in enumerate(zip(results(TORCH), results(JAX), strict=True)):
        if backend == "triton" and a is not None and not (GPU and n in (3, 4)):
            assert_same_bits(a, b)


@settings(max_examples=12)
@given(st.data())
def test_any_sizes(backend, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rng, dims = np.random.default_rng(pick(0, 1, 2)), pick((1, 1), (16, 16), (17, 5), (40, 33), (80, 3), (576, 512))
    sizes = {"size": pick(1, 2), "keys": pick(1, 7, 50), "count": pick(1, 16, 35), "batch": pick(1, 2)}
    arrays = problem(rng, "float32", heads=pick((1, 1), (6, 2), (18, 1)), dims=dims, latent=pick(True, False), **sizes)
    check(TORCH, rng, arrays, dims[1], backend=backend, scale=pick(None, 0.1, -0.05))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "dims", "latent"),
    [((64, 1), (576, 512), True), ((128, 1), (576, 512), True), ((24, 2), (256, 256), False)],
)
def test_the_shapes_of_real_models(front, rng, heads, dims, latent):
    check(front, rng, problem(rng, "bfloat16", 33, 3000, 2048, heads, dims, latent, 1), dims[1], backend="triton")


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("size", "count", "heads", "dim"),
    [(140, 700, (64, 1), 576), (2, 2048, (128, 1), 576), (37, 65, (40, 2), 512), (3, 1, (72, 1), 576)],
)
def test_gluon(front, rng, size, count, heads, dim):
    """Far keys raise a row's reference late."""
    arrays = problem(rng, "bfloat16", size, 900, count, heads, (dim, 512), True)
    arrays[1][:, ::50] *= 6
    check(front, rng, arrays, 512, spoil=True, sinks=normal(rng, heads[0]), backend="gluon")


@pytest.mark.hopper
def test_gluon_on_sparse_sorted_lists(front, rng):
    """Later programs wait for earlier ones, and prefetch their sums unless the query before has the same list.

    Half of the lists end early, at a step's end or just after it.
    """
    arrays = problem(rng, "bfloat16", 150, 10400, 320, (2, 2), (576, 512), True, 1)
    arrays[3].sort()
    arrays[3][:, 1::3] = arrays[3][:, ::3]
    for n, listed in enumerate(arrays[3][0, 75:]):
        listed[n % 5 * 64 + n % 3 :] = -1
    check(front, rng, arrays, 512, spoil=True, backend="gluon")


def test_gluon_says_why_it_cannot_serve(front, rng):
    with pytest.raises(ValueError, match=r"'gluon' cannot serve this call: it (needs a Hopper|takes heads of 512)"):
        front("topk_attention", *problem(rng, "bfloat16"), backend="gluon")


@pytest.mark.parametrize(("dtype", "latent"), [("bfloat16", True), ("float32", False)])
def test_a_decoding_step_splits_its_lists(front, rng, dtype, latent):
    arrays = problem(rng, dtype, size=2, keys=90, count=280 if GPU else 70, latent=latent)
    arrays[3][1, 0, 16:] = -1  # as from a short cache, which leaves whole parts empty
    with mock.patch.object(tiles, "topk_span", return_value=2) as chosen:
        check(front, rng, arrays, 8, spoil=True, backend="triton", **({} if latent else {"sinks": normal(rng, 4)}))
    assert chosen.call_args.args[0] > 4
    assert [tiles.topk_span(32, programs, 132) for programs in (2, 16, 64)] == [2, 4, 32]


def test_faint_fp16_gradients_survive(backend, rng):
    q, k, v, indices = map(to_torch, problem(rng, "float16", 2, 200, 200, (1, 1), (16, 16), batch=1))

    def q_grad(factor):
        x = (q / 64).requires_grad_()
        xk.topk_attention(x, k * 64, v, indices, backend=backend).backward(torch.full_like(q, factor))
        return x.grad.double() / factor

    assert (q_grad(2.0**-17) - q_grad(1.0)).norm() < 0.01 * q_grad(1.0).norm()


def test_the_portable_path_in_several_chunks(front, rng, monkeypatch):
    monkeypatch.setattr(portable, "_ELEMENTS", 2 * 19 * 48 * 3)
    check(front, rng, problem(rng, "float32", size=7), 8, backend="portable")


@pytest.mark.parametrize("sizes", [{"keys": 0}, {"count": 0}])
def test_without_keys(front, backend, rng, sizes):
    arrays = problem(rng, "float32", **sizes)
    grads = np.ones((2, 3, 4, 8), "float32"), np.ones((2, 4, 3), "float32")
    (out, lse), found = front("topk_attention", *arrays, return_lse=True, grads=grads, backend=backend)
    assert not out.any() and (lse == -np.inf).all()
    assert [(x.shape, x.any()) for x in found] == [(x.shape, False) for x in arrays[:3]]


def test_views_and_indices_past_32_bits(backend, rng):
    q, k, v, indices = problem(rng, "float32")
    far = np.where((indices < 0) | (indices >= 20), 2**32 + 3, indices.astype(np.int64))
    views = [to_torch(x.swapaxes(1, 2)).transpose(1, 2) for x in (q, k, v, far)]
    expected = TORCH("topk_attention", q, k, v, indices, backend=backend)
    np.testing.assert_allclose(to_numpy(xk.topk_attention(*views, backend=backend)), expected, atol=1e-6)
    np.testing.assert_allclose(xkern.jax.topk_attention(q, k, v, far, backend=backend), expected, atol=1e-6)


def test_deterministic_algorithms_rule_out_the_atomics(rng, request):
    q, *rest = map(to_torch, problem(rng, "float32", size=1))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    with pytest.raises(ValueError, match="sums the keys' gradients in any order"):
        xk.topk_attention(q.requires_grad_(), *rest, backend="triton").sum().backward()


def best_keys(q, k, weights, first, last, top_k):
    with np.errstate(invalid="ignore"):
        scores = (np.maximum(np.einsum("bqhd,bkd->bqhk", wide(q), wide(k)), 0) * wide(weights)[..., None]).sum(2)
    result = np.full((*first.shape, top_k), -1, np.int32)
    for at in np.ndindex(first.shape):
        row, seen = scores[at], range(max(first[at], 0), min(last[at], k.shape[1]))
        best = sorted(sorted(seen, key=lambda s, x=row: (0, 0) if np.isnan(x[s]) else (1, -x[s]))[:top_k])
        result[at][: len(best)] = best
    return result


def indexer(rng, dtype, size, keys, heads=3, dim=5, reach=2):
    """Small whole numbers, so that the scores are exact and often tie. Ranges may be empty, or pass either end."""
    shapes = (2, size, heads, dim), (2, keys, dim), (2, size, heads)
    floats = [rng.integers(-reach, reach + 1, shape).astype(dtype) for shape in shapes]
    first, last = rng.integers(-3, keys // 2 + 1, (2, size), np.int32), rng.integers(0, keys + 4, (2, size), np.int32)
    return *floats, first, last


@settings(max_examples=10)
@given(st.data())
def test_the_indexer_at_any_sizes(backend, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rng, top_k = np.random.default_rng(pick(0, 1, 2)), pick(1, 5, 70)
    x = indexer(rng, pick("bfloat16", "float32"), pick(1, 3), pick(0, 1, 33, 150), pick(1, 3), pick(1, 20), pick(1, 9))
    assert_same_bits(TORCH("select_topk", *x, top_k, backend=backend), best_keys(*x, top_k))


@pytest.mark.parametrize(("size", "rows"), [(5, 2), (18, 16)])
def test_the_indexer_in_several_chunks_with_nan_and_infinity(front, backend, rng, monkeypatch, size, rows):
    monkeypatch.setattr(triton, "_RANKS", 2 * 96 * rows)
    monkeypatch.setattr(portable, "_ELEMENTS", 2 * 3 * 24 * rows)
    jax.clear_caches()
    q, k, weights, first, last = x = indexer(rng, "float32", size, 24)
    k[0, 15], weights[1, 0], q[1, 0], k[1, :, 0], first[1, 0], last[1, 0] = np.nan, -np.inf, np.eye(5)[0], 1, 9, 20
    assert_same_bits(front("select_topk", *x, 4, backend=backend), best_keys(*x, 4))


@pytest.mark.parametrize("pattern", ["random", "all tie", "rising", "in few lanes"])
def test_a_long_row_whose_shortlist_fits_or_not(rng, pattern):
    lanes = 4096 if GPU else 32
    key, (q, k, weights, first, last) = np.arange(9 * lanes), indexer(rng, "float32", 1, 9 * lanes, 1, 1)
    scores = {
        "random": rng.permutation(key),
        "all tie": 0 * key,
        "rising": key,
        "in few lanes": key * (key % lanes < 7),
    }
    q[:], weights[:], k[..., 0], first[:], last[:] = 1, 1, scores[pattern], [[0], [19]], [[len(key)], [len(key) - 5]]
    x = q, k, weights, first, last
    assert_same_bits(TORCH("select_topk", *x, lanes // 2, backend="triton"), best_keys(*x, lanes // 2))


@pytest.mark.gpu
def test_the_indexer_at_a_real_models_shape(front, rng):
    x = indexer(rng, "bfloat16", 150, 9000, 64, 128)
    assert_same_bits(front("select_topk", *x, 2048, backend="triton"), best_keys(*x, 2048))

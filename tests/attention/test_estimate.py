import itertools

import numpy as np
import pytest

from jax_api._runtime.framework import framework_for
from tests.attention_cases import make_qkv
from tests.fronts import TORCH, to_numpy
from tests.oracles import wide
from torch_api._runtime.framework import TORCH as TORCH_FRAMEWORK
from xkern.attention import estimate


@pytest.fixture(params=["antidiagonal", "mean_pool"])
def method(request):
    return request.param


def exact_scores(q, k, method, stride, size, causal):
    q, k = wide(q), wide(k).repeat(q.shape[2] // k.shape[2], 2)
    products = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[3])
    (batch, heads, q_length, k_length), span = products.shape, stride if method == "antidiagonal" else size
    logits = np.full((batch, heads, -(-q_length // span), -(-k_length // span)), -np.inf)
    for i, j in np.ndindex(logits.shape[2:]):
        cell = products[:, :, i * span : (i + 1) * span, j * span : (j + 1) * span]
        if not causal or j * span <= i * span + cell.shape[2] - 1 + k_length - q_length:
            on_antidiagonal = np.add.outer(np.arange(cell.shape[2]), np.arange(cell.shape[3])) == span - 1
            logits[:, :, i, j] = (
                cell[:, :, on_antidiagonal].sum(-1) / span if method == "antidiagonal" else cell.mean((2, 3))
            )
    weights = np.exp(logits) / np.maximum(np.exp(logits).sum(-1, keepdims=True), 1e-300)
    for axis in (2, 3):
        weights = np.add.reduceat(weights, np.arange(0, weights.shape[axis], size // span), axis)
    return weights


def exact_mask(scores, threshold, q_length, k_length, size):
    mask = np.zeros(scores.shape, bool)
    for b, h, i in np.ndindex(scores.shape[:3]):
        own = np.arange(i * size, min(i * size + size, q_length)) + k_length - q_length
        row, kept = scores[b, h, i], {0, *(own[own >= 0] // size).tolist()}
        for j in np.argsort(-row, kind="stable"):
            if row[list(kept)].sum() < threshold * row.sum():
                kept.add(j)
        mask[b, h, i, list(kept)] = row.any()
    return mask


@pytest.mark.parametrize(
    ("q_length", "k_length", "size", "stride", "causal", "dtype"),
    [
        (500, 500, 64, 8, True, "bfloat16"),
        (150, 611, 64, 16, True, "float16"),
        (300, 170, 128, 4, False, "float32"),
        (300, 100, 64, 8, True, "bfloat16"),
    ],
)
def test_scores_and_mask_match_fp64(front, backend, rng, method, q_length, k_length, size, stride, causal, dtype):
    q, k, _ = make_qkv(rng, dtype, q_length, k_length, batch=2, heads=2, dim=40)
    q, stride = q * q.dtype.type(8), stride if method == "antidiagonal" else 8
    exact = exact_scores(q, k, method, stride, size, causal)
    options = estimate.Options(method, 0.7, stride, size, causal, backend)
    framework = TORCH_FRAMEWORK if front is TORCH else framework_for(None)
    scores = estimate.block_scores(framework, front.array(q), front.array(k), options)
    np.testing.assert_allclose(to_numpy(scores), exact, rtol=1e-4, atol=1e-7)
    mask = front("estimate_block_mask", q, k, **options._asdict())
    np.testing.assert_array_equal(mask, exact_mask(exact, 0.7, q_length, k_length, size))


def test_finds_planted_blocks(front, backend, rng, method):
    q, k, _ = make_qkv(rng, "bfloat16", 512, heads=1)
    q[:, 448:, :, 0], k[:, 192:256, :, 0] = 8, 8
    mask = front("estimate_block_mask", q, k, method=method, block_size=64, backend=backend)
    assert np.flatnonzero(mask[0, 0, 7]).tolist() == [0, 3, 7]


@pytest.mark.parametrize("spread", [0, 30], ids=["ties", "peaked"])
def test_a_higher_threshold_never_keeps_fewer(front, backend, rng, method, spread):
    q, k, _ = make_qkv(rng, "bfloat16", 512, heads=1)
    options = {"method": method, "block_size": 64, "backend": backend}
    masks = [
        front("estimate_block_mask", q * q.dtype.type(spread), k, threshold=x, **options)[0, 0]
        for x in (0, 0.45, 0.8, 1.0)
    ]
    assert all((low <= high).all() for low, high in itertools.pairwise(masks))
    assert masks[0].sum() == 15 and (masks[-1] == np.tri(8, dtype=bool)).all()
    if spread == 0:
        assert np.flatnonzero(masks[1][7]).tolist() == [0, 1, 2, 7]


def test_prefill_in_chunks_counts_the_same_blocks(front, backend, rng, method):
    q, k, _ = make_qkv(rng, "bfloat16", 500)
    q = q * q.dtype.type(8)

    def counts(start, end):
        mask = front(
            "estimate_block_mask",
            q[:, start:end],
            k[:, :end],
            method=method,
            threshold=0.6,
            block_size=64,
            backend=backend,
        )
        return np.stack(front("block_density", mask, q_offset=start // 64))

    np.testing.assert_array_equal(counts(0, 128) + counts(128, 320) + counts(320, 500), counts(0, 500))


def test_a_short_sequence_is_dense(front, backend, rng, method):
    mask = front("estimate_block_mask", *make_qkv(rng, "float16", 100)[:2], method=method, backend=backend)
    selected, total = front("block_density", mask)
    assert selected.tolist() == total.tolist() == [[1, 1]]


def test_scores_that_are_not_finite_drop_nothing(front, backend, rng, method):
    q, k, _ = make_qkv(rng, "float32", 256)
    k[:, 70] = np.nan
    mask = front("estimate_block_mask", q, k, method=method, threshold=0.1, block_size=64, backend=backend)
    assert (mask == np.tri(4, dtype=bool)).all()


def test_whole_blocks_of_documents_get_the_masks_that_they_would_alone(front, backend, rng, method):
    q, k, _ = make_qkv(rng, "bfloat16", 700, heads=1)
    q, ids = q * q.dtype.type(8), np.repeat([5, -1, 2], [320, 64, 316])[None].astype(np.int32)
    k[:, 320:384] = np.nan
    options = {"method": method, "threshold": 0.6, "block_size": 64, "backend": backend}
    expected = np.zeros((1, 1, 11, 11), bool)
    for first, end in ((0, 5), (6, 11)):
        tokens = slice(64 * first, 64 * end)
        expected[..., first:end, first:end] = front("estimate_block_mask", q[:, tokens], k[:, tokens], **options)
    assert expected.sum() < 30
    np.testing.assert_array_equal(front("estimate_block_mask", q, k, segment_ids=ids, **options), expected)


def test_a_block_of_two_documents_is_kept_for_both(front, backend, rng):
    q, k, _ = make_qkv(rng, "bfloat16", 448, heads=1)
    ids = (np.arange(448) >= 200)[None].astype(np.int32)
    mask = front("estimate_block_mask", q, k, segment_ids=ids, threshold=0, block_size=64, backend=backend)
    assert [np.flatnonzero(row).tolist() for row in mask[0, 0, 2:]] == [[0, 2], [0, 1, 2, 3], [3, 4], [3, 5], [3, 6]]

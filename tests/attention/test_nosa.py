"""NOSA's selection, and attention over the selected blocks."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xkern.torch
from jax_api.nosa import _select
from tests.attention_cases import check_attention, documents, make_qkv
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.machine import GPU
from tests.oracles import assert_same_bits, normal, wide
from xkern import DensityObserver
from xkern.attention.nosa import portable, triton

SMALL = {
    "top_k": 7,
    "query_top_k": 5,
    "init_blocks": 1,
    "local_blocks": 2,
    "kernel_size": 4,
    "stride": 2,
    "block_size": 8,
}


def pool(x, kernel_size, stride, **_):
    means = [wide(x[:, n : n + kernel_size]).mean(1) for n in range(0, x.shape[1] - kernel_size + 1, stride)]
    return np.stack(means, 1).astype(x.dtype) if means else x[:, :0]


def plain_selection(q, k, bias, queries, top_k, query_top_k, init_blocks, local_blocks, scale=None, **sizes):
    (kernel, stride, size), group = (
        (sizes[x] for x in ("kernel_size", "stride", "block_size")),
        q.shape[2] // k.shape[2],
    )
    pooled_k, pooled_bias = wide(pool(k, **sizes)), wide(pool(bias, **sizes))
    result = np.full((len(q), k.shape[2], len(queries), top_k), -1, np.int32)
    for b, h, row in np.ndindex(result.shape[:3]):
        t = queries[row] + k.shape[1] - q.shape[1]
        windows = [m for m in range(pooled_k.shape[1]) if m * stride + kernel - 1 <= t]
        heads = wide(q[b, queries[row], h * group : (h + 1) * group])
        weights = np.exp((heads[:, None] * pooled_k[b, windows, h]).sum(-1) * (scale or q.shape[3] ** -0.5))
        p = (weights / weights.sum(1, keepdims=True)).sum(0)
        blocks, chosen = range(t // size + 1), []
        for scores, total in ((p, query_top_k), (pooled_bias[b, :, h], top_k)):
            best = dict.fromkeys(blocks, -np.inf)
            for m in windows:
                for j in range(m * stride // size, (m * stride + kernel - 1) // size + 1):
                    best[j] = max(best[j], scores[m])
            best |= {j: np.inf for j in blocks if j < init_blocks or j > t // size - local_blocks}
            chosen += sorted(set(blocks) - set(chosen), key=lambda j, best=best: (-best[j], j))[: total - len(chosen)]
        result[b, h, row, : len(chosen)] = sorted(chosen)
    return result


def problem(rng, dtype, q_length, k_length, batch=1, heads=3, kv_heads=1, dim=16):
    """Keys and biases of a few values, which pool exactly, and so tie often."""
    q, k, _ = make_qkv(rng, dtype, q_length, k_length, batch, heads, kv_heads, dim)
    kinds = rng.integers(0, 5, k_length // 8 + 1).repeat(8)[:k_length]
    k = rng.integers(-4, 5, (batch, 5, kv_heads, dim))[:, kinds].astype(dtype)
    return q, k, rng.integers(-1, 2, k.shape[:3]).astype(dtype)


@pytest.mark.parametrize(("q_length", "heads"), [(2, 20), (18, 2)])
def test_the_selection_matches_a_plain_loop(front, backend, rng, q_length, heads):
    arrays = problem(rng, "bfloat16", q_length, 170, 1 + (heads > 2), heads, 1 + (heads > 2))
    actual = front("nosa_select_blocks", *arrays, backend=backend, **SMALL)
    assert_same_bits(actual, plain_selection(*arrays, range(q_length), **SMALL))
    pooled = [pool(x, **SMALL) for x in arrays[1:]]
    unread = [np.full_like(x, np.nan) for x in arrays[1:]]
    assert_same_bits(front("nosa_select_blocks", arrays[0], *unread, pooled=pooled, backend=backend, **SMALL), actual)


@settings(max_examples=2 if GPU else 10)
@given(seed=st.integers(0, 2**32))
def test_any_selection(backend, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    q, k, bias = problem(
        rng, pick(*FLOATS), pick(1, 5, 17), pick(3, 12, 61, 130), 1, *pick((7, 1), (2, 2)), pick(16, 24)
    )
    bias = np.where(rng.random(bias.shape) < 0.1, -np.inf, bias).astype(pick("float32", q.dtype))
    options = {
        "top_k": pick(4, 9),
        "query_top_k": pick(0, 2, 4),
        "init_blocks": pick(0, 1, 3),
        "local_blocks": pick(0, 2),
    }
    options |= {"kernel_size": pick(1, 4, 16), "stride": pick(2, 3, 11), "block_size": pick(5, 8)}
    options["scale"] = pick(None, -0.2, np.array(0.1, np.float32))
    actual = TORCH("nosa_select_blocks", q, k, bias, backend=backend, **options)
    assert_same_bits(actual, plain_selection(q, k, bias, range(q.shape[1]), **options))


def test_queries_go_in_chunks(front, backend, rng, monkeypatch):
    monkeypatch.setattr(triton, "_WEIGHTS_PER_CHUNK", 1)
    monkeypatch.setattr(triton, "_CHUNK_UNIT", 8)
    monkeypatch.setattr(portable, "_SCORES_PER_CHUNK", 2000)
    _select.clear_cache()
    arrays = problem(rng, "float16", 19, 101)
    actual = front("nosa_select_blocks", *arrays, backend=backend, **SMALL)
    assert_same_bits(actual, plain_selection(*arrays, range(19), **SMALL))


@pytest.mark.gpu
def test_the_defaults_at_128k_tokens(rng):
    length, queries = 131072, [0, 30, 31, 4100, 70_001, 131_071]
    q = torch.randn(1, length, 16, 128, device="cuda", dtype=torch.bfloat16)
    _, k, bias = problem(rng, "bfloat16", 1, length, 1, 2, 2, 128)
    arrays, before = (q, to_torch(k), to_torch(bias)), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    actual = xkern.torch.nosa_select_blocks(*arrays)
    assert torch.cuda.max_memory_allocated() - before < 2**29 + 2**28
    defaults = dict(zip(SMALL, (64, 33, 1, 17, 32, 16, 64), strict=True))
    expected = plain_selection(to_numpy(q), k, bias, queries, **defaults)
    assert_same_bits(to_numpy(actual[:, :, queries]), expected)
    assert_same_bits(to_numpy(xkern.torch.nosa_select_blocks(q[:, -1:], *arrays[1:])), expected[:, :, -1:])


def wild_indices(rng, q, k, size=64, count=4):
    """Unsorted and repeated, and some out of range. The first block is common, so that some tiles are full."""
    indices = rng.integers(-2, k.shape[1] // size + 3, (len(q), k.shape[2], q.shape[1], count)).astype(np.int32)
    indices[:, :, 8:, 0], indices[:, :, ::5, 1] = 0, rng.choice([2**31 - 1, -(2**31), 2**26])
    return indices


@pytest.mark.parametrize(("q_length", "heads", "kv_heads"), [(21, 8, 2), (3, 6, 2)])
def test_attention_over_the_listed_blocks(front, backend, rng, q_length, heads, kv_heads):
    qkv = make_qkv(rng, "bfloat16", q_length, 150, 1, heads, kv_heads, 128 if GPU else 16)
    options = {"block_indices": wild_indices(rng, *qkv[:2]), "key_bias": normal(rng, qkv[1].shape[:3])}
    check_attention(front, rng, qkv, causal=True, backend=backend, **options)


@settings(max_examples=3 if GPU else 8)
@given(seed=st.integers(0, 2**32))
def test_listed_blocks_under_the_other_masks(backend, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    (heads, kv_heads, q_length), k_length, size = (
        pick((2, 1, 70), (3, 1, 35), (32, 1, 5), (4, 2, 17)),
        pick(60, 270),
        pick(64, 128),
    )
    q, k, _ = qkv = make_qkv(
        rng, pick(*FLOATS), q_length, k_length, pick(1, 2), heads, kv_heads, *pick((16, 16), (24, 40))
    )
    ids = documents(rng, len(q), k_length + q_length)
    optional = {"causal": True, "window": (100, 9), "softcap": 3.0, "sinks": normal(rng, (heads,))}
    optional |= {
        "segment_ids": (ids[:, -q_length:], ids[:, -k_length:]),
        "key_bias": normal(rng, (*k.shape[:2], pick(1, heads if heads < 32 else 1))),
    }
    options = {name: x for name, x in optional.items() if rng.random() < 0.5}
    options |= {"block_indices": wild_indices(rng, q, k, size, pick(2, 5)), "block_size": size}
    check_attention(TORCH, rng, qkv, backend=backend, **options)


@pytest.mark.gpu
def test_many_listed_blocks_give_the_same_bits_from_both_frameworks(rng):
    q, k, _ = qkv = make_qkv(rng, "bfloat16", 300, 6000, 1, 32, 2, 128)
    options = {"block_indices": wild_indices(rng, q, k, count=70), "key_bias": normal(rng, k.shape[:3]), "causal": True}
    results = [check_attention(front, np.random.default_rng(1), qkv, **options) for front in (TORCH, JAX)]
    for ours, theirs in zip(*results, strict=True):
        assert_same_bits(ours, theirs)


def test_a_decoding_step_splits_its_blocks(rng):
    q, k, _ = qkv = make_qkv(rng, "float16", 1, 900, heads=2)
    check_attention(TORCH, rng, qkv, block_indices=wild_indices(rng, q, k, count=20), backend="triton")


def test_no_listed_block(front, backend, rng):
    qkv = make_qkv(rng, "float16", 3, 70)
    for count in (0, 1):
        check_attention(front, rng, qkv, block_indices=np.full((1, 1, 3, count), -1, np.int32), backend=backend)


def test_the_observer_counts_a_selection(front):
    indices = np.array([[[[0, 0, 1, -1], [2, 0, 9, 1]], [[1, 2, 2, 2], [-1, -1, -1, -1]]]], np.int32)
    DensityObserver.complete_reset()
    DensityObserver.enable()
    try:
        front("observe_selection", 3, indices, 129)  # the queries are in blocks 1 and 2
        summary = DensityObserver.get_summary()
    finally:
        DensityObserver.disable()
        DensityObserver.complete_reset()
    assert (summary["selected_blocks"], summary["total_blocks"], summary["per_layer_density"]) == (6, 10, {3: 0.6})

import itertools
import random

import numpy as np
import pytest

from tests.attention_cases import GLUON, check_ring, documents, make_grads, make_qkv, run_ring, served
from tests.fronts import JAX, TORCH
from tests.machine import GPU
from tests.oracles import assert_attention, dense_attention, shard_positions, visibility, wide

LAYOUTS = ["contiguous", "zigzag", "striped"]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("size", "name"),
    [
        (1, "triton"),
        (2, "triton"),
        (3, "triton"),
        (4, "triton"),
        (3, "auto"),
        pytest.param(2, "gluon", marks=pytest.mark.hopper),
    ],
)
def test_causal_ring(ranked, rng, size, name, layout):
    check_ring(ranked, rng, size, make_qkv(rng, "bfloat16", 48), layout=layout, causal=True, backend=name)


def _combinations(count):
    """A seeded sample of all features, with each size and layout as often as the others."""
    pick = random.Random(0)
    for number, (size, layout) in zip(range(count), itertools.cycle(itertools.product([2, 1, 3, 4], LAYOUTS))):
        features = {name for name in ("softcap", "segments", "padding", "grouped") if pick.random() < 0.5}
        features |= pick.choice([set(), {"causal"}, {"window"}, {"causal", "window"}, {"joint"}, {"joint"}])
        dtype = pick.choice(["bfloat16", "float16", "float32"])
        yield pytest.param(
            number, size, layout, features, dtype, id="-".join([str(size), layout, *sorted(features), dtype])
        )


def _check_features(front, seed, size, layout, features, dtype, backend):
    rng = np.random.default_rng(seed)
    length, text = 2 * size * int(rng.integers(5, 20)), 5 if "joint" in features else 0
    options = {"layout": layout, "backend": backend, "causal": "causal" in features, "joint_len": text}
    if "window" in features:
        options["window"] = (int(rng.integers(0, length // 2)), int(rng.integers(0, 9)))
    if "softcap" in features:
        options["softcap"] = 3.0
    if "segments" in features:
        options["segment_ids"] = documents(rng, 2, length + text)
    if "padding" in features:
        options["seq_len"] = int(rng.integers(length // 3, length))
    qkv = make_qkv(rng, dtype, length + text, batch=2, kv_heads=1 if "grouped" in features else 2)
    check_ring(front, rng, size, qkv, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "size", "layout", "features", "dtype"), list(_combinations(12 if GPU else 24)))
def test_features_compose(ranked, seed, size, layout, features, dtype):
    # Each combination meets both backends, one in each framework.
    backend = "triton" if GPU or (seed + seed // 12) % 2 == (ranked is TORCH) else "portable"
    _check_features(ranked, seed, size, layout, features, dtype, backend)


@pytest.mark.hopper
@pytest.mark.parametrize(("seed", "size", "layout", "features", "dtype"), list(_combinations(12)))
def test_features_compose_in_gluon(ranked, seed, size, layout, features, dtype):
    _check_features(ranked, seed, size, layout, features, served("gluon", dtype), "gluon")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("layout", "features"),
    [
        ("contiguous", {"causal", "window", "segments", "softcap"}),
        ("zigzag", {"causal", "padding", "grouped"}),
        ("striped", {"joint", "padding", "segments"}),
    ],
)
@pytest.mark.slow
def test_eight_jax_ranks(layout, features):
    _check_features(JAX, 1, 8, layout, features, "bfloat16", "portable")


@pytest.mark.cpu
@pytest.mark.parametrize(("layout", "features"), [("zigzag", {"causal", "segments"}), ("striped", {"joint"})])
def test_jax_packs_large_shards_into_one_message(monkeypatch, layout, features):
    """Five ranks leave a turn over after the loop's pairs."""
    monkeypatch.setattr("jax_api._runtime.communicator._LARGEST_COMBINED", 0)
    _check_features(JAX, 2, 5, layout, features, "bfloat16", "portable")


@pytest.mark.hopper
@pytest.mark.parametrize("keys", [8192, 8198])
def test_kernels_read_large_shards_inside_their_message(rng, keys):
    check_ring(JAX, rng, 2, make_qkv(rng, "bfloat16", 16, keys, heads=17, kv_heads=17, dim=120), backend="gluon")


@pytest.mark.slow
@pytest.mark.parametrize(("size", "layout"), [(2, "zigzag"), (3, "contiguous"), (4, "zigzag")])
def test_block_mask(ranked, kernel, rng, size, layout):
    options = {"block_mask": rng.random((1, 2, 2 * size, 2 * size)) < 0.5, "block_size": 64, "causal": size != 3}
    check_ring(ranked, rng, size, make_qkv(rng, "bfloat16", 128 * size), layout=layout, backend=kernel, **options)


@pytest.mark.slow
def test_block_mask_may_end_at_seq_len(ranked, rng):
    qkv, mask = make_qkv(rng, "float32", 256), rng.random((1, 2, 4, 4)) < 0.6
    options = {"layout": "zigzag", "seq_len": 150, "block_size": 64, "backend": "portable"}
    whole = check_ring(ranked, np.random.default_rng(1), 2, qkv, block_mask=mask, **options)
    grads = make_grads(np.random.default_rng(1), qkv[0])
    for a, b in zip(whole, run_ring(ranked, 2, qkv, grads, block_mask=mask[:, :, :3, :3], **options), strict=True):
        np.testing.assert_array_equal(a, b)


def test_block_mask_with_joint_text(ranked, attender, rng):
    options = {"block_mask": rng.random((1, 2, 3, 3)) < 0.7, "block_size": 64, "joint_len": 9}
    check_ring(ranked, rng, 2, make_qkv(rng, "bfloat16", 137), backend=attender, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fewer_queries_than_keys(ranked, kernel, rng, layout):
    check_ring(ranked, rng, 2, make_qkv(rng, "bfloat16", 12, 40), layout=layout, causal=True, backend=kernel)


def test_padding_takes_no_weight(ranked, backend, rng):
    zeros, ones = np.zeros((1, 4, 1, 8), np.float32), np.ones((1, 4, 1, 8), np.float32)
    ones[:, 3] = np.nan
    out, *_ = run_ring(ranked, 2, (zeros, zeros, ones), make_grads(rng, zeros), seq_len=3, backend=backend)
    np.testing.assert_allclose(out[0, :, 0, 0], [1, 1, 1, 0], rtol=2**-22)


def test_causal_zigzag_of_seven_tokens(ranked, attender, rng):
    check_ring(
        ranked,
        rng,
        2,
        make_qkv(rng, served(attender, "float32"), 8),
        layout="zigzag",
        causal=True,
        seq_len=7,
        backend=attender,
    )


def test_window_crosses_the_shard_boundary(ranked, backend, rng):
    zeros, one_hot = np.zeros((1, 8, 1, 8), np.float32), np.eye(8, dtype=np.float32)[None, :, None]
    out, *_ = run_ring(
        ranked, 2, (zeros, zeros, one_hot), make_grads(rng, zeros), causal=True, window=(1, 0), backend=backend
    )
    np.testing.assert_array_equal(out[0, 4, 0], [0, 0, 0, 0.5, 0.5, 0, 0, 0])


@pytest.mark.parametrize(("size", "length", "dtype"), [(3, 12, "float32"), (2, 64, "float16")])
def test_gradients_end_on_their_owners(ranked, attender, rng, size, length, dtype):
    check_ring(ranked, rng, size, make_qkv(rng, served(attender, dtype), length), backend=attender)


@pytest.mark.cpu
@pytest.mark.parametrize(("one", "sizes"), [(TORCH, [1, 2, 4]), (JAX, [1, 2, 4, 8])], ids=["torch", "jax"])
@pytest.mark.slow
def test_error_does_not_grow_with_the_ring(attender, rng, one, sizes):
    qkv = make_qkv(rng, "bfloat16", 256, heads=1)
    grads = make_grads(rng, qkv[0])
    exact = dense_attention(*qkv, visibility(qkv[0].shape, 256), "float64", grads)
    results = [run_ring(one, size, qkv, grads, backend=attender) for size in sizes]
    for index in (0, 2, 3, 4):
        errors = [np.linalg.norm(wide(result[index]) - exact[index]) for result in results]
        assert max(errors) <= 1.05 * errors[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [40, 64, 72, 96, 128, 256])
@pytest.mark.parametrize("name", ["triton", GLUON])
def test_head_sizes(ranked, rng, name, dim):
    size = 4 if ranked is TORCH else 2
    qkv = make_qkv(rng, "bfloat16", 1500 + 4, batch=2, heads=4, kv_heads=2, dim=dim)
    check_ring(ranked, rng, size, qkv, layout="zigzag", causal=True, backend=name)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"causal": True, "layout": "striped"}], ids=["plain", "causal"])
def test_the_largest_tiles_merge_their_blocks(ranked, kernel, rng, options):
    check_ring(ranked, rng, 2, make_qkv(rng, "bfloat16", 402, heads=256, dim=128), backend=kernel, **options)


@pytest.mark.gpu
def test_long_walks_merge_their_blocks(ranked, rng):
    q, k, v = make_qkv(rng, "bfloat16", 802, 8202, heads=64, kv_heads=2, dim=128)
    out, lse, *_ = run_ring(ranked, 2, (q, k, v), make_grads(rng, q), backend="triton")
    q, out, lse = q[:, :, ::63], out[:, :, ::63], lse[:, ::63]  # one head of each group
    assert_attention([out, lse], q, k, v, visibility(q.shape, 8202))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{"causal": True}, {"joint_len": 12, "seq_len": 391}], ids=["causal", "joint"])
def test_vendor_blocks(ranked, rng, layout, options):
    qkv = make_qkv(rng, "bfloat16", 400 + options.get("joint_len", 0), heads=4, kv_heads=2, dim=64)
    for name in ("cudnn", "flash") if ranked is TORCH else ("cudnn",):
        check_ring(ranked, rng, 4 if ranked is TORCH else 2, qkv, layout=layout, backend=name, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("size", "length"), [(1, 5), (3, 12), (4, 13), (2, 0)])
def test_ring_order(front, layout, size, length):
    x = np.arange(2 * length, dtype=np.int32).reshape(2, length)
    ordered = front("to_ring_order", x, size, layout, axis=-1, pad_value=-1)
    padded = np.pad(x, [(0, 0), (0, -length % (size * (2 if layout == "zigzag" else 1)))], constant_values=-1)
    np.testing.assert_array_equal(ordered, padded[:, np.concatenate(shard_positions(layout, size, padded.shape[1]))])
    np.testing.assert_array_equal(front("from_ring_order", ordered, size, layout, seq_len=length), x)


def test_without_a_group_it_is_attention(front, rng):
    qkv = make_qkv(rng, "float32", 7)
    ring = front("ring_attention", *qkv, causal=True, layout="zigzag")
    np.testing.assert_array_equal(ring, front("attention", *qkv, causal=True))

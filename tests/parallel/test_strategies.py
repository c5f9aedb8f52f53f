"""Every way of splitting a sequence gives the same attention."""

import contextlib
import logging

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_api.attention import _attention_jit
from tests import pools
from tests.attention_cases import check_ring, documents, make_grads, make_qkv, run_ring
from tests.fronts import FLOATS, JAX, TORCH
from tests.machine import GPU, HOPPER
from tests.oracles import assert_attention, assert_same_bits, dense_attention, normal, visibility, wide
from torch_api._runtime import binding
from xkern.parallel import heads

LAYOUTS = ["contiguous", "zigzag", "striped"]
THRESHOLDS = heads.PIPELINED_BYTES, heads.STAGE_ROWS


def _set_thresholds(values):
    heads.PIPELINED_BYTES, heads.STAGE_ROWS = values
    for forget in (binding.forget_all, _attention_jit.clear_cache):
        forget()


@contextlib.contextmanager
def in_stages(front):
    """Makes small calls take the path of large ones."""

    def on_every_rank(values):
        _set_thresholds(values)
        if GPU or front is TORCH:
            pools.shared(front.name).map(_set_thresholds, [(values,)] * pools.SIZES[front.name])

    on_every_rank((1, 1))
    try:
        yield
    finally:
        on_every_rank(THRESHOLDS)


def rank_counts(front):
    return range(2, 5) if front is TORCH else [2] if GPU else range(2, 9)


def check_a_random_case(front, strategy, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    size = pick(*[n for n in rank_counts(front) if strategy != "hybrid" or n in (4, 6, 8)] or [2])
    layout, (count, kv_heads) = pick(*LAYOUTS[: 3 - (strategy == "hybrid")]), pick((7, 1), (4, 4), (6, 2), (9, 9))
    blocked = layout == "contiguous" and size <= 4 and pick(False, True)
    length, text = size * (64 if blocked else 2 * int(rng.integers(1, 5))), pick(0, 0, 3)
    more_keys, (dim, v_dim) = 0 if blocked else pick(0, 0, 2 * size), pick((16, 16), (24, 16), (16, 40))
    sizes = length + text, length + text + more_keys, pick(1, 1, 2), count, kv_heads, dim, v_dim
    qkv = make_qkv(rng, pick(*FLOATS), *sizes)
    bias = normal(rng, (*qkv[1].shape[:2], pick(1, kv_heads, count)), pick("float32", qkv[0].dtype))
    optional = {"sinks": normal(rng, (count,)), "key_bias": bias, "scale": np.array(0.3, np.float32), "softcap": 3.0}
    if not more_keys:
        optional |= {"segment_ids": documents(rng, *qkv[0].shape[:2]), "seq_len": int(rng.integers(0, length + 1))}
    if not text:
        optional |= {"causal": True, "window": (int(rng.integers(0, length)), int(rng.integers(0, 9)))}
    options = {name: x for name, x in optional.items() if rng.random() < 0.5}
    if blocked:
        options |= {"block_mask": rng.random((1, pick(1, count), *[size + bool(text)] * 2)) < 0.7, "block_size": 64}
    if strategy == "hybrid":
        options["ulysses_size"] = pick(2, size // 2)
    # The interpreter's time goes by the head.
    backend = "triton" if GPU or size * count * len(qkv[0]) <= 16 else "portable"
    backend = "gluon" if HOPPER and qkv[0].dtype == "bfloat16" else backend
    with in_stages(front) if pick(False, True, True) else contextlib.nullcontext():
        check_ring(front, rng, size, qkv, strategy=strategy, layout=layout, joint_len=text, backend=backend, **options)


@pytest.mark.parametrize("strategy", ["ulysses", "all_gather", "hybrid", "auto"])
@settings(max_examples=2 if GPU else 3)
@given(seed=st.integers(0, 2**16))
def test_strategies_layouts_heads_and_options_compose(ranked, strategy, seed):
    check_a_random_case(ranked, strategy, [seed, len(strategy), len(ranked.name)])


@pytest.mark.sweep
@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("strategy", ["ulysses", "all_gather", "hybrid", "auto"])
@pytest.mark.parametrize("seed", range(25))
def test_many_more_of_those(ranked, strategy, seed):
    check_a_random_case(ranked, strategy, seed)


@pytest.mark.cpu
@pytest.mark.parametrize(("count", "kv_heads", "size"), [(40, 40, 7), (28, 4, 8), (7, 1, 8)])
def test_real_head_counts(rng, count, kv_heads, size):
    qkv = make_qkv(rng, "bfloat16", 2 * size, heads=count, kv_heads=kv_heads, dim=8)
    with in_stages(JAX):
        check_ring(JAX, rng, size, qkv, strategy="ulysses", layout="zigzag", causal=True)


@pytest.mark.parametrize(
    ("count", "kv_heads", "ranks", "most"), [(40, 40, 8, 5), (28, 4, 8, 4), (28, 4, 7, 4), (7, 1, 8, 1), (32, 8, 16, 2)]
)
def test_no_rank_gets_more_heads_than_it_must(count, kv_heads, ranks, most):
    split = heads.split_heads(count, kv_heads, ranks)
    assert split.keys * split.members == most


@pytest.mark.parametrize("options", [{"causal": True, "layout": "zigzag"}, {"joint_len": 3, "layout": "striped"}])
def test_ulysses_has_the_bits_of_one_device(ranked, kernel, rng, options):
    """On a GPU, half of the heads alone would take the Triton kernel's smaller tiles."""
    (length, count, dim), text = (900, 64, 128) if GPU else (12, 4, 16), options.get("joint_len", 0)
    qkv, sinks = make_qkv(rng, "bfloat16", length + text, heads=count, kv_heads=2, dim=dim), normal(rng, (count,))
    common = {"sinks": sinks, "backend": kernel, "causal": options.get("causal", False)}
    real = np.r_[: length - 3, length : length + text]
    alone = ranked("attention", *(x[:, real] for x in qkv), return_lse=True, **common)
    with in_stages(ranked):
        out, lse, *_ = run_ring(
            ranked, 2, qkv, make_grads(rng, qkv[0]), strategy="ulysses", seq_len=length - 3, **common | options
        )
    jax.tree.map(assert_same_bits, alone, (out[:, real], lse[:, :, real]))


def in_int8(x):
    """Each head is one group."""
    scale = (np.abs(x).max(-1, keepdims=True).astype(np.float32) / 127).astype(np.float32)
    return (np.round(x.astype(np.float32) / scale) * scale).astype(x.dtype)


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "all_gather", "hybrid"])
def test_the_wire_is_attention_over_keys_quantized_once(ranked, rng, strategy):
    size, backend = min(max(rank_counts(ranked)), 4), "triton" if GPU or strategy == "ring" else "portable"
    q, k, v = make_qkv(rng, "bfloat16", 4 * size + 2, heads=2, kv_heads=1, dim=32, v_dim=12)
    grads, options = make_grads(rng, q, v), {"strategy": strategy, "joint_len": 2, "backend": backend}
    with in_stages(ranked):
        actual = run_ring(ranked, size, (q, k, v), grads, wire="int8", **options)
    assert_attention(actual, q, in_int8(k), in_int8(v), visibility(q.shape, k.shape[1]), grads)
    exact = dense_attention(q, k, v, visibility(q.shape, k.shape[1]), "float64")[1]
    assert np.abs(wide(actual[1]) - exact).max() > 1e-4  # it did quantize


@pytest.mark.parametrize("name", ["int8", "e4m3", "e5m2", "hif8", "mxfp8_e4m3", "mxfp8_e5m2"])
def test_the_wire_is_quantize_also_on_one_rank(rng, name):
    q, k, v = make_qkv(rng, "float32", 5, dim=128)
    decoded = (TORCH("dequantize", *TORCH("quantize", x, name), name) for x in (k, v))
    assert_same_bits(TORCH("parallel_attention", q, k, v, wire=name), TORCH("attention", q, *decoded))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "usp"}, "strategy is 'usp'; it must be one of 'auto', 'ring'"),
        ({"wire": "int4"}, "wire is 'int4'; it must be one of None, 'int8'"),
        ({"strategy": "hybrid", "ulysses_size": 3}, "ulysses_size is 3; it must be a divisor of 4"),
        ({"strategy": "hybrid", "ulysses_size": 0}, "ulysses_size is 0; it must be at least 1"),
        ({"strategy": "ulysses", "ulysses_size": 2}, "ulysses_size is 2; it must be None for the strategy 'ulysses'"),
        ({"strategy": "hybrid", "ulysses_size": 2, "layout": "striped"}, "layout is 'striped'"),
        ({"strategy": "hybrid", "layout": "striped"}, "layout is 'striped'"),
        ({"strategy": "ulysses", "backend": "cudnn"}, "'cudnn' cannot serve this call"),
    ],
)
def test_bad_options_are_refused(rng, options, message):
    with pytest.raises(ValueError, match=message):
        JAX.on_ranks("parallel_attention", [(make_qkv(rng, "float32", 4), options)] * 4)


@pytest.mark.cpu
def test_auto_logs_its_choice(rng, caplog):
    with caplog.at_level(logging.DEBUG, "xkern"):
        JAX.on_ranks("parallel_attention", [(make_qkv(rng, "float32", 6, heads=4, kv_heads=4), {})] * 4)
    assert any(message in ("strategy ulysses", "strategy all_gather") for message in caplog.messages)

"""Value heads of their own size, sinks, a bias on the keys, and a scale that is an array."""

import functools
import logging

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh

import xkern.jax
import xkern.torch
from tests.attention_cases import check_attention, check_ring, documents, make_grads, make_qkv, served
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.machine import GPU, HOPPER
from tests.oracles import assert_attention, assert_same_bits, normal, visibility
from xkern.attention.backends import table
from xkern.backends import ALL_BACKENDS

VENDORS = sorted({kind.name for kind, _ in table.TABLE if kind.framework_kernel})


def learned(rng, k, heads, bias_heads):
    return {"sinks": 2 * normal(rng, (heads,)), "key_bias": 2 * normal(rng, (*k.shape[:2], bias_heads))}


@settings(max_examples=3 if GPU else 6)
@given(seed=st.integers(0, 2**16))
def test_new_and_old_options_compose(ranked, backend, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    size, layout = 2 if GPU else pick(1, 2, 3), pick("contiguous", "zigzag", "striped")
    blocked = layout == "contiguous" and pick(False, True)
    length, text = size * (64 if blocked else 2 * int(rng.integers(3, 12))), pick(0, 0, 3)
    dim, v_dim = pick((32, 32), (24, 16), (16, 40))
    qkv = make_qkv(rng, pick(*FLOATS), length + text, batch=pick(1, 2), heads=4, kv_heads=2, dim=dim, v_dim=v_dim)
    optional = learned(rng, qkv[1], 4, pick(1, 2, 4)) | {
        "scale": np.array(0.3, np.float32),
        "softcap": 3.0,
        "segment_ids": documents(rng, len(qkv[0]), length + text),
        "deterministic": True,
    }
    if not text:
        optional |= {"causal": True, "window": (int(rng.integers(0, length)), int(rng.integers(0, 9)))}
    if not blocked:
        optional["seq_len"] = int(rng.integers(length // 2, length))
    options = {
        name: x for name, x in optional.items() if rng.random() < (0.8 if name in ("sinks", "key_bias") else 0.4)
    }
    if blocked:
        options |= {"block_mask": rng.random((1, 4, *[size + bool(text)] * 2)) < 0.7, "block_size": 64}
    check_ring(ranked, rng, size, qkv, layout=layout, joint_len=text, backend=backend, **options)


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(3))
def test_they_compose_in_gluon(ranked, seed, monkeypatch):
    monkeypatch.setitem(globals(), "FLOATS", ["float16", "bfloat16"])
    test_new_and_old_options_compose.hypothesis.inner_test(ranked, "gluon", seed)


@pytest.mark.parametrize("name", ALL_BACKENDS)
@pytest.mark.parametrize("case", ["plain", "sinks", "key_bias", "deepseek", "deterministic"])
def test_every_backend_is_right_or_says_why(front, rng, name, case):
    if name in VENDORS and name not in ("cudnn",) and front is JAX:
        pytest.skip("JAX has no such backend")
    dims = {"dim": 192, "v_dim": 128} if case == "deepseek" else {"dim": 64}
    qkv = make_qkv(rng, "bfloat16", 130, batch=2 if GPU else 1, heads=4, kv_heads=2, **dims)
    options = {key: x for key, x in (learned(rng, qkv[1], 4, 2) | {"deterministic": True}).items() if key == case}
    check = functools.partial(check_attention, front, rng, qkv, causal=True, backend=name, **options)
    lacking = case in ("key_bias", "deterministic") or (name, case) == ("flash", "deepseek")
    if (name in VENDORS and (not GPU or lacking)) or (name == "gluon" and not HOPPER):
        with pytest.raises(ValueError, match=f"'{name}' cannot serve this call: its? "):
            check()
    else:
        check()


@pytest.mark.parametrize(("dim", "v_dim", "dtype"), [(512, 512, "bfloat16"), (300, 8, "float16"), (64, 512, "float32")])
def test_the_largest_heads(front, rng, dim, v_dim, dtype):
    qkv = make_qkv(rng, dtype, 200 if GPU else 40, dim=dim, v_dim=v_dim)
    check_attention(front, rng, qkv, causal=True, backend="triton")


NARROW = [(48, 32), (32, 48), (128, 32), (16, 128), (128, 64), (64, 128), (32, 16), (32, 32), (16, 16), (256, 32)]


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "v_dim"), NARROW)
@pytest.mark.parametrize(("dtype", "heads"), [("float32", 2), ("bfloat16", 2), ("bfloat16", 192)])
def test_narrow_heads_beside_wide_ones(rng, dim, v_dim, dtype, heads):
    """Each pair of widths gets its own layout of shared memory, and many heads get the larger tiles."""
    qkv = make_qkv(rng, dtype, 270, heads=heads, kv_heads=2, dim=dim, v_dim=v_dim)
    check_attention(TORCH, rng, qkv, causal=True, backend="triton")


@pytest.mark.parametrize(("dtype", "bias_heads"), [("bfloat16", 1), ("float32", 2)])
def test_frameworks_agree_bit_for_bit(rng, dtype, bias_heads):
    qkv = make_qkv(rng, dtype, 1500 if GPU else 70, batch=2, heads=4, kv_heads=2, dim=48, v_dim=32)
    options = learned(rng, qkv[1], 4, bias_heads) | {"causal": True, "return_lse": True, "backend": "triton"}
    options |= {"grads": make_grads(rng, qkv[0], qkv[2]), "scale": np.array(0.2, np.float32)}
    jax.tree.map(assert_same_bits, TORCH("attention", *qkv, **options), JAX("attention", *qkv, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_the_large_tiles(front, kernel, rng, causal):
    qkv = make_qkv(rng, "bfloat16", 421, heads=128, kv_heads=2, dim=128)
    check_attention(front, rng, qkv, causal=causal, backend=kernel, **learned(rng, qkv[1], 128, 2))


def test_a_query_without_keys_has_the_lse_of_its_sink(front, rng, attender):
    sinks = np.array([1.5, -np.inf], np.float32)
    for qkv in (make_qkv(rng, "float16", 5, 2), make_qkv(rng, "float16", 5, 0)):
        grads = make_grads(rng, qkv[0])
        (out, lse), gradients = front(
            "attention", *qkv, causal=True, sinks=sinks, return_lse=True, grads=grads, backend=attender
        )
        assert (
            not out[:, :3].any() and (sinks == lse[0, :, :3].T).all() and all(np.isfinite(x).all() for x in gradients)
        )
    np.testing.assert_allclose(gradients[3], [grads[1][0, 0].sum(), 0], rtol=1e-6)


def test_padding_may_hold_anything(front, rng, attender):
    qkv, ids = make_qkv(rng, "float16", 40), np.where(np.arange(40) % 7 == 0, -1, 0)[None].astype(np.int32)
    options = learned(rng, qkv[1], 2, 1) | {
        "segment_ids": ids,
        "backend": attender,
        "grads": make_grads(rng, qkv[0])[0],
    }
    clean = front("attention", *qkv, **options)
    for x in (*qkv, options["grads"], options["key_bias"]):
        x[ids < 0] = np.nan
    jax.tree.map(np.testing.assert_array_equal, front("attention", *qkv, **options), clean)


def test_a_bias_of_minus_infinity_hides_a_key(front, rng, attender):
    qkv, hidden = make_qkv(rng, "bfloat16", 9, 200), np.arange(200) < 130
    grad, bias = make_grads(rng, qkv[0])[0], np.where(hidden, -np.inf, 0).astype("bfloat16")[None, :, None]
    out, gradients = front("attention", *qkv, key_bias=bias, grads=grad, backend=attender)
    assert_attention([out, None, *gradients[:3]], *qkv, visibility(out.shape, 200) & ~hidden, [grad])
    assert not gradients[3][:, hidden].any()


def test_a_traced_scale_compiles_once_and_has_no_gradient(rng, attender):
    qkv = make_qkv(rng, served(attender, "float32"), 20)
    in_jax = jax.jit(functools.partial(xkern.jax.attention, *qkv, backend=attender))
    attend = functools.partial(xkern.torch.attention, *map(to_torch, qkv), backend=attender)
    in_torch = torch.compile(lambda scale: attend(scale=scale), fullgraph=True, backend="aot_eager")
    for scale, stance in ((0.1, "default"), (0.7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            outs = np.asarray(in_jax(scale=scale)), to_numpy(in_torch(torch.tensor(scale)))
        for out in outs:
            assert_attention([out], *qkv, visibility(out.shape, 20), scale=scale)
    with pytest.raises(NotImplementedError, match="scale needs a gradient"):
        jax.grad(lambda scale: in_jax(scale=scale).sum())(0.5)
    with pytest.raises(NotImplementedError, match="scale needs a gradient"):
        attend(scale=torch.tensor(0.5, requires_grad=True))


def test_vmap_gives_each_example_its_own_sinks_gradient(rng):
    q, sinks = normal(rng, (3, 1, 9, 2, 8)), normal(rng, (2,))
    gradient = jax.grad(lambda sinks, q: xkern.jax.attention(q, q, q, sinks=sinks).sum())
    np.testing.assert_allclose(jax.vmap(gradient, (None, 0))(sinks, q), [gradient(sinks, x) for x in q], rtol=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize(("kv_heads", "bias_heads"), [(2, 2), (2, 1), (1, 4)])
def test_sharded_attention_splits_them_with_the_heads(rng, kv_heads, bias_heads):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2, 2), ("ring", "data", "heads"))
    qkv = make_qkv(rng, "float32", 21, batch=2, heads=4, kv_heads=kv_heads, v_dim=8)
    grad, options = make_grads(rng, qkv[0], qkv[2])[0], learned(rng, qkv[1], 4, bias_heads) | {"scale": np.float32(0.3)}
    ring = {"mesh": mesh, "axis_name": "ring", "layout": "zigzag", "causal": True}
    out, gradients = jax.jit(lambda qkv, x: JAX.traced("sharded_attention", qkv, x | ring))(
        qkv, options | {"grads": grad}
    )
    actual = [np.asarray(out), None, *map(np.asarray, gradients)]
    assert_attention(actual, *qkv, visibility(qkv[0].shape, 21, causal=True), [grad], **options)


@pytest.mark.gpu
def test_auto_passes_over_cudnn_for_what_it_cannot_serve(rng, caplog, monkeypatch):
    monkeypatch.setattr(table, "TABLE", [row for row in table.TABLE if row[0].name != "gluon"])
    q = to_torch(normal(rng, (1, 1500, 24, 96), "bfloat16"))
    with caplog.at_level(logging.DEBUG, "xkern"):
        for options in ({}, {"deterministic": True}, {"key_bias": q[..., 0]}):
            xkern.torch.attention(q, q, q, **options)
    assert caplog.messages == ["backend cudnn", "backend triton", "backend triton"]

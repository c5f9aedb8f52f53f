import logging

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import xkern.torch
from tests.attention_cases import GLUON, check_attention, documents, make_grads, make_qkv, served
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.oracles import assert_attention, assert_same_bits, dense_attention, visibility, wide
from torch_api._runtime import vendors

MASKS = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": (70, 3)},
    "softcap": {"causal": True, "softcap": 2.0, "scale": 0.4},
}


@pytest.mark.parametrize(
    ("mask", "dtype"),
    [*((mask, "bfloat16") for mask in MASKS), ("plain", "float16"), ("window", "float32"), ("softcap", "float32")],
)
def test_masks(front, attender, rng, mask, dtype):
    check_attention(front, rng, make_qkv(rng, served(attender, dtype), 150), backend=attender, **MASKS[mask])


def test_fp32_gradients_are_as_exact_as_plain_attentions_where_one_key_takes_most_weight(front, rng):
    q, k, v = make_qkv(rng, "float32", 24, batch=2, heads=6, kv_heads=2, dim=16, v_dim=128)
    grads, mask = make_grads(rng, q, v)[:1], visibility(q.shape, 24, causal=True)
    _, ours = front("attention", q, k, v, grads=grads[0], causal=True, scale=0.3, backend="portable")
    exact, plain = (dense_attention(q, k, v, mask, dtype, grads, scale=0.3)[2] for dtype in ("float64", "float32"))
    assert np.linalg.norm(ours[0] - exact) <= 1.5 * np.linalg.norm(plain - exact)


@pytest.mark.parametrize(("q_length", "k_length"), [(1, 1), (1, 130), (40, 170), (170, 40)])
def test_causal_aligns_bottom_right(front, attender, rng, q_length, k_length):
    check_attention(front, rng, make_qkv(rng, "bfloat16", q_length, k_length), causal=True, backend=attender)


@pytest.mark.parametrize("dim", [1, 20, 40, 64, 96, 128, 256])
def test_head_sizes(front, kernel, rng, dim):
    dim += -dim % 8 if kernel == "gluon" else 0
    qkv = make_qkv(rng, "bfloat16", 70, batch=2, heads=4, kv_heads=2, dim=dim)
    check_attention(front, rng, qkv, causal=True, backend=kernel)


@pytest.mark.parametrize("scale", [-0.3, 0.0, 1.0])
def test_scales(front, attender, rng, scale):
    check_attention(front, rng, make_qkv(rng, "bfloat16", 140), causal=True, scale=scale, backend=attender)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("jump", [8, 30, 100])
def test_scores_far_above_the_first_ones(front, kernel, rng, jump, dtype):
    q, k, v = make_qkv(rng, dtype, 64, 640, dim=128)
    q[..., 0], k[:, 300:302, :, 0] = 11, jump
    check_attention(front, rng, (q, k, v), backend=kernel)


@given(data=st.data())
def test_any_combination(front, attender, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    q_length, k_length = data.draw(st.integers(1, 200)), data.draw(st.integers(1, 200))
    options = {"causal": data.draw(st.booleans()), "backend": attender}
    options["window"] = data.draw(st.none() | st.tuples(st.integers(-1, 90), st.integers(-1, 90)))
    if data.draw(st.booleans()):
        options["segment_ids"] = (documents(rng, 2, q_length, 2), documents(rng, 2, k_length, 2))
    if data.draw(st.booleans()):
        shape = (data.draw(st.integers(1, 2)), data.draw(st.integers(1, 2)), -(-q_length // 64), -(-k_length // 64))
        options.update(block_mask=rng.random(shape) < 0.6, block_size=64)
    check_attention(front, rng, make_qkv(rng, "bfloat16", q_length, k_length, batch=2), **options)


@pytest.mark.parametrize("ids", ["runs", "scattered"])
def test_segments(front, attender, rng, ids):
    segment_ids = documents(rng, 1, 420) if ids == "runs" else rng.integers(-1, 3, (1, 420), np.int32)
    check_attention(front, rng, make_qkv(rng, "float16", 420), segment_ids=segment_ids, backend=attender)


def test_segment_ids_keep_all_64_bits(attender, rng):
    segment_ids = np.repeat(np.array([[5, 5 + 2**32, 2**31]]), 30, 1)
    check_attention(TORCH, rng, make_qkv(rng, "float16", 90), segment_ids=segment_ids, backend=attender)


def test_padding_may_hold_anything(front, attender, rng):
    qkv, segment_ids = (make_qkv(rng, "float16", 100), np.where(np.arange(100) % 7 == 0, -1, 0)[None].astype(np.int32))
    options = {"segment_ids": segment_ids, "backend": attender, "grads": make_grads(rng, qkv[0])[0]}
    clean = front("attention", *qkv, **options)
    for x in (*qkv, options["grads"]):
        x[segment_ids < 0] = np.nan
    jax.tree.map(np.testing.assert_array_equal, front("attention", *qkv, **options), clean)


def test_nan_in_a_visible_key_reaches_the_output(front, attender, rng):
    q, k, v = make_qkv(rng, "bfloat16", 300)
    k[0, 200] = np.nan
    out = wide(front("attention", q, k, v, causal=True, backend=attender))
    assert np.isnan(out[0, 200:]).all() and np.isfinite(out[0, :200]).all()


@pytest.mark.parametrize("block_size", [64, 128])
def test_block_masks_differ_by_head(front, attender, rng, block_size):
    blocks = -(-400 // block_size)
    options = {"block_mask": rng.random((1, 2, blocks, blocks)) < 0.5, "block_size": block_size, "causal": True}
    check_attention(front, rng, make_qkv(rng, "bfloat16", 400), backend=attender, **options)


def test_a_query_block_without_keys(front, attender, rng):
    mask = np.array([[[[True, False], [False, False]]]])
    out, lse, dq, *_ = check_attention(front, rng, make_qkv(rng, "bfloat16", 256), block_mask=mask, backend=attender)
    assert not out[:, 128:].any() and not dq[:, 128:].any() and (lse[..., 128:] == -np.inf).all()


@pytest.mark.parametrize(
    "sizes", [{"q_length": 0, "k_length": 5}, {"q_length": 5, "k_length": 0}, {"q_length": 5, "batch": 0}]
)
def test_empty_inputs(front, attender, rng, sizes):
    qkv = make_qkv(rng, "float16", **sizes)
    (out, lse), gradients = front("attention", *qkv, return_lse=True, grads=make_grads(rng, qkv[0]), backend=attender)
    assert out.shape == qkv[0].shape and not out.any() and (lse == -np.inf).all()
    assert [x.shape for x in gradients] == [x.shape for x in qkv] and not any(x.any() for x in gradients)


@pytest.mark.parametrize("dtype", FLOATS)
def test_frameworks_agree_bit_for_bit(rng, dtype):
    qkv = make_qkv(rng, dtype, 150)
    options = {"causal": True, "return_lse": True, "grads": make_grads(rng, qkv[0]), "backend": "triton"}
    jax.tree.map(assert_same_bits, TORCH("attention", *qkv, **options), JAX("attention", *qkv, **options))


VIEWS = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "channels first": lambda x: x.transpose(1, 3).contiguous().transpose(1, 3),
    "unaligned": lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
    "fused": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "name", ["triton", GLUON, *(pytest.param(x, marks=pytest.mark.gpu) for x in ("cudnn", "flash"))]
)
def test_views(rng, view, name):
    qkv = make_qkv(rng, "bfloat16", 70, batch=2, kv_heads=2)
    grad = make_grads(rng, qkv[0])[0]
    views = [VIEWS[view](to_torch(x)).requires_grad_() for x in qkv]
    out = xkern.torch.attention(*views, causal=True, backend=name)
    gradients = torch.autograd.grad(out, views, VIEWS[view](to_torch(grad)))
    actual = [to_numpy(out), None, *map(to_numpy, gradients)]
    assert_attention(actual, *qkv, visibility(qkv[0].shape, 70, causal=True), [grad])


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [40, 64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_cudnn(front, rng, causal, dim):
    qkv = make_qkv(rng, "bfloat16", 333, 333 if causal else 215, batch=2, heads=4, kv_heads=2, dim=dim)
    check_attention(front, rng, qkv, causal=causal, backend="cudnn")


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(333, 333), (100, 333), (333, 100)])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (70, 3)}, {"window": (-1, 9)}, {"window": (9, -1)}])
def test_flash(rng, mask, lengths):
    qkv = make_qkv(rng, "float16", *lengths, heads=4, kv_heads=2, dim=96)
    if (mask, lengths) == ({"window": (9, -1)}, (333, 100)):
        with pytest.raises(ValueError, match="'flash' cannot serve this call: its window"):
            TORCH("attention", *qkv, backend="flash", **mask)
        check_attention(TORCH, rng, qkv, backend="auto", **mask)
    else:
        check_attention(TORCH, rng, qkv, backend="flash", **mask)


@pytest.mark.hopper
@pytest.mark.parametrize(("dim", "v_dim", "softcap"), [(192, 128, None), (40, 40, 2.0), (256, 256, None)])
def test_flash_is_version_4_where_that_is_installed(rng, dim, v_dim, softcap):
    pytest.importorskip("flash_attn.cute")
    assert isinstance(vendors.KERNELS["flash"](), vendors.Flash4)
    qkv = make_qkv(rng, "bfloat16", 333, kv_heads=2, dim=dim, v_dim=v_dim)
    check_attention(TORCH, rng, qkv, causal=True, softcap=softcap, backend="flash")


@pytest.mark.gpu
def test_cudnn_refuses_a_causal_mask_that_it_would_misalign(front, rng):
    with pytest.raises(ValueError, match="'cudnn' cannot serve this call: its only mask"):
        front("attention", *make_qkv(rng, "bfloat16", 64, 128), causal=True, backend="cudnn")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [40, 64, 96, 128, 256])
@pytest.mark.parametrize("mask", ["plain", "causal", "listed"])
def test_many_tiles_repeat_bit_for_bit(kernel, rng, mask, dim):
    qkv = make_qkv(rng, "bfloat16", 1500, batch=2, heads=4, kv_heads=2, dim=dim)
    listed = {"causal": True, "segment_ids": documents(rng, 2, 1500), "block_mask": rng.random((1, 4, 12, 12)) < 0.7}
    options = {**MASKS.get(mask, listed), "backend": kernel, "deterministic": kernel == "gluon"}
    check_attention(TORCH, rng, qkv, **options)
    leaves = [to_torch(x).requires_grad_() for x in qkv]
    options = {key: to_torch(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}

    def once():
        out = xkern.torch.attention(*leaves, **options)
        return torch.cat([x.flatten() for x in (out, *torch.autograd.grad(out, leaves, leaves[0]))])

    first = once()
    assert torch.stack([(once() == first).all() for _ in range(250)]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("mask", [*MASKS, "listed", "overflowing"])
def test_enough_rows_for_the_largest_tiles(front, kernel, rng, mask):
    q, k, v = make_qkv(rng, "float16" if mask == "overflowing" else "bfloat16", 421, heads=128, kv_heads=2, dim=128)
    listed = {"segment_ids": documents(rng, 1, 421), "block_mask": rng.random((1, 128, 4, 4)) < 0.7}
    if mask == "overflowing":
        q[..., 0], k[:, 300:302, :, 0] = 11, 30
    check_attention(front, rng, (q, k, v), backend=kernel, **(MASKS | {"listed": listed, "overflowing": {}})[mask])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dim"), [("bfloat16", 128), ("float16", 128), ("bfloat16", 100)])
@pytest.mark.parametrize("causal", [False, True])
def test_long_walks(front, rng, causal, dtype, dim):
    q, k, v = make_qkv(rng, dtype, 421, 32801, heads=128, kv_heads=2, dim=dim)
    if dtype == "float16":
        q[..., 0], k[:, 9000:9002, :, 0] = 11, 30  # overflows against the first tiles' maximum
    out, lse = front("attention", q, k, v, causal=causal, return_lse=True, backend="triton")
    q, out, lse = q[:, :, ::127], out[:, :, ::127], lse[:, ::127]  # one head of each group
    assert_attention([out, lse], q, k, v, visibility(q.shape, 32801, causal=causal))


@pytest.mark.hopper
def test_auto_takes_a_backend_for_each_pass(front, rng, caplog):
    qkv = make_qkv(rng, "bfloat16", 1030, heads=32, kv_heads=2, dim=192, v_dim=128)
    with caplog.at_level(logging.DEBUG, "xkern"):
        check_attention(front, rng, qkv, causal=True)
    chosen = dict.fromkeys(x for x in caplog.messages if x.startswith("backend"))
    assert list(chosen) == ["backend gluon", "backend cudnn"]


@pytest.mark.gpu
def test_tf32_follows_the_frameworks_switch(rng, request):
    qkv = make_qkv(rng, "float32", 150)
    exact = [front("attention", *qkv) for front in (TORCH, JAX)]
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    with jax.default_matmul_precision("tensorfloat32"):
        for front, full in zip((TORCH, JAX), exact, strict=True):
            assert 1e-5 < np.abs(front("attention", *qkv) - full).max() < 1e-2

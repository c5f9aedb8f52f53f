"""`mask` and `bias`, which have an entry for each pair of a query and a key."""

import itertools

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_api._runtime.framework
import xkern.jax
import xkern.torch
from tests.attention_cases import check_attention, documents, make_qkv
from tests.fronts import JAX, TORCH, to_numpy, to_torch
from tests.launches import noting
from tests.oracles import assert_same_bits, dense_attention, normal, visibility, wide


def patchy(rng, shape):
    """Hides some tiles whole, some not at all, and half of the others' pairs."""
    kinds = rng.integers(0, 3, (*shape[:2], -(-shape[2] // 64), -(-shape[3] // 64))).repeat(64, 2).repeat(64, 3)
    return kinds[:, :, : shape[2], : shape[3]] + rng.random(shape) > 1.5


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_with_every_other_option(front, backend, rng, dtype):
    qkv, bias = make_qkv(rng, dtype, 100, 144, batch=2), normal(rng, (1, 2, 100, 144), dtype)
    bias[0, 0, 90], bias[0, 1, :, 64:] = -np.inf, -np.inf
    ids = documents(rng, 2, 144, 2)
    masks = {"mask": patchy(rng, (2, 1, 100, 144)), "segment_ids": (ids[:, 44:], ids), "window": (120, 9)}
    masks |= {"block_mask": rng.random((1, 2, 2, 3)) < 0.8, "block_size": 64}
    learned = {"sinks": normal(rng, 2), "key_bias": normal(rng, (2, 144, 1)), "bias": bias}
    check_attention(front, rng, qkv, **masks, **learned, softcap=5.0, dropout=0.2, seed=3, backend=backend)


@pytest.mark.hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_gluon_with_dropout_and_every_other_mask(front, rng, dim, v_dim):
    qkv, ids = make_qkv(rng, "bfloat16", 300, 528, batch=2, heads=4, dim=dim, v_dim=v_dim), documents(rng, 2, 528, 2)
    masks = {"mask": patchy(rng, (2, 4, 300, 528)), "segment_ids": (ids[:, 228:], ids), "window": (400, 9)}
    masks |= {"block_mask": rng.random((1, 4, 5, 9)) < 0.8, "block_size": 64}
    check_attention(front, rng, qkv, **masks, dropout=0.2, seed=3, backend="gluon")


@pytest.mark.hopper
@pytest.mark.parametrize("deterministic", [False, True])
def test_gluon_with_any_axes_of_the_mask_broadcast(rng, deterministic):
    qkv = make_qkv(rng, "float16", 261, 391, batch=2, dim=128)
    for shape in itertools.product((1, 2), (1, 2), (1, 261), (1, 391)):
        mask = (rng.random(shape) < 0.6) | (np.prod(shape) == 1)
        check_attention(TORCH, rng, qkv, mask=mask, deterministic=deterministic, backend="gluon")


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_with_blocks_for_each_query(backend, rng, name):
    qkv, indices = make_qkv(rng, "bfloat16", 40, 192), np.tile(np.int32([2, 0]), (1, 1, 40, 1))
    indices[0, 0, 35:, 1] = -1
    array = rng.random((40, 192)) < 0.5 if name == "mask" else normal(rng, (40, 192))
    check_attention(TORCH, rng, qkv, block_indices=indices, backend=backend, dropout=0.1, seed=1, **{name: array})


@settings(max_examples=10)
@given(st.data())
def test_any_axes_broadcast(backend, data):
    rng, sizes = np.random.default_rng(0), [2, 2, *(data.draw(st.sampled_from([1, 17, 64, 80])) for _ in range(2))]
    mask_shape, bias_shape = (
        tuple(data.draw(st.sampled_from([n, 1])) for n in sizes)[data.draw(st.integers(0, 2)) :] for _ in range(2)
    )
    qkv = make_qkv(rng, "float32", *sizes[2:], batch=2, dim=16)
    options = {
        "mask": rng.random(mask_shape) < 0.8,
        "bias": normal(rng, bias_shape),
        "causal": data.draw(st.booleans()),
    }
    check_attention(TORCH, rng, qkv, backend=backend, **options)


def test_both_frameworks_give_the_same_bits(rng):
    qkv = make_qkv(rng, "float16", 70, 130)
    options = {"mask": patchy(rng, (1, 2, 70, 130)), "bias": normal(rng, (70, 130), "float16"), "backend": "triton"}
    results = (check_attention(front, np.random.default_rng(1), qkv, **options) for front in (TORCH, JAX))
    for a, b in zip(*results, strict=True):
        assert_same_bits(a, b)


def test_views_are_read_in_place(rng):
    q, k, v = map(to_torch, make_qkv(rng, "bfloat16", 40, 48, batch=2))
    bias = to_torch(normal(rng, (40, 49, 2)))[:, 1:].permute(2, 0, 1)[None].expand(2, -1, -1, -1)  # as T5 makes it
    mask = to_torch(rng.random((48, 80)) < 0.7).T[::2].expand(2, 2, -1, -1)
    expected = xkern.torch.attention(q, k, v, mask=mask.contiguous(), bias=bias.contiguous(), backend="triton")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = xkern.torch.attention(q, k, v, mask=mask, bias=bias, backend="triton")
    assert torch.equal(out, expected) and "aten::copy_" not in {event.name for event in profile.events()}


def test_hidden_tiles_are_never_read(rng):
    q, k, v = make_qkv(rng, "bfloat16", 64, 256)
    mask, grad = np.ones((64, 256), bool), normal(rng, q.shape, "bfloat16")
    mask[:, 128:] = False
    expected = TORCH("attention", q, k, v, mask=mask, grads=grad, backend="triton")
    k[:, 128:] = v[:, 128:] = np.nan
    out, grads = TORCH("attention", q, k, v, mask=mask, grads=grad, backend="triton")
    for a, b in zip((out, *grads), (expected[0], *expected[1]), strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("low", [-1e9, np.finfo("float32").min])
def test_a_row_that_a_huge_bias_hides_takes_the_mean_as_in_fp32_attention(backend, rng, dtype, low):
    qkv, bias = make_qkv(rng, dtype, 8, 80), np.zeros((8, 80), "float32")
    bias[3], bias[5, :70] = low, low
    grad = normal(rng, qkv[0].shape, dtype)
    out, grads = TORCH("attention", *qkv, bias=bias, grads=grad, backend=backend)
    expected = dense_attention(*qkv, visibility(qkv[0].shape, 80), "float32", [grad], bias=bias)
    np.testing.assert_allclose(wide(out[0, 3, 0]), wide(qkv[2][0, :, 0]).mean(0), atol=1e-3)
    for ours, theirs in zip((out, *grads), expected[:1] + expected[2:], strict=True):
        np.testing.assert_allclose(wide(ours), theirs, atol=4e-3 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(8, 600), (130, 300)])
@pytest.mark.parametrize(("dtype", "low"), [("float16", -6e7), ("float16", -1e9), ("bfloat16", -1e30)])
def test_a_huge_key_bias_hides_its_keys(attender, rng, queries, keys, dtype, low):
    qkv, hidden = make_qkv(rng, dtype, queries, keys, heads=1), np.arange(keys) < 200
    bias = np.where(hidden, low, 0).astype("float32")[None, :, None]
    out = TORCH("attention", *qkv, key_bias=bias, backend=attender)
    expected = dense_attention(*qkv, visibility(qkv[0].shape, keys, mask=~hidden), "float64")[0]
    np.testing.assert_allclose(wide(out), expected, atol=1e-2)


def test_a_query_that_the_bias_leaves_no_key_may_have_any_gradient(backend, rng):
    qkv, bias = make_qkv(rng, "bfloat16", 64, 64), np.zeros((64, 64), "float32")
    bias[7], grad = -np.inf, normal(rng, qkv[0].shape, "bfloat16")
    grad[:, 7] = np.nan
    out, grads = TORCH("attention", *qkv, bias=bias, grads=grad, backend=backend)
    assert not out[:, 7].any() and all(np.isfinite(wide(x)).all() for x in grads)


@pytest.mark.parametrize("traced", [False, True])
def test_a_constant_bias_costs_no_gradient(rng, monkeypatch, traced):
    kernels = []
    monkeypatch.setattr(torch_api._runtime.framework, "launcher", noting(lambda plan: kernels.append(plan.kernel)))
    (q, k, v), bias = map(to_torch, make_qkv(rng, "bfloat16", 8)), to_torch(normal(rng, (1, 1, 8, 8)))

    def loss(q, bias):
        return xkern.torch.attention(q, k, v, bias=bias, backend="triton").sum()

    for count, learns in enumerate((False, True)):
        function = torch.compile(loss, backend="aot_eager", fullgraph=True) if traced else loss
        function(q.requires_grad_(), bias.requires_grad_(learns)).backward()
        assert kernels.count("attention.bias_grad.bias_grad") == count and (bias.grad is not None) == learns


def in_fp64(q, k, v, bias):
    heads_first = (torch.tensor(x, dtype=torch.float64).transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, bias, enable_gqa=True)


def test_jax_maps_over_a_bias_and_spares_a_constant_ones_gradient(rng):
    (q, k, v), biases = make_qkv(rng, "float32", 8, batch=2), normal(rng, (3, 1, 2, 8, 8))

    def loss(q, bias, backend="portable"):
        return (xkern.jax.attention(q, k, v, bias=bias, backend=backend) ** 2).sum()

    leaves = torch.tensor(biases, dtype=torch.float64, requires_grad=True)
    expected = torch.autograd.grad(sum(in_fp64(q, k, v, x).square().sum() for x in leaves), leaves)[0]
    np.testing.assert_allclose(jax.vmap(jax.grad(loss, 1), (None, 0))(q, biases), expected, atol=1e-5)
    gradients = [str(jax.make_jaxpr(jax.grad(loss, n), 2)(q, biases[0], "triton")) for n in (0, (0, 1))]
    assert gradients[0].count("custom_vmap_call") < gradients[1].count("custom_vmap_call")


def test_under_torch_func(rng):
    qkv, biases = make_qkv(rng, "float32", 8, kv_heads=2), to_torch(normal(rng, (3, 8, 8)))
    q, k, v = map(to_torch, qkv)
    ours = torch.vmap(lambda x: xkern.torch.attention(q, k, v, bias=x))(biases.requires_grad_()).square().sum()
    theirs = sum(in_fp64(*qkv, x.cpu().double()).square().sum() for x in biases)
    grads = [to_numpy(torch.autograd.grad(x, biases)[0]) for x in (ours, theirs)]
    np.testing.assert_allclose(*grads, atol=1e-5)

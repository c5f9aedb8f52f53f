"""Values at the ends of a dtype's range."""

import ml_dtypes
import numpy as np
import pytest

from tests.attention.problems import obstacle
from tests.attention_cases import check_attention, make_grads, make_qkv
from tests.format_oracle import FORMATS
from tests.fronts import FLOATS
from tests.machine import GPU
from tests.oracles import assert_attention, assert_same_bits, dense_attention, visibility, wide
from xkern.attention.block import Band


@pytest.mark.parametrize("softcap", [256, 1e7, 1e30])
def test_a_large_softcap(front, rng, attender, softcap):
    check_attention(front, rng, make_qkv(rng, "bfloat16", 70), softcap=softcap, backend=attender)


def test_an_unreachable_softcap_is_none(front, rng, backend):
    qkv = make_qkv(rng, "float32", 40)
    assert_attention([front("attention", *qkv, softcap=1e300, backend=backend)], *qkv, visibility(qkv[0].shape, 40))


@pytest.mark.parametrize("name", ["triton", "auto"] if GPU else ["triton"])
@pytest.mark.parametrize(("queries", "keys"), [(192, 2**20), (64, 2**20)] if GPU else [(3, 500), (3, 512)])
def test_faint_fp16_weights_add_up(front, rng, name, queries, keys, monkeypatch):
    """One key's logit is 17.5 above the rest, so that fp16 rounds each other weight to zero. One size decodes."""
    if not GPU:
        monkeypatch.setattr("xkern.attention.select._MANY_KEYS", 400)
    q, k, v = (np.zeros((1, length, 1, 128 if GPU else 16), np.float16) for length in (queries, keys, keys))
    q[..., 0], k[:, 0, :, 0], k[:, 1:, :, 1], v[:, 1:] = 1, 17.5, 64, 1 if GPU else 2048
    grad = np.full(q.shape, 2.0**-7 if GPU else 2.0**-16, np.float16)
    out, (q_grad, _, _) = front("attention", q, k, v, scale=1, grads=grad, backend=name)
    exact = dense_attention(q[:, :1], k, v, np.ones((1, 1, 1, keys), bool), "float64", [grad[:, :1]], scale=1)
    assert exact[0].min() == pytest.approx(0.026, rel=0.02)
    np.testing.assert_allclose(wide(out), exact[0].repeat(queries, 1), rtol=2**-10)
    np.testing.assert_allclose(wide(q_grad)[..., 1], exact[2].repeat(queries, 1)[..., 1], rtol=2**-9)
    check_attention(front, rng, make_qkv(rng, "float16", 70, 2**16 + 9 if GPU else 410), causal=True, backend=name)


@pytest.mark.parametrize("name", ["cudnn", "flash"])
def test_vendors_refuse_blocks_in_which_faint_weights_would_show(name):
    shorter, longer = (obstacle(name, Band(64, keys, -63, keys - 1)) for keys in (2**18, 2**20))
    assert shorter is None and "fp16 weights" in longer


@pytest.mark.parametrize(
    "mask",
    [
        {"causal": True},
        {"window": (3, 2)},
        {"segment_ids": (np.arange(40, dtype=np.int32)[None] // 7, np.arange(30, dtype=np.int32)[None] // 9)},
        {"causal": True, "block_mask": np.ones((1, 1, 1, 1), bool)},
    ],
    ids=["causal", "window", "segments", "blocks"],
)
def test_the_gradient_of_a_row_without_keys_is_never_read(front, rng, attender, mask):
    qkv = make_qkv(rng, "bfloat16", 40, 30)
    (grad, lse_grad), visible = make_grads(rng, qkv[0]), visibility(qkv[0].shape, 30, **mask)
    blind = ~visible.any(-1)[0, 0]
    assert blind.any()
    results = []
    for value in (0, np.nan):
        grad[:, blind], lse_grad[:, :, blind] = value, value
        results.append(front("attention", *qkv, return_lse=True, grads=(grad, lse_grad), backend=attender, **mask)[1])
    for clean, spoilt in zip(*results, strict=True):
        assert np.isfinite(wide(spoilt)).all()
        assert_same_bits(clean, spoilt)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_makes_no_finite_value_infinite(front, backend, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    x = np.repeat(np.array([largest, -largest, 0.916 * largest], dtype), 128)
    for name in FORMATS:
        decoded = front("dequantize", *front("quantize", x, name), name, dtype=front.dtype(dtype), backend=backend)
        for ours in (decoded, front("all_reduce", x, name, backend=backend)):
            np.testing.assert_allclose(wide(ours), wide(x), rtol=0.1, err_msg=name)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8_e5m2", "int8"])
def test_an_fp16_sum_is_infinite_only_if_it_overflows(ranked, backend, name):
    terms = np.array([[60000, 60000, 60000, 65504], [0, 1000, 60000, 0]], np.float16).repeat(128, 1)
    for ours in ranked.on_ranks("all_reduce", [((x, name), {"backend": backend}) for x in terms]):
        np.testing.assert_allclose(wide(ours[::128]), [60000, 61000, np.inf, 65504], rtol=0.1)


@pytest.mark.parametrize(("dtype", "value"), [("int8", 300), ("int8", -129), ("uint8", 256), ("float32", 1e39)])
def test_a_value_that_the_dtype_cannot_hold_raises(front, dtype, value):
    x = np.ones((1, 3), dtype)
    with pytest.raises(ValueError, match="value is"):
        front("addcmul", x, x, x, value=value)
    with pytest.raises(ValueError, match="pad_value is"):
        front("to_ring_order", x, 2, "contiguous", pad_value=value)


def test_a_negative_value_subtracts_among_unsigned_operands(front):
    x = np.full(2, 3, np.uint8)
    assert front("addcmul", 10 * x, x, x, value=-2).tolist() == [12, 12]

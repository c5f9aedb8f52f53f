import numpy as np
import pytest

from tests.fronts import JAX, TORCH

Q, LSE, X = (np.zeros((1, 4, 2, 8), np.float16), np.zeros((1, 2, 4), np.float32), np.zeros((4, 128), np.float32))
BOUNDS, MASK = np.array([0, 4], np.int32), np.ones((1, 1, 1, 1), bool)
QKV, IDS, BIAS, INDICES = (Q, Q, Q), np.zeros((1, 4), np.int32), Q[..., 0], np.zeros((1, 2, 4, 3), np.int32)

LISTS = np.zeros((1, 4, 2), np.int32)
BAD_CALLS = [
    ("attention", (Q[0], Q, Q), {}, "q has shape (4, 2, 8); it must be [B, Sq, Hq, D]"),
    ("attention", (Q, Q.astype(np.float32), Q), {}, "k has dtype float32; it must be float16"),
    ("attention", (Q, Q, Q[:, :3]), {}, "v has shape (1, 3, 2, 8); it must be [1, 4, 2, Dv] with Dv from 1 to 512"),
    ("attention", (Q, Q, Q[..., :1].repeat(513, 3)), {}, "with Dv from 1 to 512"),
    ("attention", (Q[..., :1].repeat(513, 3),) * 3, {}, "with D from 1 to 512"),
    ("attention", QKV, {"sinks": LSE[0, 0]}, "sinks has shape (4,); it must be (2,)"),
    ("attention", QKV, {"sinks": BOUNDS}, "sinks has dtype int32; it must be float16 or bfloat16 or float32"),
    (
        "attention",
        QKV,
        {"key_bias": LSE},
        "key_bias has shape (1, 2, 4); it must be [1, 4, Hb] with Hb one of 1, 2 and 2",
    ),
    ("attention", QKV, {"key_bias": Q[..., 0, 0]}, "key_bias has shape (1, 4); it must be [1, 4, Hb]"),
    ("attention", QKV, {"key_bias": Q[..., 0] > 0}, "key_bias has dtype bool"),
    (
        "attention",
        QKV,
        {"key_bias": Q[..., 0], "backend": "cudnn"},
        "'cudnn' cannot serve this call: it takes no key_bias",
    ),
    ("attention", QKV, {"deterministic": True, "backend": "cudnn"}, "its backward pass does not repeat bit for bit"),
    ("attention", QKV, {"deterministic": 1}, "deterministic is of type int; it must be a bool"),
    ("attention", QKV, {"scale": LSE[0, 0]}, "scale has shape (4,); it must be ()"),
    ("attention", (Q[:, :, :1], Q, Q), {}, "with Hkv a divisor of 1"),
    ("attention", (Q, [1], Q), {}, "k is of type list; it must be an array"),
    ("attention", QKV, {"window": (-2, 0)}, "window[0] is -2; it must be at least -1"),
    ("attention", QKV, {"softcap": 0}, "softcap is 0; it must be positive, or None"),
    ("attention", QKV, {"scale": np.nan}, "scale is nan; it must be finite"),
    ("attention", QKV, {"causal": 1}, "causal is of type int; it must be a bool"),
    ("attention", QKV, {"segment_ids": BOUNDS}, "segment_ids has shape (2,); it must be (1, 4)"),
    ("attention", QKV, {"block_mask": MASK.repeat(2, 3)}, "it must be [1 or 1, 2 or 1, 1, 1]"),
    ("attention", QKV, {"block_size": 32}, "block_size is 32; it must be one of 64, 128"),
    ("attention", (Q.astype(np.float32),) * 3, {"backend": "cudnn"}, "backend 'cudnn' cannot serve this call"),
    ("attention", QKV, {"mask": MASK.repeat(3, 3)}, "mask has shape (1, 1, 1, 3); it must be broadcastable to [1, 2,"),
    ("attention", QKV, {"mask": LSE}, "mask has dtype float32; it must be bool"),
    ("attention", QKV, {"bias": MASK}, "bias has dtype bool"),
    ("attention", QKV, {"bias": LSE[None, None]}, "bias has shape (1, 1, 1, 2, 4); it must be broadcastable"),
    ("attention", QKV, {"dropout": 1.0, "seed": 0}, "dropout is 1.0; it must be at least 0, and under 1"),
    ("attention", QKV, {"dropout": 0.1, "seed": 0.5}, "seed is of type float"),
    ("attention", QKV, {"dropout": 0.1, "seed": 2**64}, "an integer of at most 64 bits"),
    ("attention", QKV, {"dropout": 0.1, "seed": BOUNDS}, "seed has shape (2,); it must be ()"),
    ("attention", QKV, {"dropout": 0.1, "seed": 0, "backend": "cudnn"}, "it takes no dropout"),
    ("cached_attention", (*QKV, IDS, IDS), {"page_table": IDS[:, :2]}, "with page_size a multiple of 16"),
    ("cached_attention", (*QKV, IDS, IDS), {"page_table": IDS.T}, "page_table has shape (4, 1); it must be [1, P]"),
    ("cached_attention", (*QKV, IDS, IDS[:, :3]), {"page_table": IDS[:, :1]}, "(1, 3); it must be (1, 4)"),
    ("ring_attention", QKV, {"layout": "spiral"}, "layout is 'spiral'"),
    ("ring_attention", QKV, {"joint_len": 1, "causal": True}, "0 when causal or window is given"),
    ("ring_attention", QKV, {"seq_len": 5}, "seq_len is 5; it must be at most 4"),
    (
        "attention",
        QKV,
        {"block_indices": INDICES[:, :1]},
        "block_indices has shape (1, 1, 4, 3); it must be [1, 2, 4, top_k]",
    ),
    ("attention", QKV, {"block_indices": INDICES > 0}, "block_indices has dtype bool"),
    ("attention", QKV, {"block_indices": INDICES, "block_mask": MASK}, "block_indices and block_mask are both given"),
    ("attention", QKV, {"block_indices": INDICES, "backend": "cudnn"}, "it takes no block_indices"),
    ("cached_attention", (*QKV, IDS[0], IDS), {}, "q_positions has shape (4,); it must be (1, 4)"),
    ("cached_attention", (*QKV, IDS, BIAS[..., 0]), {}, "k_positions has dtype float16"),
    ("parallel_cached_attention", (*QKV, None, None), {}, "q_positions is of type NoneType"),
    ("nosa_select_blocks", (Q, Q, BIAS), {"top_k": 16}, "query_top_k is 33; it must be at most top_k, 16"),
    ("nosa_select_blocks", (Q, Q, BIAS[..., :1]), {}, "key_bias has shape (1, 4, 1); it must be (1, 4, 2)"),
    ("nosa_select_blocks", (Q, Q, BIAS), {"stride": 0}, "stride is 0; it must be at least 1"),
    ("nosa_select_blocks", (Q, Q, BIAS), {"pooled": (Q,)}, "it must be a pair of the pooled keys and the pooled bias"),
    (
        "nosa_select_blocks",
        (Q, Q, BIAS),
        {"pooled": (Q, BIAS)},
        "pooled[0] has shape (1, 4, 2, 8); it must be (1, 0, 2, 8)",
    ),
    ("parallel_attention", QKV, {"sparse": True}, "sparse is of type bool; it must be a dict"),
    ("parallel_attention", QKV, {"sparse": {"treshold": 1}}, "a key of sparse is 'treshold'"),
    ("parallel_attention", QKV, {"sparse": {"threshold": 2}}, "threshold is 2; it must be from 0 to 1"),
    ("parallel_attention", QKV, {"sparse": {}, "strategy": "ring"}, "'ulysses' or 'auto' when sparse is given"),
    ("parallel_attention", QKV, {"sparse": {}, "block_mask": MASK}, "sparse and block_mask are both given"),
    ("parallel_attention", QKV, {"sparse": {"block_size": 64}, "block_size": 128}, "it must be 128, as block_size is"),
    ("from_ring_order", (Q, 3, "zigzag"), {}, "a multiple of 6 long on axis 1"),
    ("lse_merge", (Q, LSE, Q, LSE), {"lse_layout": "sh"}, "lse_a has shape (1, 2, 4); it must be (1, 4, 2)"),
    ("lse_merge", (Q, LSE, Q, LSE.astype(np.float16)), {}, "lse_b has dtype float16; it must be float32"),
    ("addcmul", (X, X[:3], X), {}, "tensor1 has shape (3, 128); it must be broadcastable with (4, 128)"),
    ("addcmul", (X, X, X), {"backend": "cudnn"}, "it must be one of 'auto', 'triton', 'portable'"),
    ("addcmul", (BOUNDS,) * 3, {"backend": "triton"}, "backend 'triton' cannot serve this call"),
    ("mean_pool", (X, BOUNDS, 4), {"stride": 0}, "stride is 0; it must be at least 1"),
    ("nosa_mean_pooling", (Q, BOUNDS, 4), {}, "cis_score has shape (1, 4, 2, 8); it must be [N, H]"),
    ("quantize", (X[:, :100],), {}, "with H a multiple of 128 for int8"),
    ("quantize", (X, "int3"), {}, "format is 'int3'"),
    ("quantize", (X,), {"scale_rounding": "floor"}, "'ceil' for int8"),
    ("dequantize", (X.astype(np.int8), X, "int8"), {}, "scales has shape (4, 128); it must be (4, 1)"),
    ("reduce_scatter", (X,), {"op": "max"}, "op is 'max'; it must be one of 'sum', 'mean'"),
    ("estimate_block_mask", (Q, Q), {"threshold": 1.5}, "threshold is 1.5; it must be from 0 to 1"),
    ("block_density", (Q,), {}, "mask has dtype float16; it must be bool"),
    ("gated_delta_rule", (*QKV, BIAS, None), {}, "beta is of type NoneType; it must be an array"),
    ("gated_delta_rule", (*QKV, LSE, BIAS), {}, "g has shape (1, 2, 4); it must be (1, 4, 2)"),
    ("gated_delta_rule", (*QKV, BIAS, BIAS), {"initial_state": Q}, "initial_state has dtype float16"),
    ("linear_attention", (*QKV, Q), {}, "g has shape (1, 4, 2, 8); it must be (1, 4, 2)"),
    ("linear_attention", (Q, Q, Q[:, :, :1]), {}, "with H a multiple of 2"),
    ("linear_attention", (Q.repeat(33, 3),) * 3, {}, "with K from 1 to 256"),
    ("parallel_linear_attention", QKV, {"layout": "striped"}, "layout is 'striped'"),
    ("topk_attention", (Q, Q, None, LISTS), {}, "either v, or v=None and the value_size"),
    ("topk_attention", (*QKV, LISTS), {"value_size": 8}, "either v, or v=None and the value_size"),
    ("topk_attention", (Q, Q, None, LISTS), {"value_size": 9}, "value_size is 9; it must be at most 8"),
    ("topk_attention", (*QKV, LISTS[:, :3]), {}, "indices has shape (1, 3, 2); it must be [1, 4, T]"),
    ("topk_attention", (*[Q.repeat(73, 3)] * 2, Q, LISTS), {}, "with D from 1 to 576"),
    ("select_topk", (Q, Q, BIAS, LISTS[..., 0], LISTS[..., 0], 2), {}, "it must be [1, Sk, 8]"),
    ("select_topk", (Q, Q[:, :, 0], BIAS, LISTS[..., 0], LISTS[..., 0], 0), {}, "top_k is 0; it must be at least 1"),
    ("causal_conv", (BIAS, X), {}, "weight has shape (4, 128); it must be [2, W]"),
    ("causal_conv", (LSE, X), {"activation": "gelu"}, "activation is 'gelu'"),
]


@pytest.mark.parametrize(("function", "arguments", "keywords", "text"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_both_frameworks_say_the_same(function, arguments, keywords, text):
    errors = []
    for front in (TORCH, JAX):
        with pytest.raises((ValueError, TypeError)) as caught:
            front(function, *arguments, **keywords)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1] and text in errors[0][1]


def test_the_default_backend_applies_where_an_op_has_it(front, monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", "cudnn")
    assert (front("addcmul", X + 1, X + 2, X + 3) == 7).all()
    with pytest.raises(ValueError, match="'cudnn' cannot serve"):
        front("attention", *[Q.astype(np.float32)] * 3)
    monkeypatch.setenv("XKERN_BACKEND", "cuda")
    with pytest.raises(ValueError, match="XKERN_BACKEND is 'cuda'"):
        front("addcmul", X, X, X)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("function", "arguments", "keywords", "text"),
    [
        ("ring_attention", QKV, {"layout": "striped", "block_mask": MASK}, "'contiguous' or 'zigzag' when"),
        ("ring_attention", QKV, {"block_mask": MASK}, "a multiple of 128 sharded rows, such as 128"),
        ("ring_attention", (Q[:, :3],) * 3, {"layout": "zigzag"}, "an even number of sharded rows"),
        ("reduce_scatter", (X[:3],), {}, "a multiple of 2, the rank count"),
        ("quant_reduce_scatter", (X[:3].astype(np.int8), X[:3, :1], "int8"), {}, "BS a multiple of 2"),
    ],
)
def test_shards_that_do_not_fit_the_ranks(function, arguments, keywords, text):
    with pytest.raises(ValueError, match=text):
        JAX.on_ranks(function, [(arguments, keywords)] * 2)

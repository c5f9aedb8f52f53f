import sys
import types

import numpy as np
import pytest
import torch

import xkern.torch as xk
from tests import pools
from tests.attention_cases import make_grads, make_qkv
from tests.fronts import TORCH, to_numpy, to_torch
from tests.machine import DEVICE, GPU
from tests.oracles import assert_attention, dense_attention, shard_positions, visibility
from torch_api._runtime.vendors import PackagedFlash
from xkern.attention.backends.vendor import Scores
from xkern.attention.block import ResultAndGrad

SLOPES = np.array([0.5, 0.0625], np.float32)
LIGHTX2V = xk.RingAttnWeight()


def _apply(qkv, bounds, size):
    return to_numpy(LIGHTX2V.apply(*map(to_torch, qkv), 4, bounds, None, pools.GROUPS[size]))


@pytest.mark.parametrize("bounds", [[0, 6, 9], [0, 6, 6], [0, 6], [0, 4]], ids=str)
@pytest.mark.parametrize("size", [1, 2])
def test_lightx2v_image_text_and_padding(torch_ranks, rng, size, bounds):
    length = 4 * size + bounds[-1] - 4
    qkv, out = make_qkv(rng, "float16", length, kv_heads=2), np.empty((1, length, 2, 32), np.float16)
    rows = [np.r_[4 * rank : 4 * rank + 4, 4 * size : length] for rank in range(size)]
    calls = [([x[0, mine] for x in qkv], torch.tensor(bounds) if size == 1 else bounds, size) for mine in rows]
    mask = visibility(out.shape, length, segment_ids=(np.arange(length) >= 4 * size + bounds[1] - 4)[None] * 1)
    for mine, result in zip(rows, torch_ranks.map(_apply, calls), strict=True):
        assert result.shape == (bounds[-1], 64)
        out[0, mine] = result.reshape(-1, 2, 32)
    assert_attention([out], *qkv, mask)


def test_lightx2v_refuses_rows_that_the_bounds_miss():
    with pytest.raises(ValueError, match=r"cu_seqlens_qkv is \[0, 6\]; it must be \[0, 9\]"):
        LIGHTX2V.apply(*[torch.ones(9, 2, 8)] * 3, 4, [0, 6])


@pytest.mark.parametrize("rows", [None, slice(3, None), [0, 4]], ids=str)
def test_lightx2v_running_merge(rng, rows):
    qkv = make_qkv(rng, "float32", 6, 10)
    q, k, v = map(to_torch, qkv)
    first = LIGHTX2V.ring_attn_sub(q, k[:, :4], v[:, :4])
    kept, where = first[0].clone(), None if rows is None else (slice(None), rows)
    with pytest.raises(ValueError, match="slice_"):
        LIGHTX2V.update_out_and_lse(None, None, *first, slice_=slice(1))
    second = LIGHTX2V.ring_attn_sub(q if rows is None else q[where], k[:, 4:], v[:, 4:])
    out, lse = LIGHTX2V.update_out_and_lse(*LIGHTX2V.update_out_and_lse(None, None, *first), *second, where)
    mask = visibility(q.shape, 10)
    mask[..., 4:] = np.isin(np.arange(6), np.arange(6)[rows or slice(None)])[:, None]
    assert lse.shape == (1, 6, 2, 1) and torch.equal(first[0], kept)
    assert_attention([to_numpy(out), to_numpy(lse[..., 0].mT)], *qkv, mask)


def _ring_flash(name, packing, qkv, grad, bounds, keywords, size):
    q, k, v = leaves = [to_torch(x).requires_grad_() for x in qkv]
    packed = {"": (q, k, v), "kvpacked_": (q, torch.stack([k, v], -3)), "qkvpacked_": (torch.stack(leaves, -3),)}
    lengths = () if bounds is None else (to_torch(bounds), int(np.diff(bounds).max()))
    function = getattr(xk, f"{name}_{packing}func")
    keywords = {key: to_torch(x) if isinstance(x, np.ndarray) else x for key, x in keywords.items()}
    out, lse, _ = function(*packed[packing], *lengths, 0.0, 0.3, True, group=pools.GROUPS[size], **keywords)
    return [to_numpy(x) for x in (out, lse, *torch.autograd.grad(out, leaves, to_torch(grad)))]


@pytest.mark.parametrize(
    ("packing", "keywords"),
    [
        ("", {}),
        ("kvpacked_", {"window_size": (7, 0)}),
        ("qkvpacked_", {"deterministic": True}),
        ("", {"alibi_slopes": SLOPES}),
        ("", {"alibi_slopes": SLOPES, "window_size": (7, 0)}),
    ],
    ids=["plain", "kv-window", "qkv-deterministic", "alibi", "alibi-window"],
)
@pytest.mark.parametrize(
    ("name", "layout", "lengths"),
    [
        ("ring_flash_attn", "contiguous", [48]),
        ("zigzag_ring_flash_attn", "zigzag", [48]),
        ("stripe_flash_attn", "striped", [48]),
        ("ring_flash_attn_varlen", "contiguous", [9, 0, 30, 3]),
        ("zigzag_ring_flash_attn_varlen", "zigzag", [12, 0, 30, 6]),
    ],
)
def test_ring_flash_attn(torch_ranks, rng, name, layout, lengths, packing, keywords):
    size, starts, varlen = 3, np.cumsum([0, *lengths]), "varlen" in name
    qkv = make_qkv(rng, "bfloat16", starts[-1], kv_heads=2)
    grad, batch = make_grads(rng, qkv[0])[0], 0 if varlen else slice(None)
    by_document = [
        [start + x for x in shard_positions(layout, size, n)] for start, n in zip(starts, lengths, strict=False)
    ]
    rows = [np.concatenate(pieces) for pieces in zip(*by_document, strict=True)]
    rest = (starts.astype(np.int32) // size if varlen else None, keywords | {"return_attn_probs": True}, size)
    calls = [(name, packing, [x[batch, mine] for x in qkv], grad[batch, mine], *rest) for mine in rows]
    actual, back = [], np.argsort(np.concatenate(rows))
    for index, column in enumerate(zip(*torch_ranks.map(_ring_flash, calls), strict=True)):
        axis = -1 if index == 1 else -3
        joined = np.concatenate(column, axis).take(back, axis)
        actual.append(joined[None] if varlen else joined)
    ids = np.repeat(np.arange(len(lengths)), lengths)[None]
    mask = visibility(grad.shape, starts[-1], True, keywords.get("window_size"), ids)
    assert_attention(actual, *qkv, mask, [grad], scale=0.3, slopes=keywords.get("alibi_slopes"))


def test_alibi_without_a_causal_mask_raises():
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        xk.ring_flash_attn_func(*[torch.ones(1, 2, 1, 8)] * 3, alibi_slopes=torch.ones(1))


def test_they_have_dropout():
    q, bounds = torch.randn(1, 9, 2, 8), torch.tensor([0, 9])
    calls = (
        lambda: xk.attention(q, q, q, dropout=0.5),
        lambda: xk.ring_flash_attn_func(q, q, q, 0.5),
        lambda: xk.ring_flash_attn_varlen_func(q[0], q[0], q[0], bounds, 9, 0.5)[None],
        lambda: xk.RingAttnWeight().ring_attn_sub(q, q, q, 0.5)[0],
    )
    expected, *results = (torch.manual_seed(0) and call() for call in calls)
    assert not torch.allclose(expected, xk.attention(q, q, q))
    torch.testing.assert_close(results, [expected] * 3)


@pytest.mark.parametrize(("bounds", "text"), [([0, 3, 6], "even"), ([0, 2, 4], "from 0 to 6"), ([0, 6], "at least 6")])
def test_wrong_varlen_bounds_raise(bounds, text):
    with pytest.raises(ValueError, match=text):
        xk.zigzag_ring_flash_attn_varlen_func(*[torch.ones(6, 1, 8)] * 3, torch.tensor(bounds), 4)


def test_the_flash_attn_adapter_against_a_stand_in(rng, monkeypatch):
    """The stand-in has the signatures of flash-attn 2.8's two private functions."""

    def dense(q, k, v, grads, scale, causal, left, right, softcap):
        mask = visibility(q.shape, k.shape[1], causal, (left, right))
        results = dense_attention(*map(to_numpy, (q, k, v)), mask, "float32", grads, scale, softcap or None)
        return [torch.tensor(x, dtype=torch.float32, device=DEVICE) for x in results]

    def forward(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size_left,
        window_size_right,
        softcap,
        alibi_slopes,
        return_softmax,
    ):
        assert (dropout_p, alibi_slopes, return_softmax) == (0, None, False)
        return (*dense(q, k, v, None, softmax_scale, causal, window_size_left, window_size_right, softcap), None, None)

    def backward(
        dout,
        q,
        k,
        v,
        out,
        softmax_lse,
        dq,
        dk,
        dv,
        dropout_p,
        softmax_scale,
        causal,
        window_size_left,
        window_size_right,
        softcap,
        alibi_slopes,
        deterministic,
    ):
        assert (dropout_p, alibi_slopes, deterministic) == (0, None, False)
        results = dense(q, k, v, [to_numpy(dout)], softmax_scale, causal, window_size_left, window_size_right, softcap)
        torch.testing.assert_close([out, softmax_lse], results[:2])
        for destination, result in zip((dq, dk, dv), results[2:], strict=True):
            destination.copy_(result)

    interface = types.SimpleNamespace(_flash_attn_forward=forward, _flash_attn_backward=backward)
    monkeypatch.setitem(sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_interface=interface))
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", interface)
    qkv, kernel, options = make_qkv(rng, "float32", 9, 12), PackagedFlash(), ((4, 1), Scores(0.3, 2.0))
    grad, tensors = make_grads(rng, qkv[0])[0], list(map(TORCH.array, qkv))
    results = kernel.forward(*tensors, *options)
    gradients = kernel.backward(*tensors, ResultAndGrad(*results, to_torch(grad), None), *options)
    mask = visibility(grad.shape, 12, window=(4, 1))
    assert kernel.missing(types.SimpleNamespace(dim=32, v_dim=32)) is None
    assert_attention(list(map(to_numpy, (*results, *gradients))), *qkv, mask, [grad], scale=0.3, softcap=2.0)


def _apply_new(rank, size, qkv, with_queries):
    """Ten image rows, of which nine are real, and three of text."""
    image, text = ([to_torch(x[0, rows]) for x in qkv] for rows in (slice(5 * rank, 5 * rank + 5), slice(10, None)))
    options = {"attention_kwargs": {"softmax_scale": 0.3, "block_idx": 2}, "valid_len": 9, "tensor_fusion": True}
    outs = LIGHTX2V.apply_new(*image, text[0] if with_queries else None, *text[1:], None, pools.GROUPS[size], **options)
    return [None if x is None else to_numpy(x).reshape(1, -1, 2, 32) for x in outs]


@pytest.mark.parametrize("with_queries", [True, False])
def test_lightx2v_apply_new(torch_ranks, rng, with_queries):
    qkv = make_qkv(rng, "float16", 13, kv_heads=2)
    (first, text), (second, _) = torch_ranks.run(2, _apply_new, qkv, with_queries)
    assert (text is not None) == with_queries
    out = np.concatenate([first, second, text][: 2 + with_queries], 1)
    mask = visibility(qkv[0].shape, 13, segment_ids=-(np.arange(13)[None] == 9).astype(int))[:, :, : out.shape[1]]
    assert_attention([out], qkv[0][:, : out.shape[1]], *qkv[1:], mask, scale=0.3)


def test_lightx2v_later_keywords_and_weight_methods(rng):
    qkv, weight = [to_torch(x[0]) for x in make_qkv(rng, "float16", 6, kv_heads=2)], xk.RingAttnWeight()
    later = {"slice_qkv_len": 6, "cu_seqlens_qkv": [0, 6], "use_tensor_fusion": True, "model_cls": "wan2.1"}
    with pytest.warns(UserWarning, match="exactly, not in fp4"):
        assert torch.equal(weight.apply(*qkv, use_fp4_comm=True, **later), exact := weight.apply(*qkv, 6, [0, 6]))
    in_fp8 = xk.parallel_attention(*(x[None] for x in qkv), wire="e4m3")[0].flatten(1)
    assert torch.equal(weight.apply(*qkv, use_fp8_comm=True, **later), in_fp8) and not torch.equal(in_fp8, exact)
    assert torch.equal(weight.apply_new(*qkv, quant_scheme="fp8")[0], in_fp8)
    with pytest.raises(NotImplementedError, match="causal is given"):
        weight.apply(*qkv, causal=True, **later)
    assert weight.config == {}
    (
        weight.set_config({"a": 1}),
        weight.set_config(),
        weight.load({}),
        weight.to_cpu(),
        weight.to_cuda(non_blocking=True),
    )
    assert (weight.config, weight.state_dict({"b": 2}), weight.load_state_dict({}, 0)) == ({"a": 1}, {"b": 2}, {})


@pytest.mark.parametrize("name", ["triton", "portable"])
def test_alibi_at_128k_tokens_keeps_bf16s_usual_error(rng, name):
    """The last queries, where the bias is largest. Under the window, the interpreter's walk is short."""
    slopes, length, reach = np.array([2**-0.25, 2**-0.75], np.float32), 2**17, 255
    qkv = make_qkv(rng, "bfloat16", 64, length, kv_heads=2, dim=16)
    grad, leaves = make_grads(rng, qkv[0])[0], [to_torch(x).requires_grad_(n == 0) for n, x in enumerate(qkv)]
    options = {"causal": True, "window_size": (-1 if GPU else reach, 0), "alibi_slopes": to_torch(slopes)}
    with torch.set_grad_enabled(GPU or name == "portable"):
        out = xk.ring_flash_attn_func(*leaves, backend=name, **options)
    actual = [out, None, *(torch.autograd.grad(out, leaves[:1], to_torch(grad)) if out.requires_grad else ())]
    near = [x[:, -512:] for x in qkv[1:]]  # earlier keys weigh less than e^-150
    mask = visibility(out.shape, 512, causal=True)
    assert_attention([x if x is None else to_numpy(x) for x in actual], qkv[0], *near, mask, [grad], slopes=slopes)


@pytest.mark.parametrize("name", [x for x in xk.__all__ if "_flash_attn_" in x])
def test_a_wrong_call_names_the_function_that_was_called(name):
    with pytest.raises(TypeError, match=rf"^{name}\(\) has no argument 'softcap'"):
        getattr(xk, name)(softcap=1)
    with pytest.raises(TypeError, match=rf"^{name}\(\) needs the argument 'q"):
        getattr(xk, name)()


def test_lightx2vs_keyword_for_an_adapter():
    assert LIGHTX2V.load_state_dict({}, 0, adapter_block_index=1) == {}
    assert LIGHTX2V.load_state_dict_from_disk(0, adapter_block_index=1) is None

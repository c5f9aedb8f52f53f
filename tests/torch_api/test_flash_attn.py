"""The drop-ins for flash-attn 2.8, against what its source and its documentation say."""

import inspect
import itertools

import numpy as np
import pytest
import torch

import xkern.torch as xk
from tests.attention_cases import make_qkv
from tests.fronts import TORCH, to_numpy, to_torch
from tests.oracles import assert_attention, dense_attention, normal, visibility

OPTIONS = "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
OPTIONS += "deterministic=False, return_attn_probs=False"
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {OPTIONS}",
    "flash_attn_kvpacked_func": f"q, kv, {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv, {OPTIONS}",
    "flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {OPTIONS}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {OPTIONS}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {OPTIONS}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
}
SLOPES = np.float32([[0.5, 0.1], [0.02, 0.3], [0.2, 0.05]])
MASKS = [
    {},
    {"causal": True, "softmax_scale": 0.3, "softcap": 2.0},
    {"window_size": (2, 1)},
    {"alibi_slopes": SLOPES},
    {"alibi_slopes": SLOPES[0], "causal": True},
    {"alibi_slopes": SLOPES, "window_size": (-1, 2)},
]
every_mask = pytest.mark.parametrize("options", MASKS, ids=lambda x: "-".join(x) or "plain")


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(getattr(xk, name)).parameters.values()
    assert str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters])) == f"({SIGNATURES[name]})"


def expected(q, k, v, options, sequence, grad=None):
    """Of one sequence [S, H, D]: the output, the LSE as flash-attn gives it, and any gradients."""
    mask = visibility(q[None].shape, len(k), options.get("causal"), options.get("window_size"))
    slopes = np.broadcast_to(options["alibi_slopes"], (3, 2))[sequence] if "alibi_slopes" in options else None
    scores = {"scale": options.get("softmax_scale"), "softcap": options.get("softcap"), "slopes": slopes}
    grads = None if grad is None else [grad[None]]
    out, lse, *grads = (x[0] for x in dense_attention(q[None], k[None], v[None], mask, "float64", grads, **scores))
    return out, np.where(lse == -np.inf, np.inf, lse), *grads


def assert_close(actual, wanted):
    for a, b in zip(actual, wanted, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@every_mask
@pytest.mark.parametrize(("queries", "keys"), [(9, 5), (4, 11)])
def test_batches(rng, options, queries, keys):
    qkv = make_qkv(rng, "float32", queries, keys, batch=3, dim=8)
    out, grads = TORCH("flash_attn_func", *qkv, grads=qkv[0], **options)
    again, lse, probs = TORCH(
        "flash_attn_kvpacked_func", qkv[0], np.stack(qkv[1:], 2), return_attn_probs=True, **options
    )
    assert probs.shape == (0,) and (again == out).all()
    for n in range(3):
        assert_close([x[n] for x in (out, lse, *grads)], expected(*(x[n] for x in qkv), options, n, qkv[0][n]))


def test_alibi_on_both_sides_in_the_kernels_with_dropout(rng):
    qkv = make_qkv(rng, "bfloat16", 70, 100)
    torch.manual_seed(0)
    seed = torch.randint(2**62, (), device=to_torch(SLOPES).device).item()
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XKERN_BACKEND", "triton")
        out, grads = TORCH("flash_attn_func", *qkv, dropout_p=0.2, alibi_slopes=SLOPES[1], grads=qkv[0])
    mask = visibility(qkv[0].shape, 100)
    assert_attention([out, None, *grads], *qkv, mask, [qkv[0]], slopes=SLOPES[1], dropout=0.2, seed=seed)


def paged(rng, rows, page_size=16):
    """Pages that hold the sequences [S, H, D], NaN elsewhere, and their table, whose unused entries are wild."""
    width = -(-max(map(len, rows)) // page_size) + 1
    table = rng.permutation(len(rows) * width).reshape(-1, width).astype("int32")
    pages = np.full((table.size, page_size, *rows[0].shape[1:]), np.nan, "float32")
    for n, row in enumerate(rows):
        pages[table[n, np.arange(len(row)) // page_size], np.arange(len(row)) % page_size] = row
    table[:, -1] = 10**6
    return pages, table


@every_mask
@pytest.mark.parametrize("kind", ["same", "different", "paged"])
def test_documents(rng, options, kind):
    ours, theirs = np.int32([0, 5, 6, 13]), np.int32([0, 5, 6, 13] if kind == "same" else [0, 2, 21, 28])
    q, k, v = (x[0] for x in make_qkv(rng, "float32", 15, theirs[-1] + 2, kv_heads=2, dim=8))  # two of no document
    bounds, rows = to_torch(ours), [[slice(*x) for x in itertools.pairwise(y)] for y in (ours, theirs)]
    lengths = bounds, bounds if kind == "same" else to_torch(theirs), 7, 19
    grads = []
    if kind == "paged":
        (k_pages, table), (v_pages, _) = (paged(np.random.default_rng(1), [x[n] for n in rows[1]]) for x in (k, v))
        keywords = options | {"block_table": table, "return_attn_probs": True}
        out, lse, _ = TORCH("flash_attn_varlen_func", q, k_pages, v_pages, *lengths, **keywords)
    else:
        out, grads = TORCH("flash_attn_varlen_func", q, k, v, *lengths, grads=q, **options)
        packed = (
            ("qkv", np.stack([q, k, v], 1), bounds, 7) if kind == "same" else ("kv", q, np.stack([k, v], 1), *lengths)
        )
        _, lse, _ = TORCH(f"flash_attn_varlen_{packed[0]}packed_func", *packed[1:], return_attn_probs=True, **options)
    assert not out[13:].any()
    for n, (mine, keys) in enumerate(zip(*rows, strict=True)):
        actual = [out[mine], lse[:, mine], *(x[at] for x, at in zip(grads, (mine, keys, keys), strict=False))]
        assert_close(actual, expected(q[mine], k[keys], v[keys], options, n, q[mine] if grads else None))


def rotated(x, positions, cos, sin, interleaved):
    half, x = cos.shape[1], x.astype("float64")
    first, second = (np.s_[0 : 2 * half : 2], np.s_[1 : 2 * half : 2]) if interleaved else np.s_[:half, half : 2 * half]
    turned = (x[..., first] + 1j * x[..., second]) * (cos + 1j * sin)[positions][:, None]
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


@every_mask
@pytest.mark.parametrize("kind", ["rows", "chosen rows", "pages"])
def test_a_cache(rng, options, kind):
    q, k, v = make_qkv(rng, "float32", 3, 2, batch=3, dim=8)
    lengths, starts, interleaved = np.int32([0, 15, 20]), np.int32([0, 4, 1]) * (kind == "rows"), kind != "rows"
    whole, angles = normal(rng, (2, 3, 32, 1, 8)), normal(rng, (48, 3))
    keywords = options | {"rotary_cos": np.cos(angles), "rotary_sin": np.sin(angles), "cache_seqlens": lengths}
    if kind == "pages":
        (k_cache, table), (v_cache, _) = (paged(np.random.default_rng(1), list(x)) for x in whole)
        keywords["block_table"], view = table, lambda x: x[table[:, :2]].reshape(3, 32, 1, 8)
    elif kind == "chosen rows":
        k_cache, v_cache = np.full((2, 5, 32, 1, 8), np.nan, "float32")
        k_cache[[4, 0, 2]], v_cache[[4, 0, 2]] = whole
        keywords["cache_batch_idx"], view = np.int32([4, 0, 2]), lambda x: x[[4, 0, 2]]
    else:
        (k_cache, v_cache), keywords["cache_leftpad"], view = whole, starts, lambda x: x
    caches = to_torch(k_cache), to_torch(v_cache)
    keywords |= {"k": k, "v": v, "rotary_interleaved": interleaved, "return_softmax_lse": True}
    out, lse = TORCH("flash_attn_with_kvcache", q, *caches, **keywords)
    tables, moves = (np.cos(angles), np.sin(angles), interleaved), "causal" in options or "window_size" in options
    for n, length in enumerate(lengths):
        keys, values = whole[:, n].astype("float64")
        keys[length : length + 2], values[length : length + 2] = rotated(k[n], length + np.arange(2), *tables), v[n]
        queries, real = rotated(q[n], length + np.arange(3) * moves, *tables), slice(starts[n], length + 2)
        assert_close([out[n], lse[n]], expected(queries, keys[real], values[real], options, n))
        assert_close([view(to_numpy(x))[n] for x in caches], (keys, values))


@pytest.mark.parametrize("lengths", [None, 7, np.int64(7)])
def test_a_cache_of_one_length(rng, lengths):
    q, k, v = make_qkv(rng, "float32", 1, 10)
    out = TORCH("flash_attn_with_kvcache", q, k, v, cache_seqlens=lengths)
    assert_close(out, expected(q[0], k[0, :lengths], v[0, :lengths], {}, 0)[:1])


def test_a_refused_step_writes_nothing(rng, monkeypatch):
    monkeypatch.setenv("XKERN_CHECK", "1")
    (q, k, v), cache = make_qkv(rng, "float32", 1, 2), to_torch(np.zeros((1, 16, 1, 32), "float32"))
    good = {"q": q, "k_cache": cache, "v_cache": cache, "k": k, "v": v, "cache_seqlens": 3}
    for text, changes in {
        "cache_seqlens is 15": {"cache_seqlens": 15},
        "cache_seqlens holds 15": {"cache_seqlens": np.int32([15])},
        "without cache_seqlens": {"cache_seqlens": None},
        "holds -1": {"block_table": np.int32([[-1]])},
        "holds 1": {"cache_batch_idx": np.int32([1])},
        "v is of type NoneType": {"v": None},
        "k has shape": {"q": q[..., :8]},
        "rotary_sin": {"rotary_cos": np.ones((16, 4), "float32")},
        "num_splits": {"num_splits": 4},
    }.items():
        with pytest.raises((TypeError, ValueError), match=text):
            TORCH("flash_attn_with_kvcache", **good | changes)
    assert not cache.any()


def test_wrong_bounds_and_probabilities_with_dropout_raise(rng, monkeypatch):
    monkeypatch.setenv("XKERN_CHECK", "1")
    qkv = make_qkv(rng, "float32", 6)
    with pytest.raises(ValueError, match="from 0 to 6"):
        TORCH("flash_attn_varlen_func", *(x[0] for x in qkv), np.int32([0, 6]), np.int32([0, 7]), 7, 7)
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        TORCH("flash_attn_func", *qkv, 0.1, return_attn_probs=True)


def test_they_compile(rng):
    q, k, v = map(to_torch, make_qkv(rng, "float32", 6, kv_heads=2))
    ours, theirs, slopes = to_torch(np.int32([0, 2, 6])), to_torch(np.int32([0, 3, 6])), to_torch(SLOPES[0])

    def calls(cache):
        return (
            xk.flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), alibi_slopes=slopes),
            xk.flash_attn_varlen_func(q[0], k[0], v[0], ours, theirs, 4, 3, causal=True),
            xk.flash_attn_with_kvcache(q, *cache, k[:, :2], v[:, :2], cache_seqlens=ours[1:2], causal=True),
            cache,
        )

    compiled = torch.compile(calls, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(*(function([k.clone(), v.clone()]) for function in (compiled, calls)))

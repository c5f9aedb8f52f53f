from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xkern.torch as xk
from tests.fronts import JAX, TORCH, to_torch
from tests.linear.cases import check, run
from tests.linear.oracles import make_recurrence, ragged_ids
from tests.machine import GPU
from tests.oracles import assert_same_bits, normal, wide
from xkern.launch import tiles
from xkern.linear.triton import TritonScan

KINDS = ["plain", "decaying", "delta", "channels"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", KINDS)
def test_documents_that_cross_chunks_with_nan_in_the_padding(backend, rng, kind, dtype):
    arrays = make_recurrence(rng, kind, dtype, 45, batch=2, decay=0.02)
    options = {"normalize_qk": True, "scale": 0.7} if kind in ("delta", "channels") else {}
    check(TORCH, rng, arrays, backend=backend, segment_ids=ragged_ids(rng, 2, 45), **options)


@pytest.mark.parametrize("kind", ["decaying", "channels"])
def test_jax(backend, rng, kind):
    def results(front):
        rng = np.random.default_rng(1)
        return check(front, rng, make_recurrence(rng, kind, "bfloat16", 40), backend=backend, segment_ids=ids)

    ids = ragged_ids(rng, 1, 40)
    ours = results(JAX)
    for a, b in zip(ours, results(TORCH), strict=True) if backend == "triton" else ():
        assert_same_bits(a, b)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("case", ["weak decay", "identical keys", "no memory", "huge decay"])
@pytest.mark.parametrize("kind", ["delta", "channels"])
def test_hard_inputs(backend, rng, kind, case, dtype):
    arrays = _, k, _, g, beta, _ = make_recurrence(rng, kind, dtype, 70, heads=1, decay=1e-5)
    if case == "identical keys":
        k[:], beta[:] = k[:, :1], 2
    elif case != "weak decay":
        g[rng.random(g.shape) < 0.1] = -np.inf if case == "no memory" else -90
    # Each reflection adds twice the rounding of the key's length to the state, and nothing damps that.
    check(TORCH, rng, arrays, backend=backend, normalize_qk=True, growth=2 * 70 if case == "identical keys" else 1)


@pytest.mark.hopper
@pytest.mark.parametrize("case", ["weak decay", "identical keys", "no memory", "huge decay"])
@pytest.mark.parametrize("kind", ["delta", "channels"])
def test_hard_inputs_in_gluon(rng, kind, case):
    test_hard_inputs("gluon", rng, kind, case, "bfloat16")


@pytest.fixture
def segments(request):
    """Of one chunk, or of as many as the parameter says."""
    span = getattr(request, "param", 1)
    with mock.patch.object(tiles, "scan_span", side_effect=lambda chunks, *_: min(span, chunks)) as chosen:
        yield
    assert any(call.args[0] > span for call in chosen.call_args_list)


@pytest.mark.parametrize(
    ("kind", "dtype", "segments"),
    [("plain", "float32", 1), ("decaying", "bfloat16", 2), ("delta", "float32", 2), ("channels", "bfloat16", 3)],
    indirect=["segments"],
)
@pytest.mark.usefixtures("segments")
def test_a_sequence_cut_into_segments(rng, kind, dtype):
    size = 270 if GPU else 70
    ids = np.stack([np.zeros(size, "int32"), ragged_ids(rng, 1, size)[0]])
    # Under a weak decay, all of a chunk's errors in dg are nearly one number, so long chunks need more heads to judge.
    arrays = make_recurrence(rng, kind, dtype, size, batch=2, heads=8 if GPU else 2, dim=40, v_dim=24, decay=0.003)
    check(TORCH, rng, arrays, backend="triton", segment_ids=ids)


@pytest.mark.parametrize("has_identical_keys", [False, True])
@pytest.mark.usefixtures("segments")
def test_segments_in_bf16_with_weak_decay(front, rng, has_identical_keys):
    size = (281 if GPU else 73) + has_identical_keys  # so that JAX traces again
    arrays = _, k, _, _, beta, _ = make_recurrence(rng, "delta", "bfloat16", size, heads=1, decay=1e-5)
    if has_identical_keys:
        k[:], beta[:] = k[:, :1], 2
    check(front, rng, arrays, backend="triton", normalize_qk=True, growth=2 * size if has_identical_keys else 1)


@pytest.mark.cpu  # on a GPU the ranks are other processes, which the mocks do not reach
@pytest.mark.parametrize("kind", ["decaying", "delta"])
@pytest.mark.usefixtures("segments")
def test_segments_within_ranks(rng, kind):
    arrays = make_recurrence(rng, kind, "float32", 72, heads=1, decay=0.003)
    with mock.patch.object(TritonScan, "_scan_back", autospec=True, side_effect=TritonScan._scan_back) as walk:
        check(JAX, rng, arrays, 2, layout="zigzag", backend="triton")
    assert walk.call_count == 1  # for each segment's term, which both the ranks and the segments need


def test_only_a_long_sequence_with_few_heads_is_cut():
    spans = [tiles.scan_span(chunks, programs, 132) for chunks, programs in ((1024, 8), (1024, 64), (63, 1), (65, 1))]
    assert spans == [64, 1024, 63, 17]


@settings(max_examples=10)
@given(st.data())
def test_any_sizes(backend, data):
    rng, key_heads = np.random.default_rng(0), data.draw(st.integers(1, 2))
    sizes = {"key_heads": key_heads, "heads": key_heads * data.draw(st.integers(1, 3))}
    sizes |= {name: data.draw(st.sampled_from([1, 5, 16, 40])) for name in ("size", "dim", "v_dim")}
    arrays = make_recurrence(rng, data.draw(st.sampled_from(KINDS)), "float32", **sizes)
    check(TORCH, rng, arrays, backend=backend, segment_ids=ragged_ids(rng, 1, sizes["size"]))


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_continues_a_prefill_and_passes_over_padding(backend, rng, kind):
    *arrays, _ = (None if x is None else to_torch(x) for x in make_recurrence(rng, kind, "float32", 20, batch=2))
    function, arrays = (xk.linear_attention, arrays[:4]) if arrays[4] is None else (xk.gated_delta_rule, arrays)
    ids = to_torch(np.int64([[7] * 20, [7] * 18 + [-1, 7]]))
    arrays[2][1, 18], options = torch.nan, {"return_state": True, "backend": backend}
    outs, state = [], None
    for rows in (slice(17), *(slice(n, n + 1) for n in range(17, 20))):
        some = (None if x is None else x[:, rows] for x in arrays)
        out, state = function(*some, initial_state=state, segment_ids=ids[:, rows], **options)
        outs.append(out)
    torch.testing.assert_close((torch.cat(outs, 1), state), function(*arrays, segment_ids=ids, **options))


def test_views_give_the_same_bits(rng):
    q, k, v, g, beta, state = map(to_torch, make_recurrence(rng, "delta", "bfloat16", 20, batch=2, v_dim=16))
    expected = xk.gated_delta_rule(q, k, v, g, beta, initial_state=state, backend="triton")
    views = torch.cat([q, k, v, v], 2).split([1, 1, 2, 2], 2)[:3]
    rest = (x.mT.contiguous().mT for x in (g, beta))
    assert torch.equal(
        xk.gated_delta_rule(*views, *rest, initial_state=state.mT.contiguous().mT, backend="triton"), expected
    )


@pytest.mark.parametrize("sizes", [{"size": 0}, {"size": 3, "batch": 0}], ids=str)
def test_empty_arrays_keep_the_state(front, rng, sizes):
    *arrays, state = make_recurrence(rng, "delta", "float32", **sizes)
    (out, last), grads = front(
        "gated_delta_rule", *arrays, initial_state=state, return_state=True, grads=(arrays[2], state)
    )
    assert out.shape == arrays[2].shape and np.array_equal(last, state) and np.array_equal(grads[-1], state)


@pytest.mark.parametrize(
    ("ranks", "kind", "options"),
    [
        (2, "delta", {"layout": "zigzag", "backend": "triton", "normalize_qk": True}),
        (2, "decaying", {"backend": "triton", "seq_len": 33}),
        (3, "channels", {"layout": "zigzag", "seq_len": 17}),
        (4, "plain", {"layout": "zigzag"}),
    ],
    ids=str,
)
def test_over_ranks(ranked, rng, ranks, kind, options):
    ids = np.stack(
        [
            np.zeros(48, "int32"),
            ragged_ids(rng, 1, 48)[0],
            np.int32([-1] * 13 + [4] * 11 + [2] * 6 + [-1] * 12 + [2] * 6),
        ]
    )
    arrays = make_recurrence(rng, kind, "float32", 48, batch=3, decay=0.01)
    check(ranked, rng, arrays, ranks, **options, **({} if "seq_len" in options else {"segment_ids": ids}))


@pytest.mark.usefixtures("torch_ranks")
def test_over_ranks_in_bf16_with_weak_decay(rng):
    arrays = make_recurrence(rng, "delta", "bfloat16", 128, heads=1, decay=1e-5)
    check(TORCH, rng, arrays, 4, layout="zigzag", backend="triton", normalize_qk=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize(("dim", "v_dim"), [(32, 32), (64, 128), (96, 192), (128, 128), (256, 256)])
@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_gpus_own_tiles(rng, kind, dim, v_dim, dtype):
    arrays = make_recurrence(rng, kind, dtype, 200, dim=dim, v_dim=v_dim, decay=0.01)
    check(TORCH, rng, arrays, backend="triton", segment_ids=np.int32([[0] * 150 + [-1] * 3 + [1] * 47]))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "dim", "v_dim"),
    [("delta", 128, 128), ("delta", 40, 72), ("decaying", 128, 64), ("plain", 64, 24), ("channels", 128, 128)],
)
def test_gluon_with_documents_and_whole_chunks_of_padding(rng, kind, dim, v_dim):
    ids = np.int32([[0] * 150 + [-1] * 110 + [0] * 3 + [1] * 70, [-1] * 70 + [2] * 200 + [-1] * 63])
    arrays = make_recurrence(
        rng, kind, "bfloat16", 333, batch=2, heads=4, key_heads=2, dim=dim, v_dim=v_dim, decay=0.01
    )
    options = {"backend": "gluon", "segment_ids": ids, "normalize_qk": kind in ("delta", "channels")}
    options = {name: x for name, x in options.items() if x is not False}
    results = (check(front, np.random.default_rng(1), arrays, **options) for front in (TORCH, JAX))
    for a, b in zip(*results, strict=True):
        assert_same_bits(a, b)


@pytest.mark.hopper
def test_gluon_in_segments_with_more_jobs_than_multiprocessors(rng):
    """The Triton kernels, which the oracle has checked, stand in for it at this length."""
    arrays = make_recurrence(rng, "delta", "bfloat16", 9000, heads=4, key_heads=2, dim=128, v_dim=128, decay=1e-3)
    grads = normal(rng, arrays[2].shape, "bfloat16"), normal(rng, arrays[5].shape)
    results = (run(TORCH, arrays, grads, normalize_qk=True, backend=name) for name in ("gluon", "triton"))
    for a, b in zip(*results, strict=True):
        assert np.linalg.norm(wide(a) - wide(b)) < 2**-7 * np.linalg.norm(wide(b))


def test_gluon_says_why_it_cannot_serve(front, rng):
    with pytest.raises(ValueError, match=r"'gluon' cannot serve this call: it (needs a Hopper|takes bfloat16 only)"):
        front("gated_delta_rule", *make_recurrence(rng, "delta", "float32", 5)[:5], backend="gluon")

"""What is particular to the Gluon kernels. They also run the tables that every backend runs."""

import functools
import logging

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_api._runtime.gluon
import xkern.jax
import xkern.torch
from tests.attention import problems
from tests.attention.problems import H100
from tests.attention_cases import check_attention, documents, make_grads, make_qkv
from tests.fronts import JAX, TORCH, to_numpy, to_torch
from tests.oracles import assert_attention, assert_same_bits, visibility
from xkern.attention.backends import gluon_plans
from xkern.attention.backends.plans import Shapes, Task
from xkern.attention.block import Band
from xkern.framework import Target
from xkern.launch.plan import dense_spec
from xkern.launch.signature import gluon_obstacle
from xkern.launch.tiles import MainKernel

hopper = pytest.mark.hopper
# One set of heads, since each needs its own compilation. A batch of 3 has more jobs than the GPU has multiprocessors.
many_jobs = functools.partial(make_qkv, batch=3, heads=16, kv_heads=8, dim=128)


def chosen(name, **changes):
    return problems.chosen(name, unwanted=("cudnn", "flash"), **changes).name


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"target": Target(True, 80)}, "Hopper"),
        ({"target": Target(True, 100)}, "Hopper"),
        ({"target": H100._replace(no_gluon="an old library")}, "an old library"),
        ({"dtype": "float32"}, "bfloat16 only"),
        ({"dim": 100}, "multiples of 8"),
        ({"dim": 512}, "up to 256"),
        ({"dtype": "float16", "keys": 2**17}, "underflow"),
    ],
)
def test_it_says_why_it_cannot_serve_and_auto_passes_over_it(change, reason):
    assert (chosen("auto"), chosen("auto", **change)) == ("gluon", "triton")
    with pytest.raises(ValueError, match=f"'gluon' cannot serve this call: .*{reason}"):
        chosen("gluon", **change)


def test_auto_leaves_small_blocks_and_narrow_heads_to_triton():
    assert chosen("auto", keys=1024) == chosen("auto", dim=32) == "triton"
    assert chosen("gluon", keys=1024) == chosen("gluon", dim=32) == "gluon"


def test_it_names_the_library_that_it_cannot_use(monkeypatch):
    monkeypatch.setattr("jaxlib.version.__version_info__", (0, 11, 2))
    assert jax_api._runtime.gluon.obstacle(90) is None
    monkeypatch.setattr("jaxlib.version.__version_info__", (0, 11, 0))
    assert "needs jaxlib 0.11.1" in jax_api._runtime.gluon.obstacle(90)
    monkeypatch.setattr("triton.__version__", "3.10.0")
    assert "this is 3.10.0" in gluon_obstacle(90)


@hopper
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (200, 70)}], ids=["plain", "causal", "window"])
def test_programs_take_job_after_job(front, rng, mask, deterministic):
    for lengths in ((777, 777), (300, 900), (900, 790)):
        check_attention(
            front, rng, many_jobs(rng, "bfloat16", *lengths), deterministic=deterministic, backend="gluon", **mask
        )


@hopper
@pytest.mark.parametrize("block_size", [64, 128])
def test_jobs_and_heads_without_any_tile(front, rng, block_size):
    mask = rng.random((3, 16, *[-(-777 // block_size)] * 2)) < 0.15
    check_attention(
        front, rng, many_jobs(rng, "bfloat16", 777), block_mask=mask, block_size=block_size, backend="gluon"
    )


@hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (192, 128), (256, 256), (136, 40), (24, 128)])
def test_every_width_with_every_option(front, rng, dim, v_dim):
    qkv = make_qkv(rng, "float16", 700, batch=4, heads=8, kv_heads=4, dim=dim, v_dim=v_dim)
    options = {"segment_ids": documents(rng, 4, 700), "block_mask": rng.random((1, 8, 11, 11)) < 0.8, "block_size": 64}
    options |= {"sinks": np.linspace(-1, 3, 8, dtype=np.float32), "key_bias": qkv[1][..., 0].copy(), "softcap": 5.0}
    check_attention(front, rng, qkv, window=(400, 9), backend="gluon", **options)


@hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_a_bias_makes_only_some_warps_rescale(rng, dim, v_dim):
    q, k, v = make_qkv(rng, "float16", 128, 512, dim=dim, v_dim=v_dim)
    q[:, 20, :, 0], k[:, 300, :, 0] = 16, 30
    options = {"key_bias": k[..., 1].copy()}
    out = TORCH("attention", q, k, v, backend="gluon", **options)
    assert_attention([out], q, k, v, visibility(q.shape, 512), **options)


@hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_tile_overflows_the_reference_before(front, rng, dtype):
    q, k, v = many_jobs(rng, dtype, 130, 1024)
    q[..., 0], k[..., 0] = 16, (np.arange(1024) // 128 * 80)[:, None]  # 113 more with each tile
    check_attention(front, rng, (q, k, v), backend="gluon")


def planned(kernel=MainKernel.FORWARD, rows=8192, keys=8192, dim=64, batch=1, heads=(32, 32), **features):
    q, k = (dense_spec((batch, n, count, dim), "bfloat16") for n, count in zip((rows, keys), heads, strict=True))
    problem = problems.chosen("gluon", dim=dim, heads=heads[0]).problem._replace(kv_heads=heads[1], **features)
    plan = gluon_plans.forward if kernel is MainKernel.FORWARD else gluon_plans.backward
    return plan(Task(kernel, "bfloat16"), problem, Shapes(q, k, k, None, Band(rows, keys, 1 - rows, keys - 1)))


@pytest.mark.parametrize(
    "change",
    [
        {"rows": 4096, "batch": 9},
        {"keys": 999},
        {"dim": 128},
        {"softcap": 9.0},
        {"uses": frozenset({"q_ids"})},
        {"bias_heads": 1},
    ],
)
def test_only_large_plain_blocks_with_heads_of_64_get_four_warpgroups(change):
    plans = planned(), planned(**change)
    assert [(x.arguments["cfg"].groups, x.registers) for x in plans] == [(4, 96), (2, 168)]


@given(
    st.sampled_from([MainKernel.FORWARD, MainKernel.KEY_GRAD]), st.integers(1, 6), st.integers(1, 2**17),
    st.integers(1, 12), st.sampled_from([1, 2, 4, 7, 8, 12]), st.booleans(),
)  # fmt: skip
@settings(max_examples=200)
def test_the_heads_that_run_side_by_side_divide_the_jobs(kernel, batch, length, kv_heads, group, packed):
    """Otherwise some jobs would run twice, and others never."""
    uses, heads = frozenset({"q_ids"} if packed else ()), (kv_heads * group, kv_heads)
    found = planned(kernel, length, length, batch=batch, heads=heads, uses=uses).arguments
    assert found["job_count"] % (found["swizzle"] * -(-length // found["cfg"].block_m)) == 0


@pytest.mark.parametrize(("length", "heads", "splits"), [(2**16, (4, 1), 4), (2**17, (4, 1), 2), (2**15, (28, 4), 1)])
def test_documents_split_a_group_of_heads_while_their_terms_are_small(length, heads, splits):
    plan = planned(MainKernel.KEY_GRAD, length, length, 128, heads=heads, uses=frozenset({"q_ids"}))
    assert plan.arguments["splits"] == splits and sum(4 * np.prod(x.shape) for x in plan.outputs[3:5]) <= 2**28


@hopper
def test_four_heads_share_a_job(front, rng):
    for lengths in ((779, 779), (61, 903), (903, 591)):
        qkv = many_jobs(rng, "bfloat16", *lengths, kv_heads=2, dim=64)
        for mask in ({}, {"causal": True}, {"window": (127, 0)}):
            check_attention(front, rng, qkv, sinks=np.linspace(-1, 3, 16, dtype=np.float32), backend="gluon", **mask)


@hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(72, 72), (88, 40), (96, 112)])
def test_products_skip_a_heads_padding(front, rng, dim, v_dim):
    check_attention(front, rng, many_jobs(rng, "bfloat16", 777, dim=dim, v_dim=v_dim), causal=True, backend="gluon")


@hopper
def test_narrowed_products_rescale_and_take_their_turns(rng):
    q, k, v = make_qkv(rng, "float16", 903, 591, heads=4, kv_heads=2, dim=72)
    q[..., 0], k[..., 0] = 16, (np.arange(591) // 64 * 50)[:, None]  # each tile overflows the reference before
    check_attention(TORCH, rng, (q, k, v), deterministic=True, backend="gluon")


@hopper
@pytest.mark.parametrize("short", [0, 2**20], ids=["zeroed", "stored first"])
def test_the_sums_for_dq_start_either_way(rng, short, monkeypatch):
    """The first 600 queries see no key, so no job writes their sums."""
    monkeypatch.setattr(gluon_plans, "_SHORT_WALK", short)
    for lengths in ((1500, 1500), (1500, 900)):
        check_attention(TORCH, rng, many_jobs(rng, "bfloat16", *lengths), causal=True, backend="gluon")


@hopper
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_four_warpgroups(front, rng, dtype, monkeypatch):
    monkeypatch.setattr(gluon_plans, "_MANY_ROWS", 0)
    monkeypatch.setattr(gluon_plans, "_LONG_WALK", 0)
    for lengths in ((779, 779), (61, 903), (903, 591)):
        q, k, v = many_jobs(rng, dtype, *lengths, dim=64)
        for mask in ({}, {"causal": True}, {"window": (200, 70)}):
            check_attention(front, rng, (q, k, v), backend="gluon", **mask)
    q[..., 0], k[..., 0] = 16, (np.arange(591) // 64 * 50)[:, None]  # each tile overflows the reference before
    check_attention(front, rng, (q, k, v), backend="gluon")


@hopper
@pytest.mark.parametrize("causal", [False, True])
def test_a_ragged_length_under_an_lse_below_minus_88(front, rng, causal):
    q, k, v = many_jobs(rng, "bfloat16", 333)
    q[..., 0], k[..., 0] = 32, -48
    _, lse, *_ = check_attention(front, rng, (q, k, v), causal=causal, backend="gluon")
    assert lse.max() < -100


@hopper
def test_expanded_keys(rng):
    q, k, v = many_jobs(rng, "bfloat16", 150)
    k, v = (np.broadcast_to(x[:1, :, :1], x.shape) for x in (k, v))
    views = (to_torch(x[:1, :, :1]).expand(x.shape) for x in (k, v))
    assert_attention(
        [to_numpy(xkern.torch.attention(to_torch(q), *views, backend="gluon"))], q, k, v, visibility(q.shape, 150)
    )


@hopper
@pytest.mark.parametrize("masked", [False, True])
def test_frameworks_agree_bit_for_bit(rng, masked):
    qkv = many_jobs(rng, "bfloat16", 1500)
    options = {"return_lse": True, "grads": make_grads(rng, qkv[0]), "deterministic": True, "backend": "gluon"}
    options |= {"causal": True, "segment_ids": documents(rng, 3, 1500)} if masked else {}
    jax.tree.map(assert_same_bits, TORCH("attention", *qkv, **options), JAX("attention", *qkv, **options))


def _both_ways(attend, *leaves):
    out = attend(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, leaves[0].detach())


@hopper
def test_it_repeats_under_pytorchs_switch_in_graphs_and_compiled(rng, request, caplog):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    leaves = [to_torch(x).requires_grad_() for x in many_jobs(rng, "bfloat16", 4000)]
    attend, stream, graph = (
        functools.partial(xkern.torch.attention, causal=True),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), caplog.at_level(logging.DEBUG, "xkern"):
        first = _both_ways(attend, *leaves)
    assert caplog.messages == ["backend gluon"] * 2
    with torch.cuda.graph(graph, stream=stream):
        captured = _both_ways(attend, *leaves)
    for _ in range(250):
        graph.replay()
        assert all(map(torch.equal, captured, first))
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, _both_ways(compiled, *leaves), first))


@hopper
def test_vmap_of_grad(rng):
    qkv = many_jobs(rng, "bfloat16", 800)
    options = {"causal": True, "deterministic": True, "backend": "gluon"}
    gradients = jax.grad(lambda *x: (xkern.jax.attention(*x, **options) * x[0]).astype("float32").sum(), (0, 1, 2))
    mapped = jax.jit(jax.vmap(gradients))(*(x[:, None] for x in qkv))
    for ours, whole in zip(mapped, jax.jit(gradients)(*qkv), strict=True):
        assert_same_bits(np.asarray(ours)[:, 0], np.asarray(whole))


@hopper
@pytest.mark.alone
def test_gradients_past_offsets_of_two_to_the_thirty_one():
    q = torch.randn(2**20 // 256 + 1, 256, 16, 128, device="cuda", dtype=torch.bfloat16)
    attend = functools.partial(xkern.torch.attention, causal=True, deterministic=True, backend="gluon")
    results = [
        [x[-1].clone() for x in _both_ways(attend, *(x.detach().requires_grad_() for x in [rows] * 3))]
        for rows in (q, q[-1:])
    ]
    del q
    torch.cuda.empty_cache()
    assert all(map(torch.equal, *results))

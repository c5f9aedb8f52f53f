"""Decoding: few queries over many keys, and attention over a cache on one rank or many."""

import logging

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import torch_api._runtime.framework
import xkern.jax
import xkern.torch
from tests import pools
from tests.attention_cases import documents, make_qkv, served
from tests.fronts import FLOATS, JAX, TORCH, to_numpy, to_torch
from tests.launches import noting
from tests.machine import GPU
from tests.oracles import assert_attention, assert_same_bits, normal, visibility, wide


def seen_slots(q, q_positions, k_positions, window=None, **_):
    behind = q_positions[:, None, :, None].astype(np.int64) - k_positions[:, None, None, :]
    mask = (k_positions[:, None, None, :] >= 0) & (behind >= 0) & (behind <= (np.inf if window is None else window[0]))
    return mask.repeat(q.shape[2], 1)


def spoil(x, positions):
    return np.where((positions < 0).reshape(positions.shape + (1,) * (x.ndim - 2)), x.dtype.type(np.nan), x)


def check_cached(front, qkv, q_positions, k_positions, **options):
    spoiled = [spoil(x, at) for x, at in zip(qkv, (q_positions, k_positions, k_positions), strict=True)]
    given = options | ({"key_bias": spoil(options["key_bias"], k_positions)} if "key_bias" in options else {})
    actual = front("cached_attention", *spoiled, q_positions, k_positions, return_lse=True, **given)
    assert_attention(actual, *qkv, seen_slots(qkv[0], q_positions, k_positions, **options), **options)
    return actual


def ragged_cache(rng, queries, slots, batch, shuffled=False):
    lengths = rng.integers(slots // 3, slots + 1, (batch, 1))
    k_positions = np.where(np.arange(slots) < lengths, np.arange(slots), -1).astype(np.int32)
    q_positions = (lengths - queries + np.arange(queries)).astype(np.int32)
    return q_positions, rng.permuted(k_positions, axis=1) if shuffled else k_positions


@pytest.fixture
def kernels(monkeypatch):
    seen = []
    monkeypatch.setattr(torch_api._runtime.framework, "launcher", noting(lambda plan: seen.append(plan.kernel)))
    return seen


@pytest.mark.parametrize(
    ("queries", "heads", "kv_heads", "dtype", "options"),
    [
        (1, 8, 2, "bfloat16", {}),
        (3, 7, 1, "float16", {"causal": True, "softcap": 5.0}),
        (2, 40, 1, "float32", {"window": (600, 0)}),
    ],
)
def test_plain_attention_splits_the_keys_of_few_queries(rng, kernels, queries, heads, kv_heads, dtype, options):
    q, k, v = make_qkv(rng, dtype, queries, 777, 1, heads, kv_heads, 24, 40)
    options |= {"sinks": normal(rng, (heads,)), "key_bias": normal(rng, (1, 777, heads if queries == 3 else 1))}
    if queries == 3:
        options["segment_ids"] = np.array([[7, -1, 2]], np.int32), documents(rng, 1, 777)
    keywords = options | {"return_lse": True, "backend": None if GPU else "triton"}
    actual = TORCH("attention", q, k, v, **keywords)
    assert kernels == ["attention.decode.attend_part", "attention.decode.join_parts"]
    assert_attention(actual, q, k, v, visibility(q.shape, 777, **options), **options)
    for ours, theirs in zip(actual, JAX("attention", q, k, v, **keywords), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize(("queries", "shuffled"), [(2, True), (150, False), (140, True)])
def test_a_cache_with_every_option(front, attender, rng, queries, shuffled):
    qkv = make_qkv(rng, served(attender, "bfloat16"), queries, 600 if queries == 2 else 450, 2, 2, 1, 64)
    q_positions, k_positions = ragged_cache(rng, queries, qkv[1].shape[1], 2, shuffled)
    q_positions[1, 0] = -1
    options = {"sinks": normal(rng, (2,)), "key_bias": normal(rng, qkv[1].shape[:3]), "window": (290, 0)}
    check_cached(front, qkv, q_positions, k_positions, backend=attender, **options)


@settings(max_examples=3 if GPU else 8)
@given(seed=st.integers(0, 2**32))
def test_any_cache(backend, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    queries, slots, batch, (heads, kv_heads) = pick(1, 5, 19, 70), pick(1, 90, 300), pick(1, 2), pick((3, 1), (2, 2))
    qkv = make_qkv(rng, pick(*FLOATS), queries, slots, batch, heads, kv_heads, *pick((16, 16), (40, 24)))
    positions = [rng.integers(-20, 200, (batch, n)).astype(pick("int16", "int32")) for n in (queries, slots)]
    bias = normal(rng, (batch, slots, pick(1, kv_heads, heads)))
    optional = {
        "window": (pick(0, 30, 2**40), 0),
        "softcap": 3.0,
        "scale": np.array(-0.3, np.float32),
        "key_bias": bias,
    }
    options = {name: x for name, x in optional.items() if rng.random() < 0.5}
    check_cached(TORCH, qkv, *positions, backend=backend, **options)


def test_a_large_bias_keeps_its_bits_between_the_parts(rng):
    q, k, v = make_qkv(rng, "bfloat16", 1, 1024)
    bias = normal(rng, (1, 1024, 1)).round(1) + np.float32(2**17)
    out = TORCH("attention", q, k, v, key_bias=bias, backend="triton")
    assert_attention([out], q, k, v, visibility(q.shape, 1024), key_bias=bias - np.float32(2**17))


def test_nothing_to_see(front, backend, rng):
    q, k, v = make_qkv(rng, "float16", 2, 70)
    positions = np.array([[0, 3]], np.int32), np.arange(70, dtype=np.int32)[None] + 4
    for slots in (70, 0):
        cache = k[:, :slots], v[:, :slots], positions[0], positions[1][:, :slots]
        out, lse = front("cached_attention", q, *cache, return_lse=True, backend=backend)
        assert out.shape == q.shape and (out == 0).all() and (lse == -np.inf).all()


def test_a_sequence_has_the_same_bits_in_any_batch_and_as_a_view(rng):
    q, k, v = make_qkv(rng, "bfloat16", 1, 600, batch=2)
    arrays = [to_torch(x) for x in (q, k, v, *ragged_cache(rng, 1, 600, 2))]
    whole = xkern.torch.cached_attention(*arrays, backend="triton")
    arrays[1:3] = (x.transpose(1, 2).repeat(1, 3, 1, 1).transpose(1, 2)[:, :, :1] for x in arrays[1:3])
    assert torch.equal(xkern.torch.cached_attention(*(x[1:] for x in arrays), backend="triton"), whole[1:])


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_steps_and_chunks_over_ranks_match_one_causal_pass(ranked, rng, size):
    """Each token goes to a random free slot of a random rank. The last rank stays empty when there are four."""
    length, backend = 40, "portable" if size == 3 else "triton"
    q, k, v = make_qkv(rng, "bfloat16", length, batch=2, heads=4, kv_heads=2)
    options = {"window": (25, 0), "sinks": normal(rng, (4,))}
    bias, owner = normal(rng, (2, length, 2)), rng.integers(0, min(size, 3), length)
    orders = [rng.permutation(length) for _ in range(size)]
    if ranked is TORCH:
        orders = [order[(owner[order] == rank) | (order % 7 == rank) & (rank < 3)] for rank, order in enumerate(orders)]
    outs, lses = [], []
    for start, end in ((0, 19), (19, 38), (38, 39), (39, 40)):
        q_positions, calls = np.tile(np.arange(start, end, dtype=np.int32), (2, 1)), []
        for rank, order in enumerate(orders):
            k_positions = np.tile(np.where((owner[order] == rank) & (order < end), order, -1).astype(np.int32), (2, 1))
            keys, values, biases = (spoil(x[:, order], k_positions) for x in (k, v, bias))
            keywords = options | {"key_bias": biases, "return_lse": True, "backend": backend}
            calls.append(((q[:, start:end], keys, values, q_positions, k_positions), keywords))
        (out, lse), *others = ranked.on_ranks("parallel_cached_attention", calls)
        for theirs in others:
            assert_same_bits(theirs[0], out)
            assert_same_bits(theirs[1], lse)
        outs, lses = [*outs, out], [*lses, lse]
    actual, mask = (np.concatenate(outs, 1), np.concatenate(lses, 2)), visibility(q.shape, length, True, **options)
    assert_attention(actual, q, k, v, mask, key_bias=bias, **options)


def test_ranks_with_other_queries_get_nan(ranked, backend, rng):
    qkv, slots = make_qkv(rng, "bfloat16", 2, 8), np.arange(8, dtype=np.int32)[None]
    calls = [((*qkv, np.array([[5, 6 + rank]], np.int32), slots), {"backend": backend}) for rank in range(2)]
    for out in ranked.on_ranks("parallel_cached_attention", calls):
        assert np.isfinite(wide(out[:, 0])).all() and np.isnan(wide(out[:, 1])).all()


def _count_collectives(rank, size):
    q, k = torch.ones(1, 1, 2, 16, device=TORCH.array([0]).device), torch.ones(1, 5 + rank, 1, 16)
    k, calls, all_gather = k.to(q.device), [], torch.distributed.all_gather
    positions = [torch.zeros(x.shape[:2], dtype=torch.int32, device=q.device) for x in (q, k)]

    def step(q):
        return xkern.torch.parallel_cached_attention(q, k, k * rank, *positions, group=pools.GROUPS[size])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.distributed, "all_gather", lambda *x, **y: calls.append(x[1].numel()) or all_gather(*x, **y)
        )
        outs = [step(q) for _ in range(3)] + [torch.compile(step, fullgraph=True, backend="aot_eager")(q)]
    return calls, to_numpy(torch.stack(outs))


def test_a_step_is_one_small_collective_in_pytorch(torch_ranks):
    for calls, outs in torch_ranks.run(2, _count_collectives):
        assert calls == [2 * 16 + 2 + 1] * 4
        np.testing.assert_allclose(outs, 6 / 11, rtol=1e-6)


@pytest.mark.cpu
def test_a_step_is_one_collective_in_jax_and_its_result_is_replicated(rng, backend):
    q, k, v = make_qkv(rng, "float32", 1, 16)
    positions, sinks = (np.array([[11]], np.int32), np.arange(16, dtype=np.int32)[None]), normal(rng, (2,))
    keys = P(None, "x")

    @jax.jit
    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:4], ("x",)), in_specs=(P(), keys, keys, P(), keys), out_specs=P()
    )
    def step(*arrays):
        return xkern.jax.parallel_cached_attention(*arrays, axis_name="x", sinks=sinks, backend=backend)

    text = step.lower(q, k, v, *positions).as_text()
    assert [text.count(f"stablehlo.{name}") for name in ("all_", "collective_")] == [1, 0]
    assert_attention([np.asarray(step(q, k, v, *positions))], q, k, v, seen_slots(q, *positions), sinks=sinks)


def test_a_rolling_cache_in_a_scan(rng):
    q, k, v = make_qkv(rng, "bfloat16", 12)

    def step(cache, position):
        new = *(jax.numpy.asarray(x)[:, position] for x in (k, v)), position
        cache = [x.at[:, position % 5].set(y) for x, y in zip(cache, new, strict=True)]
        query = jax.numpy.asarray(q)[:, position, None]
        return cache, xkern.jax.cached_attention(query, *cache[:2], position[None, None], cache[2], backend="triton")

    empty = [*(np.full_like(x[:, :5], np.nan) for x in (k, v)), np.full((1, 5), -1, np.int32)]
    _, outs = jax.lax.scan(step, empty, np.arange(12, dtype=np.int32))
    assert_attention([np.asarray(outs)[:, :, 0].swapaxes(0, 1)], q, k, v, visibility(q.shape, 12, True, (4, 0)))


def test_there_is_no_gradient(front, rng):
    qkv, positions = make_qkv(rng, "float32", 1, 4), (np.array([[3]], np.int32), np.arange(4, dtype=np.int32)[None])
    with pytest.raises(NotImplementedError, match="attention over a cache has no gradient"):
        front("cached_attention", *qkv, *positions, grads=qkv[0])


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 300])
def test_a_step_waits_for_nothing_and_runs_in_a_graph(rng, queries):
    qkv = make_qkv(rng, "bfloat16", queries, 2000, 2, 8, 2, 128)
    arrays = [to_torch(x) for x in (*qkv, *ragged_cache(rng, queries, 2000, 2))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        xkern.torch.cached_attention(*arrays)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = xkern.torch.cached_attention(*arrays)
    positions = ragged_cache(rng, queries, 2000, 2, shuffled=True)
    for old, new in zip(arrays[3:], positions, strict=True):
        old.copy_(to_torch(new))
    graph.replay()
    assert_attention([to_numpy(out)], *qkv, seen_slots(qkv[0], *positions))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"), [("float16", 128, 128), ("float32", 64, 64), ("bfloat16", 512, 256)]
)
def test_a_long_cache(rng, caplog, dtype, dim, v_dim):
    qkv = make_qkv(rng, dtype, 2, 150_000, 1, 4, 1, dim, v_dim)
    with caplog.at_level(logging.DEBUG, "xkern"):
        check_cached(TORCH, qkv, np.array([[149_000, 77]]), np.arange(150_000)[None] - 5)
    assert caplog.messages == ["backend triton"]


@pytest.mark.gpu
def test_jax_does_not_copy_the_cache():
    q, k = (jax.ShapeDtypeStruct((2, *shape, 128), "bfloat16") for shape in ((1, 32), (65536, 8)))
    positions = (jax.ShapeDtypeStruct(x.shape[:2], "int32") for x in (q, k))
    compiled = jax.jit(xkern.jax.cached_attention).lower(q, k, k, *positions).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < k.size // 20

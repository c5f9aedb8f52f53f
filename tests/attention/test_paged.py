import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xkern.jax
import xkern.torch
from tests.attention_cases import make_qkv
from tests.fronts import TORCH, to_torch
from tests.oracles import assert_attention, assert_same_bits, normal


def paged_problem(rng, dtype, queries, page_size, width):
    """Two sequences on shuffled pages. One has an empty page in its middle, and the unused pages hold NaN."""
    count, slots = 2 * width + 1, width * page_size
    q, k, v = make_qkv(rng, dtype, queries, slots, batch=2, heads=4, kv_heads=2)
    table = rng.permutation(count)[: 2 * width].reshape(2, width).astype("int32")
    positions = np.where(np.arange(slots) < [[slots], [slots - 5]], np.arange(slots), -1).astype("int32")
    pages = np.full((2, count, page_size, *k.shape[2:]), np.nan, dtype)
    pages[:, table] = np.stack([k, v]).reshape(2, 2, width, *pages.shape[2:])
    is_filled = positions >= 0
    if width > 2:
        table[1, 1], is_filled[1, page_size : 2 * page_size] = -1, False
    q_positions = (positions.max(1, keepdims=True) - np.arange(queries)[::-1]).astype("int32")
    visible = is_filled[:, None] & (positions[:, None] <= q_positions[..., None])
    return (q, *pages, q_positions, positions), table, (q, k, v, visible[:, None].repeat(4, 1))


@pytest.mark.parametrize(("queries", "page_size", "width"), [(1, 16, 19), (3, 48, 3), (40, 16, 5), (2, 37, 1)])
def test_against_the_joined_cache(front, backend, rng, queries, page_size, width):
    arguments, table, joined = paged_problem(rng, "bfloat16", queries, page_size, width)
    learned = {"key_bias": normal(rng, (2, width * page_size, 2)), "sinks": normal(rng, 4), "softcap": 9.0}
    spoilt = np.where(joined[3][:, 0, -1, :, None], learned["key_bias"], np.nan)
    options = learned | {"key_bias": spoilt, "page_table": table, "backend": backend}
    assert_attention(front("cached_attention", *arguments, return_lse=True, **options), *joined, **learned)


def test_pages_change_no_bit_and_may_be_views(rng):
    (q, k, v, *positions), table, (_, *joined, _) = paged_problem(rng, "float16", 1, 256, 2)
    expected = TORCH("cached_attention", q, *joined, *positions, window=(300, 0), backend="triton")
    heads_first = to_torch(np.stack([k, v], 1).transpose(0, 1, 3, 2, 4)).transpose(2, 3)
    options = {"page_table": table.astype("int64"), "window": (300, 0), "backend": "triton"}
    assert_same_bits(TORCH("cached_attention", q, *heads_first.unbind(1), *positions, **options), expected)


def test_over_ranks(ranked, rng):
    (q, k, v, ours, theirs), table, joined = paged_problem(rng, "float32", 2, 16, 4)
    halves = zip(np.split(theirs, 2, 1), np.split(table, 2, 1), strict=True)
    calls = [((q, k, v, ours, slots), {"page_table": pages, "return_lse": True}) for slots, pages in halves]
    for result in ranked.on_ranks("parallel_cached_attention", calls):
        assert_attention(result, *joined)


def test_a_page_past_the_cache_raises_unless_it_is_unused(front, rng, monkeypatch):
    monkeypatch.setenv("XKERN_CHECK", "1")
    arguments, table, _ = paged_problem(rng, "float32", 1, 16, 2)
    table[0, 1] = 5
    with pytest.raises(ValueError, match="page_table holds 5; it must be under 5"):
        front("cached_attention", *arguments, page_table=table)
    arguments[4][0, 16:] = -1
    assert np.isfinite(front("cached_attention", *arguments, page_table=table)).all()


@pytest.mark.parametrize("queries", [1, 20])
def test_where_the_host_cannot_look_such_a_page_is_empty(backend, rng, monkeypatch, queries):
    monkeypatch.setattr("torch_api._runtime.attention_plans.can_check_values", lambda _: False)
    arguments, table, joined = paged_problem(rng, "float32", queries, 16, 3)
    table = np.where(table < 0, 2**32 + 1, table.astype("int64"))
    assert_attention([TORCH("cached_attention", *arguments, page_table=table, backend=backend)], *joined)


def test_in_a_scan(rng):
    q, k, v = map(jnp.asarray, make_qkv(rng, "float32", 20))
    table = jnp.array([[2, 0]])

    def step(cache, t):
        cache = [x.at[table[0, t // 16], t % 16].set(new[0, t]) for x, new in zip(cache, (k, v), strict=True)]
        slots = jnp.where(jnp.arange(32) <= t, jnp.arange(32), -1)[None]
        return cache, xkern.jax.cached_attention(q[:, t, None], *cache, jnp.full((1, 1), t), slots, page_table=table)

    _, outs = jax.lax.scan(step, [jnp.full((3, 16, 1, 32), jnp.nan)] * 2, jnp.arange(20))
    assert_attention([np.asarray(outs)[None, :, 0, 0]], *map(np.asarray, (q, k, v)), np.tri(20, dtype=bool)[None, None])


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_table(rng):
    arguments, table, _ = paged_problem(rng, "bfloat16", 1, 16, 40)
    tensors, pages, graph = [*map(to_torch, arguments)], to_torch(table), torch.cuda.CUDAGraph()
    before = xkern.torch.cached_attention(*tensors, page_table=pages)
    with torch.cuda.graph(graph):
        out = xkern.torch.cached_attention(*tensors, page_table=pages)
    pages.copy_(pages.flip(0))
    graph.replay()
    assert torch.equal(out, xkern.torch.cached_attention(*tensors, page_table=pages)) and not torch.equal(out, before)

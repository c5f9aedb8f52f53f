import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from torch.utils.checkpoint import checkpoint

import xkern.jax
import xkern.torch
from tests import pools
from tests.attention_cases import check_attention, check_ring, documents, make_qkv
from tests.fronts import JAX, TORCH, to_numpy, to_torch
from tests.oracles import assert_attention, survivors, visibility

SIZE = 512


def revealing(batch, heads, queries, keys):
    """With equal weights, and the identity as values, the output is the mask."""
    q, k = np.zeros((batch, queries, heads, 8), "float32"), np.zeros((batch, keys, 1, 8), "float32")
    return q, k, np.tile(np.eye(keys, dtype="float32")[None, :, None], (batch, 1, 1, 1))


def kept(front, shape, dropout, seed, **options):
    return front("attention", *revealing(*shape), dropout=dropout, seed=seed, **options).transpose(0, 2, 1, 3) > 0


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_and_gradients(front, backend, rng, dtype):
    qkv = make_qkv(rng, dtype, 70, 150, batch=2)
    check_attention(front, rng, qkv, causal=dtype == "float32", dropout=0.3, seed=11, backend=backend)


@pytest.mark.hopper
@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_gluon_drops_the_same_pairs_over_ranks(ranked, rng, strategy):
    qkv = make_qkv(rng, "bfloat16", 600, batch=2, heads=4, kv_heads=2, dim=128)
    options = {"layout": "zigzag", "causal": True, "strategy": strategy, "backend": "gluon"}
    check_ring(ranked, rng, 2, qkv, dropout=0.25, seed=7, **options)


@pytest.mark.parametrize("seed", [0, -5, 2**31 + 1, 2**40 + 3, 2**64 - 1])
def test_the_mask_follows_from_the_seed_in_any_form(front, backend, seed):
    expected, forms = survivors((2, 2, 5, 9), 0.5, seed), [seed, np.array(seed)[()]]
    forms += [front.array(np.int32(seed))] if abs(seed) < 2**31 else []
    forms += [front.array(np.uint32(seed))] if 0 <= seed < 2**32 else []
    for form in forms:
        np.testing.assert_array_equal(kept(front, (2, 2, 5, 9), 0.5, form, backend=backend), expected)


def z_score(products):
    """Of terms with mean 0 and variance 1, if they are independent."""
    return products.sum() / np.sqrt(products.size)


@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_and_independence(dropout):
    masks = np.stack([kept(TORCH, (2, 4, SIZE, SIZE), dropout, seed) for seed in (0, 1, 2**32)])
    x = (masks - (1 - dropout)) / np.sqrt(dropout * (1 - dropout))
    scores = {"the rate": z_score(x), "the transpose": z_score((x * x.mT)[..., *np.triu_indices(SIZE, 1)])}
    for axis, name in enumerate(["seeds", "sequences", "heads", "rows", "columns"]):
        along = np.moveaxis(x, axis, 0)
        scores |= {(name, lag): z_score(along[lag:] * along[:-lag]) for lag in (1, 2, 8, 64) if lag < len(along)}
    corners = x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2]
    if dropout > 0.05:  # otherwise too few rectangles have all their corners dropped
        scores["rectangles"] = z_score(corners)
    assert {name: z for name, z in scores.items() if abs(z) > 4} == {}
    # Each row's and column's rate, and the overlap of any two, vary as much as chance makes them.
    for lines in (x[0], x[0].mT):
        overlaps = (lines @ lines.mT)[..., *np.triu_indices(SIZE, 1)]
        assert lines.sum(-1).var() / SIZE == pytest.approx(1, abs=0.1)
        assert overlaps.var() / SIZE == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        (2, {"layout": "zigzag", "causal": True, "backend": "triton"}),
        (3, {"layout": "striped", "strategy": "all_gather", "causal": True}),
        (3, {"layout": "zigzag", "strategy": "ulysses", "seq_len": 41, "joint_len": 5, "backend": "triton"}),
        (4, {"layout": "zigzag", "seq_len": 41, "joint_len": 5}),
        (4, {"strategy": "hybrid", "ulysses_size": 2, "causal": True}),
    ],
    ids=str,
)
def test_every_strategy_drops_the_same_pairs(ranked, rng, size, options):
    length = 48 + options.get("joint_len", 0)
    ids = {} if "joint_len" in options else {"segment_ids": documents(rng, 2, length, 1)}
    qkv = make_qkv(rng, "float32", length, batch=2, heads=4, kv_heads=2, dim=16)
    check_ring(ranked, rng, size, qkv, dropout=0.25, seed=7, **options, **ids)


@pytest.mark.cpu
@pytest.mark.parametrize("order", ["natural", "ring"])
def test_a_mesh_that_splits_the_batch_and_the_heads_too(rng, order):
    mesh, spec = Mesh(np.reshape(jax.devices()[:8], (2, 2, 2)), ("b", "ring", "h")), jax.P("b", "ring", "h")
    qkv = make_qkv(rng, "float32", 24 if order == "ring" else 23, batch=2, heads=4, kv_heads=2)
    given = [xkern.jax.to_ring_order(jnp.asarray(x), 2, "zigzag") if order == "ring" else x for x in qkv]
    options = {"mesh": mesh, "axis_name": "ring", "spec": spec, "order": order, "layout": "zigzag"}
    out = jax.jit(lambda seed: xkern.jax.sharded_attention(*given, dropout=0.4, seed=seed, **options))(5)
    out = xkern.jax.from_ring_order(out, 2, "zigzag") if order == "ring" else out
    assert_attention([np.asarray(out)], *qkv, visibility(out.shape, out.shape[1]), dropout=0.4, seed=5)


def _without_a_seed(rank, size):
    torch.manual_seed(rank)
    mine = [to_torch(x).chunk(size, 1)[rank] for x in revealing(1, 2, 12, 12)]
    out = xkern.torch.ring_attention(*mine, group=pools.GROUPS[size], dropout=0.5)
    torch.manual_seed(0)
    alone = xkern.torch.attention(*map(to_torch, revealing(1, 2, 12, 12)), dropout=0.5)
    assert torch.equal(out > 0, alone.chunk(size, 1)[rank] > 0)
    with pytest.raises(ValueError, match="ranks disagree on seed"):
        xkern.torch.ring_attention(*mine, group=pools.GROUPS[size], dropout=0.5, seed=rank)


def test_the_ranks_take_the_first_ones_draw_and_need_the_same_seed(torch_ranks):
    torch_ranks.run(3, _without_a_seed)


@pytest.mark.parametrize("how", ["reentrant", "plain", "compiled"])
def test_checkpointing_repeats_the_draw(how):
    q, k, v = map(to_torch, revealing(1, 1, 16, 16))

    def step(v):
        return checkpoint(
            lambda v: xkern.torch.attention(q, k, v * 1, dropout=0.5), v, use_reentrant=how == "reentrant"
        )

    step = torch.compile(step, backend="aot_eager", fullgraph=True) if how == "compiled" else step
    first, second = step(v.requires_grad_()), step(v)
    first.backward(v.detach())
    assert not torch.equal(first, second)
    np.testing.assert_allclose(to_numpy(v.grad)[0, :, 0].T, to_numpy(first)[0, :, 0], atol=1e-6)


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew():
    qkv, graph = [*map(to_torch, revealing(1, 1, 16, 16))], torch.cuda.CUDAGraph()
    xkern.torch.attention(*qkv, dropout=0.5)
    with torch.cuda.graph(graph):
        out = xkern.torch.attention(*qkv, dropout=0.5)
    assert not torch.equal(*[graph.replay() or out.clone() for _ in range(2)])


def test_jax_needs_a_seed_and_maps_over_them():
    with pytest.raises(ValueError, match="seed is None"):
        JAX("attention", *revealing(1, 1, 4, 4), dropout=0.1)
    outs = jax.vmap(lambda seed: xkern.jax.attention(*revealing(2, 1, 6, 6), dropout=0.5, seed=seed))(jnp.arange(3))
    for seed, out in enumerate(outs):
        np.testing.assert_array_equal(out.transpose(0, 2, 1, 3) > 0, survivors((2, 1, 6, 6), 0.5, seed))

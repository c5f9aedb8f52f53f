import inspect

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import xkern.jax as xk
from tests.oracles import normal

MESH = Mesh(jax.devices()[:4], ("ring",))


def linen(x, **options):
    """Parameters, and a function of them, the input and the call's keywords."""
    import flax.linen as nn

    parameters = nn.MultiHeadAttention(2).init(jax.random.key(0), x)
    return parameters, nn.MultiHeadAttention(2, **options).apply


def nnx(x, **options):
    from flax import nnx

    layer = nnx.MultiHeadAttention(2, x.shape[-1], decode=False, keep_rngs=False, rngs=nnx.Rngs(0), **options)
    graph, parameters = nnx.split(layer)
    return parameters, lambda parameters, x, **keywords: nnx.merge(graph, parameters)(x, **keywords)


@pytest.mark.parametrize(("layout", "causal", "batch"), [("zigzag", True, (2,)), ("contiguous", False, ())])
@pytest.mark.parametrize("build", [linen, nnx])
@pytest.mark.slow
def test_outputs_and_gradients_are_the_stock_ones(rng, build, layout, causal, batch):
    x, ring = (
        normal(rng, (*batch, 21, 64)),
        xk.flax_attention_fn(mesh=MESH, axis_name="ring", layout=layout, causal=causal),
    )

    def run(parameters, apply, **keywords):
        out, pullback = jax.vjp(lambda *inputs: apply(*inputs, **keywords), parameters, x)
        return out, pullback(x)

    with jax.default_matmul_precision("highest"):
        ours = jax.jit(lambda: run(*build(x, attention_fn=ring)))()
        stock = jax.jit(lambda: run(*build(x), mask=np.tri(21, dtype=bool)[None, None] if causal else None))()
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5, rtol=2e-5)


def test_it_takes_every_option_that_is_no_array(rng):
    ours, all_options = (set(inspect.signature(x).parameters) for x in (xk.flax_attention_fn, xk.sharded_attention))
    from_flax = {"q", "k", "v", "dropout", "seed"}
    assert all_options - ours - from_flax == {"segment_ids", "block_mask", "sinks", "key_bias", "return_lse"}
    options = {"mesh": MESH, "axis_name": "ring", "strategy": "ulysses", "window": (3, 2), "softcap": 2.0, "scale": 1.0}
    q = normal(rng, (1, 16, 4, 16))
    np.testing.assert_array_equal(xk.flax_attention_fn(**options)(q, q, q), xk.sharded_attention(q, q, q, **options))
    for name, value in {
        "strategy": "star",
        "window": 3,
        "order": "mine",
        "layout": "z",
        "causal": 2,
        "spec": "x",
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            xk.flax_attention_fn(**options | {name: value})


@pytest.mark.parametrize("build", [linen, nnx])
def test_without_a_mesh_it_takes_flaxs_mask(rng, build):
    x, mask = normal(rng, (2, 3, 9, 16)), ((rng.random((3, 1, 9, 9)) < 0.5) | np.eye(9, dtype=bool)).astype("float32")

    def run(parameters, apply):
        out, pullback = jax.vjp(lambda x: apply(parameters, x, mask=np.broadcast_to(mask, (2, 3, 1, 9, 9))), x)
        return out, *pullback(x)

    with jax.default_matmul_precision("highest"):
        ours, stock = run(*build(x, attention_fn=xk.flax_attention_fn())), run(*build(x))
    np.testing.assert_allclose(ours, stock, atol=2e-5)


def test_without_a_mesh_it_takes_a_bias_aligns_as_flax_does_and_refuses_options_of_a_mesh(rng):
    from flax import nnx

    q, k, bias = normal(rng, (2, 5, 2, 8)), normal(rng, (2, 9, 2, 8)), normal(rng, (1, 2, 5, 9))
    with jax.default_matmul_precision("highest"):
        ours, stock = (f(q, k, k, bias, is_causal=True) for f in (xk.flax_attention_fn(), nnx.dot_product_attention))
    np.testing.assert_allclose(ours, stock, atol=2e-5)
    with pytest.raises(ValueError, match="layout is given without a mesh"):
        xk.flax_attention_fn(layout="zigzag")


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_follows_flaxs_key_with_and_without_a_mesh(broadcast):
    q, v = np.zeros((2, 16, 2, 8), "float32"), np.tile(np.eye(16, dtype="float32")[None, :, None], (2, 1, 2, 1))

    def kept(seed, deterministic=False, **options):
        keywords = {"dropout_rng": jax.random.key(seed), "dropout_rate": 0.5, "broadcast_dropout": broadcast}
        return np.asarray(xk.flax_attention_fn(**options)(q, q, v, deterministic=deterministic, **keywords) > 0)

    mask = kept(0)
    assert 0.4 < mask.mean() < 0.6 and (mask != kept(1)).any() and kept(0, deterministic=True).all()
    assert (mask == kept(0, mesh=MESH, axis_name="ring")).all() and (mask == mask[:1, :, :1]).all() == broadcast


@pytest.mark.parametrize(("library", "options"), [("linen", {"mesh": MESH, "axis_name": "ring"}), ("nnx", {})])
def test_decoding_from_flaxs_cache_matches_one_causal_pass(rng, library, options):
    import flax.linen as nn
    from flax import nnx

    x, ring = normal(rng, (2, 6, 32)), xk.flax_attention_fn(**options, causal=True, window=(2, 0))
    band, steps = (np.tri(6) - np.tri(6, k=-3))[None, None] > 0, []
    with jax.default_matmul_precision("highest"):
        if library == "nnx":
            stock, ours = (nnx.MultiHeadAttention(2, 32, rngs=nnx.Rngs(0), **o) for o in ({}, {"attention_fn": ring}))
            expected = stock(x, mask=band, decode=False)
            ours.init_cache(x.shape)
            steps = [ours(x[:, n, None], decode=True, is_causal=n > 2) for n in range(6)]
        else:
            variables = nn.MultiHeadAttention(2, decode=True).init(jax.random.key(0), x)
            expected = nn.MultiHeadAttention(2).apply({"params": variables["params"]}, x, mask=band)
            for n in range(6):
                layer = nn.MultiHeadAttention(2, decode=True, attention_fn=ring)
                out, cache = layer.apply(variables, x[:, n, None], mutable="cache")
                variables, steps = variables | cache, [*steps, out]
    np.testing.assert_allclose(np.concatenate(steps, 1), expected, atol=2e-5)


@pytest.mark.parametrize("build", [linen, nnx])
def test_what_it_cannot_honour_raises(rng, build):
    x, ring = normal(rng, (1, 8, 16)), xk.flax_attention_fn(mesh=MESH, axis_name="ring")
    parameters, apply = build(x, attention_fn=ring)
    with pytest.raises(NotImplementedError, match="mask over a mesh: use causal=True"):
        apply(parameters, x, mask=np.ones((1, 1, 8, 8), bool))
    with pytest.raises(NotImplementedError, match="sow_weights"):
        apply(parameters, x, sow_weights=True)
    for name, keywords in (
        ("bias", {"bias": x}),
        ("input_positions", {"input_positions": x}),
    ):
        with pytest.raises(NotImplementedError, match=name):
            ring(*[x[:, :, None]] * 3, **keywords)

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


@pytest.mark.parametrize("build", [linen, nnx])
def test_what_it_cannot_honour_raises(rng, build):
    x, ring = normal(rng, (1, 8, 16)), xk.flax_attention_fn(mesh=MESH, axis_name="ring")
    parameters, apply = build(x, attention_fn=ring)
    with pytest.raises(NotImplementedError, match="mask: use causal=True"):
        apply(parameters, x, mask=np.ones((1, 1, 8, 8), bool))
    with pytest.raises(NotImplementedError, match="sow_weights"):
        apply(parameters, x, sow_weights=True)
    for name, keywords in (("bias", {"bias": x}), ("dropout", {"dropout_rate": 0.1})):
        with pytest.raises(NotImplementedError, match=name):
            ring(*[x[:, :, None]] * 3, **keywords)

"""Under plain `jit`, an op keeps its arrays sharded along the axes that it treats independently."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from jax_api._runtime import partitioning
from tests.jax_api.programs import collectives
from tests.oracles import normal

pytestmark = pytest.mark.cpu
Q, K, LSE = ((2, 64, 8, 16), P("b", None, "h")), ((2, 64, 4, 16), P("b", None, "h")), ((2, 8, 64), P("b", "h"))
IDS, BOUNDS = np.arange(64)[None].repeat(2, 0), np.array([0, 30, 64])
ROWS = (8, 4, 128), P("b", "h")
# A function, its arguments' shapes and specs, the result's spec, and how many gradients are sums over shards.
OPS = {
    "attention": (
        lambda q, k, v, sinks, bias: xk.attention(q, k, v, segment_ids=IDS // 40, sinks=sinks, key_bias=bias),
        [Q, K, K, ((8,), P("h")), ((2, 64, 1), P("b"))],
        Q[1],
        2,
    ),
    "one key head": (xk.attention, [Q, *[((2, 64, 1, 16), P("b"))] * 2], Q[1], 2),
    "topk_attention": (
        lambda q, k: xk.topk_attention(q, k, None, IDS[..., None] // np.arange(1, 4), value_size=8),
        [((2, 64, 8, 16), P(None, "b", "h")), ((2, 64, 1, 16), P())],
        P(None, "b", "h"),
        1,
    ),
    "select_topk": (
        lambda q, k: xk.select_topk(q, k, q[..., 0], 0 * IDS, IDS + 1, 4),
        [((2, 64, 2, 16), P("b", "h")), ((2, 64, 16), P("b"))],
        P("b", "h"),
        None,
    ),
    "addcmul": (xk.addcmul, [ROWS, ((4, 1), P("h")), ROWS], ROWS[1], 1),
    "lse_merge": (lambda *x: xk.lse_merge(*x)[0], [Q, LSE, Q, LSE], Q[1], 0),
    "lse_merge_many": (
        lambda *x: xk.lse_merge_many(*x, lse_layout="sh")[0],
        [((3, 8, 4, 16), P(None, "b", "h")), ((3, 8, 4), P(None, "b", "h"))],
        P("b", "h"),
        0,
    ),
    "mean_pool": (lambda x: xk.mean_pool(x, BOUNDS, 34), [((64, 4, 8), P(None, "b", "h"))], P(None, None, "b", "h"), 0),
    "nosa_mean_pooling": (lambda x: xk.nosa_mean_pooling(x, BOUNDS, 34), [((64, 4), P(None, "h"))], P("h"), 0),
    "cached_attention": (lambda *qkv: xk.cached_attention(*qkv, IDS, IDS), [Q, K, K], Q[1], None),
    "quantize": (lambda x: xk.dequantize(*xk.quantize(x), "int8"), [ROWS], ROWS[1], None),
    "estimate": (lambda q, k: xk.block_density(xk.estimate_block_mask(q, k, block_size=64))[0], [Q, K], LSE[1], None),
    "nosa": (lambda q, k: xk.nosa_select_blocks(q, k, k[..., 0]), [Q, K], LSE[1], None),
}


@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request, monkeypatch):
    """As on a GPU, where XLA cannot look into the kernels."""
    monkeypatch.setattr(partitioning, "is_opaque", lambda _: True)
    jax.clear_caches()
    yield jax.make_mesh((2, 4), ("b", "h"), (AxisType[request.param],) * 2)
    jax.clear_caches()


def with_gradients(function, differentiable):
    def run(*arrays):
        if not differentiable:
            return (function(*arrays),)
        out, pullback = jax.vjp(function, *arrays)
        return out, *pullback(jnp.sin(out))

    return jax.jit(run)


@pytest.mark.parametrize("name", OPS)
def test_nothing_is_gathered(rng, mesh, name):
    function, inputs, result, sums = OPS[name]
    arrays, run = [normal(rng, shape) for shape, _ in inputs], with_gradients(function, sums is not None)
    specs = [result, *(spec for _, spec in inputs)]
    sharded = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs[1:], strict=True)]
    compiled = run.lower(*sharded).compile()
    found = collectives(compiled)
    assert set(found) == ({"all-reduce"} if sums else set()), found
    for ours, alone, spec in zip(compiled(*sharded), run(*arrays), specs, strict=False):
        assert ours.sharding.is_equivalent_to(NamedSharding(mesh, spec), ours.ndim)
        np.testing.assert_allclose(ours, alone, atol=2e-5, rtol=1e-5)


def test_an_axis_that_an_op_needs_whole_is_gathered_also_under_vmap(rng, mesh):
    q, k = normal(rng, (3, 2, 8, 4, 16)), normal(rng, (3, 2, 8, 2, 16))
    run = with_gradients(jax.vmap(lambda q, k: xk.addcmul(q, q, xk.attention(q, k, k, causal=True))), True)
    if mesh.explicit_axes:
        run = with_gradients(jax.vmap(lambda q, k: xk.attention(q, k, k, causal=True)), True)
    sharded = jax.device_put((q, k), NamedSharding(mesh, P(None, "b", "h")))
    for ours, alone in zip(run(*sharded), run(q, k), strict=True):
        np.testing.assert_allclose(ours, alone, atol=2e-5)


@pytest.mark.parametrize("name", [*OPS, "all_reduce"])
def test_a_program_that_was_traced_for_the_cpu_is_not_exported_for_a_gpu(name):
    function, inputs, *_ = OPS.get(name) or (xk.all_reduce, [ROWS])
    traced = jax.jit(function).trace(*(jax.ShapeDtypeStruct(shape, "float32") for shape, _ in inputs))
    with pytest.raises(NotImplementedError, match="backend='portable'"):
        traced.lower(lowering_platforms=("cuda",))


def test_the_portable_backend_is_exported_for_any_device():
    portable = jax.jit(lambda q: xk.attention(q, q, q, backend="portable"))
    assert jax.export.export(portable, platforms=["cuda", "cpu"])(jnp.ones(Q[0])).call(jnp.ones(Q[0])).min() == 1

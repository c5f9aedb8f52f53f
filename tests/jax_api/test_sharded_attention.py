import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from tests.attention_cases import documents, make_grads, make_qkv
from tests.fronts import JAX
from tests.oracles import assert_attention, visibility, wide

pytestmark = pytest.mark.cpu
SPEC = P("data", None, "heads")


def cube(kind):
    return jax.make_mesh((2, 2, 2), ("data", "ring", "heads"), (kind,) * 3)


def check(rng, qkv, mesh, place=lambda x: x, **options):
    grads = make_grads(rng, qkv[0])

    @jax.jit
    def run(*qkv):
        attend = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="ring", return_lse=True, **options)
        results, pullback = jax.vjp(attend, *qkv)
        return *results, *pullback(jax.tree.map(lambda x, g: jax.numpy.zeros_like(x) + g, results, grads))

    actual = run(*map(place, qkv))
    mask = visibility(qkv[0].shape, qkv[1].shape[1], **options)
    assert_attention(list(map(np.asarray, actual)), *qkv, mask, grads, **options)
    return actual[0]


@pytest.mark.parametrize(
    ("size", "lengths", "options"),
    [
        (3, (50, 50), {"layout": "zigzag", "causal": True, "backend": "triton"}),
        (4, (37, 37), {"layout": "striped", "window": (9, 2)}),
        (3, (41, 41), {"joint_len": 6}),
        (2, (7, 30), {}),
        (2, (200, 200), {"layout": "zigzag", "block_size": 64, "block_mask": np.eye(4, dtype=bool)[None, None]}),
    ],
)
def test_any_length(rng, size, lengths, options):
    check(rng, make_qkv(rng, "bfloat16", *lengths), Mesh(jax.devices()[:size], ("ring",)), **options)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_batch_and_heads_stay_sharded(rng, kind):
    mesh, qkv = cube(kind), make_qkv(rng, "bfloat16", 30, batch=2, heads=4, kv_heads=2)
    sharding = NamedSharding(mesh, SPEC)
    options = {"layout": "zigzag", "causal": True, "segment_ids": documents(rng, 2, 30)}
    with jax.set_mesh(mesh):
        out = check(rng, qkv, mesh, lambda x: jax.device_put(x, sharding), **options)
    assert out.sharding.shard_shape(out.shape)[::2] == (1, 2)


@pytest.mark.slow
def test_vmap_scan_and_remat_on_a_mesh(rng):
    mesh = cube(AxisType.Auto)
    layers = np.stack([make_qkv(rng, "float32", 16, batch=2, kv_heads=2) for _ in range(3)], 1)
    ring = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="ring", layout="zigzag", causal=True)
    stock = functools.partial(jax.nn.dot_product_attention, is_causal=True)

    def scanned(*qkv):
        return jax.lax.scan(lambda _, x: (None, jax.remat(ring)(*x)), None, qkv)[1]

    def gradient(function):
        return wide(jax.jit(jax.grad(lambda x: (function(*x) ** 2).sum()))(layers))

    for function in (jax.vmap(ring), scanned):
        np.testing.assert_allclose(gradient(function), gradient(jax.vmap(stock)), atol=2e-5)


@pytest.mark.parametrize(("layout", "branches"), [("zigzag", False), ("contiguous", True)])
def test_only_ranks_with_unequal_work_branch(rng, layout, branches):
    options = {"mesh": Mesh(jax.devices()[:4], ("ring",)), "axis_name": "ring", "layout": layout, "causal": True}

    def loss(*qkv):
        return xk.sharded_attention(*qkv, backend="triton", **options).sum()

    assert ("cond[" in str(jax.make_jaxpr(jax.grad(loss))(*make_qkv(rng, "float32", 32)))) == branches


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_axes_named_against_the_meshs_order(rng, layout):
    mesh, qkv = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("a", "b")), make_qkv(rng, "float32", 24)
    grad = make_grads(rng, qkv[0])[0]
    ring = {"mesh": mesh, "axis_name": ("b", "a"), "layout": layout, "causal": True}
    out, gradients = JAX("sharded_attention", *qkv, grads=grad, **ring)
    assert_attention([out, None, *gradients], *qkv, visibility(out.shape, 24, causal=True), [grad])


def test_collectives_over_axes_named_against_the_meshs_order():
    mesh, rows = Mesh(np.array(jax.devices()[:6]).reshape(2, 3), ("a", "b")), P(("b", "a"))
    x = np.tile(np.arange(6, dtype=np.float32).repeat(128), 6)
    for function, out_specs in ((xk.reduce_scatter, rows), (xk.all_reduce, P())):
        total = jax.shard_map(
            lambda x, f=function: f(x, axis_name=("b", "a")), mesh=mesh, in_specs=rows, out_specs=out_specs
        )
        out, pullback = jax.vjp(jax.jit(total), x)
        np.testing.assert_allclose(out, 6 * x[:768], rtol=1e-6)
        np.testing.assert_array_equal(pullback(x[:768])[0], x)


@pytest.mark.parametrize("strategy", ["ulysses", "all_gather", "hybrid"])
def test_a_strategy_over_two_axes_named_against_the_mesh_and_under_remat(rng, strategy):
    qkv, where = make_qkv(rng, "float32", 21, batch=2), {"mesh": cube(AxisType.Auto), "axis_name": ("heads", "ring")}
    attend = functools.partial(xk.sharded_attention, strategy=strategy, layout="zigzag", causal=True, **where)
    grad = make_grads(rng, qkv[0])[0]

    @jax.jit
    def run(*qkv):
        out, pullback = jax.vjp(jax.checkpoint(attend), *qkv)
        return out, *pullback(grad)

    out, *gradients = map(np.asarray, run(*qkv))
    assert_attention([out, None, *gradients], *qkv, visibility(out.shape, 21, causal=True), [grad])
    assert ("all_gather" if strategy == "all_gather" else "all_to_all") in str(jax.make_jaxpr(attend)(*qkv))


@pytest.mark.parametrize("shape", [(0, 8, 2, 8), (1, 0, 2, 8)])
def test_the_gradient_of_the_sinks_over_no_tokens(shape):
    def total(x):
        q = jax.numpy.ones(shape)
        return xk.sharded_attention(q, q, q, mesh=Mesh(jax.devices()[:2], ("ring",)), axis_name="ring", sinks=x).sum()

    operand = jax.numpy.ones(2)
    np.testing.assert_array_equal(jax.grad(total)(operand), np.zeros_like(operand))

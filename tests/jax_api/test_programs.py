"""What `sharded_attention` hands to XLA, and how it composes with JAX's transforms."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from jax_api._runtime.communicator import AxisCommunicator
from tests.every_op import calls
from tests.jax_api.programs import collectives
from tests.oracles import normal

pytestmark = pytest.mark.cpu
ROWS = P(None, "seq")


def mesh_of(kind=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


def compiled(mesh, sharded_as, shape=(1, 64, 4, 32), kv_heads=None, kv_spec=None, **options):
    attend = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="seq", causal=True, **options)
    q = jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, sharded_as))
    k = jax.ShapeDtypeStruct(
        (*shape[:2], kv_heads or shape[2], shape[3]), "float32", sharding=NamedSharding(mesh, kv_spec or sharded_as)
    )
    return jax.jit(attend).lower(q, k, k).compile()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"layout": "zigzag"}, {"collective-permute": 4 * 2 + 3 * 4}),
        ({"layout": "striped"}, {"all-to-all": 4, "collective-permute": 3 * 2}),
        ({"layout": "zigzag", "order": "ring"}, {"collective-permute": 3 * 4}),
    ],
)
def test_reordering_is_a_few_collectives_and_leaves_the_result_sharded(options, expected):
    """The ring sends each chunk of k and v in its first step, and twice in its loop. On a GPU, XLA joins them."""
    program = compiled(mesh_of(seq=8), ROWS, **options)
    assert collectives(program) == expected
    assert program.output_shardings.shard_shape((1, 64, 4, 32)) == (1, 8, 4, 32)


def test_the_readmes_example_has_few_collectives():
    mesh, q = Mesh(jax.devices(), ("ring",)), jnp.ones((1, 64, 4, 32))
    attend = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="ring", layout="zigzag", causal=True)
    assert collectives(jax.jit(attend).lower(q, q, q).compile()).total() == 20


def test_memory_follows_the_shard_and_not_the_sequence():
    few, many = (compiled(mesh_of(seq=n), ROWS, (1, 64 * n, 4, 32), layout="zigzag") for n in (5, 8))
    assert many.memory_analysis().temp_size_in_bytes < 1.1 * few.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("sizes", "spec"),
    [
        ({"seq": 4, "tensor": 2}, P(None, "seq", "tensor")),
        ({"data": 2, "fsdp": 2, "seq": 2}, P(("data", "fsdp"), "seq")),
        ({"data": 2, "seq": 2, "tensor": 2, "expert": 1}, P("data", "seq", "tensor")),
    ],
)
def test_spec_replaces_the_guess(sizes, spec):
    program = compiled(mesh := mesh_of(**sizes), spec, (4, 32, 4, 16), spec=spec)
    assert set(collectives(program)) == {"collective-permute"}
    assert program.output_shardings.is_equivalent_to(NamedSharding(mesh, spec), 4)


def test_key_heads_are_repeated_no_more_than_the_mesh_needs():
    program = compiled(mesh_of(AxisType.Explicit, seq=2, tensor=4), P(None, "seq", "tensor"), (1, 20, 32, 16), 2, ROWS)
    assert re.findall(r"= f32\[(\S+)\]\S* collective-permute\(", program.as_text()) == ["1,10,1,16"] * 2


def test_a_wrong_spec_or_order_raises():
    q, where = np.ones((1, 30, 3, 16), np.float32), {"mesh": mesh_of(seq=4, tensor=2), "axis_name": "seq"}
    for spec in (
        "seq",
        P("seq"),
        P(None, "tensor"),
        P("other"),
        P(None, None, None, "tensor"),
        P(None, None, "tensor"),
    ):
        with pytest.raises((TypeError, ValueError), match=r"spec|that P.* divides"):
            xk.sharded_attention(q, q, q, spec=spec, **where)
    with pytest.raises(ValueError, match="a multiple of 4 long"):
        xk.sharded_attention(q, q, q, order="ring", **where)


def gradient(function, x):
    with jax.default_matmul_precision("highest"):
        return jax.jit(jax.grad(lambda x: (function(x, jnp.sin(x), jnp.cos(x)) ** 2).sum()))(x)


STOCK = functools.partial(jax.nn.dot_product_attention, is_causal=True)


@pytest.mark.parametrize("layout", ["zigzag", "striped"])
def test_arrays_in_ring_order(rng, layout):
    def attend(*qkv):
        ordered = (xk.to_ring_order(x, 4, layout) for x in qkv)
        options = {"layout": layout, "order": "ring", "seq_len": 21, "causal": True}
        out = xk.sharded_attention(*ordered, mesh=mesh_of(seq=4), axis_name="seq", **options)
        return xk.from_ring_order(out, 4, layout, seq_len=21)

    x = normal(rng, (1, 21, 2, 16))
    np.testing.assert_allclose(gradient(attend, x), gradient(STOCK, x), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("outer", ["shard_map", "vmap"])
def test_inside_a_map_over_data(rng, outer, kind):
    mesh, x = mesh_of(kind, data=2, seq=2, tensor=2), normal(rng, (2, 2, 10, 2, 16))
    ring = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="seq", layout="zigzag", causal=True)
    if outer == "vmap":
        mapped = jax.vmap(ring, spmd_axis_name="data" if kind == AxisType.Auto else None)
    else:
        mapped = jax.shard_map(jax.vmap(ring), mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    with jax.set_mesh(mesh):
        ours = gradient(mapped, jax.device_put(x, P("data")))
    np.testing.assert_allclose(ours, gradient(jax.vmap(STOCK), x), atol=2e-5)


def test_every_operand_inside_a_shard_map(rng):
    mesh, x, sinks = mesh_of(data=2, seq=2), normal(rng, (2, 13, 2, 16)), normal(rng, (2,))

    def gradients(attend, wrap):
        def loss(x, sinks):
            ids = (x[:, :, 0, 0] > 0).astype("int32")
            out, lse = attend(x, x, x, sinks=sinks, key_bias=x[:, :, :1, 0], segment_ids=ids, return_lse=True)
            return (jnp.sin(out).sum() + lse.sum())[None]

        return jax.jit(jax.grad(lambda *x: wrap(jax.remat(loss))(*x).sum(), (0, 1)))(x, sinks)

    ring = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="seq", joint_len=2)
    over_data = jax.shard_map(mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"})
    for ours, alone in zip(gradients(ring, over_data), gradients(xk.attention, lambda x: x), strict=True):
        np.testing.assert_allclose(ours, alone, atol=2e-5)


def test_a_shard_map_that_has_split_the_ring_raises():
    ring = functools.partial(xk.sharded_attention, mesh=(mesh := mesh_of(seq=2)), axis_name="seq")
    with pytest.raises(ValueError, match="call parallel_attention"):
        jax.shard_map(ring, mesh=mesh, in_specs=ROWS, out_specs=ROWS)(*[jnp.ones((1, 8, 2, 16))] * 3)


def test_a_policy_that_saves_the_result_runs_the_forward_pass_once():
    ring = functools.partial(xk.sharded_attention, mesh=mesh_of(seq=2), axis_name="seq", causal=True)

    def products(wrap):
        def loss(x):
            return jax.lax.scan(lambda x, _: (wrap(lambda x: jnp.sin(ring(x, x, x)))(x), None), x, length=2)[0].sum()

        return jax.jit(jax.grad(loss)).lower(jnp.ones((1, 8, 2, 16))).compile().as_text().count(" dot(")

    saving = functools.partial(jax.remat, policy=jax.checkpoint_policies.save_only_these_names("xkern_attention"))
    assert products(saving) == products(lambda x: x) < products(jax.remat)


@pytest.mark.parametrize(
    ("backend", "x64", "leaks"),
    [("portable", True, False), ("triton", True, False), pytest.param("triton", False, True, marks=pytest.mark.slow)],
)
def test_jaxs_strict_settings(backend, x64, leaks):
    mesh, q, ids = mesh_of(seq=8), jnp.ones((1, 60, 8, 16), "bfloat16"), jnp.zeros((1, 60), "int32")
    options = {"mesh": mesh, "axis_name": "seq", "layout": "zigzag", "causal": True, "segment_ids": ids}
    options |= {"sinks": jnp.ones(8, "float32"), "key_bias": jnp.ones((1, 60, 1), "float32")}
    ways = [{"wire": "int8"}, {"strategy": "all_gather"}, {"strategy": "hybrid", "ulysses_size": 2}]
    every = [(lambda q, x=x: xk.sharded_attention(q, q, q, **options, **x), (q,), True) for x in ways]

    def exchange(x):
        tree = [x, x.astype("float32")]
        mine, _ = xk.reduce_scatter(tree, axis_name="seq", residual=tree[1:] * 2)
        return xk.all_reduce(xk.all_gather(mine, axis_name="seq"), axis_name="seq", op="mean", residual=tree[1:] * 2)[0]

    every += [(jax.shard_map(exchange, mesh=mesh, in_specs=P("seq"), out_specs=P()), (jnp.ones(64, "bfloat16"),), True)]
    every += calls(xk, jnp.zeros, ["int8", "mxfp4"])
    with (
        pytest.MonkeyPatch.context() as patch,
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(x64),
        jax.check_tracer_leaks(leaks),
    ):
        patch.setenv("XKERN_BACKEND", backend)
        for function, arguments, differentiable in every:

            def both_ways(*arguments, function=function):
                result, pullback = jax.vjp(function, *arguments)
                return result, pullback(result)

            results = jax.eval_shape(both_ways if differentiable else function, *arguments)
            assert "float64" not in {x.dtype.name for x in jax.tree.leaves(results)}


@pytest.mark.parametrize("sizes", [(4, 2, 1), (2, 3, 1), (3, 2, 5), (0, 2, 0)])
def test_arrays_of_any_types_and_sizes_travel_as_one_message(monkeypatch, rng, sizes):
    monkeypatch.setattr("jax_api._runtime.communicator._LARGEST_COMBINED", 0)

    def shift(*rows):
        return AxisCommunicator("seq").shift(rows, 1)(None)

    dtypes = jnp.uint8, jnp.bfloat16, jnp.float32
    arrays = [rng.uniform(0, 99, (3, size)).astype(dtype) for size, dtype in zip(sizes, dtypes, strict=True)]
    mesh = Mesh(jax.devices()[:3], ("seq",))
    program = jax.jit(jax.shard_map(shift, mesh=mesh, in_specs=P("seq"), out_specs=P("seq"))).lower(*arrays).compile()
    assert collectives(program) == {"collective-permute": 1}
    for received, sent in zip(program(*arrays), arrays, strict=True):
        np.testing.assert_array_equal(received, np.roll(sent, 1, 0), strict=True)

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from tests.machine import GPU
from tests.op_table import DIFFERENTIABLE, OPS, is_float
from tests.oracles import assert_same_bits, normal, wide

MESH = Mesh(jax.devices()[:4], ("data",))
COPIES = max(MESH.size, 2)


def with_gradients(name, function):
    def run(*arguments):
        if name not in DIFFERENTIABLE:
            return [function(*arguments)]
        out, pullback = jax.vjp(function, *arguments)
        return [out, *filter(is_float, pullback(out))]

    return lambda *arguments: [x for x in run(*arguments) if x.dtype != jax.dtypes.float0]


def scanned(function):
    return lambda *stacked: jax.lax.scan(lambda _, x: (None, jax.remat(function)(*x)), None, stacked)[1]


def sharded(function):
    return jax.shard_map(jax.vmap(function), mesh=MESH, in_specs=P("data"), out_specs=P("data"))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_vmap_scan_remat_and_shard_map(rng, name, backend, monkeypatch):
    if GPU and backend == "portable":
        pytest.skip("XLA may fuse and round each form of the portable path differently")
    monkeypatch.setenv("XKERN_BACKEND", backend)
    function, problems = functools.partial(OPS[name][0], xk), [OPS[name][1](rng, 90) for _ in range(COPIES)]
    plain = jax.jit(with_gradients(name, function))
    expected = [np.stack(column) for column in zip(*(plain(*x) for x in problems), strict=True)]
    stacked = [np.stack(column) for column in zip(*problems, strict=True)]
    for transform in (scanned, sharded):
        for ours, theirs in zip(jax.jit(with_gradients(name, transform(function)))(*stacked), expected, strict=True):
            if backend == "triton":
                assert_same_bits(np.asarray(ours), theirs)
            else:
                assert np.linalg.norm(wide(ours) - wide(theirs)) <= 2.0**-10 * np.linalg.norm(wide(theirs))


def test_vmap_over_one_argument(rng, backend):
    q, k = normal(rng, (3, 1, 20, 2, 32), "bfloat16"), normal(rng, (1, 20, 1, 32), "bfloat16")
    attend = functools.partial(xk.attention, k=k, v=k, causal=True, backend=backend)
    np.testing.assert_allclose(wide(jax.vmap(attend)(q)), wide(np.stack([attend(x) for x in q])), rtol=2**-7)


@pytest.mark.cpu
def test_addcmul_under_shard_map_needs_no_collective(rng, backend):
    operands = [normal(rng, (8, 16)) for _ in range(3)]
    gradient = jax.grad(lambda *x: xk.addcmul(*x, backend=backend).sum(), (0, 1, 2))
    split = jax.jit(jax.shard_map(gradient, mesh=MESH, in_specs=P("data"), out_specs=P("data")))
    np.testing.assert_array_equal(split(*operands), [np.ones((8, 16)), operands[2], operands[1]])
    assert "all_reduce" not in split.lower(*operands).as_text()


@pytest.mark.cpu
def test_a_replicated_operand_gets_the_sum_of_its_gradients(rng, backend):
    row, x = normal(rng, (1, 16)), normal(rng, (8, 16))
    split = jax.shard_map(
        lambda row, x: xk.addcmul(x, x, row, backend=backend), mesh=MESH, in_specs=(P(), P("data")), out_specs=P("data")
    )
    np.testing.assert_allclose(jax.jit(jax.grad(lambda row: split(row, x).sum()))(row)[0], x.sum(0), atol=1e-6)


@pytest.mark.cpu
def test_all_reduce_is_replicated_and_has_the_exact_gradient(rng):
    x, weight = normal(rng, (4, 200)), normal(rng, (1, 200))
    total = jax.shard_map(lambda x: xk.all_reduce(x, axis_name="data"), mesh=MESH, in_specs=P("data"), out_specs=P())
    gradient = jax.jit(jax.grad(lambda x: (total(x) * weight).sum()))(x)
    np.testing.assert_array_equal(gradient, weight.repeat(4, 0))


def test_a_forgotten_axis_name_raises():
    q = jnp.ones((MESH.size, 4, 1, 8))
    with pytest.raises(ValueError, match="axis_name is None; inside shard_map"):
        jax.shard_map(xk.ring_attention, mesh=MESH, in_specs=P("data"), out_specs=P("data"))(q, q, q)

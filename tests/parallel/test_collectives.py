import functools
import re

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xkern.jax
import xkern.torch
from tests import format_oracle as oracle
from tests import pools
from tests.format_oracle import FORMATS
from tests.fronts import JAX, to_numpy, to_torch
from tests.machine import GPU
from tests.oracles import assert_same_bits, normal, wide


def run(front, function, inputs, *args, **kwargs):
    return front.on_ranks(function, [((*(x if isinstance(x, tuple) else (x,)), *args), kwargs) for x in inputs])


def expected_slices(inputs, name):
    pieces = [[oracle.round_trip(piece, name) for piece in np.split(x, len(inputs))] for x in inputs]
    return [oracle.ring_sum([mine[rank] for mine in pieces], rank) for rank in range(len(inputs))]


@pytest.mark.parametrize("name", FORMATS)
def test_reduce_scatter_is_the_fp32_sum_in_ring_order(ranked, backend, rng, name):
    size = 2 if GPU and ranked is JAX else 3
    inputs = [normal(rng, (3 * size, 1501)) for _ in range(size)]
    for ours, theirs in zip(
        run(ranked, "reduce_scatter", inputs, name, backend=backend), expected_slices(inputs, name), strict=True
    ):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_mean_and_its_gradient(ranked, backend, rng, size):
    inputs, grads = ([normal(rng, (rows, 5, 16), "bfloat16") for _ in range(size)] for rows in (2 * size, 2))
    calls = [((x,), {"op": "mean", "grads": grad, "backend": backend}) for x, grad in zip(inputs, grads, strict=True)]
    for (ours, (gradient,)), theirs in zip(
        ranked.on_ranks("reduce_scatter", calls), expected_slices(inputs, "int8"), strict=True
    ):
        assert_same_bits(ours, (theirs / np.float32(size)).astype("bfloat16"))
        np.testing.assert_allclose(wide(gradient), wide(np.concatenate(grads)) / size, rtol=2**-8)


@pytest.mark.parametrize(
    ("name", "form"), [*((name, "flat") for name in FORMATS), ("mxfp8_e5m2", "paired"), ("mxfp4", "e8m0")]
)
def test_already_quantized_input(ranked, backend, rng, name, form):
    inputs = [oracle.encode(normal(rng, (3, 2, 256)), name) for _ in range(2)]
    decoded = [oracle.decode(*pair, name).reshape(2, 3, 256) for pair in inputs]
    reform = {
        "flat": lambda s: s,
        "paired": lambda s: s.reshape(3, 2, 4, 2),
        "e8m0": lambda s: s.view(ml_dtypes.float8_e8m0fnu),
    }
    results = run(
        ranked, "quant_reduce_scatter", [(data, reform[form](scales)) for data, scales in inputs], name, backend=backend
    )
    for rank, ours in enumerate(results):
        assert_same_bits(ours, oracle.ring_sum([x[rank] for x in decoded], rank).astype("bfloat16"))


@pytest.mark.parametrize(
    ("size", "shape", "name"),
    [(1, (), "int8"), (2, (7, 333), "mxfp4"), (3, (5,), "e4m3"), (4, (1000,), "int8"), (2, (0, 3), "int8")],
)
def test_all_reduce_gives_every_rank_the_same_bits(ranked, backend, rng, size, shape, name):
    inputs = [normal(rng, shape, "float16") for _ in range(size)]
    results = run(ranked, "all_reduce", inputs, name, backend=backend)
    group = FORMATS[name][0]
    padded = [np.pad(x.ravel(), (0, -x.size % (size * group))) for x in inputs]
    total = oracle.round_trip(np.concatenate(expected_slices(padded, name)), name) if inputs[0].size else padded[0]
    for ours in results:
        assert_same_bits(ours, total[: inputs[0].size].reshape(shape).astype(np.float16))


@pytest.mark.parametrize(("size", "shape", "name"), [(1, (3,), "int8"), (2, (7, 333), "mxfp4"), (3, (0, 3), "int8")])
def test_all_gather_gives_every_rank_the_same_bits(ranked, backend, rng, size, shape, name):
    inputs = [normal(rng, shape, "bfloat16") for _ in range(size)]
    whole = np.concatenate([oracle.round_trip(x, name).reshape(shape) if x.size else x for x in inputs])
    for ours in run(ranked, "all_gather", inputs, name, backend=backend):
        assert_same_bits(ours, whole.astype("bfloat16"))


def _all_gather_gradient(rank, size, inputs, weights):
    x = to_torch(inputs[rank]).requires_grad_()
    gather = torch.compile(xkern.torch.all_gather, backend="aot_eager", fullgraph=True)
    (gather(x, group=pools.GROUPS[size]) * to_torch(weights[rank])).sum().backward()
    return to_numpy(x.grad)


@pytest.mark.cpu
def test_the_gradient_of_all_gather_is_the_exact_one(torch_ranks, rng):
    inputs, weights = normal(rng, (2, 3, 5)), normal(rng, (2, 6, 5))
    loss = on_a_ring(lambda x, w: (xkern.jax.all_gather(x[0], axis_name="ring") * w[0]).sum()[None], 2)
    for ours in (
        jax.grad(lambda x: loss(x, weights).sum())(inputs),
        torch_ranks.run(2, _all_gather_gradient, inputs, weights),
    ):
        np.testing.assert_allclose(ours, weights.sum(0).reshape(inputs.shape), rtol=1e-6)


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("function", ["reduce_scatter", "all_reduce"])
def test_the_results_and_the_last_residuals_add_up_to_all_that_was_given(ranked, backend, rng, function, op):
    inputs = normal(rng, (2, 6, 111))
    residuals, total = np.zeros_like(inputs), 0
    for _ in range(3):
        calls = [
            ((x, "mxfp4"), {"residual": x_lost, "op": op, "backend": backend})
            for x, x_lost in zip(inputs, residuals, strict=True)
        ]
        results, residuals = zip(*ranked.on_ranks(function, calls), strict=True)
        total += np.concatenate(results) if function == "reduce_scatter" else results[0]
    assert np.abs(residuals).max() > 0.1
    np.testing.assert_allclose(total * (2 if op == "mean" else 1) + np.sum(residuals, 0), 3 * inputs.sum(0), atol=2e-5)


def test_a_residual_is_checked_forgets_an_overflow_and_leaves_the_gradient_exact(front):
    x = np.ones(256, np.float16)
    x[3] = np.inf
    result, residual = front("all_reduce", x, residual=np.full(256, 1e-3, np.float32))
    assert result.dtype == x.dtype and np.isnan(result[:128]).all() and np.isfinite(residual).all()
    for wrong in (np.zeros(256, np.float16), np.zeros(255, np.float32)):
        with pytest.raises((TypeError, ValueError), match="residual"):
            front("all_reduce", x, residual=wrong)
    ones = front.array(np.ones(256, np.float32))
    grad = jax.grad if front is JAX else torch.func.grad
    assert (to_numpy(grad(lambda x: 2 * front.api.reduce_scatter(x, residual=ones)[0].sum())(ones)) == 2).all()


def on_a_ring(function, size):
    mesh = Mesh(jax.devices()[:size], ("ring",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("ring"), out_specs=P("ring")))


@pytest.mark.cpu
@pytest.mark.parametrize(("name", "exchanges"), [("reduce_scatter", 1), ("all_gather", 1), ("all_reduce", 2)])
def test_a_pytree_is_one_exchange_and_its_leaves_share_no_scale(rng, name, exchanges):
    tree = {
        "large": 1e3 * normal(rng, (9, 50)),
        "small": [normal(rng, (18, 7), "bfloat16"), np.ones((9, 0), np.float32)],
    }
    function = functools.partial(getattr(xkern.jax, name), axis_name="ring")
    if name != "all_gather":
        function = functools.partial(
            lambda f, x: f(x, residual=jax.tree.map(lambda x: x.astype("float32") / 8, x)), function
        )
    together = on_a_ring(lambda x: jax.tree.leaves(function(x)), 3)
    apart = on_a_ring(lambda x: list(zip(*(jax.tree.leaves(function(y)) for y in jax.tree.leaves(x)), strict=True)), 3)
    for ours, theirs in zip(together(tree)[:3], apart(tree)[0], strict=True):
        np.testing.assert_allclose(wide(ours), wide(theirs), rtol=2**-7 if ours.dtype == "bfloat16" else 1e-6)
    assert len(re.findall(r"stablehlo\.all_(to_all|gather)", together.lower(tree).as_text())) == exchanges


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "relative", "half_step"), [("int8", 0.0065, 1 / 254), ("e4m3", 0.026, 1 / 28), ("hif8", 0.026, 1 / 30)]
)
def test_error_over_eight_ranks(rng, name, relative, half_step):
    inputs = np.stack([normal(rng, (64, 1024)) for _ in range(8)])
    error = np.concatenate(run(JAX, "reduce_scatter", list(inputs), name)) - wide(inputs).sum(0)
    assert np.linalg.norm(error) / np.linalg.norm(wide(inputs).sum(0)) == pytest.approx(relative, rel=0.05)
    peaks = np.abs(inputs).reshape(8, 64, 8, 128).max(-1).repeat(128, -1)
    assert (np.abs(error) <= peaks.sum(0) * (half_step + 2**-20)).all()


def test_fifteen_ones_over_three_ranks(ranked, backend):
    for ours in run(ranked, "reduce_scatter", [np.ones(15, "bfloat16")] * 3, backend=backend):
        assert ours.tolist() == [3] * 5


def test_huge_and_tiny_values(ranked, backend):
    huge = np.ones(512, "bfloat16")
    huge[0] = 1e30
    first, second = map(wide, run(ranked, "reduce_scatter", [huge] * 2, backend=backend))
    assert (
        np.isfinite(first).all() and first[0] == 2 * float(huge[0]) and (first[128:] == 2).all() and (second == 2).all()
    )
    tiny = run(ranked, "reduce_scatter", [np.full(512, 1e-30, np.float32)] * 2, backend=backend)
    np.testing.assert_allclose(tiny, 2e-30, rtol=2**-22)


def test_an_overflow_reaches_its_owner_and_no_other_group(ranked, backend):
    inputs = [np.ones(512, np.float16) for _ in range(2)]
    inputs[0][300] = np.inf
    first, second = run(ranked, "reduce_scatter", inputs, backend=backend)
    assert np.isnan(second[:128]).all() and (second[128:] == 2).all() and (first == 2).all()

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType, NamedSharding

import xkern.jax as xk
from tests.linear import oracles
from tests.oracles import normal

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize(
    ("name", "order", "kind"),
    [
        ("gated_delta_rule", "natural", AxisType.Auto),
        ("linear_attention", "ring", AxisType.Explicit),
        ("causal_conv", "natural", AxisType.Explicit),
        ("causal_conv", "ring", AxisType.Auto),
    ],
)
def test_on_a_mesh_that_splits_the_batch_and_the_heads_too(rng, name, order, kind):
    mesh, spec = jax.make_mesh((2, 2, 2), ("b", "s", "h"), (kind,) * 3), jax.P("b", "s", "h")
    size, is_conv = 24 if order == "ring" else 23, name == "causal_conv"
    rule = "delta" if "delta" in name else "decaying"
    arrays = (
        oracles.make_convolution(rng, "float32", size, 2, 6)
        if is_conv
        else oracles.make_recurrence(rng, rule, "float32", size, batch=2, heads=4, key_heads=2)
    )
    ids, given = oracles.ragged_ids(rng, 2, size), [x for x in arrays if x is not None]
    grads = normal(rng, arrays[0 if is_conv else 2].shape), normal(rng, arrays[-1].shape)
    count = 1 if is_conv else len(given) - 1

    def ordered(x):
        return np.asarray(xk.to_ring_order(jnp.asarray(x), 2, "zigzag")) if order == "ring" else x

    def placed(x):
        tokens = "s" if size % 2 == 0 else None
        return jax.device_put(ordered(x), NamedSharding(mesh, jax.P("b", tokens, "h")))

    ids_in_order, grad_in_order = ordered(ids), ordered(grads[0])

    def loss(*x):
        options = {"mesh": mesh, "axis_name": "s", "spec": spec, "order": order, "layout": "zigzag"}
        function = getattr(xk, f"sharded_{name}")
        out, state = function(*x[:-1], initial_state=x[-1], segment_ids=ids_in_order, return_state=True, **options)
        return (out * grad_in_order).sum() + (state * grads[1]).sum(), (out, state)

    inputs = [*map(placed, given[:count]), *given[count:]]
    with jax.set_mesh(mesh):
        gradients, results = jax.jit(jax.grad(loss, range(len(inputs)), has_aux=True))(*inputs)
    expected = oracles.with_gradients(
        oracles.convolution if is_conv else oracles.recurrence, arrays, ids, grads, torch.float64
    )
    for n, (ours, theirs) in enumerate(zip((*results, *gradients), expected, strict=True)):
        has_tokens = n == 0 or 2 <= n < 2 + count
        np.testing.assert_allclose(ours, ordered(theirs.astype("float32")) if has_tokens else theirs, atol=5e-5)


def _inputs_of_shard_maps(jaxpr):
    for equation in jaxpr.eqns:
        yield from (x.aval for x in equation.invars if equation.primitive.name == "shard_map")
        for inner in jaxprs_in_params(equation.params):
            yield from _inputs_of_shard_maps(inner)


@pytest.mark.parametrize(("tokens", "width", "by_user"), [(8, 1, True), (8, 1, False), (0, 4, False)])
def test_no_shard_map_takes_an_empty_array_on_which_xla_would_crash(rng, tokens, width, by_user):
    mesh, rows = jax.make_mesh((2,), ("s",), (AxisType.Auto,)), jax.P(None, "s")
    x, weight, state = normal(rng, (2, tokens, 6)), normal(rng, (6, width)), normal(rng, (2, width - 1, 6))

    def loss(x, weight, state):
        if by_user:
            split = functools.partial(xk.parallel_causal_conv, axis_name="s")
            return jax.shard_map(split, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)(x, weight).sum()
        out, last = xk.sharded_causal_conv(x, weight, initial_state=state, return_state=True, mesh=mesh, axis_name="s")
        return out.sum() + last.sum()

    step = jax.jit(jax.grad(loss, (0, 1, 2)))
    assert all(x.size for x in _inputs_of_shard_maps(step.trace(x, weight, state).jaxpr.jaxpr))
    expected = np.broadcast_to(weight[:, 0], x.shape), x.sum((0, 1))[:, None] + 0 * weight, np.ones_like(state)
    for ours, theirs in zip(step(x, weight, state), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)

"""A JAX program on a mesh of two devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import xkern.jax as xk

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
mesh = jax.sharding.Mesh(jax.devices()[:2], ("ring",))
q, k, v = qkv = np.random.default_rng(0).standard_normal((3, 1, 10, 2, 8), np.float32)


def gradients(attend):
    return jax.jit(jax.grad(lambda qkv: jnp.square(attend(*qkv)).sum()))(qkv)


stock = gradients(functools.partial(jax.nn.dot_product_attention, is_causal=True))
ring = {"mesh": mesh, "axis_name": "ring", "layout": "zigzag", "causal": True}
assert_close(gradients(functools.partial(xk.attention, causal=True)), stock)
assert_close(gradients(functools.partial(xk.sharded_attention, **ring)), stock)
assert_close(xk.flax_attention_fn(**ring)(q, k, v), xk.attention(q, k, v, causal=True))

parts = [xk.attention(q, k[:, rows], v[:, rows], return_lse=True) for rows in (slice(5), slice(5, 10))]
assert_close(xk.lse_merge(*parts[0], *parts[1])[0], jax.nn.dot_product_attention(q, k, v))
assert_close(xk.addcmul(q, k, v, value=2), q + 2 * k * v)
assert_close(xk.mean_pool(q[0], np.array([0, 10]), 10, kernel_size=10)[0, 0], q[0].mean(0))
assert_close(xk.from_ring_order(xk.to_ring_order(q, 3, "striped"), 3, "striped", seq_len=10), q)

total = jax.shard_map(functools.partial(xk.all_reduce, axis_name="ring"), mesh=mesh, in_specs=P("ring"), out_specs=P())
assert_close(total(jnp.ones((2, 200))), 2)

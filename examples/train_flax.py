"""Flax and Optax: the ring splits each sequence, and each device updates its own slice of the weights.

The gradients and the updates travel as int8, each in one exchange.

JAX_NUM_CPU_DEVICES=2 python -m examples.train_flax
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from examples.common import PROSE

TOKENS, WIDTH = 256, 64


class Model(nn.Module):
    axis_name: str | None

    @nn.compact
    def __call__(self, ids, positions):
        dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16

        def ring(q, k, v):
            return xk.ring_attention(q, k, v, axis_name=self.axis_name, layout="zigzag", causal=True)

        x = nn.Embed(256, WIDTH)(ids) + nn.Embed(TOKENS, WIDTH)(positions)
        x += nn.MultiHeadAttention(num_heads=2, attention_fn=ring, dtype=dtype)(nn.LayerNorm()(x))
        x += nn.Dense(WIDTH, dtype=dtype)(nn.gelu(nn.Dense(2 * WIDTH, dtype=dtype)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


def train(steps, quantized=True, devices=None):
    """Yields the loss of each step."""
    mesh, optimizer = Mesh(devices or jax.devices(), ("ring",)), optax.adam(3e-3)
    text, positions = np.frombuffer(PROSE.encode(), np.uint8).astype(np.int32), np.arange(TOKENS)[None]
    weights = jax.tree.map(np.asarray, jax.jit(Model(None).init)(jax.random.key(0), positions, positions))
    flat = jax.tree.map(np.ravel, weights)
    # A device has a slice of the optimizer's state, and a whole residual of its own.
    state = jax.tree.map(np.asarray, optimizer.init(flat)), jax.tree.map(lambda x: np.tile(0 * x, mesh.size), flat)

    def local_loss(weights, ids, positions, labels):
        logits = Model("ring").apply(weights, ids, positions)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum() / TOKENS

    def on_rank(weights, state, batch):
        # Marked as varying, or else JAX would sum the gradients itself.
        loss, gradient = jax.value_and_grad(local_loss)(jax.lax.pcast(weights, "ring", to="varying"), *batch)
        (moments, residual), gradient = state, jax.tree.map(jnp.ravel, gradient)
        if quantized:
            mine, residual = xk.reduce_scatter(gradient, "int8", axis_name="ring", residual=residual)
            updates, moments = optimizer.update(mine, moments)
            updates = xk.all_gather(updates, "int8", axis_name="ring")
        else:
            updates, moments = optimizer.update(jax.lax.psum_scatter(gradient, "ring", tiled=True), moments)
            updates = jax.lax.all_gather(updates, "ring", tiled=True, to="invarying")
        weights = jax.tree.map(lambda x, update: x + update.reshape(x.shape), weights, updates)
        return weights, (moments, residual), jax.lax.psum(loss, "ring")

    @jax.jit
    def step(weights, state, batch):
        specs = P(), jax.tree.map(lambda x: P("ring") if x.ndim else P(), state)
        sharded = jax.shard_map(on_rank, mesh=mesh, in_specs=(*specs, P(None, "ring")), out_specs=(*specs, P()))
        return sharded(weights, state, [xk.to_ring_order(x, mesh.size, "zigzag") for x in batch])

    for number in range(steps):
        window = text[None, number * 97 % (len(text) - TOKENS) :][:, : TOKENS + 1]
        with jax.set_mesh(mesh):
            weights, state, loss = step(weights, state, (window[:, :-1], positions, window[:, 1:]))
        yield float(loss)


if __name__ == "__main__":
    for number, loss in enumerate(train(20)):
        print(f"step {number}: loss {loss:.4f}")

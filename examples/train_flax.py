"""Flax and Optax: the ring splits each sequence, and each device updates its own slice of the weights.

JAX_NUM_CPU_DEVICES=2 python -m examples.train_flax
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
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


def quantized_sum(gradient):
    return xk.reduce_scatter(gradient, "int8", axis_name="ring")


def train(steps, reduce_scatter=quantized_sum, devices=None):
    """Yields the loss of each step."""
    mesh, optimizer = Mesh(devices or jax.devices(), ("ring",)), optax.adam(3e-3)
    text, positions = np.frombuffer(PROSE.encode(), np.uint8).astype(np.int32), np.arange(TOKENS)[None]
    flat, unravel = ravel_pytree(jax.jit(Model(None).init)(jax.random.key(0), positions, positions))
    weights = np.pad(flat, (0, -flat.size % mesh.size))
    state = jax.tree.map(np.asarray, optimizer.init(weights))

    def local_loss(whole, ids, positions, labels):
        logits = Model("ring").apply(unravel(whole[: flat.size]), ids, positions)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum() / TOKENS

    def on_rank(mine, state, batch):
        loss, gradient = jax.value_and_grad(local_loss)(jax.lax.all_gather(mine, "ring", tiled=True), *batch)
        updates, state = optimizer.update(reduce_scatter(gradient), state)
        return optax.apply_updates(mine, updates), state, jax.lax.psum(loss, "ring")

    @jax.jit
    def step(weights, state, batch):
        specs = jax.tree.map(lambda x: P("ring") if x.ndim else P(), (weights, state))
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

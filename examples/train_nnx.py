"""Trains a small NNX transformer on packed documents, over a mesh of (data, seq, tensor).

JAX_NUM_CPU_DEVICES=8 python -m examples.train_nnx
"""

import functools

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from examples.common import PROSE

BATCH, TOKENS, HEADS, WIDTH = 2, 64, 4, 64


class Layer(nnx.Module):
    def __init__(self, attend, rngs):
        self.attend, self.norm = attend, nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)

    def __call__(self, x, documents):
        q, k, v = jax.numpy.unstack(self.qkv(self.norm(x)), axis=2)
        return x + self.out(nnx.gelu(self.attend(q, k, v, segment_ids=documents)))


class Model(nnx.Module):
    def __init__(self, attend, rngs):
        self.embed, self.head = nnx.Embed(256, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs)
        self.layers = nnx.List(Layer(attend, rngs) for _ in range(2))

    def __call__(self, ids, documents):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, documents)
        return self.head(x)


def train(steps, sizes):
    """Yields the loss of each step. `sizes` are the mesh's."""
    mesh, optimizer = jax.make_mesh(sizes, ("data", "seq", "tensor"), (AxisType.Auto,) * 3), optax.adam(3e-3)
    attend = functools.partial(
        xk.sharded_attention, mesh=mesh, axis_name="seq", spec=P("data", "seq", "tensor"), layout="zigzag", causal=True
    )
    graph, weights = nnx.split(Model(attend, nnx.Rngs(0)))

    def place(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), np.asarray(x).__getitem__)

    def loss(weights, ids, labels, documents):
        return optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, weights)(ids, documents), labels).mean()

    @jax.jit
    def step(weights, state, batch):
        value, gradient = jax.value_and_grad(loss)(weights, *batch)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    weights = jax.tree.map(lambda x: place(x, P(*("tensor" if n == HEADS else None for n in x.shape))), weights)
    state, text = jax.jit(optimizer.init)(weights), np.frombuffer(PROSE.encode(), np.uint8).astype(np.int32)
    for rows in text[: steps * BATCH * (TOKENS + 1)].reshape(steps, BATCH, TOKENS + 1):
        sentences = np.cumsum(rows[:, :-1] == ord("."), axis=1, dtype=np.int32)  # each is a document
        batch = [place(x, P("data", "seq")) for x in (rows[:, :-1], rows[:, 1:], sentences)]
        weights, state, value = step(weights, state, batch)
        yield float(value)


if __name__ == "__main__":
    count = jax.device_count()
    for number, value in enumerate(train(20, (2, count // 4, 2) if count % 4 == 0 else (1, count, 1))):
        print(f"step {number}: loss {value:.4f}")

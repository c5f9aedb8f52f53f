"""Trains a small NNX hybrid on packed documents, over a mesh of (data, seq, tensor).

Its first layer is a convolution and a gated delta rule, and its second is attention.

JAX_NUM_CPU_DEVICES=8 python -m examples.train_nnx
"""

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import xkern.jax as xk
from examples.common import PROSE

BATCH, TOKENS, HEADS, WIDTH = 2, 64, 4, 64


class Attention(nnx.Module):
    def __init__(self, where, rngs):
        self.where, self.norm = where, nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), rngs=rngs)

    def __call__(self, x, documents):
        return x + self.out(nnx.gelu(self.mix(self.norm(x), documents)))

    def mix(self, x, documents):
        q, k, v = jax.numpy.unstack(self.qkv(x), axis=2)
        return xk.sharded_attention(q, k, v, layout="zigzag", causal=True, segment_ids=documents, **self.where)


class DeltaNet(Attention):
    def __init__(self, where, rngs):
        super().__init__(where, rngs)
        self.taps = nnx.Param(rngs.normal((WIDTH, 3)) / 2)
        self.gates = nnx.LinearGeneral(WIDTH, (2, HEADS), rngs=rngs)

    def mix(self, x, documents):
        x = xk.sharded_causal_conv(x, self.taps[...], activation="silu", segment_ids=documents, **self.where)
        (q, k, v), (decay, strength) = (jax.numpy.unstack(y, axis=2) for y in (self.qkv(x), self.gates(x)))
        g, beta = nnx.log_sigmoid(decay) / 16, nnx.sigmoid(strength)
        return xk.sharded_gated_delta_rule(q, k, v, g, beta, normalize_qk=True, segment_ids=documents, **self.where)


class Model(nnx.Module):
    def __init__(self, where, rngs):
        self.embed, self.head = nnx.Embed(256, WIDTH, rngs=rngs), nnx.Linear(WIDTH, 256, rngs=rngs)
        self.layers = nnx.List([DeltaNet(where, rngs), Attention(where, rngs)])

    def __call__(self, ids, documents):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, documents)
        return self.head(x)


def train(steps, sizes):
    """Yields the loss of each step. `sizes` are the mesh's."""
    mesh, optimizer = jax.make_mesh(sizes, ("data", "seq", "tensor"), (AxisType.Auto,) * 3), optax.adam(3e-3)
    where = {"mesh": mesh, "axis_name": "seq", "spec": P("data", "seq", "tensor")}
    graph, weights = nnx.split(Model(where, nnx.Rngs(0)))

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

"""One small model, written once, gives the same loss and gradients in PyTorch and in JAX.

JAX_NUM_CPU_DEVICES=2 torchrun --nproc-per-node 2 -m examples.same_weights
"""

import os

import jax
import numpy as np
import torch
import torch.distributed as dist

import xkern.jax
import xkern.torch
from examples.common import start_torch_rank

TOKENS, HEADS, DIM = 128, 4, 32
WIDTH = HEADS * DIM


def squared_error(xk, attend, weights, x, target):
    hidden = xk.addcmul(weights["shift"], x, weights["scale"])
    q, k, v = ((hidden @ weights[name]).reshape(1, -1, HEADS, DIM) for name in "qkv")
    out = x + attend(q, k, v, layout="zigzag", causal=True, window=(48, 0)).reshape(x.shape) @ weights["out"]
    return ((out - target) ** 2).sum() / (TOKENS * WIDTH)


os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax.config.update("jax_default_matmul_precision", "highest")
rng = np.random.default_rng(0)
weights = {name: rng.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5 for name in (*"qkv", "out")}
weights |= {name: rng.standard_normal(WIDTH, np.float32) for name in ("shift", "scale")}
data = rng.standard_normal((2, 1, TOKENS, WIDTH), np.float32)

device, rank, size = start_torch_rank(), dist.get_rank(), dist.get_world_size()
leaves = {name: torch.tensor(x, device=device, requires_grad=True) for name, x in weights.items()}
shards = xkern.torch.to_ring_order(torch.tensor(data, device=device), size, "zigzag", axis=2).chunk(size, 2)
torch_loss = squared_error(xkern.torch, xkern.torch.ring_attention, leaves, *shards[rank])
torch_loss.backward()
for partial_sum in (torch_loss.detach(), *(x.grad for x in leaves.values())):
    dist.all_reduce(partial_sum)
dist.destroy_process_group()

if rank == 0:
    mesh = jax.sharding.Mesh(jax.devices(), ("ring",))
    attend = jax.tree_util.Partial(xkern.jax.sharded_attention, mesh=mesh, axis_name="ring")
    jax_loss, grads = jax.jit(jax.value_and_grad(lambda w: squared_error(xkern.jax, attend, w, *data)))(weights)
    print(f"loss: PyTorch {torch_loss.item():.6f}, JAX {jax_loss:.6f}")
    np.testing.assert_allclose(torch_loss.item(), jax_loss, rtol=1e-5)
    for name, x in leaves.items():
        difference = np.linalg.norm(x.grad.cpu().numpy() - grads[name]) / np.linalg.norm(grads[name])
        print(f"gradient of {name}: relative difference {difference:.1e}")
        assert difference < 1e-5

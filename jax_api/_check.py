"""JAX's part in `xkern check`."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api._runtime import compat, gluon
from xkern.check.cases import Case
from xkern.check.processes import keep_to_loopback


def join(rank: int, size: int, port: int, _folder: Path | None = None) -> None:
    """Joins `size` processes with one device each."""
    keep_to_loopback(rank)
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, size, rank, local_device_ids=[0], coordinator_bind_address=address)
    compat.use_loopback_for_cpu_collectives()


def leave() -> None:
    jax.distributed.shutdown()


def device() -> str:
    kind = jax.local_devices()[0].device_kind
    return "the CPU, over gloo" if kind == "cpu" else f"{kind}, over NCCL"


def version_obstacle() -> str | None:
    """Why these versions could not run the Gluon kernels on a Hopper GPU."""
    return gluon.obstacle(90)


def run(api: Any, case: Case, _rank: int) -> np.ndarray:
    mesh, compute = (Mesh(jax.devices(), ("ranks",)), functools.partial(case.compute, api, {"axis_name": "ranks"}))

    def place(x: np.ndarray) -> jax.Array:
        typed = x.astype(jnp.bfloat16) if x.dtype == np.float64 else x
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P("ranks")), typed.__getitem__)

    def on_rank(shards: Any) -> jax.Array:
        inputs, grad = jax.tree.map(lambda x: x[0], shards)
        if grad is None:
            return compute(*inputs)[None]
        return jnp.stack([x for x in jax.vjp(compute, *inputs)[1](grad) if x.dtype != jax.dtypes.float0])[None]

    jax.clear_caches()  # the backend is chosen, and logged, while tracing
    sharded = jax.shard_map(on_rank, mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks"))
    result = jax.jit(sharded)(jax.tree.map(place, (case.inputs, case.grad)))
    return np.asarray(result.addressable_data(0))[0].astype(np.float64)

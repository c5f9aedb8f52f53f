"""Starts ranks as processes of this machine, which talk over loopback only."""

import os
import socket
from datetime import timedelta
from typing import Any


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def keep_to_loopback(rank: int) -> None:
    """Also gives each rank its own host id, so that NCCL lets several share one GPU."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(
        GLOO_SOCKET_IFNAME=loopback,
        NCCL_SOCKET_IFNAME=loopback,
        NCCL_HOSTID=f"xkern-rank-{rank}",
        NCCL_IB_DISABLE="1",
        NCCL_RAS_ENABLE="0",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
    )


def join_torch(rank: int, size: int, store: str, timeout: float = 300) -> Any:
    """Joins the ranks that name the same `store` file, and returns this rank's device."""
    keep_to_loopback(rank)
    import torch
    import torch.distributed as dist

    gpus = torch.cuda.device_count()
    device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    backend = "nccl" if gpus else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=timeout), size, rank)
    return device


def join_jax(rank: int, size: int, port: int) -> None:
    """Joins `size` processes with one device each."""
    keep_to_loopback(rank)
    import jax
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(address, size, rank, local_device_ids=[0], coordinator_bind_address=address)

    # JAX's CPU collectives listen on the address of the host's name, and no public setting changes that.
    def cpu_client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname="127.0.0.1")
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)

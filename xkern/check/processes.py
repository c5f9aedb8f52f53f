"""Settings for ranks that are processes of this machine, and talk over loopback only."""

import os
import socket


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

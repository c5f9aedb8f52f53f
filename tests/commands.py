"""Runs Python in a process of its own, from the repository's root."""

import os
import subprocess
import sys
from pathlib import Path

from xkern.check.processes import free_port

ROOT = Path(__file__).parent.parent


def python(*arguments, launcher=(), status=0, seconds=280, **variables):
    """Returns what it printed. Unless `variables` asks for it, Triton's interpreter is off."""
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    command = [*launcher, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def torchrun(*arguments, ranks=2, **variables):
    """Ranks that meet and talk over loopback."""
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}
    return python(
        "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting, *arguments, **loopback, **variables
    )

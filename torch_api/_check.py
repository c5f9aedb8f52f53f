"""PyTorch's part in `xkern check`."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from xkern.check.cases import Case
from xkern.check.processes import keep_to_loopback
from xkern.launch.signature import gluon_obstacle


def join(rank: int, size: int, _port: int, folder: Path, timeout: float = 300) -> None:
    """Joins the ranks that name the same folder."""
    keep_to_loopback(rank)
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(rank % gpus)
    store = (folder / "store").as_uri()
    dist.init_process_group("nccl" if gpus else "gloo", store, timedelta(seconds=timeout), size, rank)


def leave() -> None:
    dist.destroy_process_group()


def device() -> str:
    return f"{torch.cuda.get_device_name()}, over NCCL" if torch.cuda.device_count() else "the CPU, over gloo"


def version_obstacle() -> str | None:
    """Why these versions could not run the Gluon kernels on a Hopper GPU."""
    return gluon_obstacle(90)


def run(api: Any, case: Case, rank: int) -> np.ndarray:
    def mine(x: np.ndarray) -> torch.Tensor:
        dtype = torch.bfloat16 if x.dtype == np.float64 else None
        return torch.tensor(x[rank], dtype=dtype, device="cuda" if torch.cuda.device_count() else "cpu")

    inputs = [mine(x).requires_grad_(case.grad is not None and x.dtype.kind == "f") for x in case.inputs]
    result = case.compute(api, {"group": None}, *inputs)
    if case.grad is not None:
        result = torch.stack(torch.autograd.grad(result, [x for x in inputs if x.requires_grad], mine(case.grad)))
    return result.double().cpu().numpy()

"""Under torchrun: the real collectives beside NCCL's own."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import xkern.torch as xk
from xkern.check.processes import keep_to_loopback


def run() -> dict[str, Any] | None:
    """The results, on rank 0."""
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    shared_gpu = gpus < int(os.environ["LOCAL_WORLD_SIZE"])
    if shared_gpu:
        keep_to_loopback(rank)
        os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")
    torch.cuda.set_device(rank % gpus)
    dist.init_process_group("nccl")
    size, rows = dist.get_world_size(), []
    transports = {"collective": None}
    if size == int(os.environ["LOCAL_WORLD_SIZE"]):
        transports["peer"] = dist.new_group(backend="gloo") if shared_gpu else None
    # Ranks on one GPU show that this path works, and nothing about speed.
    for power in (16,) if shared_gpu else (16, 20, 24, 28):
        x = torch.randn(size, 2**power // size, device="cuda", dtype=torch.bfloat16)
        calls = {"NCCL": functools.partial(_exact, x)}
        for name, tolerance in (("int8", 0.02), ("mxfp4", 0.2)):
            for transport, group in transports.items():
                call = functools.partial(xk.reduce_scatter, x, name, group=group, transport=transport)
                truth = _exact(x).float()
                if not (call() - truth).norm() <= tolerance * truth.norm():
                    raise RuntimeError(f"{name} over {transport} gave a wrong sum")
                calls[f"{name}, {transport}"] = call
        turns = [{name: _milliseconds(call) for name, call in calls.items()} for _ in range(3 if shared_gpu else 9)]
        rows.append({"elements": x.numel(), "median_ms": {n: statistics.median(t[n] for t in turns) for n in calls}})
        if dist.get_rank() == 0:
            print(rows[-1], flush=True)
    report = {"gpu": torch.cuda.get_device_name(), "ranks": size, "ranks_share_a_gpu": shared_gpu, "rows": rows}
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    return report if is_first else None


def _exact(x: torch.Tensor) -> torch.Tensor:
    dist.reduce_scatter_tensor(out := torch.empty_like(x[:1]), x)
    return out


def _milliseconds(call: Callable[[], Any], repeats: int = 5) -> float:
    """Of the slowest rank."""
    dist.barrier()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    torch.cuda.synchronize()
    elapsed = torch.tensor(time.perf_counter() - started, device="cuda")
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() * 1e3 / repeats

"""Under torchrun: the real collectives beside NCCL's own, and the strategies of attention side by side."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import xkern.torch as xk
from benchmarks.parallel import PLAIN, TRAINING, WORKLOADS, Workload
from benchmarks.plain_ulysses import plain_ulysses
from benchmarks.row import random
from xkern.attention.spec import STRATEGIES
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
    works = [TRAINING._replace(name="a short one", length=256)] if shared_gpu else WORKLOADS
    report["attention"] = [_strategies(work, size, 1 if shared_gpu else 9) for work in works]
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    return report if is_first else None


def _strategies(work: Workload, size: int, rounds: int) -> dict[str, Any]:
    """Each strategy in the layout that suits it, checked against the ring in that layout."""
    counts, length = (work.heads, work.kv_heads, work.kv_heads), size * work.length
    qkv = [random(1, work.length, count, 128).requires_grad_(work.training) for count in counts]

    def ours(strategy: str, layout: str) -> Callable[..., torch.Tensor]:
        ids = xk.to_ring_order(work.labels(length)[None], size, layout).chunk(size, 1)[dist.get_rank()].cuda()
        masks = {"causal": work.training, "segment_ids": ids if work.documents else None}
        return functools.partial(xk.parallel_attention, strategy=strategy, layout=layout, **masks)

    def step(attend: Callable[..., torch.Tensor]) -> torch.Tensor:
        out = attend(*qkv)
        return torch.autograd.grad(out, qkv, qkv[0])[1] if work.training else out

    attenders = {name: ours(**work.options(name)) for name in STRATEGIES}
    if work.kv_heads % size == 0:
        attenders[PLAIN] = functools.partial(plain_ulysses, work.vendor(length), size)
    for name, attend in attenders.items():
        truth = step(ours("ring", work.options(name)["layout"])).float()
        if not (step(attend) - truth).norm() <= 0.01 * truth.norm():
            raise RuntimeError(f"{name} gave a wrong result for {work.name}")
    turns = [{name: _milliseconds(functools.partial(step, x)) for name, x in attenders.items()} for _ in range(rounds)]
    row = {"work": work.name, "median_ms": {name: statistics.median(t[name] for t in turns) for name in attenders}}
    if dist.get_rank() == 0:
        print(row, flush=True)
    return row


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

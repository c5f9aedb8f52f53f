"""Peak GPU memory of PyTorch calls."""

import gc
from collections.abc import Callable
from typing import Any

import torch

import xkern.torch
from benchmarks import video
from benchmarks.one_rank import EchoCommunicator, as_torch_groups
from benchmarks.parallel import TRAINING, WORKLOADS, Workload
from benchmarks.row import random
from benchmarks.transport import TorchRank
from xkern.attention.spec import STRATEGIES
from xkern.parallel.communicator import Communicator


def extra_bytes(function: Callable[[], object]) -> int:
    """The most that a call allocates. A first call plans too, so it counts beside a later one.

    A tensor counts until its memory can be reused, which for one that another stream has used is after it is freed.
    """
    peaks = []
    for _ in range(2):
        # Autograd's thread may still hold the last call's gradients. It drops them before it takes another task.
        torch.ones((), device="cuda", requires_grad=True).exp().backward()
        gc.collect()  # compiling leaves cycles that hold the caller's tensors
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")  # the allocator now sees what the other streams are done with
        before = torch.cuda.memory_stats()["active_bytes.all.current"]
        torch.cuda.reset_peak_memory_stats()
        function()
        peaks.append(torch.cuda.memory_stats()["active_bytes.all.peak"] - before)
    return max(peaks)


def _peak(work: Workload, group: Communicator, **options: Any) -> int:
    counts = work.heads, work.kv_heads, work.kv_heads
    qkv = [random(1, work.length, count, 128).requires_grad_(work.training) for count in counts]
    options |= {"causal": work.training, "group": group}
    if work.documents:
        options["segment_ids"] = work.labels(work.length).cuda()[None]

    def step() -> None:
        out = xkern.torch.parallel_attention(*qkv, **options)
        if work.training:
            torch.autograd.grad(out, qkv, qkv[0])

    with as_torch_groups():
        return extra_bytes(step)


def ring_peaks() -> dict[int, int]:
    """One rank's bytes for both passes of a causal zigzag ring, by the number of ranks."""
    return {n: _peak(TRAINING, TorchRank(1, size=n), strategy="ring", layout="zigzag") for n in (4, 8, 64)}


def strategy_peaks() -> dict[str, dict[str, int]]:
    """One rank's of 8."""
    group = EchoCommunicator(1, 8)
    return {work.name: {name: _peak(work, group, **work.options(name)) for name in STRATEGIES} for work in WORKLOADS}


def video_peaks() -> dict[str, int]:
    """Of a denoising step of Wan at 720p."""
    model, given = video.on_gpu(video.wan)
    peaks = {"one GPU": extra_bytes(lambda: model(**given))}
    with video.world():
        xkern.torch.SequenceParallel().enable(model)
        return peaks | {"a rank of 8": extra_bytes(lambda: model(**given))}

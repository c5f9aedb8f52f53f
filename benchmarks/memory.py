"""Peak GPU memory of PyTorch calls."""

import functools
import gc
from collections.abc import Callable

import torch

import xkern.torch
from benchmarks.one_rank import EchoCommunicator, as_torch_groups
from benchmarks.row import random


def extra_bytes(function: Callable[[], object]) -> int:
    """The most that a call allocates. A first call takes another path than later ones, so both count."""
    peaks = []
    for _ in range(2):
        gc.collect()  # compiling leaves cycles that hold the caller's tensors
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        function()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    return max(peaks)


def ring_peaks(length: int, heads: int, kv_heads: int) -> dict[int, int]:
    """One rank's bytes for both passes of a causal zigzag ring, by the number of ranks."""
    qkv = [random(1, length, count, 128).requires_grad_() for count in (heads, kv_heads, kv_heads)]

    def step(size: int) -> None:
        out = xkern.torch.ring_attention(*qkv, group=EchoCommunicator(1, size), layout="zigzag", causal=True)
        torch.autograd.grad(out, qkv, qkv[0])

    with as_torch_groups():
        return {size: extra_bytes(functools.partial(step, size)) for size in (4, 8, 64)}

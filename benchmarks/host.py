"""Rows for the host time of small eager PyTorch calls."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

import xkern.torch as xk
from benchmarks.attention import CUDNN, cudnn
from benchmarks.row import TORCH, Row, in_torch, random

SECTION, BARE = "Host time of a small call", "a bare Triton launch"


@triton.jit
def _addcmul(a, b, c, out, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    tl.store(out + index, tl.load(a + index, inside) + tl.load(b + index, inside) * tl.load(c + index, inside), inside)


def _bare(x: torch.Tensor, *_: Any) -> torch.Tensor:
    out = torch.empty_like(x)
    _addcmul[(triton.cdiv(x.numel(), 1024),)](x, x, x, out, x.numel(), BLOCK=1024)
    return out


def _inputs() -> Any:
    bounds = torch.tensor([0, 64], device="cuda")
    return random(64, 128), random(1, 64, 2, 128), random(1, 2, 64, dtype=torch.float32), bounds


def rows() -> Iterator[Row]:
    calls = {
        "addcmul": lambda x, *_, backend=None: xk.addcmul(x, x, x, backend=backend),
        "lse_merge": lambda _, out, lse, _bounds, backend=None: xk.lse_merge(out, lse, out, lse, backend=backend),
        "mean_pool": lambda x, _q, _lse, bounds, backend=None: xk.mean_pool(x, bounds, 64, backend=backend),
        "quantize": lambda x, *_, backend=None: xk.quantize(x, backend=backend),
        "reduce_scatter": lambda x, *_, backend=None: xk.reduce_scatter(x, backend=backend),
        "attention": lambda _, q, *_rest, backend=None: xk.attention(q, q, q, backend=backend),
    }
    for name, call in calls.items():
        candidates = {TORCH: in_torch(call), BARE: in_torch(_bare, expected=None)}
        reference = in_torch(lambda *inputs, call=call: call(*inputs, backend="portable"))
        yield Row(SECTION, name, _inputs, candidates, reference, {"forward": (0, (BARE, 1.0))}, calls=300)
    candidates = {TORCH: in_torch(functools.partial(xk.attention, causal=True))}
    candidates[CUDNN] = in_torch(functools.partial(cudnn, True))
    inputs, passes = lambda: [random(1, 1024, 16, 128) for _ in range(3)], {"forward": (0, (CUDNN, 0.97))}
    yield Row(SECTION, 'attention 1024x16x128 causal, `"auto"`', inputs, candidates, CUDNN, passes, calls=300)

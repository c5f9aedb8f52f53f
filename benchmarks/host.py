"""Rows for the host time of small eager PyTorch calls."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl

import xkern.torch as xk
from benchmarks.attention import CUDNN, cudnn
from benchmarks.options import SDPA, sdpa
from benchmarks.row import TORCH, Row, in_torch, random

SECTION, BARE, REPEATED = "Host time of a small call", "a bare Triton launch", "a repeated length"
GLUON = 'attention, `backend="gluon"`'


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
        GLUON: lambda _, q, *_rest, backend="gluon": xk.attention(q, q, q, backend=backend),
    }
    for name, call in calls.items():
        candidates = {TORCH: in_torch(call), BARE: in_torch(_bare, expected=None)}
        reference = in_torch(lambda *inputs, call=call: call(*inputs, backend="portable"))
        passes = {"forward": (0, (BARE, 0.67 if name == GLUON else 1.0))}
        yield Row(SECTION, name, _inputs, candidates, reference, passes, calls=300)
    candidates = {TORCH: in_torch(functools.partial(xk.attention, causal=True))}
    candidates[CUDNN] = in_torch(functools.partial(cudnn, True))
    inputs, passes = lambda: [random(1, 1024, 16, 128) for _ in range(3)], {"forward": (0, (CUDNN, 0.97))}
    yield Row(SECTION, 'attention 1024x16x128 causal, `"auto"`', inputs, candidates, CUDNN, passes, calls=300)
    yield from (*small_attention(), new_lengths())


def small_attention() -> Iterator[Row]:
    """The targets are 120, 30 and 60 µs on a host where SDPA takes 50 for a call that records gradients."""

    def inputs() -> Any:
        return random(1, 64, 2, 128), random(1, 64, 2, 128).requires_grad_(), random(1, 4096, 2, 128)

    def growing(q: Any, _leaf: Any, cache: Any) -> Any:
        keys = cache[:, : next(lengths)]
        return xk.attention(q, keys, keys)

    def backward(function: Any, q: Any, leaf: Any, _cache: Any) -> Any:
        return torch.autograd.grad(function(leaf, q, q), leaf, q)

    lengths, peer = itertools.count(64), in_torch(lambda _, leaf, _cache: sdpa(leaf, leaf, leaf))
    for name, candidate, microseconds in (
        ("that records gradients", in_torch(lambda _, leaf, _cache: xk.attention(leaf, leaf, leaf)), 120),
        ("with a window", in_torch(lambda q, *_: xk.attention(q, q, q, window=(9, 0)), expected=None), 30),
        ("with one more key at each call", in_torch(growing, expected=None), 60),
    ):
        passes = {"forward": (0, (SDPA, round(50 / microseconds, 2)))}
        yield Row(SECTION, f"attention {name}", inputs, {TORCH: candidate, SDPA: peer}, SDPA, passes, calls=300)
    both = {name: in_torch(functools.partial(backward, f)) for name, f in ((TORCH, xk.attention), (SDPA, sdpa))}
    yield Row(SECTION, "attention, forward and backward", inputs, both, SDPA, {"forward": (0, None)}, calls=300)


def new_lengths(middle: int = 8192, spread: int = 128) -> Row:
    def step(lengths: Iterator[int], *qkv: Any) -> Any:
        length = next(lengths)
        q, k, v = (x[:, :length].requires_grad_() for x in qkv)
        return torch.autograd.grad(xk.attention(q, k, v, causal=True), (q, k, v), q)

    candidates = {
        REPEATED: in_torch(functools.partial(step, itertools.repeat(middle)), expected=None),
        TORCH: in_torch(functools.partial(step, itertools.count(middle - spread)), expected=None),
    }
    name = f'attention near {middle}x16x128 causal, `"auto"`, forward and backward, a new length at each call'
    inputs = lambda: [random(1, middle + 2 * spread, 16, 128) for _ in range(3)]  # noqa: E731
    return Row(SECTION, name, inputs, candidates, REPEATED, {"forward": (0, (REPEATED, 0.83))}, calls=28)

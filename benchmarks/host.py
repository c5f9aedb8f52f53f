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
_SMALL: Any = {"calls": 300, "turns": 6}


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


def _lengths(first: int) -> Iterator[int]:
    """A length comes again only after every cache has dropped its plan."""
    return itertools.cycle(range(first, first + 2700))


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
        yield Row(SECTION, name, _inputs, candidates, reference, passes, **_SMALL)
    candidates = {TORCH: in_torch(functools.partial(xk.attention, causal=True))}
    candidates[CUDNN] = in_torch(functools.partial(cudnn, True))
    inputs, passes = lambda: [random(1, 1024, 16, 128) for _ in range(3)], {"forward": (0, (CUDNN, 0.97))}
    yield Row(SECTION, 'attention 1024x16x128 causal, `"auto"`', inputs, candidates, CUDNN, passes, **_SMALL)
    yield from (new_sizes("addcmul", lambda x: xk.addcmul(x, x, x)), new_sizes("quantize", xk.quantize))
    yield from (*small_attention(), new_lengths())


def small_attention() -> Iterator[Row]:
    """SDPA repeats one call on 64 tokens, which records gradients."""

    def inputs() -> Any:
        return random(1, 64, 2, 128), random(1, 64, 2, 128).requires_grad_(), random(1, 8192, 2, 128)

    def growing(lengths: Iterator[int], queries: int) -> Any:
        def call(q: Any, _leaf: Any, cache: Any) -> Any:
            keys = cache[:, : next(lengths)]
            return xk.attention(q if queries == 64 else q[:, :queries], keys, keys)

        return in_torch(call, expected=None)

    def backward(function: Any, q: Any, leaf: Any, _cache: Any) -> Any:
        return torch.autograd.grad(function(leaf, q, q), leaf, q)

    peer = in_torch(lambda _, leaf, _cache: sdpa(leaf, leaf, leaf))
    for name, candidate, target in (
        ("that records gradients", in_torch(lambda _, leaf, _cache: xk.attention(leaf, leaf, leaf)), 1.0),
        ("with a window", in_torch(lambda q, *_: xk.attention(q, q, q, window=(9, 0)), expected=None), 1.67),
        ("with one more key at each call", growing(_lengths(64), 64), 1.0),
        ("of one query, with one more key at each call", growing(_lengths(4096), 1), 1.0),
    ):
        passes = {"forward": (0, (SDPA, target))}
        yield Row(SECTION, f"attention {name}", inputs, {TORCH: candidate, SDPA: peer}, SDPA, passes, **_SMALL)
    both = {name: in_torch(functools.partial(backward, f)) for name, f in ((TORCH, xk.attention), (SDPA, sdpa))}
    yield Row(SECTION, "attention, forward and backward", inputs, both, SDPA, {"forward": (0, (SDPA, 1.0))}, **_SMALL)


def new_sizes(name: str, call: Any) -> Row:
    """A small op on one more row at each call, against the bare launch on the same slices."""

    def on_slices(function: Any, lengths: Iterator[int]) -> Any:
        return in_torch(lambda x: function(x[: next(lengths)]), expected=None)

    candidates = {TORCH: on_slices(call, _lengths(64)), BARE: on_slices(_bare, _lengths(64))}
    inputs, passes = lambda: [random(4096, 128)], {"forward": (0, (BARE, 1.0))}
    return Row(SECTION, f"{name}, a new length at each call", inputs, candidates, BARE, passes, **_SMALL)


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
    return Row(SECTION, name, inputs, candidates, REPEATED, {"forward": (0, (REPEATED, 0.85))}, calls=28)

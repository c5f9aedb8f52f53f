"""What a benchmark row is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

import xkern.jax
import xkern.torch

TORCH, JAX = "xkern, PyTorch", "xkern, JAX"
BEST_PEER = "the best peer"
Thunks = dict[str, Callable[[], Any]]


class Candidate(NamedTuple):
    bind: Callable[[Sequence[Any], Any], Thunks]  # from the inputs and an output gradient, to one thunk a pass
    expected: Callable[[Any], Any] | None = lambda reference: reference  # None for a mere yardstick
    share: float = 1.0  # of its time that counts


@dataclass
class Row:
    section: str
    name: str
    inputs: Callable[[], Sequence[Any]]
    candidates: Mapping[str, Candidate]  # names that differ after a "#" count as one, by the slowest
    reference: Candidate | str  # what the results must match
    # For each pass: bytes or operations, and a target as a speed relative to a candidate or a ceiling.
    passes: Mapping[str, tuple[float, tuple[str, float] | None]]
    ceiling: str | None = None
    gradient: Callable[[Sequence[Any]], Any] = lambda _: None
    calls: int = 0  # if not 0, the clock is the host's, over this many calls in a row
    turns: int = 1  # of such calls in each sample, so that all candidates feel a change of the host's pace
    burst: int = 0  # if not 0, the device times are taken again, over this many calls in a row
    tolerance: float = 0.01
    profiled: bool = False  # whether to store each kind of kernel's time too
    heavy: bool = False  # needs much of the card's memory, or the card to itself while a peer tunes its kernels


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def lognormal_labels(length: int, median: int) -> torch.Tensor:
    """Each token's document, where the documents' lengths have that median and a sigma of 1."""
    ends = (median * torch.randn(512, generator=torch.Generator().manual_seed(0)).exp()).long().cumsum(0)
    return torch.searchsorted(ends, torch.arange(length), right=True).int()


def to_jax(x: Any) -> Any:
    """The same memory."""
    if not isinstance(x, torch.Tensor):
        return None
    if x.element_size() > 1 or x.dtype in (torch.uint8, torch.int8):
        return jax.dlpack.from_dlpack(x.detach())
    return jax.dlpack.from_dlpack(x.view(torch.uint8)).view(str(x.dtype).removeprefix("torch."))


def in_torch(function: Callable[..., Any], learned: int = 3, **fields: Any) -> Candidate:
    """With an output gradient, the first `learned` inputs get gradients."""

    def bind(inputs: Sequence[Any], grad: Any) -> Thunks:
        if grad is None:
            return {"forward": lambda: function(*inputs)}
        leaves = [x.detach().requires_grad_() for x in inputs[:learned]]
        out = function(*leaves, *inputs[learned:])
        return {
            "forward": lambda: function(*leaves, *inputs[learned:]),
            "backward": lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True),
        }

    return Candidate(bind, **fields)


def compiled(function: Callable[..., Any]) -> Candidate:
    return in_torch(torch.compile(function, dynamic=False, fullgraph=True))


def in_jax(function: Callable[..., Any], learned: int = 3) -> Candidate:
    forward, backward = jax.jit(function), jax.jit(lambda pullback, grad: pullback(grad))
    linearize = jax.jit(lambda *inputs: jax.vjp(lambda *x: function(*x, *inputs[learned:]), *inputs[:learned])[1])

    def bind(inputs: Sequence[Any], grad: Any) -> Thunks:
        arrays, grad = list(map(to_jax, inputs)), to_jax(grad)
        if grad is None:
            return {"forward": lambda: forward(*arrays)}
        pullback = linearize(*arrays)
        return {"forward": lambda: forward(*arrays), "backward": lambda: backward(pullback, grad)}

    return Candidate(bind)


def ours(call: Callable[..., Any], suffix: str = "", learned: int = 3) -> dict[str, Candidate]:
    """`call` takes a front-end and the inputs."""
    return {
        TORCH + suffix: in_torch(lambda *inputs: call(xkern.torch, *inputs), learned),
        JAX + suffix: in_jax(lambda *inputs: call(xkern.jax, *inputs), learned),
    }


def frameworks(function: Callable[..., Any]) -> dict[str, Candidate]:
    """`function` takes `torch` or `jax.numpy`, and the inputs."""
    return {
        "eager PyTorch": in_torch(lambda *inputs: function(torch, *inputs)),
        "torch.compile": compiled(lambda *inputs: function(torch, *inputs)),
        "XLA": in_jax(lambda *inputs: function(jnp, *inputs)),
    }


def cast(x: Any, dtype: str) -> Any:
    return x.to(getattr(torch, dtype)) if isinstance(x, torch.Tensor) else x.astype(dtype)

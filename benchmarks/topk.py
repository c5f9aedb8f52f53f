"""Rows for top-k attention and its indexer, at DeepSeek V3.2's sizes, against the rate of a bf16 product."""

from collections.abc import Iterator
from typing import Any

import torch

import xkern.torch as xk
from benchmarks.row import TORCH, Row, in_torch, ours, random

SECTION = "Top-k attention"
_DIM, _VALUES = 576, 512


def rows(length: int = 32768, top_k: int = 2048) -> Iterator[Row]:
    yield against_dense(2 * length, top_k)
    for tokens, heads in ((length, 64), (length, 128), (4 * length, 64)):
        yield from (attention(tokens, heads, top_k, run) for run in (1, min(64, top_k)))
    yield from (decoding(batch, length, top_k) for batch in (1, 16))
    yield from (indexer(tokens, top_k) for tokens in (length, 4 * length))


def _attend(front: Any, q: Any, k: Any, indices: Any) -> Any:
    return front.topk_attention(q, k, None, indices, value_size=_VALUES)


def attention(length: int, heads: int, top_k: int, run: int) -> Row:
    """Each query lists runs of `run` keys, from anywhere in the sequence. Every entry counts, so none is free."""

    def inputs() -> Any:
        k = random(1, length, 1, _DIM)
        starts = torch.randint(length - run + 1, (1, length, top_k // run, 1), device=k.device, dtype=torch.int32)
        indices = starts.sort(2).values + torch.arange(run, device=k.device, dtype=torch.int32)
        return random(1, length, heads, _DIM), k, indices.flatten(2)

    pairs = 2 * length * heads * top_k
    passes = {
        "forward": (pairs * (_DIM + _VALUES), ("matmul", 0.7)),
        "backward": (pairs * (3 * _DIM + 2 * _VALUES), ("matmul", 0.5)),
    }
    name = f"{length} tokens, {heads} heads, {'clustered' if run > 1 else 'random'} keys"
    return Row(
        SECTION, name, inputs, ours(_attend, learned=2), TORCH, passes, "matmul",
        lambda _: random(1, length, heads, _VALUES), heavy=True,
    )  # fmt: skip


def decoding(batch: int, length: int, top_k: int) -> Row:
    """It reads each listed key once."""

    def inputs() -> Any:
        k = random(batch, length, 1, _DIM)
        return random(batch, 1, 128, _DIM), k, torch.randint(length, (batch, 1, top_k), device=k.device).int()

    name, passes = f"decoding, {batch} x {length} keys, 128 heads", {"forward": (2.0 * batch * top_k * _DIM, None)}
    return Row(SECTION, name, inputs, ours(_attend), TORCH, passes, "copy")


def _indexer_inputs(length: int) -> tuple[torch.Tensor, ...]:
    q = random(1, length, 64, 128)
    last = torch.arange(1, length + 1, device=q.device, dtype=torch.int32)[None]
    return q, random(1, length, 128), random(1, length, 64), torch.zeros_like(last), last


def indexer(length: int, top_k: int) -> Row:
    passes = {"forward": (length * (length + 1) * 64 * 128, ("matmul", 0.55))}
    candidates, name = ours(lambda front, *x: front.select_topk(*x, top_k)), f"`select_topk`, {length} tokens, causal"
    return Row(SECTION, name, lambda: _indexer_inputs(length), candidates, TORCH, passes, "matmul", heavy=True)


def against_dense(length: int, top_k: int, heads: int = 128) -> Row:
    """Both passes, from the same q and latent. Each side pays for its own use of the latent's projection."""

    def inputs() -> Any:
        arrays = random(1, length, heads, 192), random(1, length, 1, _DIM), random(heads, 256, _VALUES) / 16
        return *(x.requires_grad_() for x in arrays), *_indexer_inputs(length)

    def sparse(q: Any, latent: Any, matrix: Any, *index: Any) -> Any:
        q = torch.cat([torch.einsum("bshd,hdc->bshc", q[..., :128], matrix[:, :128]), q[..., 128:]], 3)
        out = xk.topk_attention(q, latent, None, xk.select_topk(*index, top_k), value_size=_VALUES, scale=192**-0.5)
        return torch.einsum("bshc,hdc->bshd", out, matrix[:, 128:])

    def dense(q: Any, latent: Any, matrix: Any, *_: Any) -> Any:
        k, v = torch.einsum("bsc,hdc->bshd", latent[:, :, 0, :_VALUES], matrix).split(128, 3)
        return xk.attention(q, torch.cat([k, latent[..., _VALUES:].expand(-1, -1, heads, -1)], 3), v, causal=True)

    def both_ways(attend: Any) -> Any:
        def run(*x: Any) -> torch.Tensor:
            torch.autograd.grad(out := attend(*x), x[:3], out.detach())
            return out.detach()[:, :top_k]  # these queries see all their keys, so the two must agree there

        return in_torch(run)

    peer, name = "dense attention", f"DeepSeek V3.2's attention, {length} tokens, forward + backward"
    candidates, passes = {TORCH: both_ways(sparse), peer: both_ways(dense)}, {"forward": (0.0, (peer, 2.5))}
    return Row(SECTION, name, inputs, candidates, peer, passes, tolerance=0.02, heavy=True)

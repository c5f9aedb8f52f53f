"""Rows for top-k attention and its indexer, at DeepSeek V3.2's sizes, against the rate of a bf16 product."""

from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.row import TORCH, Row, ours, random

SECTION = "Top-k attention"
_DIM, _VALUES = 576, 512


def rows(length: int = 32768, top_k: int = 2048) -> Iterator[Row]:
    for tokens, heads in ((length, 64), (length, 128), (4 * length, 64)):
        yield from (attention(tokens, heads, top_k, run) for run in (1, min(64, top_k)))
    yield from (indexer(tokens, top_k) for tokens in (length, 4 * length))


def attention(length: int, heads: int, top_k: int, run: int) -> Row:
    """Each query lists runs of `run` keys, from anywhere in the sequence. Every entry counts, so none is free."""

    def inputs() -> Any:
        k = random(1, length, 1, _DIM)
        starts = torch.randint(length - run + 1, (1, length, top_k // run, 1), device=k.device, dtype=torch.int32)
        indices = starts.sort(2).values + torch.arange(run, device=k.device, dtype=torch.int32)
        return random(1, length, heads, _DIM), k, indices.flatten(2)

    def attend(front: Any, q: Any, k: Any, indices: Any) -> Any:
        return front.topk_attention(q, k, None, indices, value_size=_VALUES)

    pairs = 2 * length * heads * top_k
    passes = {
        "forward": (pairs * (_DIM + _VALUES), ("matmul", 0.7)),
        "backward": (pairs * (3 * _DIM + 2 * _VALUES), ("matmul", 0.5)),
    }
    name = f"{length} tokens, {heads} heads, {'clustered' if run > 1 else 'random'} keys"
    return Row(
        SECTION, name, inputs, ours(attend, learned=2), TORCH, passes, "matmul",
        lambda _: random(1, length, heads, _VALUES), heavy=True,
    )  # fmt: skip


def indexer(length: int, top_k: int) -> Row:
    def inputs() -> Any:
        q = random(1, length, 64, 128)
        last = torch.arange(1, length + 1, device=q.device, dtype=torch.int32)[None]
        return q, random(1, length, 128), random(1, length, 64), torch.zeros_like(last), last

    passes = {"forward": (length * (length + 1) * 64 * 128, ("matmul", 0.55))}
    candidates, name = ours(lambda front, *x: front.select_topk(*x, top_k)), f"`select_topk`, {length} tokens, causal"
    return Row(SECTION, name, inputs, candidates, TORCH, passes, "matmul", heavy=True)

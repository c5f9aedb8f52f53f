"""Attention at the shapes that models really have: some chosen ones, and 30 that are drawn at random."""

import functools
from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from benchmarks.attention import CUDNN, cudnn
from benchmarks.hopper import FLASH_4, flash_4, flash_4_documents
from benchmarks.row import Row, in_torch, lognormal_labels, ours, random

CHOSEN, DRAWN = "Everyday shapes", "Random shapes"


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    causal: bool = True
    window: int = 0
    batch: int = 1
    length: int = 32768
    median: int = 0  # of the documents' lengths, if it is packed

    def __str__(self) -> str:
        remarks = {
            " causal": self.causal,
            f", {self.kv_heads} key heads": self.kv_heads != self.heads,
            f", window {self.window}": self.window,
            f", documents of about {self.median}": self.median,
        }
        return f"{self.batch}x{self.length}x{self.heads}x{self.dim}" + "".join(x for x in remarks if remarks[x])


_MODELS = {
    "Llama 3.2 1B": Shape(32, 8, 64),
    "Llama 3.1 8B": Shape(32, 8, 128),
    "Llama 3.1 70B": Shape(64, 8, 128),
    "Qwen2.5 7B": Shape(28, 4, 128),
    "Phi-3 mini": Shape(32, 32, 96),
    "Gemma 3 12B": Shape(16, 8, 256, window=1024),
    "gpt-oss": Shape(64, 8, 64, window=128),
    "BERT large": Shape(16, 16, 64, causal=False),
    "SigLIP": Shape(16, 16, 72, causal=False),
    "Flux": Shape(24, 24, 128, causal=False),
}


def rows() -> Iterator[Row]:
    yield from (
        row(CHOSEN, x, 1.05) for x in (Shape(32, 8, 128, median=400), Shape(4, 1, 128, length=65536, median=2048))
    )
    yield from (row(CHOSEN, Shape(16, 16, dim, False, batch=8, length=4096), 1.0) for dim in (72, 80, 96))
    yield row(CHOSEN, _MODELS["gpt-oss"], 1.0)
    yield row(CHOSEN, Shape(16, 16, 64, False, batch=128, length=512), 1.05)
    draw = Random(0)
    for number in range(1, 31):
        model, shape = draw.choice(list(_MODELS.items()))
        length = round(2 ** draw.uniform(8, 16 if shape.causal else 13))
        if shape.causal and not shape.window and draw.random() < 0.5:
            shape = shape._replace(median=max(length // 16, 128))
        else:
            shape = shape._replace(batch=max(32768 // length, 1), length=length)
        yield row(DRAWN, shape, None, f"{number}. {model}, ")


def row(section: str, shape: Shape, forward: float | None, prefix: str = "") -> Row:
    """cuDNN takes neither documents nor a window. The peers get their documents' bounds ready-made."""
    window = {"window": (shape.window - 1, 0)} if shape.window else {}
    labels = lognormal_labels(shape.length, shape.median) if shape.median else None

    def inputs() -> Any:
        qkv = [random(shape.batch, shape.length, n, shape.dim) for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
        return qkv if labels is None else [*qkv, labels.cuda()[None], flash_4_documents(labels)]

    def attend(front: Any, q: Any, k: Any, v: Any, ids: Any = None, _peer: Any = None) -> Any:
        return front.attention(q, k, v, causal=shape.causal, segment_ids=ids, **window)

    if labels is not None:
        peers = {FLASH_4: in_torch(lambda q, k, v, _, peer: peer(q, k, v))}
    elif window:
        peers = {FLASH_4: in_torch(functools.partial(flash_4, causal=True, window_size=window["window"]))}
    else:
        peers = {FLASH_4: in_torch(functools.partial(flash_4, causal=shape.causal))}
        peers[CUDNN] = in_torch(functools.partial(cudnn, shape.causal))
    against, targets = " and ".join(peers), {"forward": forward, "backward": forward and 1.0}
    passes = {phase: (0.0, (against, goal) if goal else None) for phase, goal in targets.items()}
    return Row(
        section, f"{prefix}{shape}", inputs, ours(attend) | peers, FLASH_4, passes, None, lambda x: random(*x[0].shape)
    )

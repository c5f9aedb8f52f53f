"""Rows for the drop-ins, dropout, dense masks and biases, and paged caches."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import xkern.jax
import xkern.torch as xk
from benchmarks import decoding
from benchmarks.row import BEST_PEER, JAX, TORCH, Candidate, Row, in_jax, in_torch, ours, random

SECTION, OWN, UNPAGED = "One GPU", "`attention` itself", "the cache unpaged"
_PEERS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "FlashAttention-2": SDPBackend.FLASH_ATTENTION,
    "SDPA's efficient kernel": SDPBackend.EFFICIENT_ATTENTION,
}
_BOTH = ("forward", "backward")


def rows(length: int = 8192) -> Iterator[Row]:
    for dim in (64, 128):
        yield from (drop_in(name, length, dim) for name in _DROP_INS)
        yield from (dropout(length, dim), dense_mask(length, dim), dense_bias(length, dim))
    yield from (pages(size, length) for size in (16, 256))
    step = decoding.step("48 x 3000 keys, 28 and 4 heads", [3000] * 48, 3000, (28, 4), ("cuDNN", 1.0))
    yield dataclasses.replace(step, section=SECTION)


def _qkv(length: int, dim: int) -> list[torch.Tensor]:
    return [random(1, length, 2048 // dim, dim) for _ in range(3)]


def _heads_first(function: Any, q: Any, k: Any, v: Any, *rest: Any, **options: Any) -> torch.Tensor:
    return function(*(x.transpose(1, 2) for x in (q, k, v)), *rest, **options).transpose(1, 2)


def _sdpa(name: str, *arrays: Any, **options: Any) -> torch.Tensor:
    with sdpa_kernel(_PEERS[name]):
        return _heads_first(torch.nn.functional.scaled_dot_product_attention, *arrays, **options)


def _varlen(q: Any, k: Any, v: Any, bounds: Any) -> torch.Tensor:
    qkv = (x.squeeze(0) for x in (q, k, v))
    return xk.flash_attn_varlen_func(*qkv, bounds, bounds, q.shape[1], q.shape[1], causal=True)[None]


_DROP_INS = {
    "flash_attn_func": lambda q, k, v, _: xk.flash_attn_func(q, k, v, causal=True),
    "flash_attn_varlen_func": _varlen,
    "scaled_dot_product_attention": lambda *x: _heads_first(xk.scaled_dot_product_attention, *x[:3], is_causal=True),
}


def drop_in(name: str, length: int, dim: int) -> Row:
    def inputs() -> Any:
        qkv = _qkv(length, dim)
        return *qkv, torch.tensor([0, length], dtype=torch.int32, device=qkv[0].device)

    candidates = {TORCH: in_torch(_DROP_INS[name]), OWN: in_torch(lambda *x: xk.attention(*x[:3], causal=True))}
    if name == "scaled_dot_product_attention":
        candidates[JAX] = in_jax(lambda *x: xkern.jax.dot_product_attention(*x[:3], is_causal=True))
    label, passes = f"`{name}`, causal {length}x{2048 // dim}x{dim}", {"forward": (0, (OWN, 0.97))}
    return Row(SECTION, label, inputs, candidates, OWN, passes, calls=20)


def _against_sdpa(what: str, length: int, dim: int, inputs: Any, candidates: dict[str, Candidate], truth: str) -> Row:
    name, passes = f"{length}x{2048 // dim}x{dim}, {what}", dict.fromkeys(_BOTH, (0, (BEST_PEER, 1.0)))
    return Row(SECTION, name, inputs, candidates, truth, passes, gradient=lambda _: random(1, length, 2048 // dim, dim))


def dropout(length: int, dim: int) -> Row:
    """The peers drop other weights, so the frameworks check each other."""
    candidates = ours(lambda front, *qkv: front.attention(*qkv, dropout=0.1, seed=0))
    for name in ("cuDNN", "FlashAttention-2"):
        candidates[name] = in_torch(functools.partial(_sdpa, name, dropout_p=0.1), expected=None)
    return _against_sdpa("dropout 0.1", length, dim, lambda: _qkv(length, dim), candidates, TORCH)


def dense_mask(length: int, dim: int) -> Row:
    """It hides no tile whole."""
    candidates = ours(lambda front, q, k, v, mask: front.attention(q, k, v, mask=mask))
    candidates |= {name: in_torch(functools.partial(_sdpa, name)) for name in ("cuDNN", "SDPA's efficient kernel")}

    def inputs() -> Any:
        return *_qkv(length, dim), random(1, 1, length, length) > -1

    return _against_sdpa("a random mask", length, dim, inputs, candidates, "SDPA's efficient kernel")


def dense_bias(length: int, dim: int) -> Row:
    """The first three inputs get gradients, so k and v come as one. Of PyTorch's kernels, one has the bias's."""
    name = "SDPA's efficient kernel"
    candidates = ours(lambda front, q, kv, bias: front.attention(q, kv, kv, bias=bias))
    candidates[name] = in_torch(lambda q, kv, bias: _sdpa(name, q, kv, kv, bias))

    def inputs() -> Any:
        return *_qkv(length, dim)[:2], random(1, 2048 // dim, length, length)

    row = _against_sdpa("a bias for each head, with its gradient", length, dim, inputs, candidates, name)
    row.heavy = True
    return row


def pages(size: int, length: int, batch: int = 32) -> Row:
    def inputs() -> Any:
        q, k, v, *positions = decoding.cache([length] * batch, length)
        table = torch.randperm(batch * length // size, device=q.device)
        shuffled = (x.view(-1, size, *x.shape[2:])[table.argsort()] for x in (k, v))
        return q, *shuffled, *positions, table.view(batch, -1).int(), k, v

    candidates = ours(lambda front, *x: front.cached_attention(*x[:5], page_table=x[5]))
    candidates[UNPAGED] = in_torch(lambda q, *x: xk.cached_attention(q, *x[5:], *x[2:4]))
    name, passes = f"decoding, {batch} x {length} keys in pages of {size}", {"forward": (0, (UNPAGED, 0.95))}
    return Row(SECTION, name, inputs, candidates, UNPAGED, passes)

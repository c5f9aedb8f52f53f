"""Rows for attention's other types, head sizes and operands."""

from collections.abc import Iterator
from typing import Any

import torch

import xkern.torch as xk
from benchmarks.row import Row, in_torch, ours, random

SECTION, SDPA, WITHOUT = "Types, sizes and options", "SDPA", "the call without"


def rows() -> Iterator[Row]:
    yield against_sdpa("4096x16x128 fp32", 4096, 128, torch.float32, False, (SDPA, 0.9))
    yield against_sdpa("16384x16x192 causal, values of 128", 16384, 192, torch.bfloat16, True, None)
    for causal in (False, True):
        yield with_operand("sinks", (16,), causal, 0.98)
        yield with_operand("key_bias", (1, 16384, 16), causal, 0.93)


def sdpa(q: Any, k: Any, v: Any, causal: bool = False) -> torch.Tensor:
    """With the kernel that PyTorch chooses."""
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


def against_sdpa(name: str, length: int, dim: int, dtype: torch.dtype, causal: bool, target: Any) -> Row:
    def inputs() -> Any:
        return [random(1, length, 16, size, dtype=dtype) for size in (dim, dim, 128)]

    candidates = ours(lambda front, *qkv: front.attention(*qkv, causal=causal))
    candidates[SDPA] = in_torch(lambda *qkv: sdpa(qkv[0], qkv[1], qkv[2], causal))
    passes = dict.fromkeys(("forward", "backward"), (0, target))
    return Row(SECTION, name, inputs, candidates, SDPA, passes, gradient=lambda qkv: torch.randn_like(qkv[2]))


def with_operand(name: str, shape: tuple[int, ...], causal: bool, share: float) -> Row:
    def inputs() -> Any:
        return *(random(1, 16384, 16, 128) for _ in range(3)), random(*shape, dtype=torch.float32)

    def call(front: Any, q: Any, k: Any, v: Any, operand: Any, backend: str = "triton") -> Any:
        return front.attention(q, k, v, causal=causal, backend=backend, **{name: operand})

    without = in_torch(lambda q, k, v, _: xk.attention(q, k, v, causal=causal, backend="triton"), expected=None)
    last_rows = in_torch(lambda q, k, v, operand: call(xk, q[:, -128:], k, v, operand, "portable"))
    label, passes = f"16384x16x128{' causal' * causal}, Triton with `{name}`", {"forward": (0, (WITHOUT, share))}
    return Row(SECTION, label, inputs, ours(call) | {WITHOUT: without}, last_rows, passes)

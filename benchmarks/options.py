"""Rows for attention's other types, head sizes and operands."""

from collections.abc import Iterator
from typing import Any

import torch

import xkern.torch as xk
from benchmarks.row import Row, in_torch, ours, random

SECTION, SDPA, WITHOUT = "Types, sizes and options", "SDPA", "the call without"


def rows() -> Iterator[Row]:
    yield fp32()
    for causal in (False, True):
        for kernel in ("Gluon", "Triton"):
            yield with_operand(kernel, "sinks", (16,), causal, 0.98)
            yield with_operand(kernel, "key_bias", (1, 16384, 16), causal, 0.93)


def sdpa(q: Any, k: Any, v: Any) -> torch.Tensor:
    """With the kernel that PyTorch chooses."""
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)


def fp32(length: int = 4096) -> Row:
    def inputs() -> Any:
        return [random(1, length, 16, 128, dtype=torch.float32) for _ in range(3)]

    candidates = ours(lambda front, *qkv: front.attention(*qkv)) | {SDPA: in_torch(sdpa)}
    name, passes = f"{length}x16x128 fp32", dict.fromkeys(("forward", "backward"), (0, (SDPA, 0.9)))
    return Row(SECTION, name, inputs, candidates, SDPA, passes, gradient=lambda qkv: torch.randn_like(qkv[2]))


def with_operand(kernel: str, name: str, shape: tuple[int, ...], causal: bool, share: float) -> Row:
    def inputs() -> Any:
        return *(random(1, 16384, 16, 128) for _ in range(3)), random(*shape, dtype=torch.float32)

    def call(front: Any, q: Any, k: Any, v: Any, operand: Any, backend: str = kernel.lower()) -> Any:
        return front.attention(q, k, v, causal=causal, backend=backend, **{name: operand})

    without = in_torch(lambda q, k, v, _: xk.attention(q, k, v, causal=causal, backend=kernel.lower()), expected=None)
    last_rows = in_torch(lambda q, k, v, operand: call(xk, q[:, -128:], k, v, operand, "portable"))
    label, passes = f"16384x16x128{' causal' * causal}, {kernel} with `{name}`", {"forward": (0, (WITHOUT, share))}
    return Row(SECTION, label, inputs, ours(call) | {WITHOUT: without}, last_rows, passes)

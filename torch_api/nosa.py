"""NOSA's selection of blocks, for PyTorch."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings
from xkern.attention.nosa import arguments, selection
from xkern.attention.spec import NOSA_BLOCK_SIZE


@docstrings.nosa_select_blocks
@plain_scalars
def nosa_select_blocks(
    q: Tensor,
    k: Tensor,
    key_bias: Tensor,
    *,
    top_k: int = 64,
    query_top_k: int = 33,
    init_blocks: int = 1,
    local_blocks: int = 17,
    kernel_size: int = 32,
    stride: int = 16,
    block_size: int = NOSA_BLOCK_SIZE,
    scale: float | Tensor | None = None,
    pooled: tuple[Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> Tensor:
    """Each query's blocks, for `attention(block_indices=...)`: int32 [B, Hkv, Sq, top_k], ascending and then -1."""
    sizes = top_k, query_top_k, init_blocks, local_blocks, kernel_size, stride, block_size
    arrays, options = arguments.parse(TORCH, q, k, key_bias, pooled, sizes, scale, backend)
    return _select(*[None if x is None else x.detach().to(q.device) for x in arrays], *options)


def _compute(*given: Any) -> Tensor:
    count = len(arguments.Arrays._fields)
    return selection.select(TORCH, arguments.Arrays(*given[:count]), arguments.Options(*given[count:]))


_select = define(
    "nosa_select_blocks(Tensor q, Tensor k, Tensor key_bias, Tensor? pooled_k, Tensor? pooled_bias, "
    "Tensor? scale_array, SymInt top_k, SymInt query_top_k, SymInt init_blocks, SymInt local_blocks, "
    "SymInt kernel_size, SymInt stride, SymInt block_size, float? scale, str? backend) -> Tensor",
    _compute,
    lambda q, k, *rest: q.new_empty((q.shape[0], k.shape[2], q.shape[1], rest[4]), dtype=torch.int32),
)

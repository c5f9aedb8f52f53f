"""ALiBi as a bias on the keys.

Under a causal mask, query i gives key j a bias of `slope * (j - i)`. Softmax ignores the query's term, so the key's is
enough, and the LSE gets the other back. Positions count from the middle of the sequence, which halves the largest bias
and so its rounding error.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api._runtime.communicator import Group, identify
from torch_api._runtime.framework import TORCH
from xkern import validate
from xkern.attention.checks import check_qk


def attend(
    function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, keywords: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `attention` or `ring_attention`."""
    if slopes is None:
        return function(q, k, v, **keywords)
    check_qk(TORCH, q, k)
    slopes = checked(slopes, q, len(q), keywords["causal"])[:, None]
    size, rank = _place(keywords["group"]) if "group" in keywords else (1, 0)
    q_positions, k_positions = (
        _positions(torch.arange(x.shape[1], device=q.device), x.shape[1], size, rank, keywords.get("layout"))
        for x in (q, k)
    )
    q_positions = q_positions + (k.shape[1] - q.shape[1]) * size  # causal masks align bottom-right
    q_bias, key_bias = (slopes * (x - k.shape[1] * size // 2)[:, None] for x in (q_positions, k_positions))
    out, lse = function(q, k, v, key_bias=key_bias, **keywords)
    return out, lse - q_bias.mT


def checked(slopes: Tensor, q: Tensor, sequences: int, causal: bool) -> Tensor:
    """fp32 [sequences, H]."""
    if not causal:
        raise NotImplementedError("alibi_slopes is given without causal; xkern has ALiBi under a causal mask only")
    validate.array(TORCH, "alibi_slopes", slopes, validate.FLOATS, beside=q)
    heads = q.shape[-2]
    if slopes.shape not in ((heads,), (sequences, heads)):
        raise validate.wrong_shape("alibi_slopes", slopes, f"({heads},) or ({sequences}, {heads})")
    return slopes.float().expand(sequences, heads)


def for_documents(slopes: Tensor, cu_seqlens: Tensor, ids: Tensor, group: Group, layout: str) -> Tensor:
    """The bias [tokens, H] of packed pieces of documents. `ids` says which each token is of."""
    size, rank = _place(group)
    start, length = cu_seqlens[ids].long(), cu_seqlens.diff()[ids].long()
    positions = _positions(torch.arange(len(ids), device=ids.device) - start, length, size, rank, layout)
    return slopes[ids] * (positions - length * size // 2)[:, None]


def _place(group: Group) -> tuple[int, int]:
    size = identify(group)[1]
    return size, dist.get_rank(group) if size > 1 else 0


def _positions(row: Tensor, shard: Any, size: int, rank: int, layout: str | None) -> Tensor:
    """The global positions of rows of a shard of that length."""
    if layout == "zigzag" and size > 1:
        half = shard // 2
        return row + torch.where(row < half, rank, 2 * size - 2 - rank) * half
    return row * size + rank if layout == "striped" else row + rank * shard

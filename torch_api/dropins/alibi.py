"""ALiBi as a bias on the keys.

Query i gives an earlier key j a bias of `slope * (j - i)`. Softmax ignores the query's term, so the key's is enough,
and the LSE gets the other back. Later keys have the opposite sign, and are a second call. Positions count from the
middle of the sequence, which halves the largest bias and so its rounding error.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from torch_api._runtime.communicator import Group, identify
from torch_api._runtime.dropout import seed_for
from torch_api._runtime.framework import TORCH
from torch_api.attention import attention
from torch_api.lse_merge import lse_merge
from xkern import validate
from xkern.attention.checks import check_qk
from xkern.attention.spec import parse_segments, parse_window
from xkern.parallel import layouts


def attend(
    function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, keywords: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """The output and the LSE of `attention` or `ring_attention`."""
    if slopes is None:
        return function(q, k, v, **keywords)
    check_qk(TORCH, q, k)
    is_split = "group" in keywords
    slopes = checked(slopes, q, len(q), keywords["causal"] or not is_split)[:, None]
    size, rank = _place(keywords["group"]) if is_split else (1, 0)
    q_positions, k_positions = (
        layouts.positions(TORCH, TORCH.arange(x.shape[1], x), x.shape[1], keywords.get("layout", ""), size, rank)
        for x in (q, k)
    )
    q_positions = q_positions + (k.shape[1] - q.shape[1]) * size  # causal masks align bottom-right
    q_bias, key_bias = (slopes * (x - k.shape[1] * size // 2)[:, None] for x in (q_positions, k_positions))
    if not is_split:
        return on_both_sides(q, k, v, q_bias, key_bias, keywords)
    out, lse = function(q, k, v, key_bias=key_bias, **keywords)
    return out, lse - q_bias.mT


def on_both_sides(
    q: Tensor, k: Tensor, v: Tensor, q_bias: Tensor, key_bias: Tensor, keywords: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """`attention` on one device. The biases are each token's position times the slopes, [B, S, H]."""
    (left, right), options = parse_window(keywords["window"]), dict(keywords)
    if options.get("dropout"):
        options["seed"] = seed_for(None, q.device, None)
    out, lse = attention(q, k, v, key_bias=key_bias, **options | {"window": (left, 0)})
    if options["causal"] or right == 0 or q.shape[1] <= 1:
        return out, lse - q_bias.mT
    # Without the last query, which has no later key, each lines up with the key after its own.
    q_ids, k_ids = parse_segments(options.get("segment_ids"))
    options |= {"window": (0, max(right - 1, -1)), "segment_ids": None if q_ids is None else (q_ids[:, :-1], k_ids)}
    later, later_lse = attention(q[:, :-1], k, v, key_bias=-key_bias, **options)
    later, later_lse = pad(later, (0, 0, 0, 0, 0, 1)), pad(later_lse, (0, 1), value=-torch.inf)
    return lse_merge(out, lse - q_bias.mT, later, later_lse + q_bias.mT)


def checked(slopes: Tensor, q: Tensor, sequences: int, is_served: bool = True) -> Tensor:
    """fp32 [sequences, H]."""
    if not is_served:
        raise NotImplementedError("alibi_slopes is given without causal; over ranks, ALiBi needs a causal mask")
    validate.array(TORCH, "alibi_slopes", slopes, validate.FLOATS, beside=q)
    heads = q.shape[-2]
    if slopes.shape not in ((heads,), (sequences, heads)):
        raise validate.wrong_shape("alibi_slopes", slopes, f"({heads},) or ({sequences}, {heads})")
    return slopes.float().expand(sequences, heads)


def for_documents(slopes: Tensor, cu_seqlens: Tensor, ids: Tensor, group: Group, layout: str) -> Tensor:
    """The bias [tokens, H] of packed pieces of documents. `ids` says which each token is of."""
    size, rank = _place(group)
    start, length = cu_seqlens[ids].long(), cu_seqlens.diff()[ids].long()
    positions = layouts.positions(TORCH, torch.arange(len(ids), device=ids.device) - start, length, layout, size, rank)
    return slopes[ids] * (positions - length * size // 2)[:, None]


def _place(group: Group) -> tuple[int, int]:
    size = identify(group)[1]
    return size, dist.get_rank(group) if size > 1 else 0

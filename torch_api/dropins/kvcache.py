"""A drop-in for flash-attn 2.8's `flash_attn_with_kvcache`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import can_check_values, define
from torch_api._runtime.scalars import plain_scalars
from torch_api.attention import checked
from torch_api.cached import cached_attention
from torch_api.dropins import alibi
from torch_api.lse_merge import lse_merge
from xkern import validate
from xkern.attention.spec import parse_window
from xkern.scalars import plain

_FAR = 2**29  # further than any cache reaches


@plain_scalars
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None, cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None, cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None, num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """flash-attn's function of this name. It writes any `k` and `v` into the caches, and attends to those.

    A page has any multiple of 16 slots. `num_splits` is 0 or 1: either way, a sequence gets the same bits in any batch.
    """
    validate.one_of("num_splits", num_splits, (0, 1))
    options, count = keywords(softmax_scale, causal, window_size, softcap), 0
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        validate.array(TORCH, name, x, validate.FLOATS)
        validate.axes(name, x, "B", "S", "H", "D")
    if k is not None or v is not None:
        count = _check_new(q, k, v, k_cache, v_cache, cache_seqlens)
    cache = Cache.checked(q, k_cache, v_cache, cache_seqlens, block_table, cache_batch_idx, cache_leftpad, count)
    new = cache.ends[:, None] - count + TORCH.arange(count, q)
    if rotary_cos is not None or rotary_sin is not None:
        _check_rotary(q, k, rotary_cos, rotary_sin, cache.slots.shape[1])
        is_local = options["causal"] or any(0 <= side < cache.slots.shape[1] for side in options["window"])
        positions = cache.ends[:, None] - count + TORCH.arange(q.shape[1] if is_local else 1, q)
        tables = rotary_cos, rotary_sin, rotary_interleaved
        q, k = _rotated(q, positions, *tables), _rotated(k, new, *tables)
    attend = cache.plan(q, None, None if alibi_slopes is None else alibi.checked(alibi_slopes, q, len(q)), options)
    if count:
        cache.write(new, k, v)
    out, lse = attend()
    return (out, as_flash_lse(lse)) if return_softmax_lse else out


def keywords(scale: float | None, causal: bool, window: Any, softcap: float) -> dict[str, Any]:
    """`attention`'s, from flash-attn's, which takes any flag by its truth, and any negative side for unbounded."""
    if isinstance(window, tuple | list) and all(isinstance(side, int) for side in window):
        window = [max(side, -1) for side in window]
    validate.real("softcap", softcap)
    options = {"scale": scale, "causal": bool(causal), "window": parse_window(window)}
    return options | {"softcap": softcap if softcap > 0 else None}


def as_flash_lse(lse: Tensor) -> Tensor:
    return lse.masked_fill(lse == -torch.inf, torch.inf)


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None  # [B, P]; a row of the batch counts as one page
    ends: Tensor  # [B], with the new tokens
    slots: Tensor  # [B, capacity]: each one's index, or -1 if it is empty

    @staticmethod
    def checked(
        q: Tensor, k: Tensor, v: Tensor, lengths: Any, table: Tensor | None, rows: Tensor | None,
        starts: Tensor | None, count: int,
    ) -> "Cache":  # fmt: skip
        """`count` tokens are about to join each sequence."""
        validate.array(TORCH, "k_cache", k)
        validate.axes("k_cache", k, "B or pages", "S", "H", "D")
        if table is not None:
            if rows is not None:
                raise ValueError("block_table and cache_batch_idx are both given; a call takes one of them")
            validate.array(TORCH, "block_table", table, validate.INDICES, beside=q)
            if table.ndim != 2 or len(table) != len(q):
                raise validate.wrong_shape("block_table", table, f"[{len(q)}, pages]")
        capacity = k.shape[1] * (1 if table is None else table.shape[1])
        if not isinstance(lengths, Tensor):
            validate.integer("cache_seqlens", lengths := capacity if lengths is None else plain("", lengths), 0)
            if lengths + count > capacity:
                raise validate.invalid("cache_seqlens", lengths, f"from 0 to {capacity - count}")
            lengths = TORCH.full((len(q),), lengths, "int32", q)
        for name, x in (("cache_seqlens", lengths), ("cache_batch_idx", rows), ("cache_leftpad", starts)):
            if x is not None:
                validate.array(TORCH, name, x, validate.INDICES, shape=(len(q),), beside=q)
        table = table if rows is None else rows[:, None]
        slots = _filled_slots(lengths, starts, table, capacity, count, len(k))
        return Cache(k, v, table, lengths + count, slots)

    def plan(
        self, q: Tensor, is_query: Tensor | None, slopes: Tensor | None, options: dict[str, Any]
    ) -> Callable[[], tuple[Tensor, Tensor]]:
        """Checks the call now, and makes it later. A cached query sees back from its position, so that is moved."""
        (left, right), own = options["window"], self.ends[:, None] + TORCH.arange(q.shape[1], q).int() - q.shape[1]
        right = 0 if options["causal"] else _FAR if right < 0 else min(right, _FAR)

        def call(position: Tensor, slots: Tensor, lookback: int, key_bias: Tensor | None) -> dict[str, Any]:
            arrays = {"q": q, "k": self.k, "v": self.v, "k_positions": slots, "key_bias": key_bias}
            arrays["q_positions"] = position if is_query is None else position.where(is_query, -1)
            scores = {"scale": options["scale"], "softcap": options["softcap"], "return_lse": True}
            return arrays | scores | {"page_table": self.table, "window": (lookback, 0)}

        if slopes is None:
            calls = [call(own + right, self.slots, left if left < 0 else left + right, None)]
        else:
            q_bias, key_bias = (slopes[:, None] * (x - self.ends[:, None])[..., None] for x in (own, self.slots))
            calls = [call(own, self.slots, left, key_bias)]
            if right and q.shape[1] > 1:  # the later keys, which come earlier in a mirror
                calls.append(call(_FAR - 1 - own, (_FAR - self.slots).where(self.slots >= 0, -1), right - 1, -key_bias))
        checked(calls[0], 1)

        def attend() -> tuple[Tensor, Tensor]:
            (out, lse), *later = (cached_attention(**x) for x in calls)
            lse = lse if slopes is None else lse - q_bias.mT
            return lse_merge(out, lse, later[0][0], later[0][1] + q_bias.mT) if later else (out, lse)

        return attend

    def write(self, slots: Tensor, k: Any, v: Any) -> None:
        """An index outside the cache fails PyTorch's own check, so a negative one is made into such an index."""
        size, slots = self.k.shape[1], slots.where(slots >= 0, _FAR)
        if self.table is None:
            index = TORCH.arange(len(slots), slots)[:, None], slots
        else:
            pages = self.table.gather(1, slots // size)
            index = pages.where(pages >= 0, len(self.k)), slots % size
        self.k[index], self.v[index] = k.detach(), v.detach()


def _check_new(q: Tensor, k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, lengths: Any) -> int:
    if lengths is None:
        raise ValueError("k and v are given without cache_seqlens, which says where they go")
    for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
        validate.array(TORCH, name, x, (TORCH.dtype(cache),), beside=cache)
        validate.axes(name, x, "B", "S", "H", "D")
        validate.has_shape(name, x, (len(q), k.shape[1], *cache.shape[2:]))
    return k.shape[1]


def _check_rotary(q: Tensor, k: Tensor | None, cos: Any, sin: Any, capacity: int) -> None:
    if k is None:
        raise ValueError("rotary_cos and rotary_sin are given without k and v, which they would rotate")
    validate.array(TORCH, "rotary_cos", cos, validate.FLOATS, beside=q)
    if cos.ndim != 2 or len(cos) < capacity or 2 * cos.shape[1] > q.shape[3]:
        raise validate.wrong_shape("rotary_cos", cos, f"[at least {capacity}, at most {q.shape[3] // 2}]")
    validate.array(TORCH, "rotary_sin", sin, validate.FLOATS, shape=cos.shape, beside=q)


def _rotated(x: Any, positions: Tensor, cos: Any, sin: Any, interleaved: bool) -> Tensor:
    half = cos.shape[1]
    cos, sin = (table[positions][:, :, None].float() for table in (cos, sin))
    a, b = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(-1 if interleaved else -2)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)


def _find_slots(
    lengths: Tensor, starts: Tensor | None, table: Tensor | None, capacity: int, count: int, pages: int
) -> Tensor:
    index = torch.arange(capacity, dtype=torch.int32, device=lengths.device)
    is_filled = index < lengths[:, None] + count
    is_filled = is_filled if starts is None else is_filled & (index >= starts[:, None])
    if can_check_values(lengths):
        for length in lengths[(lengths < 0) | (lengths > capacity - count)].tolist():
            raise ValueError(f"cache_seqlens holds {length}; it must be from 0 to {capacity - count}")
        if table is not None and is_filled.numel():
            used = table[is_filled.view(*table.shape, -1).any(2)]
            for page in used[(used < 0) | (used >= pages)].tolist():
                raise ValueError(f"block_table or cache_batch_idx holds {page}; it must be from 0 to {pages - 1}")
    return index.where(is_filled, -1)


_filled_slots = define(
    "filled_slots(Tensor lengths, Tensor? starts, Tensor? table, SymInt capacity, SymInt count, SymInt pages)"
    " -> Tensor",
    _find_slots,
    lambda lengths, _starts, _table, capacity, *_: lengths.new_empty((len(lengths), capacity), dtype=torch.int32),
)

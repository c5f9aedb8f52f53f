"""Attention in framework arithmetic, one tile of queries at a time."""

import math
from typing import Any

from xkern.framework import Array
from xkern.launch.plan import cdiv
from xkern.ops.attention.block import Block, BlockAttention, Upstream

_SCORES_PER_TILE = 2**24


class PortableAttention(BlockAttention):
    def forward(self, block: Block) -> tuple[Array, Array]:
        xp, tiles = self.fw.xp, _Tiles(self, block)

        def step(_: None, index: Any) -> tuple[None, tuple[Array, Array]]:
            logits, _slope = tiles.logits(index, tiles.take(tiles.q, index))
            peak = xp.max(logits, axis=-1, keepdims=True)
            weights = xp.exp(logits - xp.where(peak == -math.inf, 0.0, peak))
            total = xp.sum(weights, axis=-1, keepdims=True)
            out = self.fw.einsum("bhgqk,bkhd->bhgqd", weights, tiles.v)
            return None, (xp.where(total == 0, 0.0, out / total), peak + xp.log(total))

        _, (out, lse) = self.fw.scan(step, None, tiles.count)
        lse = xp.permute_dims(tiles.join(lse)[..., 0], (0, 2, 1))
        return self.fw.cast(tiles.join(out), self.result_dtype), lse

    def prepare(self, upstream: Upstream) -> list[Array]:
        """All four as fp32 [B, S, H, D or 1], with zeros for queries that see no key."""
        xp, (out, lse, grad, lse_grad) = self.fw.xp, upstream
        rows = [x.mT[..., None] for x in (lse, xp.zeros_like(lse) if lse_grad is None else lse_grad)]
        return [xp.where(rows[0] == -math.inf, 0.0, self.fw.cast(x, "float32")) for x in (out, grad, *rows)]

    def backward(self, block: Block, prepared: list[Array]) -> tuple[Array, Array, Array]:
        fw, xp, tiles = self.fw, self.fw.xp, _Tiles(self, block)
        by_query = [tiles.q, *map(tiles.split, prepared)]

        def step(sums: tuple[Array, Array], index: Any) -> tuple[tuple[Array, Array], tuple[Array]]:
            q, out, grad, lse, lse_grad = (tiles.take(x, index) for x in by_query)
            logits, slope = tiles.logits(index, q)
            weights = xp.exp(logits - lse)
            weight_grads = fw.einsum("bhgqd,bkhd->bhgqk", grad, tiles.v)
            # A matrix product like the last, so that the two cancel where one key takes all weight.
            delta = fw.einsum("bhgqd,bhgkd->bhgqk", grad, out).diagonal(0, -2, -1)[..., None]
            score_grads = weights * (weight_grads - delta + lse_grad) * slope
            k_grad = sums[0] + fw.einsum("bhgqk,bhgqd->bkhd", score_grads, q)
            v_grad = sums[1] + fw.einsum("bhgqk,bhgqd->bkhd", weights, grad)
            return (k_grad, v_grad), (fw.einsum("bhgqk,bkhd->bhgqd", score_grads, tiles.k),)

        zeros = fw.full(block.k.shape, 0, "float32", block.k)
        (k_grad, v_grad), (q_grad,) = fw.scan(step, (zeros, zeros), tiles.count)
        dtype = self.result_dtype
        return fw.cast(tiles.join(q_grad), dtype), fw.cast(k_grad, dtype), fw.cast(v_grad, dtype)


class _Tiles:
    """A block in fp32, with padding tokens zeroed and queries as [B, Hkv, group, S, D]."""

    def __init__(self, attention: BlockAttention, block: Block) -> None:
        self.attention, self.block = attention, block
        fw = self.fw = attention.fw
        batch, size, heads, _ = block.q.shape
        self.rows = min(max(_SCORES_PER_TILE // (batch * heads * block.k.shape[1]), 16), 256, size)
        self.count = cdiv(size, self.rows)
        self.padding = self.count * self.rows - size
        q_ids = self._ids(block.q, block.q_ids, block.band.rows)
        self.k_ids = self._ids(block.k, block.k_ids, block.band.columns)
        self.q_ids = fw.pad(q_ids, 1, 0, self.padding, -1)
        self.q = self.split(self._real(block.q, q_ids))
        self.k, self.v = self._real(block.k, self.k_ids), self._real(block.v, self.k_ids)

    def _ids(self, x: Array, ids: Array | None, length: int) -> Array:
        ids = self.fw.full(x.shape[:2], 0, "int32", x) if ids is None else ids
        return self.fw.xp.where(self.fw.arange(x.shape[1], x) < length, ids, -1)

    def _real(self, x: Array, ids: Array) -> Array:
        return self.fw.xp.where(ids[:, :, None, None] >= 0, self.fw.cast(x, "float32"), 0.0)

    def split(self, x: Array) -> Array:
        x = self.fw.xp.permute_dims(self.fw.pad(x, 1, 0, self.padding), (0, 2, 1, 3))
        return self._group(x)

    def _group(self, x: Array) -> Array:
        kv_heads = min(self.block.k.shape[2], x.shape[1])
        return x.reshape((x.shape[0], kv_heads, x.shape[1] // kv_heads, *x.shape[2:]))

    def take(self, x: Array, index: Any) -> Array:
        return self.fw.narrow(x, 3, index * self.rows, self.rows)

    def join(self, stacked: Array) -> Array:
        """[tiles, B, Hkv, group, rows, D] to [B, S, H, D]."""
        batch, size, heads, _ = self.block.q.shape
        x = self.fw.xp.permute_dims(stacked, (1, 0, 4, 2, 3, 5))
        return x.reshape((batch, self.count * self.rows, heads, x.shape[-1]))[:, :size]

    def logits(self, index: Any, q: Array) -> tuple[Array, Array | float]:
        """The tile's masked logits, and their derivative by the plain dot products."""
        xp, (scale, softcap, _) = self.fw.xp, self.attention.scores
        logits, slope = self.fw.einsum("bhgqd,bkhd->bhgqk", q, self.k) * scale, scale
        if softcap is not None:
            squashed = xp.tanh(logits / softcap)
            logits, slope = squashed * softcap, (1 - squashed * squashed) * scale
        return xp.where(self._visible(index), logits, -math.inf), slope

    def _visible(self, index: Any) -> Array:
        fw, block = self.fw, self.block
        row, column = index * self.rows + fw.arange(self.rows, block.q), fw.arange(block.k.shape[1], block.q)
        distance = (column[None, :] - row[:, None])[None, None, None]
        q_ids = fw.narrow(self.q_ids, 1, index * self.rows, self.rows)[:, None, None, :, None]
        visible = (q_ids == self.k_ids[:, None, None, None, :]) & (q_ids >= 0)
        visible = visible & (distance >= block.band.low) & (distance <= block.band.high)
        if block.block_mask is None:
            return visible
        size = self.attention.block_size
        row_block = fw.xp.clip(row // size, 0, block.block_mask.shape[2] - 1)
        return visible & self._group(block.block_mask[:, :, row_block][..., column // size])

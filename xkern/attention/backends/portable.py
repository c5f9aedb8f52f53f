"""Attention in framework arithmetic, one tile of queries at a time."""

import math
from typing import Any

from xkern.attention.backends.base import Backend
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad
from xkern.attention.problem import Problem
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv

_SCORES_PER_TILE = 2**24


class PortableBackend(Backend):
    name, helpers = "portable", "portable"
    supports = frozenset(
        {"q_ids", "positions", "block_mask", "block_indices", "key_bias", "scale_array", "softcap", "deterministic"}
    )

    def forward(self, band: Band, block: Operands) -> Result:
        xp, tiles = self.fw.xp, _Tiles(self.fw, self.problem, band, block)

        def step(_: None, index: Any) -> tuple[None, tuple[Array, Array]]:
            logits, _slope = tiles.logits(index, tiles.take(tiles.q, index))
            peak = xp.max(logits if tiles.bias is None else logits + tiles.bias, axis=-1, keepdims=True)
            weights = tiles.weights(logits, xp.where(peak == -math.inf, 0.0, peak))
            total = xp.sum(weights, axis=-1, keepdims=True)
            out = self.fw.einsum("bhgqk,bkhd->bhgqd", weights, tiles.v)
            return None, (xp.where(total == 0, 0.0, out / total), peak + xp.log(total))

        _, (out, lse) = self.fw.scan(step, None, tiles.count)
        lse = xp.permute_dims(tiles.join(lse)[..., 0], (0, 2, 1))
        return Result(self.fw.cast(tiles.join(out), self.result_dtype), lse)

    def prepare(self, result: ResultAndGrad) -> list[Array]:
        """All four as fp32 [B, S, H, D or 1], with zeros for queries that see no key."""
        xp, (out, lse, grad, lse_grad) = self.fw.xp, result
        rows = [x.mT[..., None] for x in (lse, xp.zeros_like(lse) if lse_grad is None else lse_grad)]
        return [xp.where(rows[0] == -math.inf, 0.0, self.fw.cast(x, "float32")) for x in (out, grad, *rows)]

    def backward(self, band: Band, block: Operands, prepared: list[Array]) -> Gradients:
        fw, xp, tiles = self.fw, self.fw.xp, _Tiles(self.fw, self.problem, band, block)
        by_query = [tiles.q, *map(tiles.split, prepared)]

        def step(sums: Gradients, index: Any) -> tuple[Gradients, tuple[Array]]:
            q, out, grad, lse, lse_grad = (tiles.take(x, index) for x in by_query)
            logits, slope = tiles.logits(index, q)
            weights = tiles.weights(logits, lse)
            logit_grads = weights * (self._centred_weight_grads(grad, tiles.v, out) + lse_grad)
            score_grads = logit_grads * slope
            terms = {
                "k": fw.einsum("bhgqk,bhgqd->bkhd", score_grads, q),
                "v": fw.einsum("bhgqk,bhgqd->bkhd", weights, grad),
            }
            if block.key_bias is not None:
                batch, length, heads = block.key_bias.shape
                terms["key_bias"] = xp.sum(logit_grads.reshape((batch, heads, -1, length)), axis=2).mT
            q_grad = fw.einsum("bhgqk,bkhd->bhgqd", score_grads, tiles.k)
            return {name: sums[name] + term for name, term in terms.items()}, (q_grad,)

        summed = {name: x for name in ("k", "v", "key_bias") if (x := getattr(block, name)) is not None}
        grads, (q_grad,) = fw.scan(
            step, {name: fw.full(x.shape, 0, "float32", x) for name, x in summed.items()}, tiles.count
        )
        return {name: fw.cast(x, self.gradient_dtype(name)) for name, x in (grads | {"q": tiles.join(q_grad)}).items()}

    def _centred_weight_grads(self, grad: Array, v: Array, out: Array) -> Array:
        """`grad . v - grad . out`, which nearly cancels for a key that takes most of the weight."""
        fw = self.fw

        def difference(grad: Array, v: Array, out: Array) -> Array:
            # Both are matrix products, so that they round alike where one key takes all weight.
            delta = fw.einsum("bhgqd,bhgkd->bhgqk", grad, out).diagonal(0, -2, -1)[..., None]
            return fw.einsum("bhgqd,bkhd->bhgqk", grad, v) - delta

        if self.problem.dtype != "float32":
            return difference(grad, v, out)
        # In fp32 the sums' rounding would show. Products of the leading 8 bits add up almost without any.
        grad_8, v_8, out_8 = (fw.bitcast(fw.bitcast(x, "int32") & -(2**16), "float32") for x in (grad, v, out))
        rest = difference(grad_8, v - v_8, out - out_8) + difference(grad - grad_8, v, out)
        return difference(grad_8, v_8, out_8) + rest


class _Tiles:
    """A block in fp32, with padding tokens zeroed and queries as [B, Hkv, group, S, D]."""

    def __init__(self, fw: Framework, problem: Problem, band: Band, block: Operands) -> None:
        self.fw, self.problem, self.band, self.block = fw, problem, band, block
        batch, size, _, _ = block.q.shape
        self.rows = min(max(_SCORES_PER_TILE // (batch * problem.whole_heads * block.k.shape[1]), 16), 256, size)
        self.count = cdiv(size, self.rows)
        self.padding = self.count * self.rows - size
        q_ids = self._ids(block.q, block.q_ids, band.rows)
        self.k_ids = self._ids(block.k, block.k_ids, band.columns)
        self.q_ids = fw.pad(q_ids, 1, 0, self.padding, -1)
        self.q = self.split(self._real(block.q, q_ids))
        self.k, self.v = self._real(block.k, self.k_ids), self._real(block.v, self.k_ids)
        self.indices = None if block.block_indices is None else fw.pad(block.block_indices, 2, 0, self.padding, -1)
        self.bias = None  # [B, Hkv or 1, group or 1, 1, Sk]
        if block.key_bias is not None:
            self.bias = self._group(fw.xp.permute_dims(self._real(block.key_bias[..., None], self.k_ids), (0, 2, 3, 1)))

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
        """The tile's masked logits without the bias, and their derivative by the plain dot products."""
        xp, softcap = self.fw.xp, self.problem.softcap
        scale = self.problem.scale if self.block.scale_array is None else self.block.scale_array
        logits, slope = self.fw.einsum("bhgqd,bkhd->bhgqk", q, self.k) * scale, scale
        if softcap is not None:
            squashed = xp.tanh(logits / softcap)
            logits, slope = squashed * softcap, (1 - squashed * squashed) * scale
        return xp.where(self._visible(index), logits, -math.inf), slope

    def weights(self, logits: Array, reference: Array) -> Array:
        """A large bias meets the large reference first, so that the logits keep their last bits."""
        return self.fw.xp.exp(logits - reference if self.bias is None else logits + (self.bias - reference))

    def _visible(self, index: Any) -> Array:
        fw, block = self.fw, self.block
        row, column = index * self.rows + fw.arange(self.rows, block.q), fw.arange(block.k.shape[1], block.q)
        distance = (column[None, :] - row[:, None])[None, None, None]
        q_ids = fw.narrow(self.q_ids, 1, index * self.rows, self.rows)[:, None, None, :, None]
        k_ids, lookback, size = self.k_ids[:, None, None, None, :], self.problem.lookback, self.problem.block_size
        visible = (k_ids >= 0) & (k_ids <= q_ids if "positions" in self.problem.uses else k_ids == q_ids)
        visible = visible & (distance >= self.band.low) & (distance <= self.band.high)
        if lookback >= 0:
            visible = visible & (q_ids - k_ids <= lookback)
        if self.indices is not None:
            mine = fw.narrow(self.indices, 2, index * self.rows, self.rows)
            blocks = fw.arange(cdiv(len(column), size), block.q)[None, None, None, None]
            chosen = fw.xp.any(mine[..., None] == blocks, axis=3)
            return visible & chosen[:, :, None][..., column // size]
        if block.block_mask is None:
            return visible
        row_block = fw.xp.clip(row // size, 0, block.block_mask.shape[2] - 1)
        return visible & self._group(block.block_mask[:, :, row_block][..., column // size])

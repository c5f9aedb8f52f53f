"""Attention in framework arithmetic, one tile of queries at a time."""

import math
from typing import Any

from xkern.attention.backends.base import Backend
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad
from xkern.attention.problem import PAIRWISE, Problem
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv

_SCORES_PER_TILE = 2**24
_COARSE_LSE, _HIDING_BIAS = 2.0**12, -(2.0**26)  # as in the kernels


class PortableBackend(Backend):
    name, helpers = "portable", "portable"
    supports = frozenset(
        {"q_ids", "positions", "block_mask", "block_indices", "key_bias", "scale_array", "softcap", "deterministic"}
    )
    supports |= PAIRWISE | {"page_table"}

    def forward(self, band: Band, block: Operands) -> Result:
        xp, tiles = self.fw.xp, _Tiles(self.fw, self.problem, band, block)

        def step(_: None, index: Any) -> tuple[None, tuple[Array, Array]]:
            logits, _slope = tiles.logits(index, tiles.take(tiles.q, index))
            peak = xp.max(logits if tiles.bias is None else logits + tiles.bias, axis=-1, keepdims=True)
            weights = tiles.weights(logits, xp.where(peak == -math.inf, 0.0, peak))
            total = xp.sum(weights, axis=-1, keepdims=True)
            out = self.fw.einsum("bhgqk,bkhd->bhgqd", tiles.dropped(index, weights), tiles.v)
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

        def step(sums: Gradients, index: Any) -> tuple[Gradients, tuple[Array, ...]]:
            q, out, grad, lse, lse_grad = (tiles.take(x, index) for x in by_query)
            logits, slope = tiles.logits(index, q)
            weights = tiles.weights(logits, lse)
            if block.bias is not None:  # where all a row's bias is -1e9, an fp32 LSE has lost the weights' sum
                total = xp.sum(weights, axis=-1, keepdims=True)
                weights = weights / xp.where((xp.abs(lse) > _COARSE_LSE) & (total > 0), total, 1.0)
            if self.problem.dropout:
                weight_grads = tiles.dropped(index, fw.einsum("bhgqd,bkhd->bhgqk", grad, tiles.v))
                centred = weight_grads - xp.sum(grad * out, axis=-1, keepdims=True)
            else:
                centred = self._centred_weight_grads(grad, tiles.v, out)
            logit_grads = weights * (centred + lse_grad)
            score_grads = logit_grads * slope
            terms = {
                "k": fw.einsum("bhgqk,bhgqd->bkhd", score_grads, q),
                "v": fw.einsum("bhgqk,bhgqd->bkhd", tiles.dropped(index, weights), grad),
            }
            if block.key_bias is not None:
                batch, length, heads = block.key_bias.shape
                terms["key_bias"] = xp.sum(logit_grads.reshape((batch, heads, -1, length)), axis=2).mT
            q_grad = fw.einsum("bhgqk,bkhd->bhgqd", score_grads, tiles.k)
            by_tile = (q_grad, tiles.bias_terms(logit_grads)) if self.problem.learns_bias else (q_grad,)
            return {name: sums[name] + term for name, term in terms.items()}, by_tile

        summed = {name: x for name in ("k", "v", "key_bias") if (x := getattr(block, name)) is not None}
        grads, (q_grad, *bias_terms) = fw.scan(
            step, {name: fw.full(x.shape, 0, "float32", x) for name, x in summed.items()}, tiles.count
        )
        if bias_terms:
            grads["bias"] = tiles.bias_grad(*bias_terms)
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
        block = block if block.page_table is None else _unpaged(fw, block)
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
            bias = fw.xp.permute_dims(self._real(block.key_bias[..., None], self.k_ids), (0, 2, 3, 1))
            self.bias = self._group(fw.xp.where(bias < _HIDING_BIAS, -math.inf, bias))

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
        """The tile's masked logits without the key bias, and their derivative by the plain dot products."""
        xp, softcap = self.fw.xp, self.problem.softcap
        scale = self.problem.scale if self.block.scale_array is None else self.block.scale_array
        logits, slope = self.fw.einsum("bhgqd,bkhd->bhgqk", q, self.k) * scale, scale
        if softcap is not None:
            squashed = xp.tanh(logits / softcap)
            logits, slope = squashed * softcap, (1 - squashed * squashed) * scale
        if self.block.bias is not None:
            logits = logits + self.fw.cast(self._rows_of(self.block.bias, index), "float32")
        return xp.where(self._visible(index), logits, -math.inf), slope

    def weights(self, logits: Array, reference: Array) -> Array:
        """A large bias meets the large reference first, so that the logits keep their last bits."""
        return self.fw.xp.exp(logits - reference if self.bias is None else logits + (self.bias - reference))

    def dropped(self, index: Any, weights: Array) -> Array:
        if not self.problem.dropout:
            return weights
        products = self._rows_of(self.block.q_draws.mT[..., None], index) * self.block.k_draws[:, None, None, None]
        return self.fw.xp.where(products >= self.problem.drop_threshold, weights / (1 - self.problem.dropout), 0.0)

    def bias_terms(self, logit_grads: Array) -> Array:
        """Summed over the axes along which the bias broadcasts."""
        terms = logit_grads.reshape((len(logit_grads), -1, *logit_grads.shape[3:]))
        axes = tuple(n for n, size in enumerate(self.block.bias.shape) if size == 1)
        return self.fw.xp.sum(terms, axis=axes, keepdims=True) if axes else terms

    def bias_grad(self, stacked: Array) -> Array:
        xp, (batch, heads, rows, columns) = self.fw.xp, self.block.bias.shape
        if rows == 1:
            return xp.sum(stacked, axis=0)
        return xp.moveaxis(stacked, 0, 2).reshape((batch, heads, -1, columns))[:, :, :rows]

    def _rows_of(self, x: Array, index: Any) -> Array:
        """A tile's, of an array that broadcasts to [B, H, Sq, Sk]."""
        rows = self.fw.xp.clip(index * self.rows + self.fw.arange(self.rows, x), 0, x.shape[2] - 1)
        return self._group(x if x.shape[2] == 1 else x[:, :, rows])

    def _visible(self, index: Any) -> Array:
        fw, block = self.fw, self.block
        row, column = index * self.rows + fw.arange(self.rows, block.q), fw.arange(block.k.shape[1], block.q)
        distance = (column[None, :] - row[:, None])[None, None, None]
        q_ids = fw.narrow(self.q_ids, 1, index * self.rows, self.rows)[:, None, None, :, None]
        k_ids, lookback, size = self.k_ids[:, None, None, None, :], self.problem.lookback, self.problem.block_size
        visible = (k_ids >= 0) & (k_ids <= q_ids if "positions" in self.problem.uses else k_ids == q_ids)
        visible = visible & (distance >= self.band.low) & (distance <= self.band.high)
        if block.mask is not None:
            visible = visible & self._rows_of(block.mask, index)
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


def _unpaged(fw: Framework, block: Operands) -> Operands:
    xp, table, (count, size, _, _) = fw.xp, block.page_table, block.k.shape
    exists = (table >= 0) & (table < count)
    k, v = (x[xp.where(exists, table, 0)].reshape((*block.k_ids.shape, *x.shape[2:])) for x in (block.k, block.v))
    ids = xp.where(exists[..., None], block.k_ids.reshape((*table.shape, size)), -1)
    return block._replace(k=k, v=v, k_ids=ids.reshape(block.k_ids.shape), page_table=None)

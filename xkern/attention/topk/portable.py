"""Top-k attention and the indexer in framework arithmetic."""

import math
from typing import Any

from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.topk.chunks import Chunks
from xkern.attention.topk.spec import Indexer, Operands, Options
from xkern.framework import Array, Framework

_ELEMENTS = 2**24  # of a chunk's largest array
_INT32_MAX = 2**31 - 1


class PortableTopk:
    """In the equations, q is a query, h a key head, g a head of its group, t a slot of the list and d a channel."""

    def __init__(self, fw: Framework, x: Operands, options: Options) -> None:
        self.fw, self.x, self.scale, self.v_dim = fw, x, x.scale(options), x.v_dim(options)
        batch, size, heads, dim = x.q.shape
        per_key = max(heads, x.k.shape[2] * max(dim, self.v_dim))
        self.chunks = Chunks(fw, size, _ELEMENTS // (batch * x.indices.shape[2] * per_key))

    def _heads(self, x: Array, number: Any) -> Array:
        rows = self.fw.cast(self.chunks.take(x, number), "float32")
        return rows.reshape((*rows.shape[:2], self.x.k.shape[2], -1, *rows.shape[3:]))

    def _gather(self, number: Any) -> tuple[Array, ...]:
        """A chunk's queries, keys, values and logits, the keys' indices, and which are listed."""
        fw, xp, x = self.fw, self.fw.xp, self.x
        index = self.chunks.take(x.indices, number, -1)
        listed = (index >= 0) & (index < x.k.shape[1])
        index, batch = xp.where(listed, index, 0), fw.arange(len(index), index)[:, None, None]

        def rows(array: Array) -> Array:
            return xp.where(listed[..., None, None], fw.cast(array[batch, index], "float32"), 0.0)

        q, k = self._heads(x.q, number), rows(x.k)
        logits = xp.where(listed[:, :, None, None], fw.einsum("bqhgd,bqthd->bqhgt", q, k) * self.scale, -math.inf)
        return q, k, k[..., : self.v_dim] if x.v is None else rows(x.v), logits, index, listed

    def _joined(self, stacked: Array) -> Array:
        return self.chunks.join(stacked.reshape((*stacked.shape[:3], -1, *stacked.shape[5:])))

    def forward(self, dtype: str) -> Result:
        fw, xp = self.fw, self.fw.xp

        def step(carry: Any, number: Any) -> Any:
            _, _, v, logits, _, _ = self._gather(number)
            peak = xp.max(logits, axis=-1, keepdims=True)
            weights = xp.exp(logits - xp.where(peak == -math.inf, 0.0, peak))
            total = xp.sum(weights, axis=-1, keepdims=True)
            out = fw.einsum("bqhgt,bqthd->bqhgd", weights, v) / xp.where(total == 0, 1.0, total)
            return carry, (fw.cast(out, dtype), (peak + xp.log(total))[..., 0])

        out, lse = map(self._joined, fw.scan(step, None, self.chunks.count)[1])
        return Result(out, fw.dense(lse.mT))

    def backward(self, result: ResultAndGrad) -> Gradients:
        fw, xp, x = self.fw, self.fw.xp, self.x

        def step(sums: Any, number: Any) -> Any:
            q, k, v, logits, index, listed = self._gather(number)
            lse, grad = self._heads(result.lse.mT, number)[..., None], self._heads(result.grad, number)
            delta = xp.sum(grad * self._heads(result.out, number), axis=-1)
            delta = delta if result.lse_grad is None else delta - self._heads(result.lse_grad.mT, number)
            counts = listed[:, :, None, None] & (lse != -math.inf)
            weights = xp.where(counts, xp.exp(logits - lse), 0.0)
            weight_grads = fw.einsum("bqhgd,bqthd->bqhgt", grad, v)
            score_grads = xp.where(counts, weights * (weight_grads - delta[..., None]) * self.scale, 0.0)

            def add(total: Array, a: Array, b: Array) -> Array:
                terms = xp.where(listed[..., None, None], fw.einsum("bqhgt,bqhgd->bqthd", a, b), 0.0)
                return fw.add_rows(total, index.reshape((len(a), -1)), terms.reshape((len(a), -1, *terms.shape[3:])))

            q_grad = fw.cast(fw.einsum("bqhgt,bqthd->bqhgd", score_grads, k), fw.dtype(x.q))
            return (add(sums[0], score_grads, q), add(sums[1], weights, grad)), (q_grad,)

        zeros = tuple(fw.full((*x.k.shape[:3], width), 0, "float32", x.q) for width in (x.k.shape[3], self.v_dim))
        (k_grad, v_grad), (q_grad,) = fw.scan(step, zeros, self.chunks.count)
        if x.v is None:
            return {"q": self._joined(q_grad), "k": k_grad + fw.pad(v_grad, 3, 0, x.k.shape[3] - self.v_dim)}
        return {"q": self._joined(q_grad), "k": k_grad, "v": v_grad}


def select(fw: Framework, x: Indexer, top_k: int) -> Array:
    xp, (batch, size, heads, _), keys = fw.xp, x.q.shape, x.k.shape[1]
    chunks, k = Chunks(fw, size, _ELEMENTS // (batch * heads * keys)), fw.cast(x.k, "float32")
    key = fw.arange(keys, k)[None, None]

    def step(carry: Any, number: Any) -> Any:
        q, weights, first, last = (chunks.take(y, number) for y in (x.q, x.weights, x.first, x.last))
        products = fw.einsum("bqhd,bkd->bqhk", fw.cast(q, "float32"), k)
        score = xp.sum(xp.where(products < 0, 0.0, products) * fw.cast(weights, "float32")[..., None], axis=2)
        # As integers, so that NaN is the best score, and an unseen key is worse than -inf.
        bits = fw.bitcast(xp.abs(score), "int32")
        loss = xp.where(xp.isnan(score), -_INT32_MAX, xp.where(score < 0, bits, -bits))
        loss = xp.where((key >= first[..., None]) & (key < last[..., None]), loss, _INT32_MAX)
        best = xp.argsort(loss, axis=-1, stable=True)[..., :top_k]
        best = xp.sort(xp.where(key[..., :top_k] < (last - first)[..., None], best, keys), axis=-1)
        return carry, (fw.pad(fw.cast(xp.where(best < keys, best, -1), "int32"), 2, 0, max(top_k - keys, 0), -1),)

    return chunks.join(fw.scan(step, None, chunks.count)[1][0])

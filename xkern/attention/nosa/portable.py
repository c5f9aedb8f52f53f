"""The selection in framework arithmetic."""

import math
from collections.abc import Callable
from typing import Any

from xkern import validate
from xkern.attention.nosa.arguments import Arrays, Options
from xkern.framework import Array, Framework
from xkern.launch.plan import cdiv

_SCORES_PER_CHUNK = 2**23


def chunks(fw: Framework, arrays: Arrays, options: Options) -> tuple[int, Callable[[Any], Array]]:
    """The queries in a chunk, and a function from its first query to its blocks."""
    xp, (q, k, _, pooled_k, pooled_bias, scale_array) = fw.xp, arrays
    (batch, length, heads, dim), (_, windows, kv_heads, _) = q.shape, pooled_k.shape
    size, kernel, stride = options.block_size, options.kernel_size, options.stride
    block = fw.arange(cdiv(k.shape[1], size), q)
    rows = min(max(_SCORES_PER_CHUNK // (batch * heads * max(windows, len(block) * options.overlap)), 1), length)
    grouped = fw.pad(q, 1, 0, -length % rows).reshape((batch, -1, kv_heads, heads // kv_heads, dim))
    keys, bias = fw.cast(pooled_k, "float32"), fw.cast(pooled_bias, "float32").mT[:, :, None]
    nearby = ((block * size - kernel) // stride + 1)[:, None] + fw.arange(options.overlap, q)[None]
    overlaps = (nearby >= 0) & (nearby < windows) & (nearby * stride < (block * size + size)[:, None])

    def choose_from(first: Any) -> Array:
        position = (fw.arange(rows, q) + (first + k.shape[1] - length))[None, None, :, None]
        seen = (fw.arange(windows, q) * stride + kernel - 1)[None, None, None] <= position
        logits = fw.einsum("bqhgd,bwhd->gbhqw", fw.cast(fw.narrow(grouped, 1, first, rows), "float32"), keys)
        logits = xp.where(seen[None], logits * (options.scale if scale_array is None else scale_array), -math.inf)
        weights = xp.exp(logits - xp.max(logits, axis=-1, keepdims=True))
        p = xp.sum(weights / xp.sum(weights, axis=-1, keepdims=True), axis=0)
        number, own = block[None, None, None], position // size
        forced = (number < options.init_blocks) | (number > own - options.local_blocks)

        def by_block(scores: Array) -> Array:
            scores = xp.where(seen, scores, -math.inf)
            near = xp.where(overlaps[None, None, None], scores[..., xp.where(overlaps, nearby, 0)], -math.inf)
            best = xp.max(near, axis=-1)
            return xp.where(forced, math.inf, xp.where(xp.isnan(best), validate.FLOAT32_MAX, best))

        chosen = _best(fw, by_block(p), number <= own, options.query_top_k)
        chosen |= _best(fw, by_block(bias), (number <= own) & ~chosen, options.top_k - options.query_top_k)
        ordered = xp.sort(xp.where(chosen, number, len(block)), axis=-1)[..., : options.top_k]
        indices = fw.cast(xp.where(ordered < len(block), ordered, -1), "int32")
        return fw.pad(indices, 3, 0, options.top_k - indices.shape[3], -1)

    return rows, choose_from


def _best(fw: Framework, scores: Array, allowed: Array, count: int) -> Array:
    xp = fw.xp
    order = xp.argsort(xp.where(scores == 0, 0.0, -scores), axis=-1, stable=True)
    ranked = xp.take_along_axis(xp.broadcast_to(allowed, scores.shape), order, axis=-1)
    taken = ranked & (xp.cumulative_sum(fw.cast(ranked, "int32"), axis=-1) <= count)
    return xp.take_along_axis(taken, xp.argsort(order, axis=-1), axis=-1)

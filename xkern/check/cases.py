"""One problem for each op, with its answer in plain fp64 NumPy. Every array has the ranks on axis 0."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

RANKS = 2
_BF16, _ATTENTION, _RECURRENCE, _INT8 = 2.0**-8, 2.0**-7, 2.0**-6, 0.012


class Case(NamedTuple):
    name: str
    compute: Callable[..., Any]  # of a front-end, the keyword that names the ranks, and the inputs
    inputs: tuple[np.ndarray, ...]  # fp64 stands for bf16, which NumPy lacks
    expected: np.ndarray
    tolerance: float  # relative, in the L2 norm
    grad: np.ndarray | None = None  # if given, the result is the inputs' gradients, stacked


def cases() -> list[Case]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        bits = rng.standard_normal((RANKS, *shape), np.float32).view(np.uint32)
        return (bits & 0xFFFF0000).view(np.float32).astype(np.float64)

    return [
        case
        for family in (_streaming, _attention, _cached, _sparse, _topk, _quantized, _linear)
        for case in family(normal)
    ]


def _streaming(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    shift, x, scale = normal(1, 96), normal(50, 96), normal(1, 96)
    yield Case("addcmul", lambda xk, _, *x: xk.addcmul(*x), (shift, x, scale), shift + x * scale, _BF16)

    x, bounds = normal(160, 4), np.tile(np.array([0, 80, 160], np.int32), (RANKS, 1))
    sequences = x.reshape(RANKS, 2, 80, 4)
    means = np.stack([sequences[:, :, start : start + 32].mean(2) for start in range(0, 49, 16)], 2)
    yield Case("mean_pool", lambda xk, _, *x: xk.mean_pool(*x, 80), (x, bounds), means, _BF16)
    spread = means.repeat(80, 1).transpose(0, 3, 1, 2)
    yield Case("nosa_mean_pooling", lambda xk, _, *x: xk.nosa_mean_pooling(*x, 80), (x, bounds), spread, _BF16)

    outs, lses = normal(2, 30, 4, 64), normal(2, 4, 30).astype(np.float32)
    weights = np.exp(lses.astype(np.float64)).swapaxes(2, 3)[..., None]
    merged, pair = (outs * weights).sum(1) / weights.sum(1), (outs[:, 0], lses[:, 0], outs[:, 1], lses[:, 1])
    yield Case("lse_merge", lambda xk, _, *x: xk.lse_merge(*x)[0], pair, merged, _BF16)
    yield Case("lse_merge_many", lambda xk, _, *x: xk.lse_merge_many(*x)[0], (outs, lses), merged, _BF16)


def _weights(q: np.ndarray, k: np.ndarray, visible: np.ndarray) -> np.ndarray:
    """For arrays [ranks, B, H, S, D]."""
    weights = np.exp(q @ k.mT * q.shape[-1] ** -0.5) * visible
    return weights / weights.sum(-1, keepdims=True)


def _output(qkv: tuple[np.ndarray, ...], visible: np.ndarray) -> np.ndarray:
    q, k, v = (x.swapaxes(-2, -3) for x in qkv)
    return (_weights(q, k, visible) @ v).swapaxes(-2, -3)


def _dense(qkv: tuple[np.ndarray, ...], visible: np.ndarray, grad: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The output and the stacked gradients, for arrays [ranks, B, S, H, D]."""
    q, k, v, grad = (x.swapaxes(-2, -3) for x in (*qkv, grad))
    scale, weights = q.shape[-1] ** -0.5, _weights(q, k, visible)
    out = weights @ v
    score_grads = weights * (grad @ v.mT - (grad * out).sum(-1, keepdims=True)) * scale
    grads = np.stack([score_grads @ k, score_grads.mT @ q, weights.mT @ grad], 1)
    return out.swapaxes(-2, -3), grads.swapaxes(-2, -3)


def _attention(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    length = 200
    qkv, grad = tuple(normal(1, length, 2, 64) for _ in range(3)), normal(1, length, 2, 64)
    out, grads = _dense(qkv, np.tri(length), grad)

    def alone(xk: Any, _: Any, *qkv: Any) -> Any:
        return xk.attention(*qkv, causal=True)

    def large(xk: Any, _: Any, *qkv: Any) -> Any:
        """Enough copies that `"auto"` takes its kernel for large blocks."""
        return xk.attention(*(x[np.zeros(420, np.int32)] for x in qkv), causal=True)[-1:]

    def ring(xk: Any, ranks: Any, *qkv: Any) -> Any:
        return xk.ring_attention(*qkv, layout="zigzag", causal=True, **ranks)

    def split(options: dict[str, Any]) -> Callable[..., Any]:
        return lambda xk, ranks, *qkv: xk.parallel_attention(*qkv, layout="zigzag", causal=True, **options, **ranks)

    def zigzag(x: np.ndarray) -> np.ndarray:
        chunks = np.split(x[0], 2 * RANKS, -3)
        return np.stack([np.concatenate([chunks[rank], chunks[-1 - rank]], -3) for rank in range(RANKS)])

    shards = tuple(map(zigzag, qkv))
    yield Case("attention", alone, qkv, out, _ATTENTION)
    yield Case("attention backward", alone, qkv, grads, _ATTENTION, grad)
    yield Case("large attention", large, qkv, out, _ATTENTION)
    yield Case("large attention backward", large, qkv, grads, _ATTENTION, grad)
    yield Case("ring_attention", ring, shards, zigzag(out), _ATTENTION)
    yield Case("ring_attention backward", ring, shards, zigzag(grads), _ATTENTION, zigzag(grad))
    for strategy in ("ulysses", "all_gather", "hybrid", "auto"):
        compute = split({"strategy": strategy})
        yield Case(f"strategy {strategy}", compute, shards, zigzag(out), _ATTENTION)
        yield Case(f"strategy {strategy} backward", compute, shards, zigzag(grads), _ATTENTION, zigzag(grad))
    yield Case("wire int8", split({"wire": "int8"}), shards, zigzag(out), _INT8)


def _cached(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    """The ranks have the same query, and take turns to store a token."""
    q, k, v = np.stack([normal(1, 1, 2, 64)[0]] * RANKS), normal(1, 600, 2, 64), normal(1, 600, 2, 64)
    slots = np.arange(RANKS * 600, dtype=np.int32).reshape(-1, RANKS).T[:, None]
    inputs, seen = (q, k, v, np.full((RANKS, 1, 1), 1000, np.int32), slots), slots <= 1000
    alone = _output((q, k, v), seen[:, :, None, None])
    together = _output((q, *(np.concatenate(x, 1)[None] for x in (k, v))), seen.reshape(-1))

    def spread(xk: Any, ranks: Any, *arrays: Any) -> Any:
        return xk.parallel_cached_attention(*arrays, **ranks)

    yield Case("cached_attention", lambda xk, _, *x: xk.cached_attention(*x), inputs, alone, _ATTENTION)
    yield Case("parallel_cached_attention", spread, inputs, together, _ATTENTION)


def _sparse(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    q, k, v = (normal(1, 256, 2, 64) for _ in range(3))
    # Every query matches the keys of block 1, so those stay beside the first and the diagonal blocks.
    q[..., 0], k[..., 0], k[:, :, 64:128, :, 0] = 8, 0, 8
    blocks = np.tril(np.eye(4, dtype=bool) | (np.arange(4) < 2))
    mask = np.tile(blocks, (RANKS, 1, 2, 1, 1))
    out = _output((q, k, v), np.tril(blocks.repeat(64, 0).repeat(64, 1)))

    def sparse(xk: Any, _: Any, q: Any, k: Any, v: Any, mask: Any) -> Any:
        return xk.attention(q, k, v, causal=True, block_mask=mask, block_size=64)

    yield Case("estimate_block_mask", lambda xk, _, *x: xk.estimate_block_mask(*x, block_size=64), (q, k), mask, 0)
    yield Case("block_density", lambda xk, _, mask: xk.block_density(mask)[0], (mask,), mask.sum((3, 4)), 0)
    yield Case("block-sparse attention", sparse, (q, k, v, mask), out, _ATTENTION)

    # The last queries take their own block, block 1 for its keys, and block 2 for its bias.
    bias, last = np.zeros(k.shape[:-1]), q[:, :, -4:]
    bias[:, :, 128:192] = 1
    indices = np.tile(np.array([1, 2, 3], np.int32), (RANKS, 1, 2, 4, 1))
    out = _output((last, k, v), np.tri(256)[-4:] * (np.arange(256) >= 64))

    def select(xk: Any, _: Any, *arrays: Any) -> Any:
        return xk.nosa_select_blocks(*arrays, top_k=3, query_top_k=2, init_blocks=0, local_blocks=1)

    def selected(xk: Any, _: Any, q: Any, k: Any, v: Any, indices: Any) -> Any:
        return xk.attention(q, k, v, causal=True, block_indices=indices)

    yield Case("nosa_select_blocks", select, (last, k, bias), indices, 0)
    yield Case("selected attention", selected, (last, k, v, indices), out, _ATTENTION)


def _topk(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    """Rounded numbers give exact scores, so the lists must be the same."""
    qkv, grad = tuple(normal(1, 20, 1, 64) for _ in range(3)), normal(1, 20, 1, 64)
    (q, k), last = np.round(qkv[:2]), np.tile(np.arange(1, 21, dtype=np.int32), (RANKS, 1, 1))
    scores = np.maximum(q[..., 0, :] @ k[..., 0, :].mT, 0) * q[..., 0]
    best = np.sort(np.argsort(np.where(np.tri(20), -scores, np.inf), kind="stable")[..., :8])
    indices = np.where(best < last[..., None], best, -1).astype(np.int32)
    out, grads = _dense(qkv, (indices[..., None] == np.arange(20)).any(-2)[:, :, None], grad)

    def select(xk: Any, _: Any, q: Any, k: Any, last: Any) -> Any:
        return xk.select_topk(q, k[:, :, 0], q[..., 0], 0 * last, last, 8)

    def attend(xk: Any, _: Any, *arrays: Any) -> Any:
        return xk.topk_attention(*arrays)

    yield Case("select_topk", select, (q, k, last), indices, 0)
    yield Case("topk_attention", attend, (*qkv, indices), out, _ATTENTION)
    yield Case("topk_attention backward", attend, (*qkv, indices), grads, _ATTENTION, grad)

    def latent(xk: Any, _: Any, q: Any, k: Any, indices: Any) -> Any:
        return xk.topk_attention(q, k, None, indices, value_size=512)

    q, k, grad = (normal(1, 20, 1, 512) for _ in range(3))
    out, grads = _dense((q, k, k), (indices[..., None] == np.arange(20)).any(-2)[:, :, None], grad)
    grads = np.stack([grads[:, 0], grads[:, 1] + grads[:, 2]], 1)
    yield Case("topk_attention, large", latent, (q, k, indices), out, _ATTENTION)
    yield Case("topk_attention, large, backward", latent, (q, k, indices), grads, _ATTENTION, grad)


def _quantized(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    x = normal(8 * RANKS, 256)
    slices, copies = x.sum(0).reshape(RANKS, 8, 256), np.broadcast_to(x.sum(0), x.shape)

    def prequantized(xk: Any, ranks: Any, x: Any) -> Any:
        return xk.quant_reduce_scatter(*xk.quantize(x), "int8", **ranks)

    yield Case("quantize, dequantize", lambda xk, _, x: xk.dequantize(*xk.quantize(x), "int8"), (x,), x, _INT8)
    yield Case("quant_reduce_scatter", prequantized, (x,), slices, _INT8)
    yield Case("reduce_scatter", lambda xk, ranks, x: xk.reduce_scatter(x, **ranks), (x,), slices, _INT8)
    yield Case("all_reduce", lambda xk, ranks, x: xk.all_reduce(x, **ranks), (x,), copies, _INT8)
    joined = np.stack([np.concatenate(x)] * RANKS)
    yield Case("all_gather", lambda xk, ranks, x: xk.all_gather(x, **ranks), (x,), joined, _INT8)


def _recurrence(arrays: tuple[np.ndarray, ...], grad: np.ndarray, corrects: bool) -> tuple[np.ndarray, np.ndarray]:
    """The output and the stacked gradients, for rows [S, D]. The gates are the first channel of theirs."""
    q, k, v, g, beta = arrays
    state, out, steps = np.zeros((k.shape[1], v.shape[1])), np.zeros(v.shape), []
    for t in range(len(q)):
        before = np.exp(g[t, 0]) * state
        error = v[t] - corrects * k[t] @ before
        state = before + np.outer(k[t], (beta[t, 0] if corrects else 1) * error)
        out[t] = q[t] @ state
        steps.append((t, before, error, state))
    grads, state_grad = np.zeros((5, *q.shape)), np.zeros(state.shape)
    for t, before, error, state in reversed(steps):
        state_grad += np.outer(q[t], grad[t])
        written = k[t] @ state_grad
        v_grad = beta[t, 0] * written
        grads[:3, t] = state @ grad[t], beta[t, 0] * state_grad @ error - before @ v_grad, v_grad
        state_grad -= np.outer(k[t], v_grad)
        grads[3:, t, 0] = (state_grad * before).sum(), written @ error
        state_grad *= np.exp(g[t, 0])
    return out, grads


def _linear(normal: Callable[..., np.ndarray]) -> Iterator[Case]:
    """The decay is weak, so that the second rank needs the first one's state."""
    q, k, v, g, beta, grad = (normal(1, 100, 1, 64) for _ in range(6))
    inputs = q, k / 8, v, -np.abs(g) / 256, np.abs(beta) / 4

    def delta(xk: Any, ranks: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
        return xk.parallel_gated_delta_rule(q, k, v, g[..., 0], beta[..., 0], scale=1, **ranks)

    def decaying(xk: Any, ranks: Any, q: Any, k: Any, v: Any, g: Any) -> Any:
        return xk.parallel_linear_attention(q, k, v, g[..., 0], scale=1, **ranks)

    rows = tuple(x.reshape(-1, 64) for x in inputs)
    out, grads = _recurrence(rows, grad.reshape(-1, 64), corrects=True)
    yield Case("gated_delta_rule", delta, inputs, out.reshape(v.shape), _RECURRENCE)
    yield Case("gated_delta_rule backward", delta, inputs, grads.reshape(5, *v.shape).swapaxes(0, 1), _RECURRENCE, grad)
    out = _recurrence(rows, grad.reshape(-1, 64), corrects=False)[0]
    yield Case("linear_attention", decaying, inputs[:4], out.reshape(v.shape), _RECURRENCE)

    x, weight = v[:, :, :, 0], np.stack([normal(64, 4)[0]] * RANKS)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(rows[2], ((3, 0), (0, 0))), 4, 0)
    out = (windows * weight[0]).sum(-1).reshape(x.shape)
    yield Case("causal_conv", lambda xk, ranks, *x: xk.parallel_causal_conv(*x, **ranks), (x, weight), out, _BF16)

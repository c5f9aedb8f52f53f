"""Runs an op on one rank or many, from either framework, and compares everything with the oracle."""

import numpy as np
import torch

from tests.linear import oracles
from tests.oracles import normal, shard_positions, wide


def _call(arrays):
    """The function's name, and how many of its first arguments have an axis of tokens."""
    if len(arrays) == 4:
        return "causal_conv", list(arrays[:3]), 1
    return ("linear_attention", list(arrays[:4]), 4) if arrays[4] is None else ("gated_delta_rule", list(arrays[:5]), 5)


def run(front, arrays, grads, ranks=None, **options):
    name, given, sharded = _call(arrays)
    options |= {"initial_state": arrays[-1], "return_state": True}
    if ranks is None:
        results, gradients = front(name, *given, grads=tuple(grads), **options)
        return [*results, *gradients]
    calls, rows = [], shard_positions(options.get("layout", "contiguous"), ranks, given[0].shape[1])
    for rank, mine in enumerate(rows):
        ids = {"segment_ids": options["segment_ids"][:, mine]} if "segment_ids" in options else {}
        share = grads[1] * grads[1].dtype.type((rank == 0) * 0.5 + (rank == ranks - 1) * 0.5)
        shards = [x if x is None or n >= sharded else x[:, mine] for n, x in enumerate(given)]
        calls.append((shards, options | ids | {"grads": (grads[0][:, mine], share)}))
    found, back = front.on_ranks(f"parallel_{name}", calls), np.concatenate(rows).argsort()
    outs, states, *gradients = zip(*([*results, *gradients] for results, gradients in found), strict=True)
    assert all(np.array_equal(x, states[0]) for x in states)
    count = sum(x is not None for x in given[:sharded])
    joined = [np.concatenate(x, 1)[:, back] for x in (outs, *gradients[:count])]
    return [joined[0], states[0], *joined[1:], *(sum(map(wide, x)).astype(x[0].dtype) for x in gradients[count:])]


def check(
    front, rng, arrays, ranks=None, backend=None, layout=None, seq_len=None, segment_ids=None, growth=1, **options
):
    is_conv, (batch, size) = len(arrays) == 4, arrays[0].shape[:2]
    ids = np.zeros((batch, size), "int32") if segment_ids is None else segment_ids
    ids = np.where(np.arange(size) < (size if seq_len is None else seq_len), ids, -1)
    out = arrays[0 if is_conv else 2]
    grads = [normal(rng, out.shape, out.dtype), normal(rng, arrays[-1].shape, out.dtype if is_conv else "float32")]
    oracles.spoil([*arrays[: _call(arrays)[2]], grads[0]], ids)
    others = {"backend": backend, "layout": layout, "seq_len": seq_len, "segment_ids": segment_ids}
    actual = run(front, arrays, grads, ranks, **{name: x for name, x in others.items() if x is not None}, **options)
    exact = oracles.with_gradients(
        oracles.convolution if is_conv else oracles.recurrence, arrays, ids, grads, torch.float64, **options
    )
    plain = exact if is_conv else oracles.with_gradients(oracles.chunked, arrays, ids, grads, **options)
    names = [
        "out",
        "state",
        *(name for name, x in zip(["x", "w", "b", "s"] if is_conv else "qkvgbs", arrays, strict=True) if x is not None),
    ]
    likes = [out, grads[1], *(x for x in arrays if x is not None)]
    for name, ours, truth, theirs, like in zip(names, actual, exact, plain, likes, strict=True):
        assert (ours.shape, ours.dtype) == (like.shape, like.dtype), name
        error, plain_error = (np.linalg.norm(x - truth) for x in (wide(ours), theirs))
        # A result in 16 bits is rounded once, and over ranks once more. fp32 sums cancel in the decay's gradient.
        rounding = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-17}[
            out.dtype.name if is_conv else like.dtype.name
        ]
        rounding = max(rounding, growth * 2.0**-22)
        bound = max(2 * plain_error, rounding * max(np.linalg.norm(truth), np.sqrt(truth.size) / 8))
        assert error <= bound, f"{name}: error {error:.3g}, the bound {bound:.3g}"
    return actual

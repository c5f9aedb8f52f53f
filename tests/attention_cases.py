"""Builds attention problems, and checks one on one rank or many."""

import numpy as np
import pytest

from tests.oracles import assert_attention, normal, shard_positions, visibility, wide

GLUON = pytest.param("gluon", marks=pytest.mark.hopper)


def make_qkv(rng, dtype, q_length, k_length=None, batch=1, heads=2, kv_heads=1, dim=32, v_dim=None):
    k_shape = (batch, q_length if k_length is None else k_length, kv_heads, dim)
    shapes = (batch, q_length, heads, dim), k_shape, (*k_shape[:3], v_dim or dim)
    return tuple(normal(rng, shape, dtype) for shape in shapes)


def served(backend, dtype):
    """The Gluon kernels have no fp32."""
    return "bfloat16" if (backend, dtype) == ("gluon", "float32") else dtype


def make_grads(rng, q, v=None):
    return normal(rng, q.shape if v is None else (*q.shape[:3], v.shape[3]), q.dtype), normal(
        rng, (q.shape[0], q.shape[2], q.shape[1])
    )


def documents(rng, batch, length, count=4):
    """Runs of unsorted ids, of which one is padding and one comes twice."""
    labels = np.array([7, 2, -1, 7, 0, 11, 5, 3], np.int32)
    return np.stack(
        [labels[np.searchsorted(np.sort(rng.integers(0, length, count)), np.arange(length))] for _ in range(batch)]
    )


def check_attention(front, rng, qkv, lse_grad=True, **options):
    q, k, v = qkv
    grads = make_grads(rng, q, v)[: 1 + lse_grad]
    results, gradients = front("attention", *qkv, return_lse=lse_grad, grads=grads if lse_grad else grads[0], **options)
    actual = [*(results if lse_grad else (results, None)), *gradients]
    assert_attention(actual, *qkv, visibility(q.shape, k.shape[1], **options), grads, **options)
    return actual


def run_ring(front, size, qkv, grads, layout="contiguous", joint_len=0, segment_ids=None, **options):
    """Shards global arrays, runs the ring or a `strategy`, and puts out, lse, dq, dk and dv together again.

    Text rows come last. Their output gradients are dealt out to the ranks, and their copies' gradients are summed.
    """

    def rows(x):
        length = x.shape[1] - joint_len
        return [np.concatenate([mine, length + np.arange(joint_len)]) for mine in shard_positions(layout, size, length)]

    q_rows, k_rows, shard_rows = rows(qkv[0]), rows(qkv[1]), (qkv[0].shape[1] - joint_len) // size
    calls, function = [], "parallel_attention" if "strategy" in options else "ring_attention"
    for rank in range(size):
        out_grad, lse_grad = grads[0][:, q_rows[rank]], grads[1][:, :, q_rows[rank]]
        if joint_len:
            elsewhere = shard_rows + np.flatnonzero(np.arange(joint_len) % size != rank)
            out_grad[:, elsewhere], lse_grad[:, :, elsewhere] = 0, 0
        kwargs = dict(options, layout=layout, joint_len=joint_len, return_lse=True, grads=(out_grad, lse_grad))
        if segment_ids is not None:
            kwargs["segment_ids"] = segment_ids[:, q_rows[rank]]
        if "key_bias" in options:
            kwargs["key_bias"] = options["key_bias"][:, k_rows[rank]]
        calls.append(((qkv[0][:, q_rows[rank]], qkv[1][:, k_rows[rank]], qkv[2][:, k_rows[rank]]), kwargs))
    out, lse = np.empty_like(grads[0]), np.empty_like(grads[1])
    learned = [
        (x, where) for x, where in ((options.get("sinks"), None), (options.get("key_bias"), k_rows)) if x is not None
    ]
    leaves = [*zip(qkv, (q_rows, k_rows, k_rows), strict=True), *learned]
    gradients = [np.zeros(x.shape) for x, _ in leaves]
    for rank, ((my_out, my_lse), mine) in enumerate(front.on_ranks(function, calls)):
        out[:, q_rows[rank]], lse[:, :, q_rows[rank]] = my_out, my_lse
        for total, part, (leaf, where) in zip(gradients, mine, leaves, strict=True):
            assert part.dtype == leaf.dtype
            total[(slice(None), where[rank]) if where else ...] += wide(part)
    return [out, lse, *(x.astype(leaf.dtype) for x, (leaf, _) in zip(gradients, leaves, strict=True))]


def check_ring(front, rng, size, qkv, **options):
    q, k, v = qkv
    grads = make_grads(rng, q, v)
    actual = run_ring(front, size, qkv, grads, **options)
    mask = visibility(q.shape, k.shape[1], **options)
    if options.get("seq_len") is not None:
        padding = slice(options["seq_len"], q.shape[1] - options.get("joint_len", 0))
        mask[:, :, padding] = mask[:, :, :, padding] = False
        index = np.arange(q.shape[1])  # for dropout, the text follows the last real token
        options["index"] = np.where(index < padding.stop, index, index - padding.stop + padding.start)
    assert_attention(actual, *qkv, mask, grads, **options)
    return actual

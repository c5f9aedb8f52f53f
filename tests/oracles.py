"""Plain definitions that share no code with xkern."""

import ml_dtypes
import numpy as np
import torch

from tests.fronts import LEARNED, to_numpy, to_torch


def normal(rng, shape, dtype="float32"):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_same_bits(a, b):
    assert (a.shape, a.dtype) == (b.shape, b.dtype)
    np.testing.assert_array_equal(np.frombuffer(a.tobytes(), np.uint8), np.frombuffer(b.tobytes(), np.uint8))


def assert_rounded_once(actual, exact, dtype, magnitude=None):
    """Half a unit in the last place, after fp32 arithmetic on terms of the given size."""
    assert (actual.shape, actual.dtype.name) == (exact.shape, dtype)
    info = ml_dtypes.finfo(dtype)
    if magnitude is None:
        magnitude = np.abs(exact[np.isfinite(exact)]).max(initial=0)
    slack = 2.0**-20 * magnitude + float(info.smallest_subnormal)
    np.testing.assert_allclose(wide(actual), exact, rtol=float(info.eps) / 2, atol=slack)


def visibility(
    q_shape,
    k_length,
    causal=False,
    window=None,
    segment_ids=None,
    block_mask=None,
    block_size=None,
    block_indices=None,
    mask=None,
    **_,
):
    """Bool [B, H, Sq, Sk]."""
    batch, q_length, heads, _ = q_shape
    distance = np.arange(k_length) - (np.arange(q_length)[:, None] + k_length - q_length)
    mask = np.ones((batch, heads, q_length, k_length), bool) & (True if mask is None else mask)
    if causal:
        mask &= distance <= 0
    left, right = window or (-1, -1)
    mask &= ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))
    if segment_ids is not None:
        ours, theirs = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        mask &= ((ours[:, :, None] == theirs[:, None, :]) & (ours[:, :, None] >= 0))[:, None]
    block_size = block_size or (128 if block_indices is None else 64)
    if block_indices is not None:
        listed = (block_indices[..., None] == np.arange(k_length) // block_size).any(3)
        mask &= listed.repeat(heads // block_indices.shape[1], 1)
    if block_mask is not None:
        mask &= block_mask.repeat(block_size, 2).repeat(block_size, 3)[:, :, :q_length, :k_length]
    return mask


def survivors(shape, dropout, seed, q_index=None, k_index=None):
    """Bool [B, H, Sq, Sk]: the weights that dropout keeps, in unsigned arithmetic."""
    word, golden = np.uint64(2**32), np.uint64(0x9E3779B9)

    def mix(x):
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor) % word
        return x

    batch, head, row, column = (x.astype(np.uint64) for x in np.indices(shape, sparse=True))
    row = row if q_index is None else q_index.astype(np.uint64)[:, None]
    column = column if k_index is None else k_index.astype(np.uint64)
    high, low = map(np.uint64, divmod(int(seed) % 2**64, 2**32))
    state = mix(mix(mix(low ^ golden) ^ high) ^ (batch * golden % word))
    ours = mix(mix(row ^ mix(state ^ ((head + 2) * golden % word))) ^ state) | 1
    theirs = mix(mix(column ^ mix(state ^ golden)) ^ state) | 1
    return (ours * theirs + 2**31) % word >= round(dropout * 2**32)


def dense_attention(
    q, k, v, mask, dtype, /, grads=None, scale=None, softcap=None, slopes=None, dropout=0.0, seed=None, **options
):
    """The whole score matrix, all in `dtype`. `slopes` are ALiBi's.

    Returns `out`, `lse` and, given `grads` for those, the gradients of q, k, v and any sinks and biases.
    """
    arrays = q, k, v, *map(options.get, LEARNED[:3])
    given = [x if x is None else to_torch(x).to(getattr(torch, dtype)).requires_grad_() for x in arrays]
    (q, k, v, sinks, key_bias, bias), leaves = given, [x for x in given if x is not None]
    factors = 1
    if dropout:
        kept = survivors(mask.shape, dropout, seed, options.get("index"), options.get("index"))
        factors = to_torch(np.pad(kept, [(0, 0)] * 3 + [(0, int(sinks is not None))]) / (1 - dropout)).to(q.dtype)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else float(scale))
    if softcap is not None:
        logits = torch.tanh(logits / softcap) * softcap
    if key_bias is not None:
        logits = logits + key_bias.repeat_interleave(q.shape[2] // key_bias.shape[2], 2).mT[:, :, None]
    if bias is not None:
        logits, mask = logits + bias.where(bias != -torch.inf, 0), mask & (wide(options["bias"]) != -np.inf)
    if slopes is not None:
        distance = np.arange(k.shape[1]) - np.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        logits = logits + to_torch(slopes[..., None, None] * -np.abs(distance)).to(logits.dtype)
    if sinks is not None:  # one more key, which every query sees and whose value is zero
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
        v, mask = torch.cat([v, 0 * v[:, :1]], 1), np.pad(mask, [(0, 0)] * 3 + [(0, 1)], constant_values=True)
    mask = to_torch(mask)
    sees = mask.any(-1, keepdim=True)
    logits = logits.masked_fill(~mask & sees, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1) * sees * factors, v)
    results = [out, logits.logsumexp(-1).masked_fill(~sees[..., 0], -torch.inf)]
    if grads is not None:
        given = [to_torch(x).to(out.dtype) for x in grads]
        results += torch.autograd.grad(results[: len(given)], leaves, given)
    return [wide(to_numpy(x)) for x in results]


def assert_attention(actual, q, k, v, mask, /, grads=None, **options):
    """`actual` is out, lse, then any gradients.

    Their error may be 2x that of plain attention, and that of the gradients 3x if the backend is not Gluon.
    """
    dtype = q.dtype.name
    exact, plain = (dense_attention(q, k, v, mask, name, grads, **options) for name in ("float64", dtype))
    if grads is not None and options.get("value_size"):  # v is a part of k
        for found in (exact, plain):
            found[3][..., : options["value_size"]] += found[4]
    dtypes = {"out": dtype, "lse": "float32", "dq": dtype, "dk": dtype, "dv": dtype}
    dtypes |= {name: options[name].dtype.name for name in LEARNED if options.get(name) is not None}
    for name, ours, truth, theirs in zip(dtypes, actual, exact, plain, strict=False):
        if ours is None:
            continue
        assert (ours.shape, ours.dtype.name) == (truth.shape, dtypes[name]), name
        finite = np.isfinite(truth)
        np.testing.assert_array_equal(wide(ours)[~finite], truth[~finite], name)
        ours, truth, theirs = wide(ours)[finite], truth[finite], theirs[finite]
        error, plain_error = (np.abs(x - truth).max(initial=0) for x in (ours, theirs))
        # Plain attention is exact on some small inputs, where one rounding of the result must still pass.
        rounding = max(float(ml_dtypes.finfo(dtype).eps) / 2, 2.0**-21) * np.abs(truth).max(initial=1)
        if name in LEARNED:
            # These sum weights that come from the fp32 LSE, so each term carries its rounding. A softmax's do not.
            largest_lse = np.abs(exact[1][np.isfinite(exact[1])]).max(initial=0)
            rounding += 2.0**-23 * largest_lse * np.abs(truth).max(initial=1)
        factor = 2 if name in ("out", "lse") or options.get("backend") == "gluon" else 3
        bound = max(factor * plain_error, rounding)
        assert error <= bound, f"{name}: error {error:.3g}, plain attention's {plain_error:.3g}"


def shard_positions(layout, size, length):
    """Each rank's global positions."""
    positions = np.arange(length)
    if layout == "striped":
        return [positions[rank::size] for rank in range(size)]
    if layout == "contiguous":
        return np.split(positions, size)
    chunks = np.split(positions, 2 * size)
    return [np.concatenate([chunks[rank], chunks[-1 - rank]]) for rank in range(size)]

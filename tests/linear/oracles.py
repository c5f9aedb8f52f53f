"""The recurrences and the convolution token by token, and a textbook chunked form as the yardstick for rounding."""

import numpy as np
import torch

from tests.fronts import to_numpy, to_torch
from tests.oracles import normal, wide


def recurrence(q, k, v, g, beta, state, ids, scale=None, normalize_qk=False):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outs, states = torch.zeros_like(v), []
    for b, s in enumerate(state):
        latest = None
        for t in np.flatnonzero(ids[b] >= 0):
            s, latest = s if latest in (None, ids[b, t]) else 0 * s, ids[b, t]
            query, key = (
                x[b, t] / (x[b, t].square().sum(1, True) + 1e-6).sqrt() if normalize_qk else x[b, t] for x in (q, k)
            )
            s = s if g is None else s * g[b, t].exp().view(len(s), -1, 1)
            u = v[b, t] if beta is None else beta[b, t, :, None] * (v[b, t] - torch.einsum("hk,hkv->hv", key, s))
            s = s + key[:, :, None] * u[:, None]
            outs[b, t] = torch.einsum("hk,hkv->hv", query, s) * (q.shape[3] ** -0.5 if scale is None else scale)
        states.append(s)
    return outs, torch.stack(states)


def chunked(q, k, v, g, beta, state, ids, scale=None, normalize_qk=False, size=64):
    """Each product takes operands in the inputs' dtype, forward and backward. Sums, decays and the state are fp32."""

    def low(x):
        return x.to(v.dtype).float()

    def times(a, b):
        (product := low(a) @ low(b)).register_hook(low)  # its gradient is an operand of the backward products
        return product

    outs, states = torch.zeros_like(v), []
    for b, s in enumerate(state):
        real = np.flatnonzero(ids[b] >= 0)
        for number, document in enumerate(np.split(real, np.flatnonzero(np.diff(ids[b, real])) + 1)):
            s = 0 * s if number else s
            for rows in (document[n : n + size] for n in range(0, len(document), size)):
                query, key = (
                    x[b, rows].float().repeat_interleave(len(s) // x.shape[2], 1).transpose(0, 1) for x in (q, k)
                )
                if normalize_qk:
                    query, key = (low(x / (x.square().sum(2, True) + 1e-6).sqrt()) for x in (query, key))
                logs = (
                    0 * key[..., :1]
                    if g is None
                    else g[b, rows].float().clamp(-200).view(len(rows), len(s), -1).transpose(0, 1)
                )
                sums = logs.double().cumsum(1)
                decay = (sums[:, :, None] - sums[:, None]).clamp(max=0).exp().float()
                into, u = sums.exp().float(), v[b, rows].float().transpose(0, 1)
                if beta is not None:
                    strength = beta[b, rows].float().T[..., None]
                    lower = (strength * (key[:, :, None] * key[:, None] * decay).sum(3)).tril(-1)
                    inverse = torch.linalg.inv(lower + torch.eye(len(rows), device=v.device))
                    u = times(inverse, strength * u) - times(times(inverse, strength * key * into), s)
                out = times(query * into, s) + times((query[:, :, None] * key[:, None] * decay).sum(3).tril(), u)
                outs[b, rows] = (out * (q.shape[3] ** -0.5 if scale is None else scale)).transpose(0, 1).to(v.dtype)
                s = s * into[:, -1, :, None] + times((key * decay[:, -1]).mT, u)
        states.append(s)
    return outs, torch.stack(states)


def convolution(x, weight, bias, state, ids, activation=None):
    outs, states, width = torch.zeros_like(x), [], weight.shape[1]
    for b, window in enumerate(state):
        real, kept = np.flatnonzero(ids[b] >= 0), window
        for t in range(real[0], real[-1] + 1) if len(real) else ():
            if ids[b, t] >= 0 and t > real[0] and ids[b, t] != ids[b, real[real < t][-1]]:
                window = 0 * window
            window = torch.cat([window, x[b, t, None] if ids[b, t] >= 0 else x.new_zeros(1, x.shape[2])])
            if ids[b, t] >= 0:
                total = (window * weight.T).sum(0) + (0 if bias is None else bias)
                outs[b, t] = torch.nn.functional.silu(total) if activation else total
            kept = window = window[len(window) + 1 - width :]
        states.append(kept)
    return outs, torch.stack(states)


def with_gradients(function, arrays, ids, grads, dtype=None, **options):
    """The output, the state, and the gradient of each array that is given. Padding counts as zeros."""
    clean = [None if x is None else to_torch(np.where(np.isnan(wide(x)), x.dtype.type(0), x)) for x in arrays]
    given = [None if x is None else x.to(dtype or x.dtype).requires_grad_() for x in clean]
    results, leaves = function(*given, ids, **options), [x for x in given if x is not None]
    total = sum((x * to_torch(np.nan_to_num(wide(y))).to(x.dtype)).sum() for x, y in zip(results, grads, strict=True))
    return [wide(to_numpy(x)) for x in (*results, *torch.autograd.grad(total, leaves, materialize_grads=True))]


def make_recurrence(rng, kind, dtype, size, batch=1, heads=2, key_heads=1, dim=16, v_dim=24, decay=0.1):
    """q, k, v, g, beta and the state. `kind` is "plain", "decaying", "delta" or "channels"."""
    q, k = normal(rng, (2, batch, size, key_heads, dim))
    k, v = k / np.linalg.norm(k, axis=3, keepdims=True), normal(rng, (batch, size, heads, v_dim), dtype)
    g = (
        None
        if kind == "plain"
        else (-decay * rng.exponential(size=(batch, size, heads, dim)[: 3 + (kind == "channels")])).astype("float32")
    )
    beta = (2 * rng.random((batch, size, heads))).astype(dtype) if kind in ("delta", "channels") else None
    return [q.astype(dtype), k.astype(dtype), v, g, beta, normal(rng, (batch, heads, dim, v_dim))]


def make_convolution(rng, dtype, size, batch=1, channels=40, width=4):
    shapes = (batch, size, channels), (channels, width), (channels,), (batch, width - 1, channels)
    return [normal(rng, shape, dtype) for shape in shapes]


def ragged_ids(rng, batch, size):
    """Short and long runs, ids that come again, and padding anywhere."""
    runs = [np.repeat(rng.integers(-1, 3, size), rng.choice([1, 1, 2, 9, 20], size))[:size] for _ in range(batch)]
    return np.stack(runs).astype("int32").reshape(batch, size)


def spoil(arrays, ids):
    for x in arrays:
        if x is not None:
            x[ids < 0] = np.nan

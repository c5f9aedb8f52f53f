"""The two walks over a sequence's chunks. A program keeps some columns of one head's state in its registers."""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import (
    as_operand,
    chunk_of,
    load_dense,
    load_strided,
    operand,
    square,
    state_tile,
    store_dense,
    times,
)
from xkern.kernels.numerics import widen


@triton.jit
def _start(given, GIVEN: tl.constexpr, cfg: tl.constexpr):
    """This program's batch, head and columns, and its part of the state."""
    BLOCKS: tl.constexpr = (cfg.v_dim + cfg.columns - 1) // cfg.columns
    sequence = tl.program_id(0).to(tl.int64) // BLOCKS
    column = tl.program_id(0) % BLOCKS * cfg.columns + tl.arange(0, cfg.columns)
    state = tl.zeros([cfg.key_width, cfg.columns], tl.float32)
    if GIVEN:
        at, mask = state_tile(given, sequence, column, cfg)
        state = tl.load(at, mask, 0.0)
    return sequence // cfg.heads, sequence % cfg.heads, column, state


@triton.jit
def _keep(states, index, column, state, cfg: tl.constexpr):
    at, mask = state_tile(states, index, column, cfg)
    tl.store(at, state, mask)


@triton.jit
def _keys(array, strides, chunk, head, cfg: tl.constexpr):
    column = tl.arange(0, cfg.key_width)
    if cfg.by_channel:
        rows = load_dense(array, chunk, head, column, cfg.dim, cfg)
    else:
        rows = load_strided(array, strides, chunk, head // (cfg.heads // cfg.key_heads), column, cfg.dim, cfg)
    return as_operand(rows, cfg)


@triton.jit
def _factor(factors, index, ROW: tl.constexpr, cfg: tl.constexpr):
    return tl.load(factors + (index * 4 + ROW) * cfg.chunk + tl.arange(0, cfg.chunk))[:, None]


@triton.jit
def _whole(wholes, index, cfg: tl.constexpr):
    if cfg.by_channel:
        whole = tl.load(wholes + index * cfg.key_width + tl.arange(0, cfg.key_width))[:, None]
    else:
        whole = tl.load(wholes + index)
    return whole


@triton.jit
def forward(
    q, k_in, k_out, v, marks, p, t, factors, wholes, first,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, size,
    last, out, states, updates,
    GIVEN: tl.constexpr, VALUES: tl.constexpr, OUTPUT: tl.constexpr, KEEPS: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """From the state `first` if it is GIVEN. If it KEEPS them, it writes each chunk's first state, and any U."""
    batch, head, column, state = _start(first, GIVEN, cfg)
    chunks = tl.cdiv(size, cfg.chunk)
    for number in range(chunks):
        chunk, index = chunk_of(marks, batch, number, size, cfg), (batch * cfg.heads + head) * chunks + number
        rounded, u = operand(state, cfg), tl.zeros([cfg.chunk, cfg.columns], tl.float32)
        if KEEPS:
            _keep(states, index, column, rounded, cfg)
        if VALUES:
            u = widen(load_strided(v, (v_b, v_s, v_h), chunk, head, column, cfg.v_dim, cfg))
        keys = _keys(k_out, (k_b, k_s, k_h), chunk, head, cfg)
        if cfg.delta:
            readers = _keys(k_in, (k_b, k_s, k_h), chunk, head, cfg) if cfg.by_channel else keys
            u = _factor(factors, index, 3, cfg) * (u - _factor(factors, index, 1, cfg) * times(readers, rounded, cfg))
            u = times(tl.load(square(t, index, False, cfg)), operand(u, cfg), cfg)
        if KEEPS:
            store_dense(updates, u, chunk, head, column, cfg.heads, cfg.v_dim)
        if OUTPUT:
            rows = _factor(factors, index, 0, cfg) * times(_keys(q, (q_b, q_s, q_h), chunk, head, cfg), rounded, cfg)
            rows += times(tl.load(square(p, index, False, cfg)), operand(u, cfg), cfg)
            store_dense(out, rows, chunk, head, column, cfg.heads, cfg.v_dim)
        written = times(tl.trans(keys), operand(_factor(factors, index, 2, cfg) * u, cfg), cfg)
        state = tl.fma(state, _whole(wholes, index, cfg), written)
    _keep(last, batch * cfg.heads + head, column, state, cfg)


@triton.jit
def backward(
    q, k_in, k_out, grad, marks, p, t, factors, wholes, last,
    q_b, q_s, q_h, k_b, k_s, k_h, size,
    first, state_grads, u_grads, v_grad,
    GIVEN: tl.constexpr, KEEPS: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """The state's gradient, from `last` if that is GIVEN.

    If it KEEPS them, it writes the gradients of each chunk's last state, of v, and of what any T multiplies.
    """
    batch, head, column, state = _start(last, GIVEN, cfg)
    chunks = tl.cdiv(size, cfg.chunk)
    for turn in range(chunks):
        number = chunks - 1 - turn
        chunk, index = chunk_of(marks, batch, number, size, cfg), (batch * cfg.heads + head) * chunks + number
        rounded = operand(state, cfg)
        if KEEPS:
            _keep(state_grads, index, column, rounded, cfg)
        grads = as_operand(load_dense(grad, chunk, head, column, cfg.v_dim, cfg), cfg)
        queries, keys = _keys(q, (q_b, q_s, q_h), chunk, head, cfg), _keys(k_out, (k_b, k_s, k_h), chunk, head, cfg)
        u = times(tl.load(square(p, index, True, cfg)), grads, cfg)
        u += _factor(factors, index, 2, cfg) * times(keys, rounded, cfg)
        read = times(tl.trans(queries), operand(_factor(factors, index, 0, cfg) * widen(grads), cfg), cfg)
        state = tl.fma(state, _whole(wholes, index, cfg), read)
        if cfg.delta:
            u = times(tl.load(square(t, index, True, cfg)), operand(u, cfg), cfg)
            if KEEPS:
                store_dense(u_grads, u, chunk, head, column, cfg.heads, cfg.v_dim)
            u *= _factor(factors, index, 3, cfg)
            readers = _keys(k_in, (k_b, k_s, k_h), chunk, head, cfg) if cfg.by_channel else keys
            state -= times(tl.trans(readers), operand(_factor(factors, index, 1, cfg) * u, cfg), cfg)
        if KEEPS:
            store_dense(v_grad, u, chunk, head, column, cfg.heads, cfg.v_dim)
    _keep(first, batch * cfg.heads + head, column, state, cfg)

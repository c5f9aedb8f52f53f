"""The two walks over a sequence's chunks. A program keeps some columns of one head's state in its registers.

It walks one segment of `span` chunks, which is the whole sequence where the heads alone fill the GPU. The first and
last states are [segments, B, H, K, V].
"""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import (
    BETA,
    K_IN,
    K_OUT,
    Q_IN,
    as_operand,
    chunk_of,
    kept_state,
    load_dense,
    load_factor,
    load_strided,
    operand,
    square,
    starting_state,
    store_dense,
    store_state,
    times,
)
from xkern.kernels.numerics import widen


@triton.jit
def segment_of(place, sequences, span, size, cfg: tl.constexpr):
    """The batch and the head, the number of their first chunk among all heads' chunks, and the segment's bounds."""
    sequence, chunks, start = place % sequences, tl.cdiv(size, cfg.chunk), (place // sequences).to(tl.int32) * span
    return sequence // cfg.heads, sequence % cfg.heads, sequence * chunks, start, tl.minimum(start + span, chunks)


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
    factor = load_factor(factors, index, ROW, cfg)
    if ROW == K_OUT and cfg.delta:
        factor *= load_factor(factors, index, BETA, cfg)
    return factor[:, None]


@triton.jit
def _keep(states, index, column, state, cfg: tl.constexpr):
    at, mask = kept_state(states, index, tl.arange(0, cfg.key_width)[:, None], column[None, :], cfg)
    tl.store(at, state, mask)


@triton.jit
def _whole(wholes, index, cfg: tl.constexpr):
    if cfg.by_channel:
        whole = tl.load(wholes + index * cfg.key_width + tl.arange(0, cfg.key_width))[:, None]
    else:
        whole = tl.load(wholes + index * cfg.key_width)
    return whole


@triton.jit
def _forward(
    program, shared, v, v_strides, first, last, out, states, updates,
    GIVEN: tl.constexpr, VALUES: tl.constexpr, OUTPUT: tl.constexpr, KEEPS: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    q, k_in, k_out, marks, p, t, factors, wholes, q_strides, k_strides, size, sequences, span = shared
    place, column, state = starting_state(program, first, GIVEN, not VALUES, cfg)
    batch, head, base, start, end = segment_of(place, sequences, span, size, cfg)
    for number in range(start, end):
        chunk, index = chunk_of(marks, batch, number, size, cfg), base + number
        rounded, u = operand(state, cfg), tl.zeros([cfg.chunk, cfg.columns], tl.float32)
        if KEEPS:
            _keep(states, index, column, rounded, cfg)
        if VALUES:
            u = widen(load_strided(v, v_strides, chunk, head, column, cfg.v_dim, cfg))
        keys = _keys(k_out, k_strides, chunk, head, cfg)
        if cfg.delta:
            readers = _keys(k_in, k_strides, chunk, head, cfg) if cfg.by_channel else keys
            u -= _factor(factors, index, K_IN, cfg) * times(readers, rounded, cfg)
            u = times(tl.load(square(t, index, False, cfg)), operand(u, cfg), cfg)
        if KEEPS:
            store_dense(updates, widen(operand(u, cfg)), chunk, head, column, cfg.heads, cfg.v_dim)
        if OUTPUT:
            rows = times(_keys(q, q_strides, chunk, head, cfg), rounded, cfg) * _factor(factors, index, Q_IN, cfg)
            rows += times(tl.load(square(p, index, False, cfg)), operand(u, cfg), cfg)
            store_dense(out, rows, chunk, head, column, cfg.heads, cfg.v_dim)
        written = times(tl.trans(keys), operand(_factor(factors, index, K_OUT, cfg) * u, cfg), cfg)
        state = tl.fma(state, _whole(wholes, index, cfg), written)
    store_state(last, place, column, state, cfg)


@triton.jit
def _backward(
    program, shared, grad, last, first, state_grads, v_grad, GIVEN: tl.constexpr, KEEPS: tl.constexpr, cfg: tl.constexpr
):
    q, k_in, k_out, marks, p, t, factors, wholes, q_strides, k_strides, size, sequences, span = shared
    place, column, state = starting_state(program, last, GIVEN, False, cfg)
    batch, head, base, start, end = segment_of(place, sequences, span, size, cfg)
    for turn in range(end - start):
        number = end - 1 - turn
        chunk, index = chunk_of(marks, batch, number, size, cfg), base + number
        rounded = operand(state, cfg)
        if KEEPS:
            _keep(state_grads, index, column, rounded, cfg)
        grads = as_operand(load_dense(grad, chunk, head, column, cfg.v_dim, cfg), cfg)
        queries, keys = _keys(q, q_strides, chunk, head, cfg), _keys(k_out, k_strides, chunk, head, cfg)
        u = times(tl.load(square(p, index, True, cfg)), grads, cfg)
        u += _factor(factors, index, K_OUT, cfg) * times(keys, rounded, cfg)
        read = times(tl.trans(queries), operand(_factor(factors, index, Q_IN, cfg) * widen(grads), cfg), cfg)
        state = tl.fma(state, _whole(wholes, index, cfg), read)
        if cfg.delta:
            u = times(tl.load(square(t, index, True, cfg)), operand(u, cfg), cfg)
            readers = _keys(k_in, k_strides, chunk, head, cfg) if cfg.by_channel else keys
            state -= times(tl.trans(readers), operand(_factor(factors, index, K_IN, cfg) * u, cfg), cfg)
        if KEEPS:
            store_dense(v_grad, u, chunk, head, column, cfg.heads, cfg.v_dim)
    store_state(first, place, column, state, cfg)


@triton.jit
def forward(
    q, k_in, k_out, marks, p, t, factors, wholes, v, first,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, size, sequences, span,
    last, out,
    GIVEN: tl.constexpr, VALUES: tl.constexpr, OUTPUT: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """From the state `first` if it is GIVEN. Without VALUES it starts from the identity, and so gives M."""
    shared = q, k_in, k_out, marks, p, t, factors, wholes, (q_b, q_s, q_h), (k_b, k_s, k_h), size, sequences, span
    _forward(
        tl.program_id(0), shared, v, (v_b, v_s, v_h), first, last, out, out, out, GIVEN, VALUES, OUTPUT, False, cfg
    )


@triton.jit
def backward(
    q, k_in, k_out, marks, p, t, factors, wholes, grad,
    q_b, q_s, q_h, k_b, k_s, k_h, size, sequences, span,
    first_grad,
    cfg: tl.constexpr,
):  # fmt: skip
    """The first state's gradient, from the outputs alone."""
    shared = q, k_in, k_out, marks, p, t, factors, wholes, (q_b, q_s, q_h), (k_b, k_s, k_h), size, sequences, span
    _backward(tl.program_id(0), shared, grad, grad, first_grad, grad, grad, False, False, cfg)


@triton.jit
def both_ways(
    q, k_in, k_out, marks, p, t, factors, wholes, v, first, grad, last_grad,
    q_b, q_s, q_h, k_b, k_s, k_h, v_b, v_s, v_h, size, sequences, span,
    last, states, updates, first_grad, state_grads, v_grad,
    GIVEN: tl.constexpr, GRAD_GIVEN: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """The two walks that the gradients need run side by side, since one alone often leaves the GPU half idle.

    One keeps each chunk's first state and U, and the other the gradients of each chunk's last state and of v.
    """
    shared = q, k_in, k_out, marks, p, t, factors, wholes, (q_b, q_s, q_h), (k_b, k_s, k_h), size, sequences, span
    program = tl.program_id(0) // 2
    if tl.program_id(0) % 2 == 0:
        _backward(program, shared, grad, last_grad, first_grad, state_grads, v_grad, GRAD_GIVEN, True, cfg)
    else:
        _forward(program, shared, v, (v_b, v_s, v_h), first, last, v, states, updates, GIVEN, True, False, True, cfg)

"""Loads and stores the rows of one head. DIM is `cfg.dim` for q and k, and `cfg.v_dim` for v and the output."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import as_index, dot, narrow, store_narrow


class Head(NamedTuple):
    first: Any  # points at row 0
    stride: Any  # between rows


@triton.constexpr_function
def padded(dim, narrowest=16):
    return max(1 << (dim - 1).bit_length(), narrowest)


@triton.jit
def strided_head(array, offset, stride, DENSE_STRIDE: tl.constexpr, cfg: tl.constexpr):
    """`offset` and `stride` count in `cfg.unit`. A constant stride turns a tile's addresses into immediates."""
    row = DENSE_STRIDE if cfg.dense_rows else as_index(stride, cfg.far_rows) * cfg.unit
    return Head(array + offset * cfg.unit, as_index(row, cfg.far_rows))


@triton.jit
def dense_head(array, batch, head, size, HEADS: tl.constexpr, DIM: tl.constexpr, cfg: tl.constexpr):
    """Of a dense [B, size, HEADS, DIM] array."""
    return Head(array + (batch * size * HEADS + head) * DIM, as_index(HEADS * DIM, cfg.far_rows))


@triton.jit
def packed(rows, head, ROWS: tl.constexpr, DIM: tl.constexpr, cfg: tl.constexpr):
    """On the side of the queries, a dense [B, S, H, D] passes as [B, S * pack, H / pack, D], without a copy.

    This makes a tile's rows `cfg.pack` adjacent heads of each query.
    """
    if cfg.pack > 1:
        member = tl.arange(0, ROWS)[:, None] % cfg.pack
        rows = Head(rows.first + head * (cfg.pack - 1) * DIM + member * (DIM - rows.stride), rows.stride)
    return rows


@triton.jit
def _pointers(head, start, ROWS: tl.constexpr, DIM: tl.constexpr, cfg: tl.constexpr):
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(DIM, cfg.narrowest))[None, :]
    first = head.first + tl.cast(start, tl.int64) * head.stride
    if cfg.sweep:
        # The second term is a constant for each of a thread's loads, so it takes no registers between steps.
        rows_at_once: tl.constexpr = cfg.sweep // padded(DIM, cfg.narrowest)
        pointers = first + (row % rows_at_once * head.stride + column)
        pointers += (row // rows_at_once).to(tl.int64) * (rows_at_once * head.stride)
    else:
        pointers = first + (row * head.stride + column)
    return pointers


@triton.jit
def load_rows(head, start, real, ROWS: tl.constexpr, DIM: tl.constexpr, cfg: tl.constexpr):
    """[ROWS, DIM], padded. Rows that are not `real` read as zeros; None means that all are."""
    pointers = _pointers(head, start, ROWS, DIM, cfg)
    in_head = tl.arange(0, padded(DIM, cfg.narrowest))[None, :] < DIM
    if real is not None:
        rows = tl.load(pointers, real[:, None] & in_head, 0.0)
    elif padded(DIM, cfg.narrowest) > DIM:
        rows = tl.load(pointers, in_head, 0.0)
    else:
        rows = tl.load(pointers)
    return rows


@triton.jit
def load_outer(head, outer, DIM: tl.constexpr, cfg: tl.constexpr):
    """The rows that a program keeps. With `cfg.in_registers`, products need not read them from shared memory."""
    rows = load_rows(head, outer.start, outer.real, cfg.block_m, DIM, cfg)
    if cfg.in_registers:
        # Triton keeps an operand in registers only if it is itself a product.
        channel = tl.arange(0, padded(DIM, cfg.narrowest))
        identity = narrow(tl.where(channel[:, None] == channel[None, :], 1.0, 0.0), rows.dtype)
        rows = narrow(dot(rows, identity, None, "ieee"), rows.dtype)
    return rows


@triton.jit
def store_rows(head, start, size, rows, real, DIM: tl.constexpr, cfg: tl.constexpr):
    """Writes zeros in the rows that are not `real`."""
    pointers = _pointers(head, start, cfg.block_m, DIM, cfg)
    in_head = tl.arange(0, padded(DIM, cfg.narrowest))[None, :] < DIM
    inside = (start + tl.arange(0, cfg.block_m)[:, None] < size) & in_head
    store_narrow(pointers, tl.where(real[:, None], rows, 0.0), inside)

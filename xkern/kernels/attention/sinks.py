"""A sink is one more logit for each head, with a value of zero. All arrays are dense."""

import triton
import triton.language as tl

from xkern.kernels.attention.rows import padded
from xkern.kernels.numerics import INF, load_wide, store_narrow


@triton.jit
def with_sink(lse, sink):
    """The share of the weight that the keys keep, and the new LSE."""
    top = tl.maximum(lse, sink)
    base = tl.where(top == -INF, 0.0, top)
    keys = tl.exp(lse - base)
    total = keys + tl.exp(sink - base)
    return tl.where(total == 0, 0.0, tl.div_rn(keys, total)), tl.where(lse == -INF, sink, base + tl.log(total))


@triton.jit
def _locate(rows, size, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr):
    """ROWS consecutive rows of an output [B, size, HEADS, DIM], and their places in an LSE [B, HEADS, size]."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    token, column = row // HEADS, tl.arange(0, padded(DIM))[None, :]
    lse_at = (token // size * HEADS + row % HEADS) * size + token % size
    return row, lse_at, row[:, None] * DIM + column, (row < rows)[:, None] & (column < DIM)


@triton.jit
def forward(
    plain_out, plain_lse, sinks,
    rows, size,
    out, lse,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One program adds the sinks to ROWS rows of a result."""
    row, lse_at, at, mask = _locate(rows, size, HEADS, DIM, ROWS)
    values = load_wide(plain_out + at, mask)
    share, row_lse = with_sink(tl.load(plain_lse + lse_at, row < rows, 0.0), load_wide(sinks + row % HEADS, None))
    store_narrow(out + at, values * share[:, None], mask)
    tl.store(lse + lse_at, row_lse, row < rows)


@triton.jit
def backward(
    out, lse, grad, lse_grad, sinks,
    rows, size,
    terms, keys_lse,
    HAS_LSE_GRAD: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """One program gives ROWS terms [B, size, HEADS] of the sinks' gradient, and the LSE with -inf for no keys."""
    row, lse_at, at, mask = _locate(rows, size, HEADS, DIM, ROWS)
    outs, row_lse = load_wide(out + at, mask), tl.load(lse + lse_at, row < rows, 0.0)
    sink = load_wide(sinks + row % HEADS, None)
    no_keys = (row_lse == sink) & (tl.sum(tl.abs(outs), 1) == 0)
    pull = -tl.where(no_keys, 0.0, tl.sum(outs * load_wide(grad + at, mask), 1))
    if HAS_LSE_GRAD:
        pull += tl.load(lse_grad + lse_at, row < rows, 0.0)
    tl.store(terms + row, tl.where(sink == -INF, 0.0, tl.exp(sink - row_lse) * pull), row < rows)
    tl.store(keys_lse + lse_at, tl.where(no_keys, -INF, row_lse), row < rows)

"""Merges attention results over disjoint key sets.

A part is `out` [B, S, H, D] and its `lse`, one number for each (b, s, h) row. There is an optional
`lead` part with a dtype and strides of its own, and a `stack` of `count` further parts.
"""

import triton
import triton.language as tl

from xkern.kernels.numerics import INF, as_index, load_wide, store_narrow


@triton.jit
def _locate(rows, length, heads, ROWS: tl.constexpr, WIDE: tl.constexpr):
    row = as_index(tl.program_id(0), WIDE) * ROWS + tl.arange(0, ROWS)
    token = row // as_index(heads, WIDE)
    batch = token // as_index(length, WIDE)
    return row, row < rows, (batch, token - batch * length, row - token * heads)


@triton.jit
def _offset(where, batch_stride, token_stride, head_stride):
    return where[0] * batch_stride + where[1] * token_stride + where[2] * head_stride


@triton.jit
def _load_lse(pointers, live):
    """-inf for an empty part, however it is marked."""
    lse = tl.load(pointers, live, -INF)
    return tl.where(lse == INF, -INF, lse)


@triton.jit
def _load_out(pointers, mask, lse):
    return tl.where((lse == -INF)[:, None], 0.0, load_wide(pointers, mask))


@triton.jit
def _weight(lse, peak, to_log2):
    return tl.where(lse == -INF, 0.0, tl.exp2((lse - peak) * to_log2))


@triton.jit
def _absorb(state, out_pointers, lse_pointers, live, mask, to_log2):
    acc, peak, total = state
    lse = _load_lse(lse_pointers, live)
    new_peak = tl.maximum(peak, lse)
    old, new = _weight(peak, new_peak, to_log2), _weight(lse, new_peak, to_log2)
    acc = tl.fma(_load_out(out_pointers, mask, lse), new[:, None], acc * old[:, None])
    return acc, new_peak, total * old + new


@triton.jit
def merge(
    lead_out, lead_lse, stack_out, stack_lse, out_2, lse_2, out_3, lse_3, out_4, lse_4,
    rows, length, heads, count, to_log2, from_log2,
    lead_b, lead_s, lead_h, lead_lse_b, lead_lse_s, lead_lse_h,
    stack_n, stack_b, stack_s, stack_h, stack_lse_n, stack_lse_b, stack_lse_s, stack_lse_h,
    out_b, out_s, out_h, lse_b, lse_s, lse_h,
    out, lse,
    HAS_LEAD: tl.constexpr, STACKED: tl.constexpr, LOOSE: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, UNIT: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """One program merges ROWS rows. The result may overwrite the lead part.

    Unless STACKED, the stack holds one part, and LOOSE more with its strides come as arrays of their own.
    """
    _, live, where = _locate(rows, length, heads, ROWS, WIDE)
    lead_at = (_offset(where, lead_b, lead_s, lead_h) * UNIT)[:, None]
    lead_lse_at = _offset(where, lead_lse_b, lead_lse_s, lead_lse_h)
    part_at = (_offset(where, stack_b, stack_s, stack_h) * UNIT)[:, None]
    part_lse_at = _offset(where, stack_lse_b, stack_lse_s, stack_lse_h)
    out_at = (_offset(where, out_b, out_s, out_h) * UNIT)[:, None]
    merged_lse = tl.zeros([ROWS], tl.float32)
    for first in range(0, DIM + (DIM == 0), COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mask = live[:, None] & (column < DIM)
        state = (tl.zeros([ROWS, COLUMNS], tl.float32), tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32))
        if HAS_LEAD:
            state = _absorb(state, lead_out + lead_at + column, lead_lse + lead_lse_at, live, mask, to_log2)
        at = part_at + column
        if STACKED:
            for index in range(count):
                part = as_index(index, WIDE)
                part_lse = stack_lse + part * stack_lse_n + part_lse_at
                state = _absorb(state, stack_out + part * stack_n * UNIT + at, part_lse, live, mask, to_log2)
        else:
            outs, lses = (stack_out, out_2, out_3, out_4), (stack_lse, lse_2, lse_3, lse_4)
            for slot in tl.static_range(1 + LOOSE):
                state = _absorb(state, outs[slot] + at, lses[slot] + part_lse_at, live, mask, to_log2)
        acc, peak, total = state
        store_narrow(out + out_at + column, acc * tl.where(total == 0, 0.0, tl.div_rn(1.0, total))[:, None], mask)
        merged_lse = peak + tl.log2(total) * from_log2
    # In place, other warps may not have read their copy of the old LSE yet.
    tl.debug_barrier()
    tl.store(lse + _offset(where, lse_b, lse_s, lse_h), merged_lse, live)


@triton.jit
def _row_dot(out, grad, row, live, lse, DIM: tl.constexpr, COLUMNS: tl.constexpr):
    total = tl.zeros(row.shape, tl.float32)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        at, mask = row[:, None] * DIM + column, live[:, None] & (column < DIM)
        total += tl.sum(_load_out(out + at, mask, lse) * load_wide(grad + at, mask), 1)
    return total


@triton.jit
def _tally(state, lse, agreement, to_log2):
    peak, total, weighted = state
    new_peak = tl.maximum(peak, lse)
    old, new = _weight(peak, new_peak, to_log2), _weight(lse, new_peak, to_log2)
    return new_peak, total * old + new, weighted * old + agreement * new


@triton.jit
def _store_gradients(
    grad, part_grad, part_lse_grad, row, live, lse, pull, state, to_log2,
    DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    share = tl.where(lse == -INF, 0.0, _weight(lse, state[0], to_log2) / state[1])
    tl.store(part_lse_grad, tl.where(lse == -INF, 0.0, share * pull), live)
    for first in range(0, DIM, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        at, mask = row[:, None] * DIM + column, live[:, None] & (column < DIM)
        store_narrow(part_grad + at, _load_out(grad + at, mask, lse) * share[:, None], mask)


@triton.jit
def merge_backward(
    grad, lse_grad, lead_out, lead_lse, stack_out, stack_lse,
    rows, length, heads, count, to_log2, to_ln, lse_b, lse_s, lse_h,
    lead_grad, lead_lse_grad, stack_grad, stack_lse_grad,
    HAS_LEAD: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    """One program gives every part's gradients for ROWS rows. All arrays are dense.

    The merged output is recomputed, since the stored one has been rounded.
    """
    row, live, where = _locate(rows, length, heads, ROWS, WIDE)
    lse_at = _offset(where, lse_b, lse_s, lse_h)
    state = (tl.full([ROWS], -INF, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32))
    if HAS_LEAD:
        first_lse = _load_lse(lead_lse + lse_at, live)
        first_agreement = _row_dot(lead_out, grad, row, live, first_lse, DIM, COLUMNS)
        state = _tally(state, first_lse, first_agreement, to_log2)
    for index in range(count):
        skip = as_index(index, WIDE) * rows
        lse = _load_lse(stack_lse + skip + lse_at, live)
        state = _tally(state, lse, _row_dot(stack_out + skip * DIM, grad, row, live, lse, DIM, COLUMNS), to_log2)
    mean = state[2] / state[1]
    incoming = tl.load(lse_grad + lse_at, live, 0.0)
    if HAS_LEAD:
        first_pull = (first_agreement - mean) * to_ln + incoming
        _store_gradients(
            grad, lead_grad, lead_lse_grad + lse_at, row, live, first_lse, first_pull, state, to_log2,
            DIM, COLUMNS,
        )  # fmt: skip
    for index in range(count):
        skip = as_index(index, WIDE) * rows
        lse = _load_lse(stack_lse + skip + lse_at, live)
        pull = (_row_dot(stack_out + skip * DIM, grad, row, live, lse, DIM, COLUMNS) - mean) * to_ln + incoming
        _store_gradients(
            grad, stack_grad + skip * DIM, stack_lse_grad + skip + lse_at, row, live, lse, pull, state,
            to_log2, DIM, COLUMNS,
        )  # fmt: skip

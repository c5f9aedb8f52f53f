"""Window means over packed sequences. Bounds from `cu_seqlens` are clamped, so wrong ones stay inside the arrays."""

import triton
import triton.language as tl

from xkern.kernels.numerics import load_wide, store_narrow


@triton.jit
def _bounds(cu_seqlens, sequence, tokens):
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence).to(tl.int64), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence + 1).to(tl.int64), start), tokens)
    return start, end - start


@triton.jit
def _window_count(window, length, kernel_size, stride, KEEP_TAIL: tl.constexpr):
    """How many tokens a window averages; 0 if the sequence has no such window."""
    remaining = length - window * stride
    count = tl.where(remaining >= kernel_size, kernel_size, 0)
    if KEEP_TAIL:
        is_tail = (remaining > 0) & (remaining < kernel_size) & ((window == 0) | (remaining + stride > kernel_size))
        count = tl.where(is_tail, remaining, count)
    return count.to(tl.int32)


@triton.jit
def _find_sequence(cu_seqlens, sequences, search_steps, token):
    """The last sequence that starts at or before each token, or sequence 0."""
    found = (token * 0).to(tl.int32)
    for step in range(search_steps):
        candidate = found + (1 << (search_steps - 1 - step))
        exists = candidate < sequences
        found = tl.where(exists & (tl.load(cu_seqlens + candidate, exists, 0) <= token), candidate, found)
    return found


@triton.jit
def forward(
    x, cu_seqlens,
    tokens, windows, fill, row_stride,
    means,
    CHANNELS: tl.constexpr, DENSE: tl.constexpr, UNIT: tl.constexpr,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, KEEP_TAIL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program computes a [ROWS, COLUMNS] tile of `means` [B, windows, CHANNELS] from `x` [tokens, CHANNELS]."""
    program = tl.program_id(0)
    column_tiles: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    row_tiles = tl.cdiv(windows, ROWS)
    sequence = (program // column_tiles // row_tiles).to(tl.int64)
    window = (program // column_tiles % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start, length = _bounds(cu_seqlens, sequence, tokens)
    count = _window_count(window, length, KERNEL, STRIDE, KEEP_TAIL)
    row = CHANNELS if DENSE else tl.cast(row_stride, tl.int64) * UNIT
    first = x + (start + window * STRIDE) * row + column
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    # Overlapping windows read a token in consecutive iterations, while it is still in the L1 cache.
    overlaps: tl.constexpr = (KERNEL + STRIDE - 1) // STRIDE
    for step in tl.range(overlaps * min(KERNEL, STRIDE), loop_unroll_factor=8):
        token = step % overlaps * STRIDE + step // overlaps
        total += load_wide(first + tl.cast(token, tl.int64) * row, (token < count) & (column < CHANNELS))
    mean = tl.where(count > 0, tl.div_rn(total, tl.maximum(count, 1).to(tl.float32)), fill)
    destination = means + (sequence * windows + window) * CHANNELS + column
    store_narrow(destination, mean, (window < windows) & (column < CHANNELS))


@triton.jit
def forward_in_parts(
    x, cu_seqlens,
    tokens, windows, fill, row_stride, kernel_size, stride, parts,
    shares,
    CHANNELS: tl.constexpr, UNIT: tl.constexpr, KEEP_TAIL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """For long windows. One program gives COLUMNS of `shares` [B * windows, parts, CHANNELS], which sum to means."""
    column_tiles: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    share = tl.program_id(0).to(tl.int64) // column_tiles
    part, window, sequence = share % parts, share // parts % windows, share // parts // windows
    column = tl.program_id(0) % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    start, length = _bounds(cu_seqlens, sequence, tokens)
    count = _window_count(window, length, kernel_size, stride, KEEP_TAIL)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(part.to(tl.int32) * ROWS, count, parts * ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        source = x + (start + window * stride + token) * row_stride * UNIT + column[None, :]
        total += load_wide(source, (token < count) & (column[None, :] < CHANNELS))
    mean = tl.div_rn(tl.sum(total, 0), tl.maximum(count, 1).to(tl.float32))
    tl.store(shares + share * CHANNELS + column, tl.where((count == 0) & (part == 0), fill, mean), column < CHANNELS)


@triton.jit
def backward(
    grad, cu_seqlens,
    tokens, windows, sequences, search_steps, kernel_size, stride,
    x_grad,
    CHANNELS: tl.constexpr,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, KEEP_TAIL: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program computes a tile of `x_grad` [tokens, CHANNELS]. Each token gathers from its windows.

    KERNEL and STRIDE are 0 for long windows, whose sizes come as scalars.
    """
    if KERNEL:
        kernel_size, stride = KERNEL, STRIDE
    program = tl.program_id(0)
    column_tiles: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    token = (program // column_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sequence = _find_sequence(cu_seqlens, sequences, search_steps, token)
    start, length = _bounds(cu_seqlens, sequence, tokens)
    position = token - start
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    overlaps = tl.cdiv(kernel_size, stride)
    for earlier in range(overlaps if KERNEL else tl.minimum(overlaps, windows)):
        window = tl.minimum(position // stride, windows - 1) - earlier
        count = _window_count(window, length, kernel_size, stride, KEEP_TAIL)
        covers = (position >= 0) & (window >= 0) & (position - window * stride < count)
        source = grad + (sequence.to(tl.int64) * windows + window) * CHANNELS + column
        share = tl.div_rn(1.0, tl.maximum(count, 1).to(tl.float32))
        total += load_wide(source, covers & (column < CHANNELS)) * share
    store_narrow(x_grad + token * CHANNELS + column, total, (token < tokens) & (column < CHANNELS))


@triton.jit
def _equal_rows(row, packing, windows, heads):
    """Where a row's means start, whether it lies in a sequence at all, and how many rows from it on are the same."""
    cu_seqlens, sequences, search_steps, tokens = packing
    head = row // tokens
    token = row - head * tokens
    sequence = _find_sequence(cu_seqlens, sequences, search_steps, token)
    start, length = _bounds(cu_seqlens, sequence, tokens)
    packed = (start <= token) & (token < start + length)
    end = tl.where(packed, start + length, tl.where(token < start, start, tokens))
    return sequence.to(tl.int64) * windows * heads + head, packed, end - token


@triton.jit
def spread(
    means, cu_seqlens,
    tokens, windows, heads, sequences, search_steps,
    out,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """One program writes ROWS * COLUMNS elements of `out` [heads, tokens, windows] from `means` [B, windows, heads].

    Rows of odd length are not aligned, but eight of them together are. Where all ROWS rows are equal,
    the program writes one stretch of that eight-row pattern again and again, with wide stores.
    """
    program = tl.program_id(0)
    column_tiles = tl.cdiv(windows, COLUMNS)
    first_row = (program // column_tiles).to(tl.int64) * ROWS
    packing = cu_seqlens, sequences, search_steps, tokens
    first_mean, packed, count = _equal_rows(first_row, packing, windows, heads)
    if packed & (count >= ROWS):
        period = windows * 8
        position = program % column_tiles * (COLUMNS * 8) + tl.arange(0, COLUMNS * 8)
        values = tl.load(means + first_mean + (position % windows).to(tl.int64) * heads)
        for group in tl.static_range(ROWS // 8):
            tl.store(out + (first_row // 8 + group) * period + position, values, position < period)
    else:
        column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
        row, end = first_row, tl.minimum(first_row + ROWS, tl.cast(heads, tl.int64) * tokens)
        while row < end:
            first_mean, packed, count = _equal_rows(row, packing, windows, heads)
            line = load_wide(means + first_mean + column.to(tl.int64) * heads, column < tl.where(packed, windows, 0))
            count = tl.minimum(count, end - row)
            for step in range(count):
                store_narrow(out + (row + step) * windows + column, line, column < windows)
            row += count


@triton.jit
def collect(
    grad, cu_seqlens,
    tokens, windows, heads, splits,
    sums,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The transpose of `spread`. One program sums one of `splits` shares of a sequence's rows of `grad`.

    `sums` is [B, splits, windows, heads].
    """
    program = tl.program_id(0).to(tl.int64)
    column_tiles = tl.cdiv(windows, COLUMNS)
    column = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head, share = program // column_tiles % heads, program // column_tiles // heads
    start, length = _bounds(cu_seqlens, share // splits, tokens)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(share % splits * ROWS, length, splits * ROWS):
        position = first + tl.arange(0, ROWS)[:, None]
        source = grad + (head * tokens + start + position) * windows + column
        total += load_wide(source, (position < length) & (column < windows))
    tl.store(sums + (share * windows + column) * heads + head, tl.sum(total, 0, keep_dims=True), column < windows)

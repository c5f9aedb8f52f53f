"""What the recurrences' kernels share: a chunk's rows, and the decay between them. `cfg` is a `ScanConfig`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import as_bits, as_float, dot, narrow

RESET, NORM_EPSILON = tl.constexpr(-128.0), tl.constexpr(1e-6)
# The rows of a chunk's `factors`. The first three turn q into Q_in, and k into K_in and K_out. HIGH and LOW are the two
# terms of a scalar log decay's sum from the chunk's start.
Q_IN, K_IN, K_OUT, BETA = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
HIGH, LOW, Q_NORM, K_NORM, FACTORS = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)


class Chunk(NamedTuple):
    batch: Any
    token: Any  # within the sequence
    at: Any  # the same within the whole batch
    inside: Any
    real: Any  # and not padding
    starts: Any  # a document


@triton.jit
def chunk_of(marks, batch, number, size, cfg: tl.constexpr):
    token = tl.cast(number, tl.int64) * cfg.chunk + tl.arange(0, cfg.chunk)
    at, inside = batch * size + token, token < size
    real, starts = inside, token < 0
    if cfg.marked:
        mark = tl.load(marks + at, inside, -1)
        real, starts = mark >= 0, mark == 1
    return Chunk(batch, token, at, inside, real, starts)


@triton.jit
def operand(x, cfg: tl.constexpr):
    """Of a product. Beside fp16 inputs it is fp32, since a state has no bound."""
    if not cfg.bf16 and cfg.products == "tf32":  # tensor cores would truncate it
        x = tl.where(x == x, as_float((as_bits(x) + 0x1000) & -0x2000), x)
    return narrow(x, tl.bfloat16 if cfg.bf16 else tl.float32)


@triton.jit
def times(a, b, cfg: tl.constexpr):
    return dot(a, b, None, cfg.products)


@triton.jit
def load_strided(array, strides, chunk, head, column, DIM: tl.constexpr, cfg: tl.constexpr):
    """Of [B, S, heads, DIM], in its own type. Padding reads as zeros."""
    rows = array + (chunk.batch * strides[0] + chunk.token * strides[1] + head * strides[2]) * cfg.unit
    return tl.load(rows[:, None] + column[None, :], chunk.real[:, None] & (column < DIM)[None, :], 0.0)


@triton.jit
def as_operand(x, cfg: tl.constexpr):
    """Of something just loaded, which in bf16 can then go straight to shared memory."""
    return x if cfg.bf16 else x.to(tl.float32)


@triton.jit
def dense_rows(array, chunk, head, column, HEADS: tl.constexpr, DIM: tl.constexpr):
    return (array + (chunk.at * HEADS + head) * DIM)[:, None] + column[None, :]


@triton.jit
def load_dense(array, chunk, head, column, DIM: tl.constexpr, cfg: tl.constexpr):
    mask = chunk.real[:, None] & (column < DIM)[None, :]
    return tl.load(dense_rows(array, chunk, head, column, cfg.heads, DIM), mask, 0.0)


@triton.jit
def store_dense(array, values, chunk, head, column, HEADS: tl.constexpr, DIM: tl.constexpr):
    """Padding gets zeros."""
    values = narrow(tl.where(chunk.real[:, None], values, 0.0), array.dtype.element_ty)
    tl.store(
        dense_rows(array, chunk, head, column, HEADS, DIM), values, chunk.inside[:, None] & (column < DIM)[None, :]
    )


@triton.jit
def _state_tile(states, index, column, cfg: tl.constexpr):
    """The pointers and the mask of some columns of one of many [K, V] states."""
    row = tl.arange(0, cfg.key_width)[:, None]
    at = states + index * (cfg.dim * cfg.v_dim) + (row * cfg.v_dim + column[None, :])
    return at, (row < cfg.dim) & (column < cfg.v_dim)[None, :]


@triton.jit
def load_state(states, index, column, cfg: tl.constexpr):
    at, mask = _state_tile(states, index, column, cfg)
    return tl.load(at, mask, 0.0)


@triton.jit
def store_state(states, index, column, state, cfg: tl.constexpr):
    at, mask = _state_tile(states, index, column, cfg)
    tl.store(at, state, mask)


@triton.jit
def kept_state(states, index, channel, column, cfg: tl.constexpr):
    """The same for the states that the scans keep for the gradients, which are [V, K]."""
    at = states + index * (cfg.dim * cfg.v_dim) + (column * cfg.dim + channel)
    return at, (channel < cfg.dim) & (column < cfg.v_dim)


@triton.jit
def load_factor(factors, index, ROW: tl.constexpr, cfg: tl.constexpr):
    return tl.load(factors + (index * FACTORS + ROW) * cfg.chunk + tl.arange(0, cfg.chunk))


@triton.jit
def starting_state(program, given, GIVEN: tl.constexpr, IDENTITY: tl.constexpr, cfg: tl.constexpr):
    """Which of many states this program takes, its columns, and their first values, which are otherwise zero."""
    BLOCKS: tl.constexpr = (cfg.v_dim + cfg.columns - 1) // cfg.columns
    index = program.to(tl.int64) // BLOCKS
    column = program % BLOCKS * cfg.columns + tl.arange(0, cfg.columns)
    if GIVEN:
        state = load_state(given, index, column, cfg)
    elif IDENTITY:
        state = tl.where(tl.arange(0, cfg.key_width)[:, None] == column[None, :], 1.0, 0.0)
    else:
        state = tl.zeros([cfg.key_width, cfg.columns], tl.float32)
    return index, column, state


@triton.jit
def square(array, index, TRANSPOSED: tl.constexpr, cfg: tl.constexpr):
    """The pointers of one chunk's matrix."""
    row, column = rows_and_columns(cfg)
    return (
        array + index * (cfg.chunk * cfg.chunk) + (column * cfg.chunk + row if TRANSPOSED else row * cfg.chunk + column)
    )


@triton.jit
def inverse_norm(x, cfg: tl.constexpr):
    """[chunk]. The rows themselves stay as they are, since rounding them again would change their length."""
    factor = tl.full([x.shape[0]], 1.0, tl.float32)
    if cfg.normalize:
        factor = tl.div_rn(factor, tl.sqrt_rn(tl.sum(x * x, 1) + NORM_EPSILON))
    return factor


@triton.jit
def rows_and_columns(cfg: tl.constexpr):
    return tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]

"""What the recurrences' kernels share: a chunk's rows, and the decay between them. `cfg` is a `ScanConfig`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.numerics import dot, load_wide, narrow, widen

RESET, NORM_EPSILON = tl.constexpr(-128.0), tl.constexpr(1e-6)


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
def starting_state(given, GIVEN: tl.constexpr, IDENTITY: tl.constexpr, cfg: tl.constexpr):
    """Which of many states this program takes, its columns, and their first values, which are otherwise zero."""
    BLOCKS: tl.constexpr = (cfg.v_dim + cfg.columns - 1) // cfg.columns
    index = tl.program_id(0).to(tl.int64) // BLOCKS
    column = tl.program_id(0) % BLOCKS * cfg.columns + tl.arange(0, cfg.columns)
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
def log_decay(g, chunk, head, cfg: tl.constexpr):
    """[chunk, key_width] or [chunk, 1], and where the state is forgotten. Padding has 0."""
    if cfg.by_channel:
        column = tl.arange(0, cfg.key_width)
        mask = chunk.real[:, None] & (column < cfg.dim)[None, :]
        values = load_wide(dense_rows(g, chunk, head, column, cfg.heads, cfg.dim), mask)
    elif cfg.decays:
        values = load_wide(g + chunk.at * cfg.heads + head, chunk.real)[:, None]
    else:
        values = tl.zeros([cfg.chunk, 1], tl.float32)
    forgets = chunk.starts[:, None] | (values < RESET)
    return tl.where(forgets, RESET, values), forgets


@triton.jit
def rows_and_columns(cfg: tl.constexpr):
    return tl.arange(0, cfg.chunk)[:, None], tl.arange(0, cfg.chunk)[None, :]


@triton.jit
def chosen_sums(chosen, x):
    """Row i is the sum of the rows t of `x` where `chosen[i, t]`. Three bf16 terms hold an fp32 number."""
    if x.shape[1] == 1:
        total = tl.sum(tl.where(chosen, tl.sum(x, 1)[None, :], 0.0), 1)[:, None]
    else:
        ones, total = narrow(tl.where(chosen, 1.0, 0.0), tl.bfloat16), tl.zeros_like(x)
        high = narrow(x, tl.bfloat16)
        middle = narrow(x - widen(high), tl.bfloat16)
        total = dot(ones, narrow(x - widen(high) - widen(middle), tl.bfloat16), total, "tf32")
        total = dot(ones, high, dot(ones, middle, total, "tf32"), "tf32")
    return total


@triton.jit
def decay_to_the_ends(logs, cfg: tl.constexpr):
    """From the chunk's start through each token, and from after it to the end."""
    row, column = rows_and_columns(cfg)
    return tl.exp(chosen_sums(column <= row, logs)), tl.exp(chosen_sums(column > row, logs))


@triton.jit
def halves(level, later, earlier):
    """Whether one token is in the second half of a block, and the other in its first. A half has 2^level tokens."""
    return (later >> level == (earlier >> level) + 1) & ((later >> level) % 2 == 1)


@triton.jit
def level_weight(logs, level, TRANSPOSED: tl.constexpr, cfg: tl.constexpr):
    """The decay from token j to a later i is the sum over the levels of `weight[i, j] * factor[i] * factor[j]`."""
    row, column = rows_and_columns(cfg)
    if cfg.by_channel:
        weight = tl.where(halves(level, column, row) if TRANSPOSED else halves(level, row, column), 1.0, 0.0)
    elif TRANSPOSED:
        weight = tl.where(column > row, tl.exp(chosen_sums(column > row, tl.where(row <= column, logs, 0.0))), 0.0)
    else:
        weight = tl.where(row > column, tl.exp(chosen_sums(column <= row, tl.where(row > column, logs, 0.0))), 0.0)
    return weight


@triton.jit
def level_factor(logs, level, cfg: tl.constexpr):
    """The decay between a token and the middle of its block, so that no exponent is positive."""
    factor = 1.0
    if cfg.by_channel:
        row, column = rows_and_columns(cfg)
        between = tl.where((row >> level) % 2 == 1, column <= row, column > row) & (row >> level == column >> level)
        factor = tl.exp(chosen_sums(between, logs))
    return factor

"""Carries a state through the pieces of a sequence, each of which is affine in it: `after = M before + E`."""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import load_state, starting_state, store_state


@triton.jit
def _product(matrix, before, column, TRANSPOSED: tl.constexpr, cfg: tl.constexpr):
    """A few rows of the state at a time, read back from memory, since a whole M may not fit. TF32 is too coarse."""
    STEP: tl.constexpr = min(cfg.key_width, 32)
    row, total = tl.arange(0, cfg.key_width)[:, None], tl.zeros([cfg.key_width, cfg.columns], tl.float32)
    for start in range(0, cfg.dim, STEP):
        inner = start + tl.arange(0, STEP)
        at = inner[None, :] * cfg.dim + row if TRANSPOSED else row * cfg.dim + inner[None, :]
        factors = tl.load(matrix + at, (row < cfg.dim) & (inner < cfg.dim)[None, :], 0.0)
        inside = (inner < cfg.dim)[:, None] & (column < cfg.v_dim)[None, :]
        rows = tl.load(before + (inner[:, None] * cfg.v_dim + column[None, :]), inside, 0.0)
        total = tl.dot(factors, rows, total, input_precision="ieee")
    return total


@triton.jit
def fold(
    factors, terms, given,
    sequences, count,
    result, befores,
    GIVEN: tl.constexpr, VALUES: tl.constexpr, BACKWARDS: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program takes some columns of one state through `count` pieces, and writes the state before each.

    It starts from zero, from a GIVEN state, or from the identity if there are no VALUES, and so no E. BACKWARDS, it
    takes the last piece first, and each M transposed.
    """
    sequence, column, state = starting_state(tl.program_id(0), given, GIVEN, not VALUES, cfg)
    for turn in range(count):
        index = tl.cast(count - 1 - turn if BACKWARDS else turn, tl.int64) * sequences + sequence
        store_state(befores, index, column, state, cfg)
        if cfg.delta:
            tl.debug_barrier()  # other threads read those rows back
            matrix, before = factors + index * (cfg.dim * cfg.dim), befores + index * (cfg.dim * cfg.v_dim)
            state = _product(matrix, before, column, BACKWARDS, cfg)
        else:
            state *= tl.load(factors + index)
        if VALUES:
            state += load_state(terms, index, column, cfg)
    store_state(result, sequence, column, state, cfg)

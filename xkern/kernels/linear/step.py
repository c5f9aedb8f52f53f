"""One token of a recurrence, in fp32. It reads and writes the state once."""

import triton
import triton.language as tl

from xkern.kernels.linear.chunks import NORM_EPSILON, starting_state, store_state
from xkern.kernels.numerics import load_wide, store_narrow


@triton.jit
def _vector(first, present, cfg: tl.constexpr):
    row = tl.arange(0, cfg.key_width)
    x = load_wide(first + row, row < cfg.dim * present)
    if cfg.normalize:
        x *= tl.div_rn(1.0, tl.sqrt_rn(tl.sum(x * x) + NORM_EPSILON))
    return x[:, None]


@triton.jit
def step(
    q, k, v, g, beta, marks, first,
    q_b, q_h, k_b, k_h, v_b, v_h, scale,
    last, out,
    GIVEN: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program takes `cfg.columns` columns of one head's state. Only the sign of a mark counts."""
    sequence, column, state = starting_state(tl.program_id(0), first, GIVEN, False, cfg)
    batch, head, row = sequence // cfg.heads, sequence % cfg.heads, tl.arange(0, cfg.key_width)
    key_head = head // (cfg.heads // cfg.key_heads)
    present = tl.where(tl.load(marks + batch) >= 0, 1, 0) if cfg.marked else tl.full([], 1, tl.int32)
    if cfg.by_channel:
        state *= tl.exp(load_wide(g + sequence * cfg.dim + row, row < cfg.dim * present))[:, None]
    elif cfg.decays:
        state *= tl.exp(load_wide(g + sequence, present != 0))
    key = _vector(k + (batch * k_b + key_head * k_h) * cfg.unit, present, cfg)
    u = load_wide(v + (batch * v_b + head * v_h) * cfg.unit + column, column < cfg.v_dim * present)
    if cfg.delta:
        u = load_wide(beta + sequence, present != 0) * (u - tl.sum(state * key, 0))
    state = tl.fma(key, u[None, :], state)
    query = _vector(q + (batch * q_b + key_head * q_h) * cfg.unit, present, cfg)
    store_narrow(out + sequence * cfg.v_dim + column, tl.sum(state * query, 0) * scale, column < cfg.v_dim)
    store_state(last, sequence, column, state, cfg)

"""A producer's copies of a chunk's tokens, with zeros for padding."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from xkern.kernels.hopper import pipes, tiles


@gluon.jit
def padding_of(marks, batch, number, size, cfg: gl.constexpr):
    """The row to copy from, and the rows to clear. A chunk of padding alone is read past the end, which gives zeros."""
    start = number * cfg.chunk
    token = start + gl.arange(0, cfg.chunk, pipes.spread(1))
    padding = token < 0
    if cfg.marked:
        mark = gl.load(marks + batch.to(gl.int64) * size + token, token < size, -1)
        has_tokens = gl.max(mark, 0) >= 0
        start, padding = gl.where(has_tokens, start, size), (mark < 0) & (token < size) & has_tokens
    return start, padding


@gluon.jit
def fill(pipe, count, of_tokens, others, padding, spare_barrier, cfg: gl.constexpr):
    slot = pipes.claim(pipe, count)
    if cfg.marked:
        tiles.fill_and_clear(pipe, slot, of_tokens, others, padding, spare_barrier)
    else:
        tiles.fill(pipe, slot, of_tokens + others)

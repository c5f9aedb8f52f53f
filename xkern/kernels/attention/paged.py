"""Reads keys and values through a page table. The batch stride of k and v is then that of their pages."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from xkern.kernels.attention.masks import Tokens
from xkern.kernels.attention.rows import load_rows, padded


class Pages(NamedTuple):
    table: Any  # points at one sequence's row
    width: Any  # of the table
    in_cache: Any  # how many there are
    k_stride: Any
    v_stride: Any


@triton.jit
def pages_of(page_table, page_count, batch, k_size, k_b, v_b, cfg: tl.constexpr):
    width = (k_size - 1) // cfg.page_size + 1 if cfg.page_size else 0
    return Pages(page_table + batch * width, width, page_count, k_b, v_b)


@triton.jit
def _load_slots(head, page_start, tokens, DIM: tl.constexpr, cfg: tl.constexpr):
    rows = head.first + page_start * cfg.unit + (tokens.position % cfg.page_size).to(tl.int64) * head.stride
    column = tl.arange(0, padded(DIM, cfg.narrowest))[None, :]
    return tl.load(rows[:, None] + column, tokens.real[:, None] & (column < DIM), 0.0)


@triton.jit
def load_keys(k_head, v_head, pages, tokens, cfg: tl.constexpr):
    """A tile's keys and values, and its tokens, in which a page outside the cache has become empty slots."""
    if cfg.page_size:
        # Masked by the ids, this load would wait for theirs, and the keys' would be a third in the chain.
        entry = tokens.position // cfg.page_size
        page = tl.load(pages.table + entry, entry < pages.width, -1).to(tl.int64)
        real = tokens.real & (page >= 0) & (page < pages.in_cache)
        tokens = Tokens(tokens.start, tokens.offset, tokens.position, tl.where(real, tokens.segment, -1), real)
        key = _load_slots(k_head, page * pages.k_stride, tokens, cfg.dim, cfg)
        value = _load_slots(v_head, page * pages.v_stride, tokens, cfg.v_dim, cfg)
    else:
        key = load_rows(k_head, tokens.start, tokens.real, cfg.block_n, cfg.dim, cfg)
        value = load_rows(v_head, tokens.start, tokens.real, cfg.block_n, cfg.v_dim, cfg)
    return key, value, tokens

"""Turns each query's block indices into tile lists. An entry is a tile and its choosers, a bit for each query."""

import triton
import triton.language as tl

from xkern.kernels.attention.traversal import Band, band_span


@triton.jit
def _indices_of(indices, program, q_size, choices, QUERIES: tl.constexpr):
    """A tile's number, its part of dense `indices` [B * Hkv, q_size, choices], and how many queries it has."""
    tiles = tl.cdiv(q_size, QUERIES)
    tile = (program % tiles).to(tl.int32)
    first = indices + (program // tiles * q_size + tile * QUERIES) * choices
    return tile, first, tl.minimum(q_size - tile * QUERIES, QUERIES)


@triton.jit
def _distinct(indices, entry, queries, choices, blocks):
    """The entries' blocks, their choosers, and whether each entry is the first to name a block that exists."""
    block = tl.load(indices + entry, entry < queries * choices, -1)
    earliest, choosers = tl.zeros_like(entry) + queries * choices, tl.zeros_like(entry)
    for behind in range(queries):
        end = (queries - behind) * choices
        for step in tl.range(choices, loop_unroll_factor=8):
            earliest = tl.where(block == tl.load(indices + (end - 1 - step)), end - 1 - step, earliest)
        choosers = (choosers << 1) | (earliest < end).to(tl.int32)
    return block.to(tl.int32), choosers, (earliest == entry) & (block >= 0) & (block < blocks)


@triton.jit
def list_by_queries(
    indices,
    q_size, choices, k_length, low, high, list_width,
    lists,
    CHUNK: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program lists the key tiles of one tile of queries, in the order of `list_tiles`."""
    QUERIES: tl.constexpr = cfg.block_m // cfg.pack
    PIECES: tl.constexpr = cfg.block_size // cfg.block_n
    EVERYONE: tl.constexpr = -1 if QUERIES == 32 else (1 << QUERIES) - 1
    program = tl.program_id(0).to(tl.int64)
    tile, mine, queries = _indices_of(indices, program, q_size, choices, QUERIES)
    first, full_first, full_end, end = band_span(tile, Band(q_size * cfg.pack, k_length, low, high), cfg)
    row, full_count, edge_count = lists + program * list_width, tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    for start in range(0, queries * choices, CHUNK):
        entry = start + tl.arange(0, CHUNK)
        block, choosers, is_new = _distinct(mine, entry, queries, choices, tl.cdiv(k_length, cfg.block_size))
        for piece in range(PIECES):
            inner = block * PIECES + piece
            needed = is_new & (inner >= first) & (inner < end)
            full = needed & (inner >= full_first) & (inner < full_end) & (choosers == EVERYONE) & (not cfg.segmented)
            is_full, is_edge = full.to(tl.int32), (needed & ~full).to(tl.int32)
            place = tl.where(full, full_count + tl.cumsum(is_full), list_width // 2 - edge_count - tl.cumsum(is_edge))
            tl.store(row + 2 * place, inner, needed)
            tl.store(row + 2 * place + 1, choosers, needed)
            full_count += tl.sum(is_full)
            edge_count += tl.sum(is_edge)
    tl.store(row, full_count)
    tl.store(row + 1, edge_count)


@triton.jit
def label_by_keys(
    indices,
    q_size, choices, blocks, unused,
    labels, entries,
    QUERIES: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """One program makes the entries of one tile of queries. Sorted by their labels, they list each block's visitors."""
    program = tl.program_id(0).to(tl.int64)
    tile, mine, queries = _indices_of(indices, program, q_size, choices, QUERIES)
    first_label = (program // tl.cdiv(q_size, QUERIES) * blocks).to(tl.int32)
    for start in range(0, QUERIES * choices, CHUNK):
        entry = start + tl.arange(0, CHUNK)
        block, choosers, is_new = _distinct(mine, entry, queries, choices, blocks)
        at, inside = program * QUERIES * choices + entry, entry < QUERIES * choices
        tl.store(labels + at, tl.where(is_new, first_label + block, unused), inside)
        tl.store(entries + 2 * at, tile, inside)
        tl.store(entries + 2 * at + 1, choosers, inside)

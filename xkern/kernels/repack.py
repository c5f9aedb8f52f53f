"""Copies up to three arrays into the messages of an all-to-all, or out of them.

A message is dense [ranks, B, shard + text, width], and each of its rows holds some heads of each array. On the token
side, an array has one shard's rows and all heads. On the head side, it has every shard's rows and one rank's heads.
"""

import triton
import triton.language as tl

from xkern.kernels.numerics import INF, load, load_wide, store_narrow


@triton.jit
def _position(rank, row, shard, length, cfg: tl.constexpr):
    """Of a shard's rows among all rows, and which are not padding."""
    if cfg.layout == "zigzag":
        image = row + tl.where(row < shard // 2, rank, 2 * cfg.ranks - 2 - rank) * (shard // 2)
    elif cfg.layout == "striped":
        image = row * cfg.ranks + rank
    else:
        image = rank * shard + row
    return tl.where(row < shard, image, length + row - shard), (row >= shard) | (image < length)


@triton.jit
def _head(rank, local, field: tl.constexpr, cfg: tl.constexpr):
    """Of a rank's head among all heads, and whether it is real. Padding repeats the nearest real one."""
    key = (field.first_key + local // field.local_members) * (cfg.ranks // cfg.repeats) + rank // cfg.repeats
    member = (field.first_member + local % field.local_members) * cfg.repeats + rank % cfg.repeats
    head = tl.minimum(key, field.keys - 1) * field.members + tl.minimum(member, field.members - 1)
    return head, (key < field.keys) & (member < field.members)


@triton.jit
def _move(source, target, strides, place, sizes, field: tl.constexpr, cfg: tl.constexpr):
    batch, row, rank, local = place
    batches, shard, text, length = sizes
    channel = tl.arange(0, triton.next_power_of_2(field.channels))[None, :]
    inside = (row < shard + text) & (channel < field.channels) & (local < field.local_keys * field.local_members)
    # Several places in the messages can stand for one in the array: a text row, or a key head that ranks share.
    if cfg.head_side:
        position, real = _position(rank, row, shard, length, cfg)
        head, shared = local, row >= shard
    else:
        head, real = _head(rank, local, field, cfg)
        position, shared = row, row >= 0
    COPIES: tl.constexpr = cfg.copies if cfg.head_side or field.members == 1 else 1
    is_first = ~shared | (rank % COPIES == 0)
    in_array = (batch * strides[0] + position * strides[1] + head * strides[2]) * cfg.unit + channel
    first_column = field.offset + local * field.channels
    in_message = ((rank * batches + batch) * (shard + text) + row) * field.width + first_column + channel
    if cfg.to_message:
        if cfg.head_side:
            wanted = real & is_first if field.is_gradient else real
        else:
            wanted = real if field.is_gradient else inside
        values = load(source + in_array, inside & wanted)
        if field.heads_first and not field.is_gradient:
            values = tl.where(wanted, values, -INF)
        tl.store(target + in_message, values, inside)
    elif field.is_gradient:
        wanted = inside & real & is_first
        total = load_wide(source + in_message, wanted)
        for copy in range(1, COPIES):
            further = copy * tl.cast(batches, tl.int64) * (shard + text) * field.width
            total += load_wide(source + further + in_message, wanted & shared)
        store_narrow(target + in_array, total, wanted)
    else:
        wanted = inside & real & is_first
        tl.store(target + in_array, load(source + in_message, wanted), wanted)


@triton.jit
def repack(
    source_0, source_1, source_2,
    b_0, s_0, h_0, b_1, s_1, h_1, b_2, s_2, h_2, batches, shard, text, length,
    target_0, target_1, target_2,
    field_0: tl.constexpr, field_1: tl.constexpr, field_2: tl.constexpr, cfg: tl.constexpr,
):  # fmt: skip
    """One program moves `cfg.rows` rows of one head of each field. Either the sources or the targets are one array."""
    program, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(shard + text, cfg.rows)
    local, rank, tile = program % cfg.heads, program // cfg.heads % cfg.ranks, program // (cfg.heads * cfg.ranks)
    row = tile % tiles * cfg.rows + tl.arange(0, cfg.rows)[:, None]
    # As columns, since the interpreter cannot broadcast the result of comparing scalars.
    place = tile // tiles, row, rank + 0 * row, local + 0 * row
    sizes = batches, shard, text, length
    _move(source_0, target_0, (b_0, s_0, h_0), place, sizes, field_0, cfg)
    if cfg.fields > 1:
        source, target = (source_0, target_1) if cfg.one_source else (source_1, target_0)
        _move(source, target, (b_1, s_1, h_1), place, sizes, field_1, cfg)
    if cfg.fields > 2:
        source, target = (source_0, target_2) if cfg.one_source else (source_2, target_0)
        _move(source, target, (b_2, s_2, h_2), place, sizes, field_2, cfg)

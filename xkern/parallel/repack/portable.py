"""Repacking in framework arithmetic. The messages are the kernel's, so ranks may differ in which they use."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xkern.framework import Array, Framework
from xkern.launch.plan import Run
from xkern.parallel import layouts
from xkern.parallel.heads import HeadSplit
from xkern.parallel.repack.messages import Field, Rows, local_heads


def _planned(function: Callable[..., Any]) -> Callable[..., Run]:
    """In the form of the kernel's functions, though there is nothing to plan."""
    return lambda fw, _example, *rest: lambda arrays: function(fw, arrays, *rest)


@_planned
def split_heads(fw: Framework, arrays: Sequence[Array], fields: Sequence[Field], split: HeadSplit) -> Array:
    xp, pieces = fw.xp, []
    for x, field in zip(arrays, fields, strict=True):
        head, real = heads_of(fw, fw.arange(split.ranks, x)[:, None], field, split, x)
        taken = xp.take(_rows_first(fw, x, field), head.reshape((-1,)), axis=2)
        if field.is_gradient:
            taken = xp.where(real.reshape((1, 1, -1, 1)), taken, 0.0)
        pieces.append(xp.moveaxis(taken.reshape((*taken.shape[:2], split.ranks, -1)), 2, 0))
    return fw.dense(xp.concat(pieces, axis=3))


def heads_of(fw: Framework, rank: int | Array, field: Field, split: HeadSplit, like: Array) -> tuple[Array, Array]:
    """A row of heads for each of a column of ranks, and which are real. Padding repeats the nearest real one."""
    xp, local, repeats = fw.xp, fw.arange(local_heads(field), like)[None], split.repeats
    key = (field.first_key + local // field.local_members) * (split.ranks // repeats) + rank // repeats
    member = (field.first_member + local % field.local_members) * repeats + rank % repeats
    head = xp.clip(key, 0, field.keys - 1) * field.members + xp.clip(member, 0, field.members - 1)
    return head, (key < field.keys) & (member < field.members)


@_planned
def join_rows(fw: Framework, message: Array, fields: Sequence[Field], rows: Rows) -> list[Array]:
    xp, arrays = fw.xp, []
    for field in fields:
        by_rank = xp.moveaxis(_columns(message, field), 0, 1)
        image = by_rank[:, :, : rows.shard].reshape((len(by_rank), rows.ranks * rows.shard, *by_rank.shape[3:]))
        image = layouts.from_ring_order(fw, image, rows.ranks, rows.layout, 1, rows.length)
        text = by_rank[:, :, rows.shard :]
        text = xp.sum(fw.cast(text, "float32"), axis=1) if field.is_gradient else text[:, 0]
        arrays.append(fw.dense(_rows_first(fw, xp.concat([image, fw.cast(text, fw.dtype(image))], axis=1), field)))
    return arrays


@_planned
def split_rows(fw: Framework, arrays: Sequence[Array], fields: Sequence[Field], rows: Rows) -> Array:
    xp, pieces = fw.xp, []
    for x, field in zip(arrays, fields, strict=True):
        flat = _rows_first(fw, x, field).reshape((len(x), rows.length + rows.text, -1))
        padding = -math.inf if field.heads_first and not field.is_gradient else 0
        image = fw.pad(flat[:, : rows.length], 1, 0, rows.ranks * rows.shard - rows.length, padding)
        image = layouts.to_ring_order(fw, image, rows.ranks, rows.layout, 1, 0)
        image = xp.moveaxis(image.reshape((len(x), rows.ranks, rows.shard, flat.shape[2])), 1, 0)
        text = flat[None, :, rows.length :]
        text = fw.pad(text, 0, 0, rows.ranks - 1) if field.is_gradient else xp.concat([text] * rows.ranks)
        pieces.append(xp.concat([image, text], axis=2))
    return fw.dense(xp.concat(pieces, axis=3))


@_planned
def join_heads(
    fw: Framework, messages: Sequence[Array], fields: Sequence[Field], split: HeadSplit, dtype: str
) -> Array:
    xp, grids, (_, batch, size, _), first = fw.xp, [], messages[0].shape, fields[0]
    for message, x in zip(messages, fields, strict=True):
        shape = split.ranks // split.repeats, split.repeats, batch, size, x.local_keys, x.local_members, x.channels
        grid = xp.permute_dims(_columns(message, x).reshape(shape), (2, 3, 4, 0, 5, 1, 6))
        grids.append(grid.reshape((batch, size, -1, x.local_members * split.repeats, x.channels)))
    grid = xp.concat(grids, axis=2 if fields[-1].first_key else 3)[:, :, : first.keys]
    if first.members == 1 and split.repeats > 1:
        grid = xp.sum(grid, axis=3, keepdims=True)
    joined = fw.cast(grid[:, :, :, : first.members], dtype).reshape((batch, size, -1, first.channels))
    return fw.dense(_rows_first(fw, joined, first))


def _columns(message: Array, field: Field) -> Array:
    """[ranks, B, rows, heads, channels]."""
    columns = message[..., field.offset : field.offset + local_heads(field) * field.channels]
    return columns.reshape((*message.shape[:3], local_heads(field), field.channels))


def _rows_first(fw: Framework, x: Array, field: Field) -> Array:
    """This also undoes itself."""
    return fw.xp.moveaxis(x, 1, 2) if field.heads_first else x

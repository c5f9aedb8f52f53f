"""Repacking by the shared kernel. Each function plans for arrays like the given ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import (
    ArraySpec,
    Launch,
    Output,
    Run,
    cdiv,
    dense_spec,
    live_strides,
    next_power_of_2,
    stride_unit,
)
from xkern.parallel.heads import HeadSplit
from xkern.parallel.repack.messages import MAX_FIELDS, Field, Rows, array_shape, local_heads

Fields = tuple[Field, ...]


@dataclass(frozen=True, kw_only=True)
class Config:
    head_side: bool
    to_message: bool
    one_source: bool
    fields: int
    ranks: int
    repeats: int
    layout: str
    copies: int  # of a text row on the head side, and of a key head on the token side
    heads: int  # the most that a rank has of any field
    rows: int
    unit: int


def split_heads(fw: Framework, arrays: Sequence[Array], fields: Fields, split: HeadSplit) -> Run:
    rows = _whole(split, arrays[0].shape[2 if fields[0].heads_first else 1])
    return _to_message(fw, arrays, fields, rows, split.repeats)


def split_rows(fw: Framework, arrays: Sequence[Array], fields: Fields, rows: Rows) -> Run:
    return _to_message(fw, arrays, fields, rows, None)


def join_rows(fw: Framework, message: Array, fields: Fields, rows: Rows) -> Run:
    batch, dtype = message.shape[1], fw.dtype(message)
    outputs = [Output(array_shape(x, batch, rows.length + rows.text, local_heads(x)), dtype) for x in fields]
    arrays = [dense_spec(x.shape, dtype) for x in outputs]
    launch = fw.launcher(_plan(arrays, outputs, fields, rows, None, to_message=False))
    return lambda message: launch(_filled([message]))[: len(fields)]


def join_heads(fw: Framework, messages: Sequence[Array], fields: Fields, split: HeadSplit, dtype: str) -> Run:
    _, batch, size, _ = messages[0].shape
    shape = array_shape(fields[0], batch, size, fields[0].keys * fields[0].members)
    arrays, outputs = [dense_spec(shape, dtype)] * len(fields), [Output(shape, dtype)]
    launch = fw.launcher(_plan(arrays, outputs, fields, _whole(split, size), split.repeats, to_message=False))
    return lambda messages: launch(_filled(messages))[0]


def _whole(split: HeadSplit, size: int) -> Rows:
    """On the token side, text rows are like any others."""
    return Rows(split.ranks, "contiguous", size, 0, size)


def _filled(items: Sequence[Array]) -> list[Array]:
    return [*items, *[None] * (MAX_FIELDS - len(items))]


def _to_message(fw: Framework, arrays: Sequence[Array], fields: Fields, rows: Rows, repeats: int | None) -> Run:
    specs = [fw.describe(x) for x in arrays]
    adjacent = [x if 1 in (x.strides[3], x.shape[3]) else dense_spec(x.shape, x.dtype) for x in specs]
    message = Output((rows.ranks, specs[0].shape[0], rows.shard + rows.text, fields[0].width), specs[0].dtype)
    launch, copies = fw.launcher(_plan(adjacent, [message], fields, rows, repeats, to_message=True)), adjacent != specs
    return lambda arrays: launch(_filled([*map(fw.unit_stride, arrays)] if copies else arrays))[0]


def _plan(
    arrays: Sequence[ArraySpec],
    outputs: list[Output],
    fields: Fields,
    rows: Rows,
    repeats: int | None,
    to_message: bool,
) -> Launch:
    """`repeats` is None on the head side."""
    strides = [0] * 3 * MAX_FIELDS
    for n, (array, field) in enumerate(zip(arrays, fields, strict=True)):
        batch, second, third, _ = live_strides(array)
        strides[3 * n : 3 * n + 3] = (batch, third, second) if field.heads_first else (batch, second, third)
    tile, batches, channels = tiles.STREAMING["repack"], arrays[0].shape[0], max(x.channels for x in fields)
    config = Config(
        head_side=repeats is None,
        to_message=to_message,
        one_source=len(outputs) > 1,
        fields=len(fields),
        ranks=rows.ranks,
        repeats=repeats or 1,
        layout=rows.layout,
        copies=repeats or (rows.ranks if rows.text else 1),
        heads=max(map(local_heads, fields)),
        rows=tile.elements // max(next_power_of_2(channels), 8),
        unit=1 if channels % 8 else stride_unit(strides),
    )
    arguments = {
        **{f"{'bsh'[n % 3]}_{n // 3}": stride // config.unit for n, stride in enumerate(strides)},
        **{f"field_{n}": fields[min(n, len(fields) - 1)] for n in range(MAX_FIELDS)},
        "batches": batches, "shard": rows.shard, "text": rows.text, "length": rows.length, "cfg": config,
    }  # fmt: skip
    programs = batches * cdiv(rows.shard + rows.text, config.rows) * rows.ranks * config.heads
    return Launch("repack.repack", programs, arguments, tuple(_filled(outputs)), tile.warps)

"""What a message holds. It is dense [ranks, B, shard + text, width], and each row has some heads of each field."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

MAX_FIELDS = 3


class Rows(NamedTuple):
    """How the ranks' shards make up the rows on the head side: `length` of theirs in order, and then the text."""

    ranks: int
    layout: str
    shard: int
    text: int
    length: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Field:
    """An array [B, S, keys * members, channels], of whose grid of heads each rank takes a rectangle.

    On the way out, a value's text goes to every rank, and a gradient's to the first. Gradients that meet are summed.
    """

    keys: int
    members: int  # of a key head's group
    first_key: int  # these four count a rank's own heads
    local_keys: int
    first_member: int
    local_members: int
    channels: int
    is_gradient: bool
    heads_first: bool  # the array is [B, H, S, 1], and its padding is -inf unless it is a gradient
    offset: int = 0  # in a row of the message
    width: int = 0


def local_heads(field: Field) -> int:
    return field.local_keys * field.local_members


def side_by_side(fields: Sequence[Field]) -> tuple[Field, ...]:
    sizes = [local_heads(field) * field.channels for field in fields]
    return tuple(dataclasses.replace(x, offset=sum(sizes[:n]), width=sum(sizes)) for n, x in enumerate(fields))


def array_shape(field: Field, batch: int, rows: int, heads: int) -> tuple[int, int, int, int]:
    return (batch, heads, rows, 1) if field.heads_first else (batch, rows, heads, field.channels)

"""Which global positions each rank holds, and the reordering between natural and ring order."""

from xkern import validate
from xkern.attention.spec import LAYOUTS
from xkern.framework import Array, Framework

_MOST_RANKS = 2**20


def chunks_per_rank(layout: str) -> int:
    return 2 if layout == "zigzag" else 1


def origins(layout: str, world_size: int, rank: int, shard: int) -> tuple[int, ...]:
    """The global position of the first row of each of a rank's equal chunks."""
    if layout == "zigzag":
        return rank * (shard // 2), (2 * world_size - 1 - rank) * (shard // 2)
    return (rank,) if layout == "striped" else (rank * shard,)


def pitch(layout: str, world_size: int) -> int:
    """The distance in global positions between neighbouring rows of a chunk."""
    return world_size if layout == "striped" else 1


def positions(fw: Framework, rows: Array, shard: int | Array, layout: str, world_size: int, rank: int | Array) -> Array:
    """The global positions of these rows of a rank's shard."""
    if layout == "zigzag" and world_size > 1:
        half = shard // 2
        return rows + fw.xp.where(rows < half, rank * half, (2 * world_size - 2 - rank) * half)
    return rows * world_size + rank if layout == "striped" else rows + rank * shard


def _check(fw: Framework, x: Array, world_size: int, layout: str, axis: int) -> int:
    validate.array(fw, "x", x)
    validate.integer("world_size", world_size, 1)
    if world_size > _MOST_RANKS:
        raise validate.invalid("world_size", world_size, "at most 2^20")
    validate.one_of("layout", layout, LAYOUTS)
    validate.integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise validate.invalid("axis", axis, f"an axis of x, which has {x.ndim}")
    return axis % x.ndim


def _split(x: Array, axis: int, *sizes: int) -> Array:
    return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _transposed(fw: Framework, x: Array, axis: int, rows: int, columns: int) -> Array:
    return fw.xp.moveaxis(_split(x, axis, rows, columns), axis, axis + 1).reshape(x.shape)


def _zigzag(fw: Framework, x: Array, axis: int, world_size: int, is_back: bool) -> Array:
    """Interleaves the first half's chunks with the second half's in reverse, or undoes that."""
    size, (pair, rank) = x.shape[axis] // (2 * world_size), (axis + is_back, axis + (not is_back))
    chunks = _split(x, axis, *((world_size, 2) if is_back else (2, world_size)), size)
    early, late = (fw.narrow(chunks, pair, n, 1) for n in range(2))
    return fw.xp.moveaxis(fw.xp.concat([early, fw.xp.flip(late, axis=rank)], axis=pair), pair, rank).reshape(x.shape)


def to_ring_order(fw: Framework, x: Array, world_size: int, layout: str, axis: int, pad_value: float) -> Array:
    axis = _check(fw, x, world_size, layout, axis)
    validate.real("pad_value", pad_value, finite=False)
    validate.fits("pad_value", pad_value, fw.dtype(x))
    x = fw.pad(x, axis, 0, -x.shape[axis] % (world_size * chunks_per_rank(layout)), pad_value)
    if layout == "striped":
        return _transposed(fw, x, axis, x.shape[axis] // world_size, world_size)
    return _zigzag(fw, x, axis, world_size, is_back=False) if layout == "zigzag" else x


def from_ring_order(fw: Framework, x: Array, world_size: int, layout: str, axis: int, seq_len: int | None) -> Array:
    axis = _check(fw, x, world_size, layout, axis)
    size, multiple = x.shape[axis], world_size * chunks_per_rank(layout)
    if size % multiple:
        raise validate.wrong_shape("x", x, f"a multiple of {multiple} long on axis {axis}")
    if seq_len is not None:
        validate.integer("seq_len", seq_len, 0)
        if seq_len > size:
            raise validate.invalid("seq_len", seq_len, f"at most {size}")
    if layout == "striped":
        x = _transposed(fw, x, axis, world_size, size // world_size)
    elif layout == "zigzag":
        x = _zigzag(fw, x, axis, world_size, is_back=True)
    return x if seq_len is None else fw.narrow(x, axis, 0, seq_len)


def pad_image_blocks(fw: Framework, mask: Array, axis: int, image_blocks: int, text_blocks: int) -> Array:
    """Extends a block mask over the sequence's padding, which comes before any text."""
    present = mask.shape[axis] - text_blocks
    if present == image_blocks:
        return mask
    image = fw.pad(fw.narrow(mask, axis, 0, present), axis, 0, image_blocks - present)
    return fw.xp.concat([image, fw.narrow(mask, axis, present, text_blocks)], axis=axis)

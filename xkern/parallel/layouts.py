"""Which global positions each rank holds, and the reordering between natural and ring order."""

from xkern import validate
from xkern.attention.spec import LAYOUTS
from xkern.framework import Array, Framework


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


def _check(fw: Framework, x: Array, world_size: int, layout: str, axis: int) -> int:
    validate.array(fw, "x", x)
    validate.integer("world_size", world_size, 1)
    validate.one_of("layout", layout, LAYOUTS)
    validate.integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise validate.invalid("axis", axis, f"an axis of x, which has {x.ndim}")
    return axis % x.ndim


def _split(x: Array, axis: int, *sizes: int) -> Array:
    return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))


def _transposed(fw: Framework, x: Array, axis: int, rows: int, columns: int) -> Array:
    return fw.xp.moveaxis(_split(x, axis, rows, columns), axis, axis + 1).reshape(x.shape)


def _chunks_in_order(fw: Framework, x: Array, axis: int, order: list[int]) -> Array:
    size = x.shape[axis] // len(order)
    return fw.xp.concat([fw.narrow(x, axis, chunk * size, size) for chunk in order], axis=axis)


def _zigzag_order(world_size: int) -> list[int]:
    return [chunk for rank in range(world_size) for chunk in origins("zigzag", world_size, rank, 2)]


def to_ring_order(fw: Framework, x: Array, world_size: int, layout: str, axis: int, pad_value: float) -> Array:
    axis = _check(fw, x, world_size, layout, axis)
    validate.real("pad_value", pad_value, finite=False)
    validate.fits("pad_value", pad_value, fw.dtype(x))
    x = fw.pad(x, axis, 0, -x.shape[axis] % (world_size * chunks_per_rank(layout)), pad_value)
    if layout == "striped":
        return _transposed(fw, x, axis, x.shape[axis] // world_size, world_size)
    return _chunks_in_order(fw, x, axis, _zigzag_order(world_size)) if layout == "zigzag" else x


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
        order = _zigzag_order(world_size)
        x = _chunks_in_order(fw, x, axis, [order.index(chunk) for chunk in range(multiple)])
    return x if seq_len is None else fw.narrow(x, axis, 0, seq_len)


def pad_image_blocks(fw: Framework, mask: Array, axis: int, image_blocks: int, text_blocks: int) -> Array:
    """Extends a block mask over the sequence's padding, which comes before any text."""
    present = mask.shape[axis] - text_blocks
    if present == image_blocks:
        return mask
    image = fw.pad(fw.narrow(mask, axis, 0, present), axis, 0, image_blocks - present)
    return fw.xp.concat([image, fw.narrow(mask, axis, present, text_blocks)], axis=axis)

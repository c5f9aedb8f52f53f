"""Tiles of q, k, v and their gradients: into shared memory by TMA, through the tensor cores, and out again.

A shape must be a power of two, so a head of 192 channels is three parts of 64. Any other head is one part. TMA reads
zeros past the end of a head, and past the last real row.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from xkern.kernels.hopper.instructions import reinterpret, sync_warps, tma_load
from xkern.kernels.hopper.pipes import UNSWIZZLED, publish, spread
from xkern.kernels.numerics import where_below


class Source(NamedTuple):
    """Where tiles come from, and the `buffers` that they go to."""

    desc: Any
    parts: Any
    at: Any  # the batch, the first row, the head and the first channel


@gluon.constexpr_function
def product_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def rows_of(columns):
    return gl.SliceLayout(1, product_layout(columns))


@gluon.constexpr_function
def columns_of(columns):
    return gl.SliceLayout(0, product_layout(columns))


@gluon.jit
def zero_product(COLUMNS: gl.constexpr):
    return gl.zeros([64, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def buffers(desc, SLOTS: gl.constexpr, PARTS: gl.constexpr):
    """A tuple of parts, each with all the slots."""
    parts = ()
    for _ in gl.static_range(PARTS):
        parts += (gl.allocate_shared_memory(desc.dtype, [SLOTS] + desc.block_type.shape, desc.layout),)
    return parts


@gluon.jit
def matrix(part, slot):
    tile = part.index(slot)
    return tile.reshape([tile.shape[1], tile.shape[3]])


@gluon.constexpr_function
def _bytes(sources):
    return sum(len(parts.types) * desc.block_type.nbytes for desc, parts, _ in (x.types for x in sources.types))


@gluon.jit
def _fetch(sources, slot, barrier):
    sync_warps()  # the same barrier announces whatever this warp has stored for the slot
    mbarrier.expect(barrier, _bytes(sources.type))
    for source in gl.static_range(len(sources)):
        desc, parts, at = sources[source]
        for part in gl.static_range(len(parts)):
            place = [gl.cast(at[0], gl.int32), at[1], gl.cast(at[2], gl.int32), at[3] + part * desc.block_shape[3]]
            tma_load(desc, place, barrier, parts[part].index(slot))


@gluon.jit
def fill(pipe, slot, sources):
    _fetch(sources, slot, pipe.full.index(slot))


@gluon.jit
def _clear_row(part, slot, row):
    """A tile is panels of 64 channels, and swizzling moves nothing out of a panel's row."""
    ROWS: gl.constexpr = part.shape[2]
    PANELS: gl.constexpr = part.shape[4] // 64
    lines = reinterpret(part, gl.int32, [part.shape[0] * PANELS * ROWS, 32], UNSWIZZLED)
    for panel in gl.static_range(PANELS):
        lines.index((slot * PANELS + panel) * ROWS + row).store(gl.zeros([32], gl.int32, spread(1)))


@gluon.jit
def fill_and_clear(pipe, slot, sources, others, unwanted, spare_barrier):
    """With zeros in the `unwanted` rows of `sources`. They may hold NaN, which a weight of 0 would not cancel."""
    ROWS: gl.constexpr = unwanted.shape[0]
    rows = gl.where(unwanted, gl.arange(0, ROWS, unwanted.type.layout), ROWS)
    row = gl.min(rows, 0)
    if row == ROWS:
        fill(pipe, slot, sources + others)
    else:
        mbarrier.init(spare_barrier, count=1)
        fence_async_shared()
        _fetch(sources + others, slot, spare_barrier)
        mbarrier.wait(spare_barrier, 0)
        while row < ROWS:
            for source in gl.static_range(len(sources)):
                _desc, parts, _at = sources[source]
                for part in gl.static_range(len(parts)):
                    _clear_row(parts[part], slot, row)
            row = gl.min(gl.where(rows > row, rows, ROWS), 0)
        fence_async_shared()
        publish(pipe, slot)
        mbarrier.invalidate(spare_barrier)


@gluon.constexpr_function
def _spans(dim, width):
    """Powers of two that cover a head's channels and little padding: the part, the first channel and the size."""
    spans, first, end = [], 0, -(-dim // 16) * 16
    while first < end:
        size = min(width, 1 << (end - first).bit_length() - 1)
        spans.append((*divmod(first, width), size))
        first += size
    return spans


@gluon.constexpr_function
def span_count(dim, width):
    return len(_spans(dim, width))


@gluon.constexpr_function
def _span(dim, width, index, field):
    return _spans(dim, width)[index][field]


@gluon.jit
def _channels(parts, slot, DIM: gl.constexpr, SPAN: gl.constexpr):
    WIDTH: gl.constexpr = parts[0].shape[4]
    tile = matrix(parts[_span(DIM, WIDTH, SPAN, 0)], slot)
    SIZE: gl.constexpr = _span(DIM, WIDTH, SPAN, 2)
    return tile if SIZE == WIDTH else tile.slice(_span(DIM, WIDTH, SPAN, 1), SIZE, 1)


@gluon.jit
def start_row_products(outer, outer_slot, FIRST: gl.constexpr, inner, inner_slot, DIM: gl.constexpr = 0):
    """Each of 64 outer rows from FIRST on, times each inner row. It makes `span_count` groups of products.

    Channels from DIM on are zeros, and most are skipped. Without it, a head is one whole part.
    """
    USED: gl.constexpr = DIM if DIM else inner[0].shape[4]
    coming = zero_product(inner[0].shape[2])
    for span in gl.static_range(span_count(USED, inner[0].shape[4])):
        left = _channels(outer, outer_slot, USED, span).slice(FIRST, 64)
        right = _channels(inner, inner_slot, USED, span)
        coming = warpgroup_mma(left, right.permute([1, 0]), coming, use_acc=span > 0, is_async=True)
    return coming


@gluon.jit
def as_left(values, COLUMNS: gl.constexpr, DTYPE: gl.constexpr = gl.bfloat16):
    """Ready to multiply that many columns from the left, in registers."""
    return gl.convert_layout(values.to(DTYPE), gl.DotOperandLayout(0, product_layout(COLUMNS), 2))


@gluon.jit
def as_factors(values, part):
    return as_left(values, part.shape[4], part.dtype)


@gluon.jit
def vector(buffer, slot, ROW: gl.constexpr):
    """One row of a slot of fp32 numbers."""
    rows = reinterpret(buffer, gl.float32, [buffer.shape[0] * buffer.shape[2], buffer.shape[4]], UNSWIZZLED)
    return rows.index(slot * buffer.shape[2] + ROW)


@gluon.jit
def empty_sum(part):
    return zero_product(part.shape[4])


@gluon.jit
def empty_sums(parts):
    sums = ()
    for part in gl.static_range(len(parts)):
        sums += (empty_sum(parts[part]),)
    return sums


@gluon.jit
def only_rows(values, wanted):
    """Zeros in the others. LLVM would move a plain select behind the narrowing, and unpack each pair for it."""
    return where_below(gl.to_tensor(0), wanted.to(gl.int32)[:, None], values, 0.0)


@gluon.jit
def _locate_rows(array, batch, head, start, size, FIRST: gl.constexpr, like, HEADS: gl.constexpr, DIM: gl.constexpr):
    """Pointers to 64 rows of a dense [B, size, HEADS, DIM] array, from channel FIRST on, and which are inside it."""
    row = start + gl.arange(0, 64, gl.SliceLayout(1, like.type.layout))[:, None]
    column = FIRST + gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))[None, :]
    return array + ((batch.to(gl.int64) * size + row) * HEADS + head) * DIM + column, (row < size) & (column < DIM)


@gluon.jit
def load_rows(array, batch, head, start, size, FIRST: gl.constexpr, like, HEADS: gl.constexpr, DIM: gl.constexpr):
    pointers, inside = _locate_rows(array, batch, head, start, size, FIRST, like, HEADS, DIM)
    return gl.load(pointers, inside, 0.0)


@gluon.constexpr_function
def _in_runs_of_4(columns):
    """A product's layout after one shuffle between neighbours, so that each store fills whole sectors of 32 bytes."""
    within = [[0, 1], [0, 2], [8, 0]] + [[0, 16 << n] for n in range((columns // 16).bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(within, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def store_rows(array, batch, head, start, size, FIRST: gl.constexpr, rows, HEADS: gl.constexpr, DIM: gl.constexpr):
    if array.dtype.element_ty != gl.float32:
        rows = gl.convert_layout(rows.to(array.dtype.element_ty), _in_runs_of_4(rows.shape[1]))
    pointers, inside = _locate_rows(array, batch, head, start, size, FIRST, rows, HEADS, DIM)
    gl.store(pointers, rows, inside)

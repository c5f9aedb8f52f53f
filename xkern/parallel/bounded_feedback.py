"""Error feedback that sends only so much of a residual as the present gradient can hide.

After a large gradient, the residual is larger than the next one's rounding error, and would swamp it. So each element
gets just enough to round the other way, and the rest waits. A group of zeros, as of an unused parameter, gets none.
"""

from xkern.formats import HIFLOAT, INTEGER, Format
from xkern.framework import Array, Framework
from xkern.launch.plan import Output
from xkern.ops.quantize import Pieces
from xkern.parallel import collectives
from xkern.parallel.collectives import Options, Planner, Transport

_MARGIN = 1.02  # on half a step, so that the faintest gradient gets past it
_BACKLOG, _STALE = 4, 32  # half steps
_LEAST_HIFLOAT = -22  # exponent


def reduce_scatter(fw: Framework, transport: Transport, x: Array, old: Array, options: Options) -> tuple[Array, Array]:
    """The result and the new residual. This and `all_reduce` take flat fp32."""
    planner, pieces = Planner(fw, transport.comm, x, options), collectives.scatter_pieces(len(x), transport.comm.size)
    sent, held = _with_a_share(fw, x, old, pieces, options.fmt)
    return planner.reduce_scatter(sent)(transport, sent), held + planner.lost(sent, pieces)


def all_reduce(fw: Framework, transport: Transport, x: Array, old: Array, options: Options) -> tuple[Array, Array]:
    """Each rank's piece is whole groups. Its owner quantizes the sum again, with a share of its own residual."""
    size, rank, count = transport.comm.size, transport.comm.rank, x.shape[0]
    planner = Planner(fw, transport.comm, x, options)
    pieces, weight = collectives.all_reduce_pieces(count, size, options.fmt), size if options.op == "mean" else 1
    sent, held = _with_a_share(fw, x, old, pieces, options.fmt)
    first = planner.lost(sent, pieces)
    new, moved = (y.reshape((size, -1)) for y in (held + first, sent - first - x))
    one = collectives.scatter_pieces(pieces.length, 1)
    mine = planner.sum_pieces(pieces, Output((pieces.length,), "float32"))(transport, sent)
    mine, held = _with_a_share(fw, mine, new[rank] / weight, one, options.fmt, moved[rank] / weight)
    result = planner.share_pieces(pieces, Output((count,), "float32"))(transport, mine)
    own = (held + planner.lost(mine, one)) * weight
    return result, fw.xp.where(fw.arange(size, x)[:, None] == rank, own[None], new).reshape(-1)


def _with_a_share(
    fw: Framework, x: Array, residual: Array, pieces: Pieces, fmt: Format, moved: Array | None = None
) -> tuple[Array, Array]:
    """`x` plus its share of the residual, and the rest of that. `moved` is what an earlier share has added to `x`."""
    xp, scale = fw.xp, _scales(fw, x, pieces, fmt)
    limit = _MARGIN * scale * _step(fw, xp.abs(x) / xp.where(scale > 0, scale, 1.0), fmt) / 2
    if moved is None:
        # A faint gradient that has piled up has the sign of the present one. A spike's rounding has left this.
        is_stale = (xp.abs(residual) > _STALE * limit) & (xp.sign(residual) * xp.sign(x) < 0)
        residual = xp.where(is_stale, 0.0, residual)
    else:
        # A backlog leaves through the earlier shares, unless they would be rounded to zero here.
        has_backlog = (xp.abs(residual) > _BACKLOG * limit) & (xp.abs(x) > limit)
        limit = xp.where(has_backlog, 0.0, xp.clip(limit - xp.clip(moved * xp.sign(residual), 0), 0))
    top = xp.maximum(scale * fmt.largest, xp.abs(x))  # beyond it, the whole group would get a coarser scale
    share = xp.minimum(xp.maximum(residual, xp.maximum(-limit, -top - x)), xp.minimum(limit, top - x))
    return x + share, residual - share


def _scales(fw: Framework, x: Array, pieces: Pieces, fmt: Format) -> Array:
    """That of each element's group."""
    xp, rows = fw.xp, fw.xp.abs(x).reshape((pieces.rows, pieces.length))
    groups = fw.pad(rows, 1, 0, -pieces.length % fmt.group).reshape((pieces.rows, -1, fmt.group))
    scales = xp.max(groups, axis=2, keepdims=True) / fmt.largest
    scales = 2 ** xp.ceil(xp.log2(scales)) if fmt.power_of_two else scales
    return xp.broadcast_to(scales, groups.shape).reshape((pieces.rows, -1))[:, : pieces.length].reshape(-1)


def _step(fw: Framework, magnitude: Array, fmt: Format) -> Array:
    """The distance between the two values of the format around it."""
    if fmt.kind == INTEGER:
        return 1.0
    xp, is_tapered = fw.xp, fmt.kind == HIFLOAT
    exponent = xp.clip(xp.floor(xp.log2(magnitude)), _LEAST_HIFLOAT if is_tapered else 1 - fmt.bias)
    # HiFloat8's mantissa loses a bit at each of these exponents.
    fewer = sum(fw.cast(exponent < edge, "float32") for edge in (-3, -7, -15)) if is_tapered else 0
    return 2 ** (exponent - fmt.mantissa_bits + fewer)

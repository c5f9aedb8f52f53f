"""Error feedback that sends only so much of a residual as the present gradient can hide.

After a large gradient, the residual is larger than the next one's rounding error, and would swamp it. So each element
gets just enough to round the other way, and the rest waits. A group of zeros, as of an unused parameter, gets none.
"""

from xkern.formats import HIFLOAT, INTEGER, Format
from xkern.framework import Array, Framework
from xkern.launch.plan import Output
from xkern.ops.quantize import Pieces
from xkern.parallel import collectives
from xkern.parallel.collectives import Options, Transport
from xkern.parallel.feedback import lost

_MARGIN = 1.02  # on half a step, so that the faintest gradient gets past it
_BACKLOG, _STALE = 4, 32  # half steps
_LEAST_HIFLOAT = -22  # exponent


def reduce_scatter(fw: Framework, transport: Transport, x: Array, old: Array, options: Options) -> tuple[Array, Array]:
    """The result and the new residual. This and `all_reduce` take flat fp32."""
    pieces = collectives.scatter_pieces(x.shape[0], transport.comm.size)
    sent, held = _with_a_share(fw, x, old, pieces, options.fmt)
    return collectives.reduce_scatter(fw, transport, sent, options), held + lost(fw, sent, pieces, options)


def all_reduce(fw: Framework, transport: Transport, x: Array, old: Array, options: Options) -> tuple[Array, Array]:
    """Each rank's piece is whole groups. Its owner quantizes the sum again, with a share of its own residual."""
    size, rank, count = transport.comm.size, transport.comm.rank, x.shape[0]
    pieces, weight = collectives.all_reduce_pieces(count, size, options.fmt), size if options.op == "mean" else 1
    sent, held = _with_a_share(fw, x, old, pieces, options.fmt)
    new = (held + lost(fw, sent, pieces, options)).reshape((size, -1))
    one = collectives.scatter_pieces(pieces.length, 1)
    mine = collectives.sum_own_piece(fw, transport, sent, pieces, options)
    mine, held = _with_a_share(fw, mine, new[rank] / weight, one, options.fmt, is_second=True)
    result = collectives.share_pieces(fw, transport, mine, pieces, Output((count,), "float32"), options)
    own = (held + lost(fw, mine, one, options)) * weight
    return result, fw.xp.where(fw.arange(size, x)[:, None] == rank, own[None], new).reshape(-1)


def _with_a_share(
    fw: Framework, x: Array, residual: Array, pieces: Pieces, fmt: Format, is_second: bool = False
) -> tuple[Array, Array]:
    """`x` plus its share of the residual, and the rest of that."""
    xp, limit = fw.xp, _MARGIN * _half_step(fw, x, pieces, fmt)
    is_stale = xp.abs(residual) > (_BACKLOG if is_second else _STALE) * limit
    if is_second:  # the first share is on its way, unless it would be rounded to zero here
        limit = xp.where(is_stale & (xp.abs(x) > limit), 0.0, limit)
    else:  # a faint gradient that has piled up has the sign of the present one, so a spike's rounding has left this
        residual = xp.where(is_stale & (xp.sign(residual) * xp.sign(x) < 0), 0.0, residual)
    share = xp.minimum(xp.maximum(residual, -limit), limit)
    return x + share, residual - share


def _half_step(fw: Framework, x: Array, pieces: Pieces, fmt: Format) -> Array:
    """Half the distance between the two values of the format around each element."""
    xp, rows = fw.xp, fw.xp.abs(x).reshape((pieces.rows, pieces.length))
    groups = fw.pad(rows, 1, 0, -pieces.length % fmt.group).reshape((pieces.rows, -1, fmt.group))
    scale = xp.max(groups, axis=2, keepdims=True) / fmt.top_code
    scale = 2 ** xp.floor(xp.log2(scale)) if fmt.power_of_two else scale
    if fmt.kind == INTEGER:
        steps = xp.broadcast_to(scale, groups.shape)
    else:
        least = _LEAST_HIFLOAT if fmt.kind == HIFLOAT else 1 - fmt.bias
        exponent = xp.clip(xp.floor(xp.log2(groups / xp.where(scale > 0, scale, 1.0))), least)
        # HiFloat8's mantissa loses a bit at each of these exponents.
        tapered = sum(fw.cast(exponent < edge, "float32") for edge in (-3, -7, -15)) if fmt.kind == HIFLOAT else 0
        steps = scale * 2 ** (exponent - fmt.mantissa_bits + tapered)
    return steps.reshape((pieces.rows, -1))[:, : pieces.length].reshape(-1) / 2

"""The quantized collectives together with what they lost, for error feedback."""

from xkern.framework import Array, Framework
from xkern.launch.plan import Output
from xkern.ops import quantize
from xkern.ops.quantize import Pieces
from xkern.parallel import collectives
from xkern.parallel.collectives import Options, Transport


def with_residual(
    fw: Framework, transport: Transport, kind: str, x: Array, residual: Array, options: Options
) -> tuple[Array, Array]:
    """The reduction `kind` of `x + residual`, and the next residual."""
    scatters, total = kind == "reduce_scatter", (fw.cast(x, "float32") + residual).reshape(-1)
    shape = (x.shape[0] // transport.comm.size, *x.shape[1:]) if scatters else x.shape
    if len(total) == 0:
        return fw.full(shape, 0, fw.dtype(x), x), total.reshape(x.shape)
    result, new = (_reduce_scatter if scatters else _all_reduce)(fw, transport, total, options)
    new = fw.xp.where(fw.xp.isfinite(new), new, 0)  # so that one overflow does not last
    return collectives.narrowed(fw, result, fw.dtype(x), options).reshape(shape), new.reshape(x.shape)


def _reduce_scatter(fw: Framework, transport: Transport, x: Array, options: Options) -> tuple[Array, Array]:
    """This and `_all_reduce` take flat fp32."""
    pieces = collectives.scatter_pieces(x.shape[0], transport.comm.size)
    return collectives.reduce_scatter(fw, transport, x, options), lost(fw, x, pieces, options)


def _all_reduce(fw: Framework, transport: Transport, x: Array, options: Options) -> tuple[Array, Array]:
    """The owner of a piece also takes on the error of quantizing its sum."""
    size, count = transport.comm.size, x.shape[0]
    pieces = collectives.all_reduce_pieces(count, size, options.fmt)
    mine = collectives.sum_own_piece(fw, transport, x, pieces, options)
    result = collectives.share_pieces(fw, transport, mine, pieces, Output((count,), "float32"), options)
    second = lost(fw, mine, collectives.scatter_pieces(pieces.length, 1), options)
    placed = fw.xp.where(fw.arange(size, x)[:, None] == transport.comm.rank, second[None], 0).reshape(-1)[:count]
    return result, lost(fw, x, pieces, options) + placed * (size if options.op == "mean" else 1)


def lost(fw: Framework, x: Array, pieces: Pieces, options: Options) -> Array:
    messages = quantize.encode_messages(fw, x, pieces, options.fmt, options.backend)
    like_x = Output(tuple(x.shape), "float32")
    return x - quantize.decode_messages(fw, messages, None, pieces, options.fmt, like_x, options.backend)

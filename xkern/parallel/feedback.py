"""The quantized collectives together with what they lost, for error feedback. All arrays are flat fp32."""

from xkern.framework import Array, Framework
from xkern.launch.plan import Output
from xkern.ops import quantize
from xkern.ops.quantize import Pieces
from xkern.parallel import collectives
from xkern.parallel.collectives import Options, Transport


def reduce_scatter(fw: Framework, transport: Transport, x: Array, options: Options) -> tuple[Array, Array]:
    pieces = collectives.scatter_pieces(x.shape[0], transport.comm.size)
    return collectives.reduce_scatter(fw, transport, x, options), _lost(fw, x, pieces, options)


def all_reduce(fw: Framework, transport: Transport, x: Array, options: Options) -> tuple[Array, Array]:
    """The owner of a piece also takes on the error of quantizing its sum."""
    size, count = transport.comm.size, x.shape[0]
    pieces = collectives.all_reduce_pieces(count, size, options.fmt)
    mine = collectives.sum_own_piece(fw, transport, x, pieces, options)
    result = collectives.share_pieces(fw, transport, mine, pieces, Output((count,), "float32"), options)
    second = _lost(fw, mine, collectives.scatter_pieces(pieces.length, 1), options)
    before = transport.comm.rank * pieces.length
    placed = fw.pad(second, 0, before, (size - 1) * pieces.length - before)[:count]
    return result, _lost(fw, x, pieces, options) + placed * (size if options.op == "mean" else 1)


def _lost(fw: Framework, x: Array, pieces: Pieces, options: Options) -> Array:
    messages = quantize.encode_messages(fw, x, pieces, options.fmt, options.backend)
    like_x = Output(tuple(x.shape), "float32")
    return x - quantize.decode_messages(fw, messages, None, pieces, options.fmt, like_x, options.backend)

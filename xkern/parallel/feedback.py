"""The quantized collectives together with what they lost, for error feedback."""

from xkern.framework import Array, Framework
from xkern.launch.plan import Output
from xkern.parallel import collectives
from xkern.parallel.collectives import Options, Planner, Transport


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
    planner, pieces = Planner(fw, transport.comm, x, options), collectives.scatter_pieces(len(x), transport.comm.size)
    return planner.reduce_scatter(x)(transport, x), planner.lost(x, pieces)


def _all_reduce(fw: Framework, transport: Transport, x: Array, options: Options) -> tuple[Array, Array]:
    """The owner of a piece also takes on the error of quantizing its sum."""
    size, count, planner = transport.comm.size, x.shape[0], Planner(fw, transport.comm, x, options)
    pieces = collectives.all_reduce_pieces(count, size, options.fmt)
    mine = planner.sum_pieces(pieces, Output((pieces.length,), "float32"))(transport, x)
    result = planner.share_pieces(pieces, Output((count,), "float32"))(transport, mine)
    second = planner.lost(mine, collectives.scatter_pieces(pieces.length, 1))
    placed = fw.xp.where(fw.arange(size, x)[:, None] == transport.comm.rank, second[None], 0).reshape(-1)[:count]
    return result, planner.lost(x, pieces) + placed * (size if options.op == "mean" else 1)

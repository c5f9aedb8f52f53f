"""The quantized collectives: quantize, exchange messages, sum in fp32."""

import math
from collections.abc import Callable
from typing import NamedTuple

from xkern import formats, validate
from xkern.backends import check_backend
from xkern.formats import Format
from xkern.framework import Array, Framework
from xkern.launch.plan import Output, cdiv
from xkern.ops import codecs, quantize
from xkern.ops.quantize import Pieces, Reduction
from xkern.parallel.communicator import Communicator

# Writes the messages, into the given array if it can, and returns them.
Writer = Callable[[Array | None], Array]
# Reads the received messages. A second array says where they lie if they stayed with their senders.
Reader = Callable[[Array, Array | None], Array]


class Transport:
    """Moves messages through the group's own collectives."""

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def exchange(self, shape: tuple[int, int], write: Writer, read: Reader) -> Array:
        """`shape` has one row for each rank, or a single row that goes to all of them."""
        send = self.comm.all_to_all if shape[0] > 1 else self.comm.all_gather
        return read(send(write(None)), None)


class Options(NamedTuple):
    format: str
    op: str
    backend: str | None

    @property
    def fmt(self) -> Format:
        return formats.lookup(self.format)


def check(fw: Framework, kind: str, x: Array, residual: Array | None, options: Options, world_size: int) -> None:
    """`kind` is the collective's name."""
    _check_options(options)
    validate.array(fw, "x", x, validate.FLOATS)
    if kind == "reduce_scatter" and (x.ndim == 0 or x.shape[0] % world_size):
        raise validate.wrong_shape("x", x, f"a multiple of {world_size}, the rank count, on axis 0")
    if kind == "all_gather" and x.ndim == 0:
        raise validate.wrong_shape("x", x, "one with an axis 0 to gather along")
    if residual is not None:
        validate.array(fw, "residual", residual, ("float32",), shape=x.shape, beside=x)


def check_quantized(fw: Framework, data: Array, scales: Array, options: Options, dtype: str, world_size: int) -> None:
    _check_options(options)
    quantize.check_quantized(fw, data, scales, options.format, options.backend)
    validate.one_of("out_dtype", dtype, validate.FLOATS)
    if data.ndim not in (2, 3) or math.prod(data.shape[:-1]) % world_size:
        raise validate.wrong_shape(
            "data", data, f"[BS, H] or [B, S, H] with BS a multiple of {world_size}, the rank count"
        )


def _check_options(options: Options) -> None:
    formats.lookup(options.format)
    validate.one_of("op", options.op, ("sum", "mean"))
    check_backend(options.backend)


def quantized_result_shape(data_shape: tuple[int, ...], fmt: Format, world_size: int) -> tuple[int, ...]:
    return quantize.decoded_shape((math.prod(data_shape[:-1]) // world_size, data_shape[-1]), fmt)


def quant_reduce_scatter(
    fw: Framework, transport: Transport, data: Array, scales: Array, options: Options, dtype: str
) -> Array:
    size = transport.comm.size
    result = Output(quantized_result_shape(tuple(data.shape), options.fmt, size), dtype)
    length = math.prod(result.shape)
    if length == 0:
        return fw.full(result.shape, 0, dtype, data)

    def write(_: Array | None) -> Array:
        return quantize.pack(fw, data, scales, options.fmt, size)

    return _sum_over_ranks(fw, transport, write, Pieces(length * size, size, length), result, options)


def reduce_scatter(fw: Framework, transport: Transport, x: Array, options: Options) -> Array:
    size, count = transport.comm.size, math.prod(x.shape)
    result = Output((x.shape[0] // size, *x.shape[1:]), fw.dtype(x))
    if count == 0:
        return fw.full(result.shape, 0, result.dtype, x)
    pieces = scatter_pieces(count, size)
    return _sum_over_ranks(fw, transport, _encoder(fw, x, pieces, options), pieces, result, options)


def all_reduce(fw: Framework, transport: Transport, x: Array, options: Options) -> Array:
    """The owner of each piece quantizes its sum again, and decodes that like everyone else."""
    size, count, fmt = transport.comm.size, math.prod(x.shape), options.fmt
    result = Output(tuple(x.shape), fw.dtype(x))
    if count == 0:
        return fw.full(result.shape, 0, result.dtype, x)
    pieces = all_reduce_pieces(count, size, fmt)
    mine = sum_own_piece(fw, transport, x, pieces, options)
    return share_pieces(fw, transport, mine, pieces, result, options)


def all_gather(fw: Framework, transport: Transport, x: Array, options: Options) -> Array:
    """A rank decodes its own piece like the others, so that all get the same bits."""
    size, count = transport.comm.size, math.prod(x.shape)
    result = Output((x.shape[0] * size, *x.shape[1:]), fw.dtype(x))
    if count == 0:
        return fw.full(result.shape, 0, result.dtype, x)
    return share_pieces(fw, transport, x, Pieces(count * size, size, count), result, options)


def narrowed(fw: Framework, x: Array, dtype: str, options: Options) -> Array:
    """An fp32 result in `dtype`, rounded as the collectives round their own."""
    return (
        x if fw.dtype(x) == dtype else codecs.narrow(fw, x, dtype, codecs.saturation(options.fmt, dtype, summed=True))
    )


def sum_own_piece(fw: Framework, transport: Transport, x: Array, pieces: Pieces, options: Options) -> Array:
    result = Output((pieces.length,), "float32")
    return _sum_over_ranks(fw, transport, _encoder(fw, x, pieces, options), pieces, result, options)


def share_pieces(
    fw: Framework, transport: Transport, mine: Array, pieces: Pieces, result: Output, options: Options
) -> Array:
    fmt = options.fmt

    def read(messages: Array, peers: Array | None) -> Array:
        return quantize.decode_messages(fw, messages, peers, pieces, fmt, result, options.backend)

    write = _encoder(fw, mine, scatter_pieces(pieces.length, 1), options)
    return transport.exchange((1, fmt.message_bytes(pieces.groups(fmt))), write, read)


def scatter_pieces(count: int, world_size: int) -> Pieces:
    return Pieces(count, world_size, count // world_size)


def all_reduce_pieces(count: int, world_size: int, fmt: Format) -> Pieces:
    return Pieces(count, world_size, cdiv(count, world_size * fmt.group) * fmt.group)


def _encoder(fw: Framework, x: Array, pieces: Pieces, options: Options) -> Writer:
    return lambda into: quantize.encode_messages(fw, x, pieces, options.fmt, options.backend, into)


def _sum_over_ranks(
    fw: Framework, transport: Transport, write: Writer, pieces: Pieces, result: Output, options: Options
) -> Array:
    fmt, reduction = options.fmt, Reduction(transport.comm.rank, options.op == "mean")

    def read(messages: Array, peers: Array | None) -> Array:
        return quantize.decode_messages(fw, messages, peers, pieces, fmt, result, options.backend, reduction)

    return transport.exchange((pieces.rows, fmt.message_bytes(pieces.groups(fmt))), write, read)

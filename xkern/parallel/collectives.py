"""The quantized collectives: quantize, exchange messages, sum in fp32."""

import math
from collections.abc import Callable
from typing import NamedTuple

from xkern import formats, validate
from xkern.backends import check_backend
from xkern.formats import Format
from xkern.framework import Array, Framework
from xkern.launch.plan import Output, Run, cdiv
from xkern.ops import codecs, quantize
from xkern.ops.quantize import Pieces, Reduction
from xkern.parallel.communicator import Communicator

# Writes the messages, into the given array if it can, and returns them.
Writer = Callable[[Array | None], Array]
# Reads the received messages. A second array says where they lie if they stayed with their senders.
Reader = Callable[[Array, Array | None], Array]
Collective = Callable[["Transport", Array], Array]  # planned for one shape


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
    check_sizes(kind, x, world_size)
    if residual is not None:
        validate.array(fw, "residual", residual, ("float32",), shape=x.shape, beside=x)


def check_sizes(kind: str, x: Array, world_size: int) -> None:
    if kind == "reduce_scatter" and (x.ndim == 0 or x.shape[0] % world_size):
        raise validate.wrong_shape("x", x, f"a multiple of {world_size}, the rank count, on axis 0")
    if kind == "all_gather" and x.ndim == 0:
        raise validate.wrong_shape("x", x, "one with an axis 0 to gather along")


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


class Planner:
    """The collectives of one format and backend, for one rank of a group."""

    def __init__(self, fw: Framework, comm: Communicator, like: Array, options: Options) -> None:
        self.fw, self.size, self.fmt = fw, comm.size, options.fmt
        self.arch, self.reduction = (
            quantize.kernel_arch(fw, like, options.backend),
            Reduction(comm.rank, options.op == "mean"),
        )

    def reduce_scatter(self, x: Array) -> Collective:
        result = Output((x.shape[0] // self.size, *x.shape[1:]), self.fw.dtype(x))
        return self._if_empty(result) or self.sum_pieces(scatter_pieces(math.prod(x.shape), self.size), result)

    def all_reduce(self, x: Array) -> Collective:
        """The owner of each piece quantizes its sum again, and decodes that like everyone else."""
        pieces, result = all_reduce_pieces(math.prod(x.shape), self.size, self.fmt), Output(x.shape, self.fw.dtype(x))
        if empty := self._if_empty(result):
            return empty
        add, share = self.sum_pieces(pieces, Output((pieces.length,), "float32")), self.share_pieces(pieces, result)
        return lambda transport, x: share(transport, add(transport, x))

    def all_gather(self, x: Array) -> Collective:
        """A rank decodes its own piece like the others, so that all get the same bits."""
        count, result = math.prod(x.shape), Output((x.shape[0] * self.size, *x.shape[1:]), self.fw.dtype(x))
        return self._if_empty(result) or self.share_pieces(Pieces(count * self.size, self.size, count), result)

    def quant_reduce_scatter(self, transport: Transport, data: Array, scales: Array, dtype: str) -> Array:
        result = Output(quantized_result_shape(tuple(data.shape), self.fmt, self.size), dtype)
        pieces = scatter_pieces(math.prod(result.shape) * self.size, self.size)

        def pack(data: Array, _into: Array | None) -> Array:
            return quantize.pack(self.fw, data, scales, self.fmt, self.size)

        run = self._if_empty(result) or self._exchange(pieces.rows, pack, pieces, result, self.reduction)
        return run(transport, data)

    def sum_pieces(self, pieces: Pieces, result: Output) -> Collective:
        """Each rank gets the sum of its own piece."""
        write = quantize.encoder(self.fw, pieces, self.fmt, self.arch)
        return self._exchange(pieces.rows, write, pieces, result, self.reduction)

    def share_pieces(self, pieces: Pieces, result: Output) -> Collective:
        """Each rank gives its own piece, and gets all."""
        write = quantize.encoder(self.fw, scatter_pieces(pieces.length, 1), self.fmt, self.arch)
        return self._exchange(1, write, pieces, result, None)

    def lost(self, x: Array, pieces: Pieces) -> Array:
        """What quantizing takes from fp32 `x`."""
        messages = quantize.encoder(self.fw, pieces, self.fmt, self.arch)(x)
        return x - quantize.decoder(self.fw, pieces, self.fmt, Output(x.shape, "float32"), self.arch)(messages)

    def _exchange(
        self, rows: int, write: Run, pieces: Pieces, result: Output, reduction: Reduction | None
    ) -> Collective:
        read = quantize.decoder(self.fw, pieces, self.fmt, result, self.arch, reduction)
        shape = rows, self.fmt.message_bytes(pieces.groups(self.fmt))
        return lambda transport, x: transport.exchange(shape, lambda into: write(x, into), read)

    def _if_empty(self, result: Output) -> Collective | None:
        return (lambda _, x: self.fw.full(result.shape, 0, result.dtype, x)) if 0 in result.shape else None


def narrowed(fw: Framework, x: Array, dtype: str, options: Options) -> Array:
    """An fp32 result in `dtype`, rounded as the collectives round their own."""
    return (
        x if fw.dtype(x) == dtype else codecs.narrow(fw, x, dtype, codecs.saturation(options.fmt, dtype, summed=True))
    )


def scatter_pieces(count: int, world_size: int) -> Pieces:
    return Pieces(count, world_size, count // world_size)


def all_reduce_pieces(count: int, world_size: int, fmt: Format) -> Pieces:
    return Pieces(count, world_size, cdiv(count, world_size * fmt.group) * fmt.group)

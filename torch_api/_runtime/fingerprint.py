"""A few numbers by which ranks compare a tensor that all of them should hold."""

import functools

import torch
from torch import Tensor

from xkern.launch.plan import RECENT

ROUNDING = 2.0**-6  # ranks may have computed it each, with different kernels
WIDTH = 64
_PIECE = 2**24  # elements, so that a large mask is never widened whole
_MOST_KEPT = 2**13  # weights, since CUDA queues a copy of up to 64 KiB without waiting


def is_exact(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def of(x: Tensor) -> Tensor:
    """fp64: a checksum of integers, or WIDTH numbers that keep the distances between floats."""
    return _checksum(x) if is_exact(x) else _sketch(x)


def on_host(x: Tensor) -> str | list[float] | None:
    """Text, which must be equal, or numbers, which must be near. It waits for the GPU, so a capture gets None."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if not is_exact(x):
        return of(x.detach().nan_to_num(0, WIDTH, -WIDTH)).tolist()
    return str(x.tolist()) if x.ndim < 2 and x.numel() <= WIDTH else f"the checksum {int(of(x))}"


def _make_weights(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    weights = torch.arange(1, count + 1, device=device).mul(2654435761).remainder(2**31 - 1)
    return ((weights % 1021 / 1021 - 0.5) * max(count, 1) ** -0.5).to(dtype) if dtype.is_floating_point else weights


_kept_weights = functools.lru_cache(maxsize=RECENT)(_make_weights)


def _weights(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy takes the host less time than making them. On the GPU, kept ones could lie in a CUDA graph's pool."""
    if count > _MOST_KEPT:
        return _make_weights(count, dtype, device)
    return _kept_weights(count, dtype, torch.device("cpu")).to(device, non_blocking=True)


def _checksum(x: Tensor) -> Tensor:
    sums = [(piece.long() * _weights(len(piece), torch.int64, x.device)).sum() for piece in x.flatten().split(_PIECE)]
    return functools.reduce(lambda total, term: total * 31 + term, sums).remainder(2**47).double()


def _sketch(x: Tensor) -> Tensor:
    """A weighted sum of the rows also shows rows that have changed places."""
    x = torch.view_as_real(x) if x.is_complex() else x
    rows = x.flatten(0, -2) if x.ndim > 1 else x.reshape(1, -1)
    with torch.autocast(x.device.type, enabled=False):
        sums = _weights(len(rows), x.dtype, x.device) @ rows
    if missing := -len(sums) % WIDTH:
        sums = torch.nn.functional.pad(sums, (0, missing))
    return sums.view(-1, WIDTH).sum(0, dtype=torch.float64)

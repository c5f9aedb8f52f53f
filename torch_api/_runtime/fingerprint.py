"""A few numbers by which ranks compare a tensor that all of them should hold."""

import torch
from torch import Tensor

ROUNDING = 2.0**-6  # ranks may have computed it each, with different kernels
WIDTH = 64
_PIECE = 2**24  # elements, so that a large mask is never widened whole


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


def _weights(count: int, device: torch.device) -> Tensor:
    return torch.arange(1, count + 1, device=device).mul(2654435761).remainder(2**31 - 1)


def _checksum(x: Tensor) -> Tensor:
    total = x.new_zeros((), dtype=torch.int64)
    for piece in x.flatten().split(_PIECE):
        total = total * 31 + (piece.long() * _weights(len(piece), x.device)).sum()
    return total.remainder(2**47).double()


def _sketch(x: Tensor) -> Tensor:
    """A weighted sum of the rows also shows rows that have changed places."""
    x = torch.view_as_real(x) if x.is_complex() else x
    rows = torch.atleast_2d(x).flatten(0, -2)
    weights = (_weights(len(rows), x.device) % 1021 / 1021 - 0.5) * max(len(rows), 1) ** -0.5
    with torch.autocast(x.device.type, enabled=False):
        sums = (weights.to(x.dtype) @ rows).double()
    return torch.nn.functional.pad(sums, (0, -len(sums) % WIDTH)).view(-1, WIDTH).sum(0)

"""Linear attention and its short convolution on one rank or many, for PyTorch."""

from typing import Any

from torch import Tensor

from torch_api._runtime import communicator
from torch_api._runtime.communicator import Group, refusing_together
from torch_api._runtime.linear_ops import run
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings
from xkern.linear.spec import Convolution, Options, Recurrence, required
from xkern.parallel.halo import CONVOLUTION
from xkern.parallel.handover import RECURRENCE


@docstrings.recurrence
@plain_scalars
def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
    scale: float | None = None, normalize_qk: bool = False, segment_ids: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """The gated delta rule of Gated DeltaNet, Qwen3-Next and Kimi Linear. It returns the output, [B, S, H, V]."""
    options = Options(return_state, backend, scale=scale, normalize_qk=normalize_qk)
    return run(RECURRENCE, Recurrence(q, k, v, g, required("beta", beta), initial_state, segment_ids), options)


@docstrings.recurrence
@plain_scalars
def linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, *,
    scale: float | None = None, segment_ids: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """Linear attention with decay. Mamba-2 is `linear_attention(C, B, dt * x, dt * A, scale=1) + D * x`."""
    options = Options(return_state, backend, scale=scale)
    return run(RECURRENCE, Recurrence(q, k, v, g, None, initial_state, segment_ids), options)


@docstrings.conv
@plain_scalars
def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *,
    activation: str | None = None, segment_ids: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """`y[t] = activation(bias + sum_j weight[:, j] * x[t - W + 1 + j])`, for each channel."""
    options = Options(return_state, backend, activation=activation)
    return run(CONVOLUTION, Convolution(x, weight, bias, initial_state, segment_ids), options)


@docstrings.recurrence
@refusing_together
@plain_scalars
def parallel_gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *,
    group: Group = None, layout: str = "contiguous", seq_len: int | None = None,
    scale: float | None = None, normalize_qk: bool = False, segment_ids: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """This rank's shard of `gated_delta_rule` over the whole sequence. The states are the same on all ranks."""
    options = Options(return_state, backend, layout, seq_len, scale=scale, normalize_qk=normalize_qk)
    return run(
        RECURRENCE,
        Recurrence(q, k, v, g, required("beta", beta), initial_state, segment_ids),
        options,
        *communicator.identify(group),
    )


@docstrings.recurrence
@refusing_together
@plain_scalars
def parallel_linear_attention(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, *,
    group: Group = None, layout: str = "contiguous", seq_len: int | None = None,
    scale: float | None = None, segment_ids: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """This rank's shard of `linear_attention` over the whole sequence. The states are the same on all ranks."""
    options = Options(return_state, backend, layout, seq_len, scale=scale)
    return run(
        RECURRENCE, Recurrence(q, k, v, g, None, initial_state, segment_ids), options, *communicator.identify(group)
    )


@docstrings.conv
@refusing_together
@plain_scalars
def parallel_causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *,
    group: Group = None, layout: str = "contiguous", seq_len: int | None = None,
    activation: str | None = None, segment_ids: Tensor | None = None,
    initial_state: Tensor | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """This rank's shard of `causal_conv` over the whole sequence. The states are the same on all ranks."""
    options = Options(return_state, backend, layout, seq_len, activation=activation)
    return run(
        CONVOLUTION, Convolution(x, weight, bias, initial_state, segment_ids), options, *communicator.identify(group)
    )

"""Linear attention and its short convolution on one rank or many, for JAX."""

from typing import Any

from jax import Array

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.linear_ops import run, run_on_shard
from xkern import docstrings
from xkern.linear.spec import Convolution, Options, Recurrence, required
from xkern.parallel.halo import CONVOLUTION
from xkern.parallel.handover import RECURRENCE
from xkern.scalars import plain_scalars


@docstrings.recurrence
@plain_scalars
def gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *,
    scale: float | None = None, normalize_qk: bool = False, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """The gated delta rule of Gated DeltaNet, Qwen3-Next and Kimi Linear. It returns the output, [B, S, H, V]."""
    options = Options(return_state, backend, scale=scale, normalize_qk=normalize_qk)
    return run(RECURRENCE, Recurrence(q, k, v, g, required("beta", beta), initial_state, segment_ids), options)


@docstrings.recurrence
@plain_scalars
def linear_attention(
    q: Array, k: Array, v: Array, g: Array | None = None, *,
    scale: float | None = None, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """Linear attention with decay. Mamba-2 is `linear_attention(C, B, dt * x, dt * A, scale=1) + D * x`."""
    options = Options(return_state, backend, scale=scale)
    return run(RECURRENCE, Recurrence(q, k, v, g, None, initial_state, segment_ids), options)


@docstrings.conv
@plain_scalars
def causal_conv(
    x: Array, weight: Array, bias: Array | None = None, *,
    activation: str | None = None, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """`y[t] = activation(bias + sum_j weight[:, j] * x[t - W + 1 + j])`, for each channel."""
    options = Options(return_state, backend, activation=activation)
    return run(CONVOLUTION, Convolution(x, weight, bias, initial_state, segment_ids), options)


@docstrings.recurrence
@plain_scalars
def parallel_gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *,
    axis_name: AxisName | None = None, layout: str = "contiguous", seq_len: int | None = None,
    scale: float | None = None, normalize_qk: bool = False, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """This rank's shard of `gated_delta_rule` over the whole sequence. The states are the same on all ranks."""
    options = Options(return_state, backend, layout, seq_len, scale=scale, normalize_qk=normalize_qk)
    return run_on_shard(
        RECURRENCE, Recurrence(q, k, v, g, required("beta", beta), initial_state, segment_ids), options, axis_name
    )


@docstrings.recurrence
@plain_scalars
def parallel_linear_attention(
    q: Array, k: Array, v: Array, g: Array | None = None, *,
    axis_name: AxisName | None = None, layout: str = "contiguous", seq_len: int | None = None,
    scale: float | None = None, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """This rank's shard of `linear_attention` over the whole sequence. The states are the same on all ranks."""
    options = Options(return_state, backend, layout, seq_len, scale=scale)
    return run_on_shard(RECURRENCE, Recurrence(q, k, v, g, None, initial_state, segment_ids), options, axis_name)


@docstrings.conv
@plain_scalars
def parallel_causal_conv(
    x: Array, weight: Array, bias: Array | None = None, *,
    axis_name: AxisName | None = None, layout: str = "contiguous", seq_len: int | None = None,
    activation: str | None = None, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """This rank's shard of `causal_conv` over the whole sequence. The states are the same on all ranks."""
    options = Options(return_state, backend, layout, seq_len, activation=activation)
    return run_on_shard(CONVOLUTION, Convolution(x, weight, bias, initial_state, segment_ids), options, axis_name)

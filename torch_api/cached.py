"""Attention over a cache on one rank or many, for PyTorch."""

from torch import Tensor

from torch_api._runtime import communicator
from torch_api._runtime.communicator import Group
from torch_api._runtime.scalars import plain_scalars
from torch_api.attention import bound_attention, run
from xkern import docstrings


@docstrings.cached_attention
@bound_attention("q_positions", "k_positions")
@plain_scalars
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    page_table: Tensor | None = None,
    scale: float | Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_bias: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a cache. Each query sees the slots with `0 <= k_position <= q_position`."""
    arguments = dict(
        q=q, k=k, v=v, q_positions=q_positions, k_positions=k_positions, scale=scale, window=window, softcap=softcap,
        sinks=sinks, key_bias=key_bias, return_lse=return_lse, backend=backend, page_table=page_table,
    )  # fmt: skip
    return run(arguments, None, 1)


@docstrings.cached_attention
@communicator.refusing_together
@bound_attention("q_positions", "k_positions")
@plain_scalars
def parallel_cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_positions: Tensor,
    k_positions: Tensor,
    *,
    group: Group = None,
    page_table: Tensor | None = None,
    scale: float | Tensor | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_bias: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`cached_attention` over every rank's part of the cache. All pass the same queries, and get the same result.

    A query whose position differs between the ranks gives NaN.
    """
    arguments = dict(
        q=q, k=k, v=v, q_positions=q_positions, k_positions=k_positions, scale=scale, window=window, softcap=softcap,
        sinks=sinks, key_bias=key_bias, return_lse=return_lse, backend=backend, page_table=page_table,
    )  # fmt: skip
    return run(arguments, *communicator.identify(group))

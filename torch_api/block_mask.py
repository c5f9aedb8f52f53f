"""Block masks for PyTorch: estimating them, and measuring their density."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from torch_api._runtime.scalars import plain_scalars
from xkern import docstrings, validate
from xkern.attention import estimate
from xkern.attention.spec import NOSA_BLOCK_SIZE, parse_segments
from xkern.density import DensityObserver, Observation, submit
from xkern.ops import density


@docstrings.estimate_block_mask
@plain_scalars
def estimate_block_mask(
    q: Tensor,
    k: Tensor,
    *,
    method: str = "antidiagonal",
    threshold: float = 0.9,
    stride: int = estimate.DEFAULT_STRIDE,
    block_size: int = 128,
    causal: bool = True,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    backend: str | None = None,
) -> Tensor:
    """Bool [B, Hq, Qb, Kb]: the first block, the diagonal, and the heaviest until they hold `threshold`."""
    options, (q_ids, k_ids) = (
        estimate.Options(method, threshold, stride, block_size, causal, backend),
        parse_segments(segment_ids),
    )
    estimate.check(TORCH, q, k, q_ids, k_ids, options)
    return _estimate(q.detach(), k.detach(), q_ids, k_ids, *options)


@docstrings.density
@plain_scalars
def block_density(
    mask: Tensor, *, causal: bool = True, q_offset: int | None = None, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """How many blocks are selected and how many count, both [B, H]."""
    q_offset = density.check(TORCH, mask, causal, q_offset, backend)
    return _density(mask, causal, q_offset, backend)


@docstrings.density
@plain_scalars
def observe_density(layer_id: int, mask: Tensor, *, causal: bool = True, q_offset: int | None = None) -> None:
    """Hands the mask's density to `DensityObserver`, without making the host wait."""
    if DensityObserver.is_enabled():
        validate.integer("layer_id", layer_id)
        q_offset = density.check(TORCH, mask, causal, q_offset)
        _observe(mask, layer_id, causal, q_offset)


@docstrings.density
@plain_scalars
def observe_selection(
    layer_id: int, block_indices: Tensor, k_length: int, *, block_size: int = NOSA_BLOCK_SIZE
) -> None:
    """`observe_density` for the `block_indices` of the last queries among `k_length` tokens."""
    if DensityObserver.is_enabled():
        validate.integer("layer_id", layer_id)
        density.check_selection(TORCH, block_indices, k_length, block_size)
        _observe_selection(block_indices, layer_id, k_length, block_size)


def _record(count: Callable[..., density.Counts], x: Tensor, layer_id: int, *options: Any) -> None:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the density observer cannot record from a CUDA graph; disable the observer before capture")
    selected, shape, total = count(TORCH, x, *options)
    if not x.is_cuda:
        submit(Observation(int(layer_id), shape, total, selected.cpu().numpy))
        return
    on_host = selected.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(x.device).record_event()

    def fetch() -> Any:
        copied.synchronize()
        return on_host.numpy()

    submit(Observation(int(layer_id), shape, total, fetch, copied.query))


_estimate = define(
    "estimate_block_mask(Tensor q, Tensor k, Tensor? q_ids, Tensor? k_ids, str method, float threshold, "
    "SymInt stride, SymInt block_size, bool causal, str? backend) -> Tensor",
    lambda q, k, q_ids, k_ids, *options: estimate.estimate(TORCH, q, k, q_ids, k_ids, estimate.Options(*options)),
    lambda q, k, *rest: q.new_empty(
        estimate.mask_shape(q, k, estimate.Options(*rest[2:]).block_size), dtype=torch.bool
    ),
)
_density = define(
    "block_density(Tensor mask, bool causal, SymInt q_offset, str? backend) -> (Tensor, Tensor)",
    lambda *arguments: density.block_density(TORCH, *arguments),
    lambda mask, *_: tuple(mask.new_empty(mask.shape[:2], dtype=torch.int64) for _ in range(2)),
)
_observe = define(
    "observe_density(Tensor mask, SymInt layer_id, bool causal, SymInt q_offset) -> ()",
    functools.partial(_record, density.mask_counts),
    lambda *_: None,
)
_observe_selection = define(
    "observe_selection(Tensor block_indices, SymInt layer_id, SymInt k_length, SymInt block_size) -> ()",
    functools.partial(_record, density.selection_counts),
    lambda *_: None,
)
# They return nothing, so a compiler would otherwise drop them.
torch.fx.node.has_side_effect(torch.ops.xkern.observe_selection.default)
torch.fx.node.has_side_effect(torch.ops.xkern.observe_density.default)

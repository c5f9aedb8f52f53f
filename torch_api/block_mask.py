"""Block masks for PyTorch: estimating them, and measuring their density."""

from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define
from torch_api._runtime.scalars import plain_scalars
from xkern import validate
from xkern.attention import estimate
from xkern.density import DensityObserver, Observation, submit
from xkern.ops import density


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
    backend: str | None = None,
) -> Tensor:
    """Bool [B, Hq, Qb, Kb]: the first block, the diagonal, and the heaviest until they hold `threshold`."""
    options = estimate.Options(method, threshold, stride, block_size, causal, backend)
    estimate.check(TORCH, q, k, options)
    return _estimate(q.detach(), k.detach(), *options)


@plain_scalars
def block_density(
    mask: Tensor, *, causal: bool = True, q_offset: int = 0, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """How many blocks are selected and how many count, both [B, H]."""
    density.check(TORCH, mask, causal, q_offset, backend)
    return _density(mask, causal, q_offset, backend)


@plain_scalars
def observe_density(layer_id: int, mask: Tensor, *, causal: bool = True, q_offset: int = 0) -> None:
    """Hands the mask's density to `DensityObserver`, without making the host wait."""
    if DensityObserver.is_enabled():
        validate.integer("layer_id", layer_id)
        density.check(TORCH, mask, causal, q_offset)
        _observe(mask, layer_id, causal, q_offset)


def _record(mask: Tensor, layer_id: int, causal: bool, q_offset: int) -> None:
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("observe_density cannot record from a CUDA graph; disable the observer before capture")
    selected, _ = density.block_density(TORCH, mask, causal, q_offset, "portable")
    total = density.countable(mask.shape[2], mask.shape[3], density.reach(mask.shape[3], causal, q_offset))
    if not mask.is_cuda:
        submit(Observation(int(layer_id), tuple(mask.shape), total, selected.cpu().numpy))
        return
    on_host = selected.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(mask.device).record_event()

    def fetch() -> Any:
        copied.synchronize()
        return on_host.numpy()

    submit(Observation(int(layer_id), tuple(mask.shape), total, fetch, copied.query))


_estimate = define(
    "estimate_block_mask(Tensor q, Tensor k, str method, float threshold, SymInt stride, SymInt block_size, "
    "bool causal, str? backend) -> Tensor",
    lambda q, k, *options: estimate.estimate(TORCH, q, k, estimate.Options(*options)),
    lambda q, k, *options: q.new_empty(estimate.mask_shape(q, k, options[3]), dtype=torch.bool),
)
_density = define(
    "block_density(Tensor mask, bool causal, SymInt q_offset, str? backend) -> (Tensor, Tensor)",
    lambda *arguments: density.block_density(TORCH, *arguments),
    lambda mask, *_: tuple(mask.new_empty(mask.shape[:2], dtype=torch.int64) for _ in range(2)),
)
_observe = define(
    "observe_density(Tensor mask, SymInt layer_id, bool causal, SymInt q_offset) -> ()", _record, lambda *_: None
)
# It returns nothing, so a compiler would otherwise drop it.
torch.fx.node.has_side_effect(torch.ops.xkern.observe_density.default)

"""Quantized gradient reduction for FSDP2 and DDP."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_api import _background, _ranks
from torch_api._framework import TORCH
from torch_api.collectives import all_reduce, reduce_scatter
from xkern import formats, validate
from xkern.ops import feedback
from xkern.ops.collectives import Options, Transport

_STATE_VERSION = 1


class ErrorFeedback:
    """What quantization has lost of this rank's gradients. It is added to the next step's."""

    def __init__(self, kind: str, is_key: Callable[[str, int], bool]) -> None:
        self._owner = {"kind": kind, "rank": dist.get_rank(), "world_size": dist.get_world_size()}
        self._is_key = is_key
        self._residuals: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state. Every rank saves its own."""
        residuals = {key: x.to("cpu", copy=True) for key, x in self._residuals.items()}
        return {"version": _STATE_VERSION, **self._owner, "residuals": residuals}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, wanted in {"version": _STATE_VERSION, **self._owner}.items():
            if state.get(name) != wanted:
                raise validate.invalid(f"state[{name!r}]", state.get(name), repr(wanted))
        for key, x in state["residuals"].items():
            validate.array(TORCH, f"state['residuals'][{key!r}]", x, ("float32",))
            if x.ndim != 1 or not self._is_key(key, len(x)):
                raise ValueError(f"state has a residual {key!r} of shape {tuple(x.shape)}, which this model lacks")
        self._residuals = {key: x.clone() for key, x in state["residuals"].items()}

    def _reduce(
        self, collective: Callable[..., Any], x: Tensor, sizes: Mapping[str, int], group: Any, options: Options
    ) -> Tensor:
        """`sizes` names the consecutive parts of `x`."""
        parts = [self._residuals.get(key) for key in sizes]
        old = torch.cat(
            [
                x.new_zeros(size, dtype=torch.float32) if part is None else part.to(x.device)
                for part, size in zip(parts, sizes.values(), strict=True)
            ]
        )
        name, _ = _ranks.identify(group)
        _ranks.check_agreement(name, "error feedback", lambda: {"x": x} | options._asdict())
        result, lost = collective(TORCH, Transport(_ranks.find(name)), x + old, options)
        # A step that overflowed is skipped, so what it lost must not count.
        kept = torch.where(lost.isfinite().all() & result.isfinite().all(), lost, old)
        self._residuals.update(zip(sizes, kept.split(list(sizes.values())), strict=True))
        return result


def enable_quantized_fsdp(
    model: torch.nn.Module, format: str = "int8", *, error_feedback: bool = False
) -> ErrorFeedback | None:
    """Quantizes the gradient reduce-scatter of each `fully_shard` module in `model`."""
    from torch.distributed.fsdp import FSDPModule

    _check(model, format, error_feedback)
    sharded = {name: module for name, module in model.named_modules() if isinstance(module, FSDPModule)}
    if not sharded:
        raise ValueError("model has no FSDP2 module; call fully_shard on it first")

    def is_key(key: str, size: int) -> bool:
        return key.endswith(f"/{size}") and key.rpartition("/")[0] in sharded

    state = ErrorFeedback("fsdp", is_key) if error_feedback else None
    for name, module in sharded.items():
        communication: Any = _ReduceScatter(name, format, state)
        module.set_custom_reduce_scatter(communication)
    return state


def enable_quantized_ddp(
    model: torch.nn.Module, format: str = "int8", *, error_feedback: bool = False
) -> ErrorFeedback | None:
    """Quantizes the gradient all-reduce of a `DistributedDataParallel` model."""
    _check(model, format, error_feedback)
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        raise validate.wrong_type("model", model, "a DistributedDataParallel")
    # DDP rebuilds its buckets after the first step, so residuals go by parameter.
    names = {parameter: name for name, parameter in model.module.named_parameters()}
    sizes = {name: parameter.numel() for parameter, name in names.items()}
    state = ErrorFeedback("ddp", lambda key, size: sizes.get(key) == size) if error_feedback else None

    def hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        flat = bucket.buffer()

        def average() -> Tensor:
            if state is None:
                return all_reduce(flat, format, group=group, op="mean")
            parts = {names[parameter]: parameter.numel() for parameter in bucket.parameters()}
            return state._reduce(feedback.all_reduce, flat, parts, group, Options(format, "mean", None))

        return _background.start_future(lambda: flat.copy_(average()), flat)

    model.register_comm_hook(model.process_group, hook)
    return state


def _check(model: torch.nn.Module, format: str, error_feedback: bool) -> None:
    formats.lookup(format)
    validate.flag("error_feedback", error_feedback)
    if not isinstance(model, torch.nn.Module):
        raise validate.wrong_type("model", model, "a torch.nn.Module")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            validate.array(TORCH, f"parameter {name}", parameter, validate.FLOATS)


class _ReduceScatter:
    """FSDP2's interface. It calls this on a stream of its own, and reads `output_tensor`."""

    def __init__(self, name: str, format: str, state: ErrorFeedback | None) -> None:
        self.name, self.format, self.state = name, format, state

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        validate.one_of("async_op", async_op, (False,))
        if op == dist.ReduceOp.PREMUL_SUM:
            _, factor = op.__getstate__()
            input_tensor = input_tensor * factor
        elif op != dist.ReduceOp.SUM and op != dist.ReduceOp.AVG:
            raise validate.invalid("op", op, "SUM, AVG or PREMUL_SUM")
        reduction = "mean" if op == dist.ReduceOp.AVG else "sum"
        if self.state is None:
            result = reduce_scatter(input_tensor, self.format, group=group, op=reduction)
        else:
            # FSDP2 leaves out parameters that got no gradient, which changes the size.
            parts = {f"{self.name}/{len(input_tensor)}": len(input_tensor)}
            options = Options(self.format, reduction, None)
            result = self.state._reduce(feedback.reduce_scatter, input_tensor, parts, group, options)
        output_tensor.copy_(result)

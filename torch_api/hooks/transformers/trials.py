"""What both probes need to try a model on a made-up row of tokens."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

FIRST_ID = 4  # past the usual special tokens
MIXES = "something other than attention mixes its tokens, such as a convolution or a scan"
COUNTS = "it makes positions of its own, by counting the tokens of the shard"
NO_ATTENTION = "it has no layer that uses transformers' attention interface"
_SMALL_BUFFER = 2**20  # larger ones are weights, not running statistics
_COPIED = 18  # tokens; a last bit may send one copy to other experts, but not at the same index for so many


def refusal(model: Any, reason: str) -> NotImplementedError:
    return NotImplementedError(f"xkern cannot split the sequence of {type(model).__name__}: {reason}")


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether running it takes other ranks, which must then run it as many times."""
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    parts = (*model.modules(), *model.parameters())
    return any(isinstance(x, FSDPModule | FullyShardedDataParallel | DTensor) for x in parts)


def own_loss(model: Any) -> Any:
    """The `loss_function` that was set, or None. That property would warn for a model that uses none."""
    return getattr(model, "_loss_function", None)


def differ(ours: list[Tensor], theirs: list[Tensor]) -> bool:
    """By the median token, since a last bit may send a few tokens to other experts."""
    tolerance = _tolerance(ours)
    return any(_distances(a, b).nanmedian() > tolerance for a, b in zip(ours, theirs, strict=True))


def singles_out(model: torch.nn.Module, run_copies: Callable[[int], list[Tensor]]) -> bool:
    """Whether some index, such as the last, always gets a result of its own in a row of copies of one token."""
    odd: Any = True
    may_stop = not is_sharded(model)  # last bits differ between ranks, and so would their numbers of runs
    for token in range(_COPIED):
        seen = run_copies(token)
        tolerance = _tolerance(seen)
        odd &= torch.stack([_distances(x, x[len(x) // 2, None]) > tolerance for x in seen]).any(0)
        if may_stop and not odd.any():
            break
    return bool(odd.any())


def _tolerance(seen: list[Tensor]) -> float:
    return 0.03 if any(x.element_size() < 4 for x in seen) else 1e-3


def _distances(ours: Tensor, theirs: Tensor) -> Tensor:
    a, b = (x.float().nan_to_num(0, 0, 0).flatten(1) for x in (ours, theirs))
    return (a - b).norm(dim=1) / b.norm(dim=1)


@contextlib.contextmanager
def without_traces(model: torch.nn.Module, device: torch.device, training: bool) -> Iterator[None]:
    """Leaves the random state, the modes and the running statistics as they were, and compiles nothing."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(x, x.clone()) for x in model.buffers() if training and model.training and x.numel() < _SMALL_BUFFER]
    rotaries = [
        (x, dict(vars(x)), dict(x.named_buffers(recurse=False))) for x in model.modules() if hasattr(x, "rope_type")
    ]
    same_random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    try:
        for module, mode in modes:
            module.training = mode and training
        with torch.no_grad(), same_random_state, torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.clear_autocast_cache()  # it would hand the real call weights that have no gradient
        for module, mode in modes:
            module.training = mode
        for x, saved in buffers:
            x.data.copy_(saved)
        for module, attributes, tables in rotaries:  # a dynamic one remembers the longest row
            vars(module).update(attributes)
            for name, table in tables.items():
                setattr(module, name, table)


class NanForCounting(TorchFunctionMode):
    """Makes a count of the row's tokens NaN when it turns into floats. Its effect may only begin far into a shard."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length
        self.counts: list[Tensor] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor):
            return result
        is_count = func is torch.arange and len(result) == self.length
        if not (is_count or (args and any(args[0] is count for count in self.counts))):
            return result
        if result.is_floating_point():
            return result * torch.nan
        self.counts.append(result)
        return result

"""What the hooks share when they find out by experiment whether a model can run on a shard."""

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

_SMALL_BUFFER = 2**20  # larger ones are weights, not running statistics
MIXES = "something other than attention mixes its tokens, such as a convolution or a scan that xkern does not know"
BY_INDEX = "a token's result depends on its index in the shard"


def distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """Relative, for each row. It is NaN where both are zero."""
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (ours, theirs))
    return (a - b).norm(dim=1) / b.norm(dim=1)


@contextlib.contextmanager
def without_traces(model: torch.nn.Module, device: torch.device, training: bool) -> Iterator[None]:
    """Leaves the random state, the modes and the running statistics as they were, and compiles nothing."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(x, x.clone()) for x in model.buffers() if training and model.training and x.numel() < _SMALL_BUFFER]
    rotary = (x for x in model.modules() if hasattr(x, "rope_type"))
    rotaries = [(x, dict(vars(x)), dict(x.named_buffers(recurse=False))) for x in rotary]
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

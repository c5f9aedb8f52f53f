"""Splits the tokens of a diffusers transformer. Only this file can be imported without diffusers."""

import torch

from torch_api._runtime.communicator import Group
from torch_api.hooks.sequence_parallel import SequenceParallel
from xkern import docstrings, validate
from xkern.extras import require


@docstrings.model_hook
def enable_diffusers(transformer: torch.nn.Module, *, group: Group = None) -> None:
    """`SequenceParallel(group, strategy="ring").enable(transformer)`."""
    if not isinstance(transformer, require("diffusers", "diffusers").ModelMixin):
        raise validate.wrong_type("transformer", transformer, "a diffusers transformer")
    SequenceParallel(group, strategy="ring").enable(transformer)

"""Asks a backend about a problem on a GPU that need not be here."""

import types

import torch

from xkern.attention.backends import REGISTRY
from xkern.attention.block import Problem
from xkern.attention.spec import Operands, Spec
from xkern.framework import Target

_COMPLETE = types.SimpleNamespace(missing=lambda _problem: None)
_FRAMEWORK = types.SimpleNamespace(vendor_kernels=dict.fromkeys(REGISTRY, lambda: _COMPLETE))


def obstacle(name, band):
    """For one fp16 block on an H100."""
    q, k = (torch.empty(1, length, 1, 64, device="meta") for length in (band.rows, band.columns))
    problem = Problem(Operands(q, k, k), Spec(), "float16", Target(True, 90), [band], band.columns, False, False)
    return REGISTRY[name].obstacle(_FRAMEWORK, problem)

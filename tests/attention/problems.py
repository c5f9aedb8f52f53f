"""Asks the table of backends about a problem on a GPU that need not be here."""

import types

import torch

from torch_api._runtime.framework import TorchFramework
from xkern.attention.block import Band
from xkern.attention.problem import Context, sizes_of
from xkern.attention.select import Selector
from xkern.attention.spec import Operands, Spec
from xkern.framework import Target

H100 = Target(True, 90, multiprocessors=132)
_COMPLETE = types.SimpleNamespace(missing=lambda *_: None, admits=lambda *_: True)


class Elsewhere(TorchFramework):
    vendor_kernels = dict.fromkeys(("cudnn", "flash"), lambda: _COMPLETE)

    def __init__(self, target):
        self.target = lambda _: target


def chosen(
    name, dtype="bfloat16", dim=128, keys=8192, target=H100, band=None, unwanted=(), backward=False, heads=1, **options
):
    band = band or Band(keys, keys, 1 - keys, keys - 1)
    q, k = (torch.empty(1, size, heads, dim, dtype=getattr(torch, dtype), device="meta") for size in band[:2])
    selector = Selector(Elsewhere(target), operands := Operands(q, k, k), Spec(backend=name, **options), unwanted)
    return selector.select(operands, sizes_of(1, *band[:2], [band]), Context(backward))


def obstacle(name, band):
    """For one fp16 block on an H100."""
    try:
        chosen(name, "float16", 64, band=band)
    except ValueError as error:
        return str(error)
    return None

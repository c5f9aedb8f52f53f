"""What autocast does to the operands of a matrix product."""

from typing import Any

import torch

from torch_api._runtime.framework import TORCH
from xkern import validate


def lowered(x: Any) -> Any:
    if not isinstance(x, torch.Tensor) or x.is_meta or TORCH.dtype(x) not in validate.FLOATS:
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x

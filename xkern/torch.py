"""xkern for PyTorch."""

from xkern.extras import require as _require

_require("torch", "torch")

from torch_api import *  # noqa: E402, F403
from torch_api import __all__ as __all__  # noqa: E402

"""xkern for JAX."""

from xkern.extras import require as _require

_require("jax", "jax")

from jax_api import *  # noqa: E402, F403
from jax_api import __all__ as __all__  # noqa: E402

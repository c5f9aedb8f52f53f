"""Checks of an array's values, which only the host can make."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jax_api._runtime.framework import JaxFramework
from xkern.backends import checks_enabled


def check_values(fw: JaxFramework, check: Callable[..., None], *arrays: Any) -> None:
    """Where reading them costs no wait, or XKERN_CHECK=1 accepts one."""
    if all(isinstance(x, np.ndarray) for x in arrays) or checks_enabled() or not fw.target(arrays[0]).gpu:
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            jax.debug.callback(lambda *x: check(*map(np.asarray, x)), *arrays)
        else:
            check(*map(np.asarray, arrays))

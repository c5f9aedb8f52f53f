"""A cache grows at each step of decoding. Until it needs another tile of keys, its plan changes in six integers."""

from collections.abc import Callable
from typing import Any

from xkern.attention.backends.base import Backend, Forward
from xkern.attention.block import Result, band_of
from xkern.attention.spec import Operands, Spec

_WITHOUT_ARRAYS = frozenset({"softcap", "deterministic"})
_LARGEST_STRIDE = 2**31 - 1  # beyond it, a kernel may be compiled for 64 bits

# Takes q, k and v of the same kind. It gives None unless they differ from the plan's in the number of keys alone.
Growth = Callable[[Any, Any, Any], Callable[[Operands], Result] | None]


def growth(backend: Backend, run: Forward, operands: Operands, spec: Spec) -> Growth | None:
    """Every choice of backend, kernel and tile is the same between two multiples of the backend's `key_step`."""
    step, describe, reach = backend.key_step, backend.fw.describe, spec.reach
    if not step or spec.left >= 0 or not backend.problem.uses <= _WITHOUT_ARRAYS or operands.sinks is not None:
        return None
    q, k, v = map(describe, operands[:3])
    (batch, rows, _, _), keys = q.shape, k.shape[1]
    is_usual = k.strides[3] == v.strides[3] == q.strides[3] == 1 and (k.strides[0] | v.strides[0]) % 8 == 0
    if not is_usual or keys <= rows or keys % step == 0 or max(k.strides[0], v.strides[0]) > _LARGEST_STRIDE:
        return None
    counts = range(max(keys - keys % step, rows) + 1, keys - keys % step + step)
    fixed = q, k.shape[2:], v.shape[2:], k.strides[1:], v.strides[1:]

    def grow(q: Any, k: Any, v: Any) -> Callable[[Operands], Result] | None:
        (k_shape, k_strides, _), (v_shape, v_strides, _) = describe(k), describe(v)
        if (keys := k_shape[1]) not in counts or not k_shape[:2] == v_shape[:2] == (batch, keys):
            return None
        k_b, v_b = (k_strides[0], v_strides[0]) if batch > 1 else (0, 0)
        if (describe(q), k_shape[2:], v_shape[2:], k_strides[1:], v_strides[1:]) != fixed or (k_b | v_b) % 8:
            return None
        band = band_of(rows, keys, keys - rows, -1, reach)
        return (lambda block: run(block, None, (band, k_b, v_b))) if max(k_b, v_b) <= _LARGEST_STRIDE else None

    return grow

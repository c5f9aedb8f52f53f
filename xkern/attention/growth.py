"""A cache grows at each step of decoding. Until it needs another tile of keys, its plan changes in a few integers."""

from collections.abc import Callable
from typing import Any

from xkern.attention.backends.base import Backend, Forward
from xkern.attention.block import Result, band_of
from xkern.attention.spec import Operands, Spec

_WITHOUT_ARRAYS = frozenset({"softcap", "deterministic"})

# Takes q, k and v of the same kind. It gives None unless they differ from the plan's in the number of keys alone.
Growth = Callable[[Any, Any, Any], Callable[[Operands], Result] | None]


def growth(backend: Backend, run: Forward, operands: Operands, spec: Spec) -> Growth | None:
    """Every choice of backend, kernel and tile is the same between two multiples of the backend's `key_step`."""
    step, describe, reach = backend.key_step, backend.fw.describe, spec.reach
    has_arrays = not backend.problem.uses <= _WITHOUT_ARRAYS or operands.sinks is not None
    if not step or spec.left >= 0 or spec.top_left or has_arrays:
        return None
    q, k, v = map(describe, operands[:3])
    (batch, rows, _, _), (_, keys, heads, dim), v_dim = q.shape, k.shape, v.shape[3]
    is_adjacent = q.strides[3] == k.strides[3] == v.strides[3] == 1
    if not is_adjacent or keys <= rows or keys % step == 0 or not _are_usual(*k.strides[::2], *v.strides[::2]):
        return None
    counts = range(max(keys - keys % step, rows) + 1, keys - keys % step + step)
    fixed = q, k.strides[1::2], v.strides[1::2]

    def grow(q: Any, k: Any, v: Any) -> Callable[[Operands], Result] | None:
        (k_shape, k_strides, _), (v_shape, v_strides, _) = describe(k), describe(v)
        keys, outer = k_shape[1], k_strides[::2] + v_strides[::2]
        if keys not in counts or k_shape != (batch, keys, heads, dim) or v_shape != (batch, keys, heads, v_dim):
            return None
        if (describe(q), k_strides[1::2], v_strides[1::2]) != fixed or not _are_usual(*outer):
            return None
        grown = band_of(rows, keys, keys - rows, -1, reach), *outer
        return lambda block: run(block, None, grown)

    return grow


def _are_usual(k_b: int, k_h: int, v_b: int, v_h: int) -> bool:
    """The strides of the batch and the heads may change, as long as a kernel takes them as aligned and in 32 bits."""
    return (bits := k_b | k_h | v_b | v_h) % 8 == 0 and bits < 2**31

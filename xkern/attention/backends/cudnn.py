"""cuDNN's attention."""

from xkern.attention.backends.vendor import CAUSAL, UNMASKED, VendorBackend, crop
from xkern.attention.block import Problem
from xkern.framework import Framework

# cuDNN costs more host time a call, and small blocks do not repay that.
_SMALL_BLOCK = 2**25
_SMALL_CAUSAL_BLOCK = 2**29


class CudnnBackend(VendorBackend):
    name = "cudnn"

    @classmethod
    def kernel_obstacle(cls, problem: Problem) -> str | None:
        dim, v_dim = problem.operands.q.shape[3], problem.operands.v.shape[3]
        on_hopper = problem.target.arch == 90 and (dim, v_dim) in ((256, 256), (192, 128))
        if not on_hopper and (dim != v_dim or dim > 128):
            return f"it has no kernel for head sizes {dim} and {v_dim}"
        if problem.softcap is not None:
            return "it has no softcap"
        for rows, columns, window in map(crop, problem.bands):
            if window != UNMASKED and (window != CAUSAL or len(rows) != len(columns)):
                return "its only mask is a causal one over as many queries as keys"
            if min(len(rows), len(columns)) == 1:
                return "it needs at least two queries and two keys in each block"
        return None

    @classmethod
    def gpu_merit(cls, problem: Problem) -> int:
        if problem.target.arch < 90:
            return 4
        pairs = problem.pairs
        return 2 if pairs < _SMALL_BLOCK or _triton_forward_is_faster(problem, pairs) else 4

    @classmethod
    def is_worth_preparing(cls, fw: Framework, problem: Problem) -> bool:
        return cls.kernel_of(fw).admits(problem)


def _triton_forward_is_faster(problem: Problem, pairs: int) -> bool:
    """As measured."""
    dim = problem.operands.q.shape[3]
    small_causal = pairs < _SMALL_CAUSAL_BLOCK and all(band.cuts for band in problem.bands)
    return not problem.backward and problem.target.arch == 90 and (dim in (32, 64) or (dim == 128 and small_causal))

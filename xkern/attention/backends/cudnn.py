"""cuDNN's attention."""

from xkern.attention.backends.vendor import CAUSAL, UNMASKED, Crop, VendorBackend
from xkern.attention.problem import Problem


class CudnnBackend(VendorBackend):
    name, supports = "cudnn", frozenset[str]()

    @classmethod
    def has_heads(cls, problem: Problem) -> bool:
        on_hopper = problem.target.arch == 90 and (problem.dim, problem.v_dim) in ((256, 256), (192, 128))
        return on_hopper or problem.dim == problem.v_dim <= 128

    def mask_obstacle(self, block: Crop) -> str | None:
        rows, columns, window = block
        if window != UNMASKED and (window != CAUSAL or len(rows) != len(columns)):
            return "its only mask is a causal one over as many queries as keys"
        return "it needs at least two queries and two keys in each block" if min(len(rows), len(columns)) == 1 else None

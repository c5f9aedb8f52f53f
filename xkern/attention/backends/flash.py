"""FlashAttention, in the version that the framework supplies."""

from xkern.attention.backends.vendor import Crop, VendorBackend, crop
from xkern.attention.block import Problem


class FlashBackend(VendorBackend):
    name = "flash"

    @classmethod
    def kernel_obstacle(cls, problem: Problem) -> str | None:
        dim, v_dim = problem.operands.q.shape[3], problem.operands.v.shape[3]
        if max(dim, v_dim) > 256 or (dim != v_dim and (dim, v_dim) != (192, 128)):
            return f"it has no kernel for head sizes {dim} and {v_dim}"
        if not all(_can_mask(crop(band)) for band in problem.bands):
            return "its window cannot reach further right than a block has keys"
        return None

    @classmethod
    def gpu_merit(cls, problem: Problem) -> int:
        return 5 if problem.target.arch < 90 else 1


def _can_mask(block: Crop) -> bool:
    """FlashAttention equates an unbounded window side with one of Sk. On the right, more queries tell them apart."""
    left, right = block.window
    if right >= 0:
        return right < len(block.columns)
    return left < 0 or len(block.rows) - 1 <= len(block.columns)

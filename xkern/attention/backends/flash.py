"""FlashAttention, in the version that the framework supplies."""

from xkern.attention.backends.vendor import Crop, VendorBackend
from xkern.attention.problem import Problem


class FlashBackend(VendorBackend):
    name, supports = "flash", frozenset({"softcap"})

    @classmethod
    def has_heads(cls, problem: Problem) -> bool:
        return problem.dim == problem.v_dim <= 256 or (problem.dim, problem.v_dim) == (192, 128)

    def mask_obstacle(self, block: Crop) -> str | None:
        """It equates an unbounded window side with one of Sk. On the right, more queries tell them apart."""
        (left, right), keys = block.window, len(block.columns)
        can_mask = right < keys if right >= 0 else left < 0 or len(block.rows) - 1 <= keys
        return None if can_mask else "its window cannot reach further right than a block has keys"

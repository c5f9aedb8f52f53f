"""Fits blocks to the cuDNN and FlashAttention kernels that the frameworks supply."""

import math
from typing import NamedTuple, Protocol

from xkern.attention.backends.base import Backend
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad
from xkern.attention.problem import Problem, Sizes
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework

Window = tuple[int, int]  # left and right of the bottom-right diagonal; -1 is unbounded
UNMASKED: Window = (-1, -1)
CAUSAL: Window = (-1, 0)
_MOST_FP16_KEYS = 2**18


class Scores(NamedTuple):
    scale: float
    softcap: float | None


class VendorKernel(Protocol):
    """Gets dense [B, S, H, D] arrays in which every query sees a key."""

    def missing(self, problem: Problem) -> str | None:
        """What this installation lacks for the call, if anything."""

    def admits(self, problem: Problem, sizes: Sizes) -> bool:
        """Whether `"auto"` should let it prepare for these shapes."""

    def forward(self, q: Array, k: Array, v: Array, window: Window, scores: Scores) -> tuple[Array, Array]: ...

    def backward(
        self, q: Array, k: Array, v: Array, result: ResultAndGrad, window: Window, scores: Scores
    ) -> tuple[Array, Array, Array]: ...


class Crop(NamedTuple):
    """The rows and columns of a block that hold a visible pair. Within them, every band is a window."""

    rows: range
    columns: range
    window: Window


def crop(band: Band) -> Crop:
    rows = range(max(0, -band.high), min(band.rows, band.columns - band.low))
    columns = range(max(0, band.low), min(band.columns, band.rows + band.high))
    diagonal = columns.stop - rows.stop
    left = -1 if band.low <= columns.start - rows[-1] else diagonal - band.low
    right = -1 if band.high >= columns[-1] - rows.start else band.high - diagonal
    return Crop(rows, columns, (left, right))


class VendorBackend(Backend):
    framework_kernel = True

    def __init__(self, fw: Framework, problem: Problem) -> None:
        super().__init__(fw, problem)
        self.result_dtype, self.scores = problem.dtype, Scores(problem.scale or 0, problem.softcap)

    @property
    def kernel(self) -> VendorKernel:
        """It may take long to import, so only a backend that is about to be taken asks."""
        return self.fw.vendor_kernels[self.name]()

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        if reason := super().obstacle(problem):
            return reason
        if not problem.target.gpu or problem.target.arch < 80:
            return "it needs an NVIDIA GPU of compute capability 80 or later"
        if problem.dtype == "float32":
            return "it takes float16 and bfloat16 only"
        if problem.dim % 8 or not cls.has_heads(problem):
            return f"it has no kernel for head sizes {problem.dim} and {problem.v_dim}"
        return "it needs a positive scale" if (problem.scale or 0) <= 0 else None

    @classmethod
    def has_heads(cls, problem: Problem) -> bool:
        raise NotImplementedError

    def size_obstacle(self, sizes: Sizes) -> str | None:
        problem, bands = self.problem, sizes.bands
        if problem.fp16_may_underflow and any(min(x.columns, x.high - x.low + 1) > _MOST_FP16_KEYS for x in bands):
            return f"it drops fp16 weights under 2^-25, and more than {_MOST_FP16_KEYS:,} of those in a block add up"
        length = max([sizes.queries, *(x.columns for x in bands)])
        if max(sizes.batch, problem.heads) > 65535 or sizes.batch * length * problem.heads * problem.dim >= 2**31:
            return "it takes at most 65,535 sequences or heads, and under 2^31 elements"
        return next(filter(None, map(self.mask_obstacle, map(crop, bands))), None) or self.kernel.missing(problem)

    def mask_obstacle(self, block: Crop) -> str | None:
        raise NotImplementedError

    def is_worth_preparing(self, sizes: Sizes) -> bool:
        return self.kernel.admits(self.problem, sizes)

    def forward(self, band: Band, block: Operands) -> Result:
        rows, columns, window = crop(band)
        q, k, v = self._cut(block.q, rows), self._cut(block.k, columns), self._cut(block.v, columns)
        out, lse = self.kernel.forward(q, k, v, window, self.scores)
        size = block.q.shape[1]
        return Result(self._restore(out, rows, size), self.fw.pad(lse, 2, rows.start, size - rows.stop, -math.inf))

    def prepare(self, result: ResultAndGrad) -> ResultAndGrad:
        dense = self.fw.dense
        return ResultAndGrad(dense(result.out), dense(result.lse), dense(result.grad), result.lse_grad)

    def backward(self, band: Band, block: Operands, prepared: ResultAndGrad) -> Gradients:
        fw = self.fw
        rows, columns, window = crop(band)
        q, k, v = self._cut(block.q, rows), self._cut(block.k, columns), self._cut(block.v, columns)
        lse = self._cut(prepared.lse, rows, 2)
        result = ResultAndGrad(self._cut(prepared.out, rows), lse, self._cut(prepared.grad, rows), None)
        q_grad, k_grad, v_grad = self.kernel.backward(q, k, v, result, window, self.scores)
        if prepared.lse_grad is not None:
            stand_in = self._lse_stand_in(lse, self._cut(prepared.lse_grad, rows, 2), v.shape[-1])
            extra = self.kernel.backward(q, k, fw.xp.zeros_like(v), stand_in, window, self.scores)
            q_grad, k_grad = q_grad + extra[0], k_grad + extra[1]
        q_size, k_size = block.q.shape[1], block.k.shape[1]
        return {
            "q": self._restore(q_grad, rows, q_size),
            "k": self._restore(k_grad, columns, k_size),
            "v": self._restore(v_grad, columns, k_size),
        }

    def _lse_stand_in(self, lse: Array, lse_grad: Array, dim: int) -> ResultAndGrad:
        """Vendor kernels take no LSE gradient. With V = 0 and `out . grad = -lse_grad` they compute its effect."""
        fw, xp = self.fw, self.fw.xp
        wanted = -lse_grad.mT[..., None]
        # Equal factors keep both within the range of fp16, and the second makes up for rounding the first.
        grad = fw.cast(xp.sqrt(xp.abs(wanted)), self.result_dtype)
        out = fw.cast(xp.where(grad == 0, 0.0, wanted / fw.cast(grad, "float32")), self.result_dtype)
        return ResultAndGrad(fw.dense(fw.pad(out, 3, 0, dim - 1)), lse, fw.dense(fw.pad(grad, 3, 0, dim - 1)), None)

    def _cut(self, x: Array, kept: range, axis: int = 1) -> Array:
        return self.fw.dense(self.fw.narrow(x, axis, kept.start, len(kept)))

    def _restore(self, x: Array, kept: range, size: int) -> Array:
        return self.fw.pad(x, 1, kept.start, size - kept.stop)

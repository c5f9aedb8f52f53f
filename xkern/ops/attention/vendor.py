"""Fits blocks to the cuDNN and FlashAttention kernels that the frameworks supply."""

import math
from collections.abc import Collection
from typing import NamedTuple, Protocol

from xkern.framework import Array, Framework, Target
from xkern.ops.attention.block import Band, Block, BlockAttention, Scores, Upstream

Window = tuple[int, int]  # left and right of the bottom-right diagonal; -1 is unbounded
UNMASKED: Window = (-1, -1)
CAUSAL: Window = (-1, 0)
_MOST_FP16_KEYS = 2**18


class VendorKernel(Protocol):
    """Gets dense [B, S, H, D] arrays in which every query sees a key."""

    def missing(self, scores: Scores) -> str | None:
        """What this installation lacks for the call, if anything."""

    def forward(self, q: Array, k: Array, v: Array, window: Window, scores: Scores) -> tuple[Array, Array]: ...

    def backward(
        self, q: Array, k: Array, v: Array, upstream: Upstream, window: Window, scores: Scores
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


def obstacle(
    name: str, target: Target, shape: tuple[int, ...], dtype: str, scores: Scores, bands: Collection[Band]
) -> str | None:
    """Why the "cudnn" or "flash" kernel cannot compute such blocks for queries of `shape`."""
    batch, _, heads, dim = shape
    if not target.gpu or target.arch < 80:
        return "it needs an NVIDIA GPU of compute capability 80 or later"
    if dtype == "float32":
        return "it takes float16 and bfloat16 only"
    if dim % 8 or (name == "cudnn" and dim > 128 and (dim, target.arch) != (256, 90)):
        return f"it has no kernel for head size {dim}"
    if scores.faint and any(min(band.columns, band.high - band.low + 1) > _MOST_FP16_KEYS for band in bands):
        return f"it drops fp16 weights under 2^-25, and more than {_MOST_FP16_KEYS:,} of those in a block add up"
    if scores.scale <= 0:
        return "it needs a positive scale"
    if max(batch, heads) > 65535 or math.prod(shape) >= 2**31:
        return "it takes at most 65,535 sequences or heads, and under 2^31 elements"
    if name == "flash":
        fits = all(_flash_can_mask(crop(band)) for band in bands)
        return None if fits else "its window cannot reach further right than a block has keys"
    if scores.softcap is not None:
        return "it has no softcap"
    for rows, columns, window in map(crop, bands):
        if window != UNMASKED and (window != CAUSAL or len(rows) != len(columns)):
            return "its only mask is a causal one over as many queries as keys"
        if min(len(rows), len(columns)) == 1:
            return "it needs at least two queries and two keys in each block"
    return None


def _flash_can_mask(block: Crop) -> bool:
    """FlashAttention equates an unbounded window side with one of Sk. On the right, more queries tell them apart."""
    left, right = block.window
    if right >= 0:
        return right < len(block.columns)
    return left < 0 or len(block.rows) - 1 <= len(block.columns)


class VendorAttention(BlockAttention):
    def __init__(self, fw: Framework, scores: Scores, dtype: str, kernel: VendorKernel) -> None:
        super().__init__(fw, scores, 0, dtype, partial=False)
        self.kernel = kernel

    def forward(self, block: Block) -> tuple[Array, Array]:
        rows, columns, window = crop(block.band)
        q, k, v = self._cut(block.q, rows), self._cut(block.k, columns), self._cut(block.v, columns)
        out, lse = self.kernel.forward(q, k, v, window, self.scores)
        size = block.q.shape[1]
        return self._restore(out, rows, size), self.fw.pad(lse, 2, rows.start, size - rows.stop, -math.inf)

    def prepare(self, upstream: Upstream) -> Upstream:
        return Upstream(*map(self.fw.dense, upstream[:3]), upstream.lse_grad)  # type: ignore[call-arg]

    def backward(self, block: Block, prepared: Upstream) -> tuple[Array, Array, Array]:
        fw = self.fw
        rows, columns, window = crop(block.band)
        q, k, v = self._cut(block.q, rows), self._cut(block.k, columns), self._cut(block.v, columns)
        lse = self._cut(prepared.lse, rows, 2)
        upstream = Upstream(self._cut(prepared.out, rows), lse, self._cut(prepared.grad, rows), None)
        q_grad, k_grad, v_grad = self.kernel.backward(q, k, v, upstream, window, self.scores)
        if prepared.lse_grad is not None:
            stand_in = self._lse_stand_in(lse, self._cut(prepared.lse_grad, rows, 2), q.shape[-1])
            extra = self.kernel.backward(q, k, fw.xp.zeros_like(v), stand_in, window, self.scores)
            q_grad, k_grad = q_grad + extra[0], k_grad + extra[1]
        q_size, k_size = block.q.shape[1], block.k.shape[1]
        return (
            self._restore(q_grad, rows, q_size),
            self._restore(k_grad, columns, k_size),
            self._restore(v_grad, columns, k_size),
        )

    def _lse_stand_in(self, lse: Array, lse_grad: Array, dim: int) -> Upstream:
        """Vendor kernels take no LSE gradient. With V = 0 and `out . grad = -lse_grad` they compute its effect."""
        fw, xp = self.fw, self.fw.xp
        wanted = -lse_grad.mT[..., None]
        # Equal factors keep both within the range of fp16, and the second makes up for rounding the first.
        grad = fw.cast(xp.sqrt(xp.abs(wanted)), self.result_dtype)
        out = fw.cast(xp.where(grad == 0, 0.0, wanted / fw.cast(grad, "float32")), self.result_dtype)
        return Upstream(fw.dense(fw.pad(out, 3, 0, dim - 1)), lse, fw.dense(fw.pad(grad, 3, 0, dim - 1)), None)

    def _cut(self, x: Array, kept: range, axis: int = 1) -> Array:
        return self.fw.dense(self.fw.narrow(x, axis, kept.start, len(kept)))

    def _restore(self, x: Array, kept: range, size: int) -> Array:
        return self.fw.pad(x, 1, kept.start, size - kept.stop)

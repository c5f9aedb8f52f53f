"""What every attention backend computes: one block of queries against one block of keys."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from xkern.attention.spec import Operands, Spec
from xkern.framework import Array, Framework, Target
from xkern.launch.plan import cdiv

_LARGEST_SOFTCAP = 2.0**64  # it changes no logit that fp32 can tell from its neighbours, and scale / softcap is normal
_MANY_KEYS = 2**16  # fp16 rounds a weight under 2^-25 to zero, so this many may lose 0.2% of the total

Gradients = dict[str, Array]  # by the operand's name


class Band(NamedTuple):
    """Query i < rows sees key j < columns where `low <= j - i <= high`. Later rows are padding."""

    rows: int
    columns: int
    low: int
    high: int

    @property
    def cuts(self) -> bool:
        """Whether any pair of real tokens is masked."""
        return self.low > 1 - self.rows or self.high < self.columns - 1


def band_of(rows: int, columns: int, diagonal: int, left: int, right: int, pitch: int = 1) -> Band | None:
    """What a window leaves of a block whose first query is `diagonal` positions past its first key, if anything.

    Neighbouring rows are `pitch` positions apart.
    """
    low = 1 - rows if left < 0 else max(1 - rows, cdiv(diagonal - left, pitch))
    high = columns - 1 if right < 0 else min(columns - 1, (diagonal + right) // pitch)
    return Band(rows, columns, low, high) if rows and columns and low <= high else None


class Result(NamedTuple):
    """Attention over some or all of the keys."""

    out: Array
    lse: Array

    @staticmethod
    def empty(fw: Framework, q: Array, v_dim: int, dtype: str) -> "Result":
        batch, length, heads, _ = q.shape
        out = fw.full((batch, length, heads, v_dim), 0, dtype, q)
        return Result(out, fw.full((batch, heads, length), -math.inf, "float32", q))


class ResultAndGrad(NamedTuple):
    """For some queries: the result over all their keys, and the gradients that came for it."""

    out: Array
    lse: Array
    grad: Array
    lse_grad: Array | None


class Context(NamedTuple):
    """What a pass must know of the call around it."""

    unwanted: Collection[str] = ()  # the backends that were switched off during the forward pass
    beside_transfers: bool = False
    whole_heads: int = 0  # the query heads of all ranks, where a rank has whole sequences of some


class Problem(NamedTuple):
    """One pass of one call on one rank. A single backend computes all its blocks."""

    operands: Operands
    spec: Spec
    dtype: str
    target: Target
    bands: Collection[Band]  # of the blocks
    keys: int  # on all ranks
    partial: bool  # whether blocks are combined further, so that fp32 results are worth keeping
    backward: bool
    context: Context = Context()

    @property
    def heads(self) -> int:
        """The count by which kernels and tiles are chosen, so that a head gets the same bits on any number of ranks."""
        return self.context.whole_heads or self.operands.q.shape[2]

    @property
    def scale(self) -> float:
        """Unless `operands.scale_array` is given."""
        return float(self.operands.q.shape[3] ** -0.5 if self.spec.scale is None else self.spec.scale)

    @property
    def softcap(self) -> float | None:
        return None if self.spec.softcap is None else min(float(self.spec.softcap), _LARGEST_SOFTCAP)

    @property
    def lookback(self) -> int:
        """The window over a cache's positions, or -1 if there is none that their type could exceed."""
        if not self.spec.positions:
            return -1
        return self.spec.left if self.spec.left < 2 ** (8 * self.operands.q_ids.dtype.itemsize - 1) - 1 else -1

    @property
    def faint(self) -> bool:
        """Whether fp16 queries see so many keys that weights too small for fp16 add up."""
        if self.dtype != "float16" or self.keys <= _MANY_KEYS:
            return False
        return min(self.spec.left, self.spec.reach) < 0 or self.spec.left + self.spec.reach >= _MANY_KEYS

    @property
    def pairs(self) -> int:
        """Of queries and keys in the largest block, over all heads."""
        return self.operands.q.shape[0] * self.heads * max([band.rows * band.columns for band in self.bands], default=0)


class Backend(ABC):
    """A backend says for itself what it can do. To add one, subclass this and list it in `backends.REGISTRY`."""

    name: ClassVar[str]
    repeats: ClassVar[bool]  # whether its gradients repeat bit for bit, at least when asked to
    fuses: ClassVar[bool] = False  # whether `extend` and `extend_gradients` work
    helpers: ClassVar[str] = "auto"  # the backend of the merges and sums around its blocks
    framework_kernel: ClassVar[bool] = False  # whether only a framework that supplies it has this backend

    def __init__(self, fw: Framework, problem: Problem) -> None:
        self.fw, self.problem = fw, problem
        self.result_dtype = "float32" if problem.partial else problem.dtype

    @classmethod
    @abstractmethod
    def obstacle(cls, fw: Framework, problem: Problem) -> str | None:
        """Why it cannot serve the problem, if it cannot."""

    @classmethod
    @abstractmethod
    def merit(cls, problem: Problem) -> float | None:
        """`"auto"` takes the highest that can serve, and never one with None."""

    @classmethod
    def is_worth_preparing(cls, fw: Framework, problem: Problem) -> bool:  # noqa: ARG003
        """`"auto"` asks this last, of the backend that it is about to take."""
        return True

    @abstractmethod
    def forward(self, band: Band, block: Operands) -> Result:
        """Without the sinks."""

    def extend(self, band: Band, block: Operands, earlier: Result | None, sinks: Array | None, dtype: str) -> Result:
        """In one pass, the result over this block's keys, the sinks, and an `earlier` fp32 result, which it uses up."""
        raise NotImplementedError

    @abstractmethod
    def prepare(self, result: ResultAndGrad) -> Any:
        """Whatever `backward` needs of these queries, computed once for all key blocks."""

    @abstractmethod
    def backward(self, band: Band, block: Operands, prepared: Any) -> Gradients:
        """This block's terms of the gradients of q, k, v and any key bias."""

    def extend_gradients(self, band: Band, block: Operands, prepared: Any, earlier: Gradients) -> Gradients:
        """The same, added to fp32 sums over other blocks, which it uses up. `earlier` may lack q's, or all the keys'.

        The sum for q is in a form of the backend's own, until `finish_query_sum`.
        """
        raise NotImplementedError

    def finish_query_sum(self, total: Array, q: Array, prepared: Any, dtype: str) -> Array:  # noqa: ARG002
        return self.fw.cast(total, dtype)

    def zero_gradient(self, name: str, operand: Array) -> Array:
        """In the form that `extend_gradients` gives, or else `backward`."""
        return self.fw.full(operand.shape, 0, self.gradient_dtype(name), operand)

    def gradient_dtype(self, name: str) -> str:
        return self.result_dtype if name in ("q", "k", "v") else "float32"

"""What every attention backend offers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from xkern.attention import sinks
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad
from xkern.attention.problem import Problem, Sizes
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.plan import Launch, Recent

# For another number of keys: the band, and the strides of the batch and the heads of k and then of v.
Grown = tuple[Band | None, int, int, int, int]
Forward = Callable[..., Result]  # takes a block, any earlier result, and any `Grown`
Backward = Callable[..., Gradients]  # takes a block, what `prepare` gave, and any earlier sums

_AS_USERS_SAY = {
    "q_ids": "segment_ids or positions",
    "positions": "segment_ids or positions",
    "scale_array": "array as scale",
    "deterministic": "deterministic=True, since its backward pass does not repeat bit for bit",
}


class Backend:
    """An instance is bound to a problem, and serves all its sizes. To add one, subclass this and give it a row.

    It writes either `forward` and `backward`, or plans of its own, which save host time.
    """

    name: ClassVar[str]
    supports: ClassVar[frozenset[str]]  # fields of `Operands` and `Spec`. It refuses any other
    fuses: ClassVar[bool] = False  # whether its plans can continue an earlier result
    helpers: ClassVar[str] = "auto"  # the backend of the merges and sums around its blocks
    framework_kernel: ClassVar[bool] = False  # whether only a framework that supplies it has this backend
    key_step = 0  # if not 0, a forward plan also serves other numbers of keys, between two multiples of this

    def __init__(self, fw: Framework, problem: Problem) -> None:
        self.fw, self.problem, self._recent = fw, problem, Recent()
        self.result_dtype = "float32" if problem.context.partial else problem.dtype

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        """Why it cannot serve the problem at any size, if it cannot."""
        lacking = sorted(problem.uses - cls.supports)
        return f"it takes no {_AS_USERS_SAY.get(lacking[0], lacking[0])}" if lacking else None

    def size_obstacle(self, sizes: Sizes) -> str | None:  # noqa: ARG002
        return None

    def is_worth_preparing(self, sizes: Sizes) -> bool:  # noqa: ARG002
        """`"auto"` asks this last, of the backend that it is about to take."""
        return True

    def forward(self, band: Band, block: Operands) -> Result:
        """Without the sinks."""
        raise NotImplementedError

    def prepare(self, result: ResultAndGrad) -> Any:
        """Whatever `backward` needs of these queries, computed once for all key blocks."""
        raise NotImplementedError

    def backward(self, band: Band, block: Operands, prepared: Any) -> Gradients:
        """This block's terms of the gradients of q, k, v and any key bias."""
        raise NotImplementedError

    def plan_forward(self, band: Band, block: Operands, dtype: str, continued: bool = False) -> Forward:  # noqa: ARG002
        """The result over the block's keys and its sinks. If `continued`, it uses up an earlier one in fp32."""

        def run(block: Operands) -> Result:
            result = Result(*map(self.fw.dense, self.forward(band, block)))
            return sinks.forward(self.fw, result, block.sinks, dtype, self.helpers)

        return run

    def plan_backward(self, band: Band, block: Operands) -> Backward:  # noqa: ARG002
        return lambda block, prepared: self.backward(band, block, prepared)

    def plan_sums(self, band: Band, block: Operands, has_queries: bool, has_keys: bool) -> Backward:
        """The terms, added to fp32 sums over other blocks for q, for the keys, or for both. It uses those up.

        The sum for q is in a form of the backend's own, until `finish_query_sum`.
        """
        raise NotImplementedError

    def launcher(self, planner: Callable[..., Launch], *arguments: Any) -> Callable[[Sequence[Any]], list[Array]]:
        """For a small kernel, whose inputs' dtypes follow from the problem and the planner's arguments."""
        key = planner, arguments
        return self._recent.get(key) or self._recent.keep(key, self.fw.launcher(planner(*arguments)))

    def extend(self, band: Band, block: Operands, earlier: Result | None, dtype: str) -> Result:
        """One of a ring's blocks, of which most share a plan."""
        key = band, earlier is None, dtype, self.fw.layouts(block)
        run = self._recent.get(key) or self._recent.keep(key, self.plan_forward(band, block, dtype, bool(earlier)))
        return run(block, earlier)

    def extend_gradients(self, band: Band, block: Operands, prepared: Any, earlier: Gradients) -> Gradients:
        key = band, "q" in earlier, "k" in earlier, self.fw.layouts(block)
        run = self._recent.get(key) or self._recent.keep(key, self.plan_sums(band, block, *key[1:3]))
        return run(block, prepared, earlier)

    def finish_query_sum(self, total: Array, block: Operands, prepared: Any, dtype: str) -> Array:  # noqa: ARG002
        return self.fw.cast(total, dtype)

    def zero_gradient(self, name: str, operand: Array) -> Array:
        """In the form that `extend_gradients` gives, or else `backward`."""
        return self.fw.full(operand.shape, 0, self.gradient_dtype(name), operand)

    def gradient_dtype(self, name: str) -> str:
        return self.result_dtype if name in ("q", "k", "v") else "float32"

"""The Gluon kernels for Hopper. They take their tile lists, bias and row terms from the plain Triton kernels."""

from xkern.attention.backends import gluon_plans
from xkern.attention.backends.base import Backward
from xkern.attention.backends.plans import Task
from xkern.attention.backends.triton import Prepared, Start, TritonBackend
from xkern.attention.block import Band, Gradients, ResultAndGrad
from xkern.attention.problem import Problem
from xkern.attention.spec import Operands
from xkern.framework import Array
from xkern.launch.plan import suits_tma
from xkern.launch.signature import gluon_obstacle
from xkern.launch.tiles import MainKernel
from xkern.ops.sum_parts import plan_stacked

_WIDEST = 256


class GluonBackend(TritonBackend):
    name, key_step = "gluon", 0
    supports = frozenset({"q_ids", "positions", "block_mask", "key_bias", "scale_array", "softcap", "deterministic"})
    supports |= {"mask", "dropout"}

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        target, dim, v_dim = problem.target, problem.dim, problem.v_dim
        if target.arch != 90:
            return gluon_obstacle(target.arch)
        if problem.dtype == "float32":
            return "it takes float16 and bfloat16 only"
        if dim % 8 or v_dim % 8 or problem.widest > _WIDEST:
            return f"its head sizes are multiples of 8 up to {_WIDEST}, not {dim} and {v_dim}"
        if problem.fp16_may_underflow:
            return "over more than 65,536 keys, fp16 weights that underflow in it add up"
        return super().obstacle(problem) or target.no_gluon

    def prepare(self, result: ResultAndGrad) -> Prepared:
        grad = self.fw.dense(result.grad)
        return super().prepare(result._replace(grad=grad if self.fw.starts_aligned(grad) else self.fw.copy(grad)))

    def plan_backward(self, band: Band, block: Operands) -> Backward:
        return self._plan_gradients(band, block, False, False, is_whole=True)

    def plan_sums(self, band: Band, block: Operands, has_queries: bool, has_keys: bool) -> Backward:
        return self._plan_gradients(band, block, has_queries, has_keys, is_whole=False)

    def _plan_gradients(
        self, band: Band, block: Operands, has_queries: bool, has_keys: bool, is_whole: bool
    ) -> Backward:
        """No other block adds to a whole one's sums for dQ, so they need not start as zeros."""
        fresh = is_whole and gluon_plans.starts_fresh(self.problem, band)
        start = self.plan_main(Task(MainKernel.KEY_GRAD, self.result_dtype, has_keys, fresh=fresh), band, block)
        for_queries = None
        if not gluon_plans.adds_queries(self.problem):
            for_queries = self.plan_main(Task(MainKernel.QUERY_GRAD, self.result_dtype, has_queries), band, block)

        def run(block: Operands, prepared: Prepared, earlier: Gradients | None = None) -> Gradients:
            earlier = earlier or {}
            q_sum = None
            if not (for_queries or fresh):
                q_sum = earlier["q"] if has_queries else self.zero_gradient("q", block.q)
            outputs = start(block, *prepared, q_sum, earlier.get("k"), earlier.get("v"))
            q_sum, k_grad, v_grad, k_terms, v_terms, bias_terms, counters = outputs
            if k_terms.ndim > 1:
                add_keys = self.launcher(plan_stacked, k_terms.shape, self.result_dtype)
                add_values = self.launcher(plan_stacked, v_terms.shape, self.result_dtype)
                (k_grad,), (v_grad,) = add_keys([k_terms]), add_values([v_terms])
            if for_queries:
                q_sum, _ = for_queries(block, *prepared, earlier.get("q"))
            elif is_whole:
                q_sum = self._rows_of(q_sum, block, prepared, self.result_dtype, counters if fresh else None)
            return {"q": q_sum, "k": k_grad, "v": v_grad} | self.key_bias_grad(block, bias_terms, earlier)

        return run

    def zero_gradient(self, name: str, operand: Array) -> Array:
        if name != "q" or not gluon_plans.adds_queries(self.problem):
            return super().zero_gradient(name, operand)
        return self.fw.full(gluon_plans.query_sums_shape(operand.shape, self.problem.v_dim), 0, "float32", operand)

    def finish_query_sum(self, total: Array, block: Operands, prepared: Prepared, dtype: str) -> Array:
        if not gluon_plans.adds_queries(self.problem):
            return super().finish_query_sum(total, block, prepared, dtype)
        return self._rows_of(total, block, prepared, dtype, None)

    def _rows_of(self, sums: Array, block: Operands, prepared: Prepared, dtype: str, counters: Array | None) -> Array:
        sizes = block.q.shape, self.problem.v_dim
        launch = self.launcher(gluon_plans.query_grad, *sizes, dtype, self.problem.scale, counters is not None)
        return launch([sums, prepared[1], block.scale_array, counters])[0]

    def plan_main(self, task: Task, band: Band, block: Operands) -> Start:
        if task.kernel is MainKernel.QUERY_GRAD:
            return super().plan_main(task, band, block)
        fw, shapes = self.fw, self.shapes(band, block)
        planner = gluon_plans.forward if task.kernel is MainKernel.FORWARD else gluon_plans.backward
        suited = [suits_tma(x) for x in shapes[:3]]
        start = self.starter(planner(task, self.problem, shapes), shapes) if all(suited) else None

        def run(block: Operands, *extra: Array) -> list[Array]:
            if start is not None and fw.starts_aligned(block.q, block.k, block.v):
                return start(block, self.mask_bytes(block), *extra)
            qkv = [x if suits and fw.starts_aligned(x) else fw.copy(x) for x, suits in zip(block, suited, strict=False)]
            return self.plan_main(task, band, copy := Operands._make((*qkv, *block[3:])))(copy, *extra)

        return run

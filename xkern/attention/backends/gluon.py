"""The Gluon kernels for Hopper. They take their tile lists, bias and row terms from the plain Triton kernels."""

from collections.abc import Callable

from xkern.attention.backends import gluon_plans
from xkern.attention.backends.gluon_plans import Job
from xkern.attention.backends.triton import Prepared, TritonBackend
from xkern.attention.block import Band, Gradients, Problem, Result, ResultAndGrad
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.plan import Launch
from xkern.launch.signature import gluon_obstacle
from xkern.ops.sum_parts import sum_stacked

_WIDEST, _WIDEST_WITH_QUERIES = 256, 128
_SMALL_BLOCK = 2**25  # pairs, in whole tiles. Below this, Triton is as fast and costs less host time.
_FOR_TRANSFERS = 4  # multiprocessors. The programs never leave theirs, so NCCL's kernels could not start otherwise.


class GluonBackend(TritonBackend):
    name = "gluon"

    def __init__(self, fw: Framework, problem: Problem) -> None:
        super().__init__(fw, problem)
        operands = problem.operands
        ordered = problem.spec.deterministic or fw.wants_determinism()
        listed = operands.q_ids is not None or operands.block_mask is not None
        # Wide heads leave no registers for dQ, and tile lists give its terms no order. It then has a kernel of its own.
        narrow = max(operands.q.shape[3], operands.v.shape[3]) <= _WIDEST_WITH_QUERIES
        self._adds_queries = narrow and not (ordered and listed)
        left_free = _FOR_TRANSFERS * problem.context.beside_transfers
        self._multiprocessors = max(problem.target.multiprocessors - left_free, 1)
        self._ordered = ordered and self._adds_queries

    @classmethod
    def obstacle(cls, fw: Framework, problem: Problem) -> str | None:  # noqa: ARG003
        target, dim, v_dim = problem.target, problem.operands.q.shape[3], problem.operands.v.shape[3]
        if target.arch != 90:
            return gluon_obstacle(target.arch)
        if problem.dtype == "float32":
            return "it takes float16 and bfloat16 only"
        if dim % 8 or v_dim % 8 or max(dim, v_dim) > _WIDEST:
            return f"its head sizes are multiples of 8 up to {_WIDEST}, not {dim} and {v_dim}"
        if problem.operands.block_indices is not None:
            return "it takes no block_indices"
        if problem.faint:
            return "over more than 65,536 keys, fp16 weights that are too faint for it add up"
        return target.no_gluon

    @classmethod
    def merit(cls, problem: Problem) -> float | None:
        """As measured. Triton's is 3, and cuDNN's 4."""
        operands = problem.operands
        dim, v_dim = operands.q.shape[3], operands.v.shape[3]
        if problem.target.arch != 90 or max(dim, v_dim) > _WIDEST:
            return None
        if max(dim, v_dim) <= 32 or (operands.block_mask is not None and problem.spec.block_size == 64):
            return 2.5  # its tiles are larger than these
        pairs = max([max(x.rows, 128) * x.columns for x in problem.bands], default=0)
        if operands.q.shape[0] * problem.heads * pairs < _SMALL_BLOCK:
            return 2.5
        return 3.5 if problem.backward and gluon_plans.widths(dim, v_dim) == (192, 128) else 6

    def extend(self, band: Band, block: Operands, earlier: Result | None, sinks: Array | None, dtype: str) -> Result:
        extra = *(earlier or (None, None)), None if sinks is None else self.fw.dense(sinks)
        job = Job(dtype, self._multiprocessors, continued=earlier is not None, sinks=sinks is not None)
        out, lse, _ = self._run(gluon_plans.forward, job, band, block, extra)
        return Result(out, lse)

    def prepare(self, result: ResultAndGrad) -> Prepared:
        return super().prepare(result._replace(grad=self.fw.aligned(self.fw.dense(result.grad))))

    def backward(self, band: Band, block: Operands, prepared: Prepared) -> Gradients:
        grads = self.extend_gradients(band, block, prepared, {})
        return grads | {"q": self.finish_query_sum(grads["q"], block.q, prepared, self.result_dtype)}

    def extend_gradients(self, band: Band, block: Operands, prepared: Prepared, earlier: Gradients) -> Gradients:
        job = Job(self.result_dtype, self._multiprocessors, continued="k" in earlier)
        job, q_sum = job._replace(wants_queries=self._adds_queries, ordered=self._ordered), None
        if job.wants_queries:
            q_sum = earlier["q"] if "q" in earlier else self.zero_gradient("q", block.q)
        extra = *prepared, q_sum, earlier.get("k"), earlier.get("v")
        q_sum, k_grad, v_grad, k_terms, v_terms, bias_terms, _ = self._run(
            gluon_plans.backward, job, band, block, extra
        )
        if k_terms.ndim > 1:
            k_grad, v_grad = (sum_stacked(self.fw, x, self.result_dtype) for x in (k_terms, v_terms))
        if not job.wants_queries:
            q_sum = self.query_grad(band, block, prepared, earlier.get("q"))
        return {"q": q_sum, "k": k_grad, "v": v_grad} | self.bias_grad(block, bias_terms, earlier)

    def zero_gradient(self, name: str, operand: Array) -> Array:
        if name != "q" or not self._adds_queries:
            return super().zero_gradient(name, operand)
        shape = gluon_plans.query_sums_shape(tuple(operand.shape), self.problem.operands.v.shape[3])
        return self.fw.full(shape, 0, "float32", operand)

    def finish_query_sum(self, total: Array, q: Array, prepared: Prepared, dtype: str) -> Array:
        if not self._adds_queries:
            return super().finish_query_sum(total, q, prepared, dtype)
        operands = self.problem.operands
        scale = self.problem.scale if operands.scale_array is None else None
        plan = gluon_plans.query_grad(tuple(q.shape), operands.v.shape[3], dtype, scale)
        return self.fw.launch(plan, [total, prepared[1], operands.scale_array])[0]

    def _run(
        self, planner: Callable[..., Launch], job: Job, band: Band, block: Operands, extra: tuple[Array, ...]
    ) -> list[Array]:
        fw = self.fw
        block = block._replace(q=fw.aligned(block.q), k=fw.aligned(block.k), v=fw.aligned(block.v))
        shapes = self.shapes(band, block)
        plan = planner(job, self.features(block), shapes)
        return fw.launch(plan, [*self.inputs(plan.arguments["cfg"], shapes, block), self.mask_bytes(block), *extra])

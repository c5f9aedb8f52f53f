"""The shared Triton kernels."""

from typing import Any

from xkern.attention.backends import triton_plans as plans
from xkern.attention.block import Backend, Band, Gradients, Problem, Result, ResultAndGrad
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.tiles import Kernel
from xkern.ops.sum_rows import sum_rows

_WIDEST_FOR_ONE_PASS = 128  # beyond it, the sums for dK and dV do not fit the registers together
_LARGE_SHARED_MEMORY = (90, 100, 103)


class TritonBackend(Backend):
    name, repeats, fuses, helpers = "triton", True, True, "triton"

    @classmethod
    def obstacle(cls, fw: Framework, problem: Problem) -> str | None:  # noqa: ARG003
        target, operands = problem.target, problem.operands
        wide_fp32 = problem.dtype == "float32" and max(operands.q.shape[3], operands.v.shape[3]) > 256
        if wide_fp32 and target.gpu and target.arch not in _LARGE_SHARED_MEMORY:
            return "fp32 heads larger than 256 do not fit this GPU's shared memory"
        return target.no_triton

    @classmethod
    def merit(cls, problem: Problem) -> int | None:
        return 3 if problem.target.gpu else None

    def forward(self, band: Band, block: Operands) -> Result:
        return self.extend(band, block, None, None, self.result_dtype)

    def extend(self, band: Band, block: Operands, earlier: Result | None, sinks: Array | None, dtype: str) -> Result:
        extra = *(earlier or (None, None)), None if sinks is None else self.fw.dense(sinks)
        job = plans.Job(Kernel.FORWARD, dtype, continued=earlier is not None, sinks=sinks is not None)
        return Result(*self.run(job, band, block, extra))

    def prepare(self, result: ResultAndGrad) -> tuple[Array, Array]:
        fw = self.fw
        out, lse, grad, lse_grad = (None if x is None else fw.dense(x) for x in result)
        biased = self.problem.operands.key_bias is not None
        plan = plans.row_terms(fw.describe(out), lse_grad is not None, biased, self._products())
        return grad, fw.launch(plan, [out, grad, lse, lse_grad])[0]

    def backward(self, band: Band, block: Operands, prepared: tuple[Array, Array]) -> Gradients:
        (q_grad,) = self.run(plans.Job(Kernel.QUERY_GRAD, self.result_dtype), band, block, prepared)
        job = plans.Job(Kernel.KEY_GRAD, self.result_dtype)
        if max(block.q.shape[3], block.v.shape[3]) <= _WIDEST_FOR_ONE_PASS:
            k_grad, v_grad, bias_terms = self.run(job, band, block, prepared)
        else:
            k_grad, _, bias_terms = self.run(job._replace(wants_values=False), band, block, prepared)
            _, v_grad, _ = self.run(job._replace(wants_keys=False), band, block, prepared)
        grads = {"q": q_grad, "k": k_grad, "v": v_grad}
        if block.key_bias is not None:
            batch, length, heads = shape = tuple(block.key_bias.shape)
            by_group = bias_terms.reshape((batch * length * heads, block.q.shape[2] // heads, 1))
            grads["key_bias"] = (
                bias_terms if heads == block.q.shape[2] else sum_rows(self.fw, by_group, shape, "float32")
            )
        return grads

    def run(self, job: plans.Job, band: Band, block: Operands, extra: tuple[Array, ...]) -> list[Array]:
        """One of the three main kernels, after the small ones that prepare its tile lists and its bias."""
        fw, problem = self.fw, self.problem
        q, k, v = fw.unit_stride(block.q), fw.unit_stride(block.k), fw.unit_stride(block.v)
        q_ids, k_ids = (None, None) if block.q_ids is None else (fw.dense(block.q_ids), fw.dense(block.k_ids))
        mask = None if block.block_mask is None else fw.bitcast(block.block_mask, "uint8")
        shapes = plans.Shapes(
            fw.describe(q), fw.describe(k), fw.describe(v), None if mask is None else fw.describe(mask), band
        )
        features = plans.Features(
            arch=problem.target.arch,
            products=self._products(),
            segmented=q_ids is not None,
            block_size=0 if mask is None else problem.spec.block_size,
            bias_heads=0 if block.key_bias is None else block.key_bias.shape[2],
            scale=problem.scale if block.scale_array is None else None,
            softcap=problem.softcap,
            faint=problem.faint,
        )
        plan, lists, bias = plans.main(job, features, shapes), None, None
        config: Any = plan.arguments["cfg"]
        if config.listed:
            outer, inner = (k_ids, q_ids) if job.kernel is Kernel.KEY_GRAD else (q_ids, k_ids)
            ranges = self._ranges(outer, config.block_m), self._ranges(inner, config.block_n)
            (lists,) = fw.launch(plans.lists(job, features, shapes), [*ranges, mask])
        if config.biased:
            packing = plans.pack_bias(fw.describe(block.key_bias), band.columns, config.segmented)
            (bias,) = fw.launch(packing, [block.key_bias, k_ids])
        return fw.launch(plan, [q, k, v, q_ids, k_ids, lists, bias, block.scale_array, *extra])

    def _ranges(self, ids: Array | None, rows: int) -> Array | None:
        return None if ids is None else self.fw.launch(plans.ranges(self.fw.describe(ids), rows), [ids])[0]

    def _products(self) -> str:
        """How the kernels multiply fp32 operands."""
        if self.problem.dtype != "float32":
            return "ieee"
        return "tf32" if self.fw.tf32_allowed() else plans.exact_products(self.problem)

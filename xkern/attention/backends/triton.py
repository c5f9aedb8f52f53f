"""The shared Triton kernels."""

from xkern.attention.backends import plans, triton_plans
from xkern.attention.backends.triton_plans import Job
from xkern.attention.block import Backend, Band, Gradients, Problem, Result, ResultAndGrad
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.tiles import Kernel
from xkern.ops.sum_parts import sum_parts
from xkern.ops.sum_rows import sum_rows

_WIDEST_FOR_ONE_PASS = 128  # beyond it, the sums for dK and dV do not fit the registers together
_LARGE_SHARED_MEMORY = (90, 100, 103)

Prepared = tuple[Array, Array]  # the dense output gradient, and the row terms


class TritonBackend(Backend):
    name, repeats, fuses, helpers = "triton", True, True, "triton"
    pack = 1  # heads that take turns as a tile's rows

    @classmethod
    def obstacle(cls, fw: Framework, problem: Problem) -> str | None:  # noqa: ARG003
        target, operands = problem.target, problem.operands
        wide_fp32 = problem.dtype == "float32" and max(operands.q.shape[3], operands.v.shape[3]) > 256
        if wide_fp32 and target.gpu and target.arch not in _LARGE_SHARED_MEMORY:
            return "fp32 heads larger than 256 do not fit this GPU's shared memory"
        return target.no_triton

    @classmethod
    def merit(cls, problem: Problem) -> float | None:
        return 3 if problem.target.gpu else None

    def forward(self, band: Band, block: Operands) -> Result:
        return self.extend(band, block, None, None, self.result_dtype)

    def extend(self, band: Band, block: Operands, earlier: Result | None, sinks: Array | None, dtype: str) -> Result:
        extra = *(earlier or (None, None)), None if sinks is None else self.fw.dense(sinks)
        job = Job(Kernel.FORWARD, dtype, continued=earlier is not None, sinks=sinks is not None)
        return Result(*self.run(job, band, block, extra))

    def prepare(self, result: ResultAndGrad) -> Prepared:
        fw = self.fw
        out, lse, grad, lse_grad = (None if x is None else fw.dense(x) for x in result)
        biased = self.problem.operands.key_bias is not None
        plan = plans.row_terms(fw.describe(out), lse_grad is not None, biased, self._products(), self.pack)
        return grad, fw.launch(plan, [out, grad, lse, lse_grad])[0]

    def backward(self, band: Band, block: Operands, prepared: Prepared) -> Gradients:
        return self.extend_gradients(band, block, prepared, {})

    def extend_gradients(self, band: Band, block: Operands, prepared: Prepared, earlier: Gradients) -> Gradients:
        q_grad = self.query_grad(band, block, prepared, earlier.get("q"))
        job = Job(Kernel.KEY_GRAD, self.result_dtype, continued="k" in earlier)
        extra = *prepared, earlier.get("k"), earlier.get("v")
        if max(block.q.shape[3], block.v.shape[3]) <= _WIDEST_FOR_ONE_PASS:
            k_grad, v_grad, bias_terms = self.run(job, band, block, extra)
        else:
            k_grad, _, bias_terms = self.run(job._replace(wants_values=False), band, block, extra)
            _, v_grad, _ = self.run(job._replace(wants_keys=False), band, block, extra)
        return {"q": q_grad, "k": k_grad, "v": v_grad} | self.bias_grad(block, bias_terms, earlier)

    def query_grad(self, band: Band, block: Operands, prepared: Prepared, earlier: Array | None) -> Array:
        job = Job(Kernel.QUERY_GRAD, self.result_dtype, continued=earlier is not None)
        return self.run(job, band, block, (*prepared, earlier))[0]

    def bias_grad(self, block: Operands, terms: Array, earlier: Gradients) -> Gradients:
        """From one term for each query head."""
        if block.key_bias is None:
            return {}
        batch, length, heads = shape = tuple(block.key_bias.shape)
        if heads != block.q.shape[2]:
            by_group = terms.reshape((batch * length * heads, block.q.shape[2] // heads, 1))
            terms = sum_rows(self.fw, by_group, shape, "float32")
        parts = [earlier["key_bias"], terms] if "key_bias" in earlier else [terms]
        return {"key_bias": sum_parts(self.fw, parts, "float32", self.helpers)}

    def run(self, job: Job, band: Band, block: Operands, extra: tuple[Array, ...]) -> list[Array]:
        """One of the three main kernels."""
        fw = self.fw
        block = block._replace(q=fw.unit_stride(block.q), k=fw.unit_stride(block.k), v=fw.unit_stride(block.v))
        shapes = self.shapes(band, block)
        plan = triton_plans.main(job, self.features(block), shapes)
        return fw.launch(plan, [*self.inputs(plan.arguments["cfg"], shapes, block), *extra])

    def shapes(self, band: Band, block: Operands) -> plans.Shapes:
        describe = self.fw.describe
        mask = None if block.block_mask is None else describe(block.block_mask)
        return plans.Shapes(describe(block.q), describe(block.k), describe(block.v), mask, band)

    def features(self, block: Operands) -> plans.Features:
        problem = self.problem
        return plans.Features(
            arch=problem.target.arch,
            products=self._products(),
            segmented=block.q_ids is not None,
            block_size=0 if block.block_mask is None and block.block_indices is None else problem.spec.block_size,
            bias_heads=0 if block.key_bias is None else block.key_bias.shape[2],
            scale=problem.scale if block.scale_array is None else None,
            softcap=problem.softcap,
            faint=problem.faint,
            whole_heads=problem.heads,
            positions=problem.spec.positions,
            lookback=problem.lookback,
            pack=self.pack,
            choices=0 if block.block_indices is None else block.block_indices.shape[3],
        )

    def inputs(self, config: plans.WalkConfig, shapes: plans.Shapes, block: Operands) -> list[Array]:
        """Those that every main kernel starts with. Small kernels make its tile lists and pack its bias."""
        fw, bias = self.fw, None
        q_ids, k_ids = (None, None) if block.q_ids is None else (fw.dense(block.q_ids), fw.dense(block.k_ids))
        lists = self.tile_lists(config, shapes, block._replace(q_ids=q_ids, k_ids=k_ids)) if config.listed else None
        if config.biased:
            packing = plans.pack_bias(fw.describe(block.key_bias), shapes.band.columns, config.segmented)
            (bias,) = fw.launch(packing, [block.key_bias, k_ids])
        return [block.q, block.k, block.v, q_ids, k_ids, lists, bias, block.scale_array]

    def tile_lists(self, config: plans.WalkConfig, shapes: plans.Shapes, block: Operands) -> Array:
        outer, inner = (block.k_ids, block.q_ids) if config.by_keys else (block.q_ids, block.k_ids)
        ranges = self._ranges(outer, config.block_m), self._ranges(inner, config.block_n)
        return self.fw.launch(plans.lists(config, self.features(block), shapes), [*ranges, self.mask_bytes(block)])[0]

    def mask_bytes(self, block: Operands) -> Array | None:
        return None if block.block_mask is None else self.fw.bitcast(block.block_mask, "uint8")

    def _ranges(self, ids: Array | None, rows: int) -> Array | None:
        return None if ids is None else self.fw.launch(plans.ranges(self.fw.describe(ids), rows), [ids])[0]

    def _products(self) -> str:
        """How the kernels multiply fp32 operands."""
        if self.problem.dtype != "float32":
            return "ieee"
        return "tf32" if self.fw.tf32_allowed() else triton_plans.exact_products(self.problem)

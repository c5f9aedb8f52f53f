"""The shared Triton kernels."""

from collections.abc import Callable

from xkern.attention.backends import pair_plans, plans, triton_plans
from xkern.attention.backends.base import Backend, Backward, Forward, Grown
from xkern.attention.backends.plans import Shapes, Task, WalkConfig
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad
from xkern.attention.problem import KEY_STEP, PAIRWISE, Problem
from xkern.attention.spec import Operands
from xkern.framework import Array
from xkern.launch.plan import Launch
from xkern.launch.tiles import MainKernel
from xkern.ops.sum_parts import sum_parts
from xkern.ops.sum_rows import sum_rows

_WIDEST_FOR_ONE_PASS = 128  # beyond it, the sums for dK and dV do not fit the registers together
_LARGE_SHARED_MEMORY = (90, 100, 103)

Prepared = tuple[Array, Array]  # the dense output gradient, and the row terms
Start = Callable[..., list[Array]]  # launches a main kernel on a block, and on the inputs that follow the block's
# From a block and its dense ids, to the tile lists and any packed mask.
Lister = Callable[[Operands, Array, Array], tuple[Array, Array | None]]


class TritonBackend(Backend):
    name, fuses, helpers = "triton", True, "triton"
    supports = frozenset({"q_ids", "positions", "block_mask", "key_bias", "scale_array", "softcap", "deterministic"})
    supports |= PAIRWISE | {"page_table"}
    key_step = KEY_STEP
    pack = 1  # heads that take turns as a tile's rows

    @classmethod
    def obstacle(cls, problem: Problem) -> str | None:
        target, wide_fp32 = problem.target, problem.dtype == "float32" and problem.widest > 256
        if wide_fp32 and target.gpu and target.arch not in _LARGE_SHARED_MEMORY:
            return "fp32 heads larger than 256 do not fit this GPU's shared memory"
        return super().obstacle(problem) or target.no_triton

    def plan_forward(self, band: Band, block: Operands, dtype: str, continued: bool = False) -> Forward:
        fw, start = (
            self.fw,
            self.plan_main(Task(MainKernel.FORWARD, dtype, continued, block.sinks is not None), band, block),
        )

        def run(x: Operands, earlier: tuple[Array, Array] | None = None, grown: Grown | None = None) -> Result:
            extra = *(earlier or (None, None)), None if x.sinks is None else fw.dense(x.sinks)
            outputs = start(x, *extra, grown=grown) if grown else start(x, *extra)
            return Result(outputs[0], outputs[1])

        return run

    def prepare(self, result: ResultAndGrad) -> Prepared:
        fw, (out, lse, grad, lse_grad) = self.fw, result
        inputs = fw.dense(out), fw.dense(grad), fw.dense(lse), None if lse_grad is None else fw.dense(lse_grad)
        launch = self.launcher(plans.row_terms, self.problem, out.shape, fw.dtype(out), lse_grad is not None, self.pack)
        return inputs[1], launch(inputs)[0]

    def plan_backward(self, band: Band, block: Operands) -> Backward:
        run = self.plan_sums(band, block, False, False)
        return lambda block, prepared: run(block, prepared, {})

    def plan_sums(self, band: Band, block: Operands, has_queries: bool, has_keys: bool) -> Backward:
        for_queries = self.plan_main(Task(MainKernel.QUERY_GRAD, self.result_dtype, has_queries), band, block)
        task = Task(MainKernel.KEY_GRAD, self.result_dtype, has_keys)
        apart = self.problem.widest > _WIDEST_FOR_ONE_PASS
        for_keys = self.plan_main(task._replace(wants_values=False) if apart else task, band, block)
        for_values = self.plan_main(task._replace(wants_keys=False), band, block) if apart else None
        for_bias = self._plan_bias_grad(band, block) if self.problem.learns_bias else None

        def run(block: Operands, prepared: Prepared, earlier: Gradients) -> Gradients:
            q_grad, corrections = for_queries(block, *prepared, earlier.get("q"))
            extra = *prepared, earlier.get("k"), earlier.get("v"), corrections
            k_grad, v_grad, bias_terms = for_keys(block, *extra)
            if for_values is not None:
                _, v_grad, _ = for_values(block, *extra)
            grads = {"q": q_grad, "k": k_grad, "v": v_grad} | self.key_bias_grad(block, bias_terms, earlier)
            return grads | {"bias": for_bias(block, *prepared, corrections)} if for_bias else grads

        return run

    def _plan_bias_grad(self, band: Band, block: Operands) -> Callable[..., Array]:
        fw, shapes, shape = self.fw, self.shapes(band, block), tuple(block.bias.shape)
        if not has_adjacent_channels(shapes):
            return lambda x, *extra: self._plan_bias_grad(band, copy := self.adjacent(x))(copy, *extra)
        blocks = shapes.mask if block.block_indices is None else fw.describe(block.block_indices)
        main = triton_plans.main(Task(MainKernel.QUERY_GRAD, self.result_dtype), self.problem, shapes, 1)
        start = self.starter(pair_plans.bias_grad(main, shapes, fw.describe(block.bias), blocks), shapes)

        def run(x: Operands, *extra: Array) -> Array:
            (grad,) = start(x, *extra, self.mask_bytes(x) if x.block_indices is None else x.block_indices)
            axes = tuple(n for n in range(2) if grad.shape[n] != shape[n])
            return fw.xp.sum(grad, axis=axes, keepdims=True) if axes else grad

        return run

    def key_bias_grad(self, block: Operands, terms: Array, earlier: Gradients) -> Gradients:
        """From one term for each query head."""
        if block.key_bias is None:
            return {}
        batch, length, heads = shape = tuple(block.key_bias.shape)
        if heads != block.q.shape[2]:
            by_group = terms.reshape((batch * length * heads, block.q.shape[2] // heads, 1))
            terms = sum_rows(self.fw, by_group, shape, "float32")
        parts = [earlier["key_bias"], terms] if "key_bias" in earlier else [terms]
        return {"key_bias": sum_parts(self.fw, parts, "float32", self.helpers)}

    def plan_main(self, task: Task, band: Band, block: Operands) -> Start:
        shapes = self.shapes(band, block)
        if not has_adjacent_channels(shapes):
            return lambda block, *extra: self.plan_main(task, band, copy := self.adjacent(block))(copy, *extra)
        return self.starter(triton_plans.main(task, self.problem, shapes, self.pack), shapes)

    def shapes(self, band: Band, block: Operands) -> Shapes:
        describe, mask, indices = self.fw.describe, block.block_mask, block.block_indices
        q, k, v = describe(block.q), describe(block.k), describe(block.v)
        if block.page_table is not None:  # as if each page had a sequence's slots
            k, v = (x._replace(shape=(x.shape[0], block.key_count, *x.shape[2:])) for x in (k, v))
        return Shapes(
            q, k, v, None if mask is None else describe(mask), band, 0 if indices is None else indices.shape[3],
            None if block.mask is None else describe(block.mask), None if block.bias is None else describe(block.bias),
        )  # fmt: skip

    def adjacent(self, block: Operands) -> Operands:
        return Operands._make((*map(self.fw.unit_stride, block[:3]), *block[3:]))

    def starter(self, plan: Launch, shapes: Shapes) -> Start:
        """Every main kernel's inputs start alike. Small kernels make its tile lists and pack its key bias."""
        launch, config = self.fw.launcher(plan), plan.arguments["cfg"]
        last = 3 if plan.gluon else 5 if plan.kernel == MainKernel.FORWARD.value else 4  # how many of those below
        if not (config.listed or config.biased or self.problem.uses & PAIRWISE):
            absent = (None,) * last
            return lambda x, *extra, grown=None: launch(
                (x.q, x.k, x.v, None, None, None, None, x.scale_array, *extra, *absent),
                grown and triton_plans.grown_arguments(config, *grown),
            )
        fw, list_tiles = self.fw, self.plan_lists(config, shapes, plan.gluon) if config.listed else None

        def start(x: Operands, *extra: Array) -> list[Array]:
            q_ids, k_ids = (None, None) if x.q_ids is None else (fw.dense(x.q_ids), fw.dense(x.k_ids))
            if x.mask is not None:
                x = x._replace(mask=fw.bitcast(x.mask, "uint8"))
            (lists, words), bias = (None, None) if list_tiles is None else list_tiles(x, q_ids, k_ids), None
            if x.key_bias is not None:
                pack = self.launcher(plans.pack_bias, fw.describe(x.key_bias), shapes.band.columns, config.segmented)
                (bias,) = pack([x.key_bias, k_ids])
            rest = [None if y is None else fw.dense(y) for y in (x.q_draws, x.k_draws, x.page_table)]
            rest[:0] = [words] if plan.gluon else [x.mask, x.bias]
            return launch((x.q, x.k, x.v, q_ids, k_ids, lists, bias, x.scale_array, *extra, *rest[:last]))

        return start

    def plan_lists(self, config: WalkConfig, shapes: Shapes, packs: bool) -> Lister:
        launch, mask = self.fw.launcher(plans.lists(config, shapes)), shapes.pair_mask
        summarize = mask and self.fw.launcher(pair_plans.mask_states(config, shapes, mask, packs))

        def ranges(ids: Array | None, rows: int) -> Array | None:
            return None if ids is None else self.launcher(plans.ranges, ids.shape, self.fw.dtype(ids), rows)([ids])[0]

        def run(block: Operands, q_ids: Array, k_ids: Array) -> tuple[Array, Array | None]:
            outer, inner = (k_ids, q_ids) if config.by_keys else (q_ids, k_ids)
            states, words = summarize([block.mask]) if summarize else (None, None)
            masks = self.mask_bytes(block), states
            ours, is_same = ranges(outer, config.block_m), outer is inner and config.block_m == config.block_n
            return launch((ours, ours if is_same else ranges(inner, config.block_n), *masks))[0], words

        return run

    def mask_bytes(self, block: Operands) -> Array | None:
        return None if block.block_mask is None else self.fw.bitcast(block.block_mask, "uint8")


def has_adjacent_channels(shapes: Shapes) -> bool:
    q, k, v = shapes[:3]
    return q.strides[3] == k.strides[3] == v.strides[3] == 1 or all(1 in (x.strides[3], x.shape[3]) for x in (q, k, v))

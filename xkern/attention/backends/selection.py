"""The Triton kernels under `block_indices`.

A tile visits every block that any of its queries chose, so it should hold few queries. Heads of one group choose alike,
so they pass as adjacent rows, and fill the tile in place of more queries.
"""

from xkern.attention.backends import plans
from xkern.attention.backends.base import Backend
from xkern.attention.backends.plans import Shapes, WalkConfig
from xkern.attention.backends.triton import Lister, Prepared, TritonBackend
from xkern.attention.block import Band, Gradients, Result, ResultAndGrad
from xkern.attention.problem import PAIRWISE, Problem
from xkern.attention.spec import Operands
from xkern.framework import Array, Framework
from xkern.launch.plan import Launch, Output, cdiv, planner

_LARGEST_PACK = 16  # the least side of any tile
_CHUNK = 256


class SelectionBackend(TritonBackend):
    supports = frozenset({"q_ids", "block_indices", "key_bias", "scale_array", "softcap", "deterministic"}) | PAIRWISE
    # A tile's rows would each have another sink, so it works block by block around the kernels' own plans.
    fuses, plan_forward, plan_backward = False, Backend.plan_forward, Backend.plan_backward

    def __init__(self, fw: Framework, problem: Problem) -> None:
        super().__init__(fw, problem)
        group = problem.heads // problem.kv_heads if problem.kv_heads else 1
        heads_differ = problem.bias_heads > problem.kv_heads or problem.uses & PAIRWISE
        self.pack = 1 if heads_differ else min(group & -group, _LARGEST_PACK)

    def forward(self, band: Band, block: Operands) -> Result:
        band, rows = self._packed(band, block._replace(sinks=None))
        out, lse = super().plan_forward(band, rows, self.result_dtype if block.sinks is None else "float32")(rows)
        batch, length, heads, _ = block.q.shape
        lse = self.fw.dense(lse.reshape((batch, -1, length, self.pack)).mT).reshape((batch, heads, length))
        return Result(self._as_heads(out), lse)

    def prepare(self, result: ResultAndGrad) -> Prepared:
        def by_head(x: Array) -> Array:
            batch, heads, length = x.shape
            swapped = self.fw.dense(self.fw.dense(x).reshape((batch, -1, self.pack, length)).mT)
            return swapped.reshape((batch, heads // self.pack, -1))

        out, lse, grad, lse_grad = result
        lse_grad = None if lse_grad is None else by_head(lse_grad)
        return super().prepare(ResultAndGrad(self._as_rows(out), by_head(lse), self._as_rows(grad), lse_grad))

    def backward(self, band: Band, block: Operands, prepared: Prepared) -> Gradients:
        band, rows = self._packed(band, block)
        grads = super().plan_backward(band, rows)(rows, prepared)
        return grads | {"q": self._as_heads(grads["q"])}

    def plan_lists(self, config: WalkConfig, shapes: Shapes, _packs: bool) -> Lister:
        if config.by_keys:
            return lambda block, *_: (_lists_by_keys(self.fw, config, shapes, block.block_indices), None)
        plan = plan_by_queries(config, shapes)
        return lambda block, *_: (self.fw.launch(plan, [self.fw.dense(block.block_indices)])[0], None)

    def _packed(self, band: Band, block: Operands) -> tuple[Band, Operands]:
        fw, ids = self.fw, block.q_ids
        if ids is not None:
            ids = fw.dense(fw.xp.broadcast_to(ids[..., None], (*ids.shape, self.pack))).reshape((len(ids), -1))
        return band._replace(rows=band.rows * self.pack), block._replace(q=self._as_rows(block.q), q_ids=ids)

    def _as_rows(self, x: Array) -> Array:
        batch, _, heads, dim = x.shape
        return self.fw.dense(x).reshape((batch, -1, heads // self.pack, dim))

    def _as_heads(self, x: Array) -> Array:
        batch, _, heads, dim = x.shape
        return x.reshape((batch, -1, heads * self.pack, dim))


def _lists_by_keys(fw: Framework, config: WalkConfig, shapes: Shapes, indices: Array) -> Array:
    """Where each block's entries start in this array, and then all entries. One block may have every query's."""
    xp, blocks = fw.xp, cdiv(shapes.band.columns, config.block_size)
    plan = _plan_by_keys(tuple(indices.shape), config.block_n // config.pack, blocks)
    labels, entries = fw.launch(plan, [fw.dense(indices)])
    order, count = xp.argsort(labels, stable=True), plan.arguments["unused"] + 1
    bounds = xp.searchsorted(labels[order], fw.cast(fw.arange(count, labels), "int32"))
    return fw.concat([fw.cast(2 * bounds + count, "int32"), entries[order].reshape((-1,))], 0)


def plan_by_queries(config: WalkConfig, shapes: Shapes) -> Launch:
    """`shapes` counts the queries in rows."""
    shape = batch, heads, tiles, width = plans.list_shape(config, shapes)
    rows, columns, low, high = shapes.band
    arguments = {
        "q_size": rows // config.pack, "choices": shapes.choices, "k_length": columns, "low": low, "high": high,
        "list_width": width, "CHUNK": _CHUNK, "cfg": config,
    }  # fmt: skip
    outputs = (Output(shape, "int32"),)
    return Launch("attention.selection.list_by_queries", batch * heads * tiles, arguments, outputs, warps=1)


@planner
def _plan_by_keys(shape: tuple[int, ...], queries: int, blocks: int) -> Launch:
    batch, heads, length, choices = shape
    programs = batch * heads * cdiv(length, queries)
    arguments = {"q_size": length, "choices": choices, "blocks": blocks, "unused": batch * heads * blocks}
    arguments |= {"QUERIES": queries, "CHUNK": _CHUNK}
    count = programs * queries * choices
    outputs = Output((count,), "int32"), Output((count, 2), "int32")
    return Launch("attention.selection.label_by_keys", programs, arguments, outputs, warps=1)

"""Attention over a cache that is spread over the ranks. All have the same queries, and get the same result."""

import math
from collections.abc import Callable

from xkern.attention import local, sinks
from xkern.attention.block import Result
from xkern.attention.problem import Context
from xkern.attention.select import Selector
from xkern.attention.spec import Operands, Spec
from xkern.backends import choose
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, next_power_of_2
from xkern.ops import lse_merge
from xkern.parallel.communicator import Communicator


def plan_forward(
    selector: Selector, comm: Communicator, operands: Operands, spec: Spec
) -> Callable[[Operands], Result]:
    """The queries' positions travel with the results, so that ranks with different queries get NaN."""
    fw, shape = selector.fw, (*operands.q.shape[:3], operands.v.shape[3])
    if comm.size == 1 or 0 in shape:
        return local.plan_forward(selector, operands, spec, Context())
    over_mine = local.plan_forward(selector, operands._replace(sinks=None), spec, Context(partial=True))
    uses_kernel = choose(selector.helpers, selector.target) == "triton"
    join = fw.launcher(_plan(shape, comm.size, operands.sinks is not None, selector.dtype)) if uses_kernel else None

    def run(operands: Operands) -> Result:
        ids, logits = fw.dense(operands.q_ids), operands.sinks
        folded = fw.cast(ids ^ (ids >> 32), "int32") if fw.dtype(ids) == "int64" else fw.cast(ids, "int32")
        mine = over_mine(operands if logits is None else operands._replace(sinks=None))
        pieces = *mine, fw.bitcast(folded, "float32")  # as bits, since fp32 counts only to 2^24
        messages = comm.all_gather(fw.concat([x.reshape((1, -1)) for x in pieces], 1))
        if join is None:
            return _join_portable(fw, messages, shape, logits, selector.dtype)
        return Result(*join([messages, None if logits is None else fw.dense(logits)]))

    return run


def _join_portable(fw: Framework, messages: Array, shape: tuple[int, ...], logits: Array | None, dtype: str) -> Result:
    xp, (batch, length, heads, _), size = fw.xp, shape, math.prod(shape)
    outs = messages[:, :size].reshape((-1, *shape))
    lses = messages[:, size : -batch * length].reshape((-1, batch, heads, length))
    positions = fw.bitcast(fw.dense(messages[:, -batch * length :]), "int32").reshape((-1, batch, 1, length))
    lses = xp.where(positions == positions[:1], lses, math.nan)
    merged = Result(*lse_merge.merge_stack(fw, (outs, lses), lse_merge.Options(backend="portable")))
    out, lse = sinks.forward(fw, merged, logits, dtype, "portable")
    return Result(fw.cast(out, dtype), lse)


def _plan(shape: tuple[int, ...], ranks: int, has_sinks: bool, dtype: str) -> Launch:
    batch, length, heads, dim = shape
    rows = tiles.STREAMING["lse_merge"].elements // max(next_power_of_2(dim), 16)
    arguments = {"ranks": ranks, "tokens": batch * length, "q_size": length}
    arguments |= {"HEADS": heads, "DIM": dim, "ROWS": rows, "SINKS": has_sinks}
    outputs = Output(shape, dtype), Output((batch, heads, length), "float32")
    return Launch("attention.decode.join_ranks", cdiv(batch * length * heads, rows), arguments, outputs)

"""The forward pass over the shards of a sequence."""

import functools
from collections.abc import Sequence

from xkern.attention import sinks
from xkern.attention.block import Band, Result
from xkern.attention.spec import Operands
from xkern.framework import Array
from xkern.ops import lse_merge
from xkern.parallel.accumulator import Accumulator
from xkern.parallel.call import Arrays
from xkern.parallel.communicator import Branch
from xkern.parallel.exchange import Exchange
from xkern.parallel.schedule import Alternatives, Step
from xkern.parallel.shards import Shards


def forward(shards: Shards, exchange: Exchange) -> Result:
    fw, operands, backend = shards.fw, shards.operands, shards.backend
    # With sinks to come, the keys' result stays in fp32, so that the output is rounded once.
    dtype = shards.dtype if operands.sinks is None else "float32"
    result = _merge(shards, operands.q, None, [], dtype) if shards.idle else _over_keys(shards, exchange, dtype)
    return sinks.forward(fw, result, operands.sinks, shards.dtype, backend.helpers)


def _over_keys(shards: Shards, exchange: Exchange, dtype: str) -> Result:
    merge = functools.partial(_merge, shards)
    results = [Accumulator(functools.partial(merge, x["q"]), lse_merge.MAX_LOOSE_PARTS) for x in shards.queries]
    last = {x.q_chunk: blocks for step in shards.schedule.steps for blocks in step.blocks for x in blocks}

    def visit(shards: Shards, step: Step, keys: list[Arrays]) -> None:
        for blocks in step.blocks:
            if shards.backend.fuses:
                is_final = len(step.shifts) == 1 and all(last[pairing.q_chunk] is blocks for pairing in blocks)
                _extend_totals(shards, step, blocks, keys, results, dtype if is_final else "float32")
            else:
                _add_parts(shards, step, blocks, keys, results)

    exchange.walk(visit, results)
    outs, lses = zip(*(x.finish(dtype) for x in results), strict=True)
    return Result(shards.fw.concat(outs, 1), shards.fw.concat(lses, 2))


def _extend_totals(
    shards: Shards, step: Step, blocks: Alternatives, keys: list[Arrays], results: list[Accumulator[Result]], dtype: str
) -> None:
    def extend(band: Band, block: Operands, total: Result | None) -> Result:
        return shards.backend.extend(band, block, total, dtype)

    branches = []
    for pairing in blocks:
        result = results[pairing.q_chunk]
        unchanged = functools.partial(result.fold, result.total, [], dtype)
        branches.append(Branch(pairing.bands, (shards.block(step, pairing, keys), result.total), unchanged))
    for pairing, total in zip(blocks, shards.comm.run_mine(branches, extend), strict=True):
        if total is not None:
            results[pairing.q_chunk].total = total


def _add_parts(
    shards: Shards, step: Step, blocks: Alternatives, keys: list[Arrays], results: list[Accumulator[Result]]
) -> None:
    branches = []
    for pairing in blocks:
        result = results[pairing.q_chunk]
        result.make_room()
        empty = functools.partial(result.fold, None, [], shards.backend.result_dtype)
        branches.append(Branch(pairing.bands, (shards.block(step, pairing, keys),), empty))
    for pairing, part in zip(blocks, shards.comm.run_mine(branches, shards.backend.forward), strict=True):
        if part is not None:
            results[pairing.q_chunk].waiting.append(part)


def _merge(shards: Shards, q: Array, total: Result | None, parts: Sequence[Result], dtype: str) -> Result:
    every = parts if total is None else [total, *parts]
    if not every:
        return Result.empty(shards.fw, q, shards.operands.v.shape[3], dtype)
    if len(every) == 1:
        return Result(shards.fw.cast(every[0].out, dtype), every[0].lse)
    return Result(*lse_merge.merge(shards.fw, total, parts, lse_merge.Options(backend=shards.backend.helpers), dtype))

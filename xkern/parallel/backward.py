"""The backward pass over the shards of a sequence."""

import functools
from typing import Any

from xkern.attention import sinks
from xkern.attention.block import Gradients, ResultAndGrad
from xkern.attention.local import gradient_dtypes
from xkern.attention.spec import ROLES, Operands
from xkern.framework import Array
from xkern.ops.gradients import completed
from xkern.ops.sum_parts import sum_parts
from xkern.parallel.accumulator import Accumulator
from xkern.parallel.call import Arrays
from xkern.parallel.communicator import Branch
from xkern.parallel.exchange import Exchange, Terms
from xkern.parallel.schedule import Alternatives, Chunk, Step
from xkern.parallel.shards import Shards

# dQ terms wait in pairs only, because the backward pass sets a rank's peak memory.
_WAITING_GRADIENTS = 2


def backward(shards: Shards, exchange: Exchange, result: ResultAndGrad) -> Gradients:
    result, grads = sinks.backward(shards.fw, result, shards.operands.sinks, shards.backend.helpers)
    if not shards.idle:
        grads |= _over_keys(shards, exchange, result)
    dtypes = gradient_dtypes(shards.fw, shards.operands, shards.spec, shards.call.fp32_keys)
    return completed(shards.fw, shards.operands, grads, dtypes)


def _over_keys(shards: Shards, exchange: Exchange, result: ResultAndGrad) -> Gradients:
    def add(like: Array, terms: list[Array], is_final: bool) -> Array:
        is_rounded = is_final and not shards.call.fp32_keys
        return _sum(shards, like, None, terms, shards.fw.dtype(like) if is_rounded else "float32")

    if len(shards.schedule.q_chunks) > 1:  # or XLA would keep the output's chunks from the forward pass, beside it
        result = result._replace(out=shards.comm.together(result.out))
    prepared = [shards.backend.prepare(_cut(shards, result, chunk)) for chunk in shards.schedule.q_chunks]
    q_grads = [Accumulator(functools.partial(_sum, shards, x["q"]), _WAITING_GRADIENTS) for x in shards.queries]
    names = [name for name in shards.keys[0] if ROLES[name].differentiable]
    add_block = _extend_sums if shards.backend.fuses else _add_terms

    def visit(shards: Shards, step: Step, keys: list[Arrays]) -> list[Terms]:
        terms: list[Terms] = [{name: [] for name in names} for _ in keys]
        for blocks in step.blocks:
            add_block(shards, step, blocks, keys, prepared, q_grads, terms)
        return terms

    exchange.walk(visit, q_grads, add)
    arriving = exchange.send_gradients_home(add)
    q_grad = shards.fw.concat([_finish(shards, *x) for x in zip(q_grads, shards.queries, prepared, strict=True)], 1)
    by_chunk = arriving(q_grad)
    return {"q": q_grad} | {name: shards.fw.concat([chunk[name] for chunk in by_chunk], 1) for name in names}


def _finish(shards: Shards, q_grad: Accumulator[Array], queries: Arrays, prepared: Any) -> Array:
    if not shards.backend.fuses or q_grad.total is None:
        return q_grad.finish(shards.dtype)
    total, q_grad.total = q_grad.total, None
    return shards.backend.finish_query_sum(total, shards.operands._replace(**queries), prepared, shards.dtype)


def _cut(shards: Shards, result: ResultAndGrad, chunk: Chunk) -> ResultAndGrad:
    out, grad = shards.cut(result.out, chunk), shards.cut(result.grad, chunk)
    return ResultAndGrad(out, shards.cut(result.lse, chunk, 2), grad, shards.cut(result.lse_grad, chunk, 2))


def _extend_sums(
    shards: Shards,
    step: Step,
    blocks: Alternatives,
    keys: list[Arrays],
    prepared: list[Any],
    q_grads: list[Accumulator[Array]],
    terms: list[Terms],
) -> None:
    """The kernels add to the sums themselves, so each chunk has one for dQ, and one term for its keys in each step."""
    branches = []
    for pairing in blocks:
        block, total = shards.block(step, pairing, keys), q_grads[pairing.q_chunk].total
        earlier = {name: column[0] for name, column in terms[pairing.k_chunk].items() if column}
        earlier |= {} if total is None else {"q": total}
        unchanged = functools.partial(_zeros, shards, block, earlier)
        branches.append(Branch(pairing.bands, (block, prepared[pairing.q_chunk], earlier), unchanged))
    for pairing, sums in zip(blocks, shards.comm.run_mine(branches, shards.backend.extend_gradients), strict=True):
        if sums is not None:
            q_grads[pairing.q_chunk].total = sums["q"]
            terms[pairing.k_chunk] = {name: [sums[name]] for name in terms[pairing.k_chunk]}


def _add_terms(
    shards: Shards,
    step: Step,
    blocks: Alternatives,
    keys: list[Arrays],
    prepared: list[Any],
    q_grads: list[Accumulator[Array]],
    terms: list[Terms],
) -> None:
    branches = []
    for pairing in blocks:
        q_grads[pairing.q_chunk].make_room()
        block = shards.block(step, pairing, keys)
        branches.append(
            Branch(pairing.bands, (block, prepared[pairing.q_chunk]), functools.partial(_zeros, shards, block, {}))
        )
    for pairing, grads in zip(blocks, shards.comm.run_mine(branches, shards.backend.backward), strict=True):
        if grads is not None:
            q_grads[pairing.q_chunk].waiting.append(grads["q"])
            for name, column in terms[pairing.k_chunk].items():
                column.append(grads[name])


def _zeros(shards: Shards, block: Operands, earlier: Gradients) -> Gradients:
    """What a rank that skips a block has afterwards."""
    names = [name for name in block.differentiable() if ROLES[name].is_sharded and name not in earlier]
    return earlier | {name: shards.backend.zero_gradient(name, getattr(block, name)) for name in names}


def _sum(shards: Shards, like: Array, total: Array | None, terms: list[Array], dtype: str) -> Array:
    every = terms if total is None else [total, *terms]
    if not every:
        return shards.fw.full(like.shape, 0, dtype, like)
    return sum_parts(shards.fw, every, dtype, shards.backend.helpers)

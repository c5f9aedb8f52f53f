"""Ulysses: within each run of `ulysses_size` ranks, swap tokens for heads, attend, and swap back.

Across the runs it is a ring, so this is the hybrid too. The backward pass swaps the operands again, and so saves no
more than the ring does.
"""

import dataclasses
import math
from collections.abc import Iterator

from xkern.attention import sinks
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.select import helpers
from xkern.attention.spec import ROLES
from xkern.framework import Array
from xkern.launch.plan import ITEM_SIZE, cdiv
from xkern.ops.sum_parts import sum_parts
from xkern.parallel import heads, ring
from xkern.parallel.call import EVERY_ROLE, Arrays, Call
from xkern.parallel.communicator import Route, across
from xkern.parallel.repack.messages import Rows
from xkern.parallel.repack.portable import heads_of
from xkern.parallel.swap import Pending, Swap, one_ahead


def forward(call: Call, arrays: Arrays) -> Result:
    fw, plan, returning, results = call.fw, _Plan(call, arrays), list[Pending](), Arrays()
    for stage, mine in plan.walk(results):
        results.update(zip(("out", "lse")[: 1 + call.wants_lse], ring.forward(plan.inner, mine), strict=False))
        returning.append(plan.swap.send_to_tokens(stage, results, are_gradients=False))
    joined = plan.swap.receive_tokens(returning, results, {"out": fw.dtype(arrays["q"]), "lse": "float32"})
    out, lse = joined["out"], joined.get("lse")
    if lse is not None and "sinks" in arrays and plan.drops_padding:
        lse = fw.dense(fw.xp.where(lse == -math.inf, fw.cast(arrays["sinks"], "float32")[None, :, None], lse))
    return Result(out, lse)


def backward(call: Call, arrays: Arrays) -> Gradients:
    fw, backend, result = call.fw, helpers(call.fw, call.spec), ResultAndGrad(*map(arrays.get, ResultAndGrad._fields))
    dtypes = call.gradient_dtypes(arrays)
    # Here, and not with the heads, so that each rank gets the gradient from its own queries.
    result, grads = sinks.backward(fw, result, arrays.get("sinks"), backend)
    plan = _Plan(call, {name: x for name, x in arrays.items() if name != "sinks"} | {"lse": result.lse})
    is_shared = plan.swap.split.repeats > 1
    inner = plan.inner._replace(fp32_keys=is_shared or plan.stages[-1].members.start > 0)
    returning, terms, finished = list[Pending](), dict[str, list[Array]](), Arrays()
    for number, (stage, mine) in enumerate(plan.walk(finished)):
        terms = {name: [*terms.get(name, ()), term] for name, term in ring.backward(inner, mine).items()}
        finished.clear()
        finished |= {
            name: sum_parts(fw, terms.pop(name), "float32" if is_shared and name != "q" else dtypes[name], backend)
            for name in list(terms)
            if not plan.is_same(name, number, number + 1)
        }
        returning.append(plan.swap.send_to_tokens(stage, finished, are_gradients=True))
    grads |= plan.swap.receive_tokens(returning, finished, dtypes)
    return {name: fw.cast(grads[name], dtypes[name]) for name in ROLES if name in grads}


class _Plan:
    def __init__(self, call: Call, arrays: Arrays) -> None:
        fw, spec, (q, k), ranks = call.fw, call.spec, (arrays["q"], arrays["k"]), call.spec.ulysses_size or 1
        self.call, self.arrays, text = call, arrays, spec.joint_len
        outer, split = across(call.comm, ranks), heads.split_heads(q.shape[2], k.shape[2], ranks)
        shard_bytes = (math.prod(q.shape) + math.prod(k.shape[:3]) * sum(call.dims)) * ITEM_SIZE[fw.dtype(q)]
        short_walks = heads.has_short_walks(spec, "q_ids" in arrays)
        self.stages = heads.stages(split, shard_bytes, len(q) * ranks * q.shape[1], short_walks)
        # Without its padding, a whole sequence is the very block that one GPU would compute. A block mask that
        # has text after the padding needs that kept.
        is_padded = spec.seq_len is not None and spec.seq_len < ranks * (q.shape[1] - text)
        is_one_block = outer.size == 1 and spec.seq_len != 0 and not (is_padded and text and "block_mask" in arrays)
        self.drops_padding = is_one_block and is_padded

        def rows(shard: int) -> Rows:
            return Rows(ranks, spec.layout, shard, text, spec.seq_len or 0 if self.drops_padding else ranks * shard)

        route = Route("all_to_all", ranks, overlapped=len(self.stages) > 1)
        self.swap = Swap(call, arrays, split, rows, (route, route))
        context = call.context._replace(whole_heads=q.shape[2] * is_one_block, beside_transfers=route.overlapped)
        inner_spec = dataclasses.replace(spec, seq_len=None, joint_len=0) if is_one_block else spec
        self.inner = call._replace(comm=outer, spec=inner_spec, context=context)

    def is_same(self, name: str, first: int, second: int) -> bool:
        """Whether two stages exist, and work on the same heads of an array."""
        fields = [self.swap.field(name, self.stages[n]) for n in (first, second) if 0 <= n < len(self.stages)]
        return len(fields) == 2 and fields[0] == fields[1]

    def walk(self, work: Arrays) -> Iterator[tuple[heads.Stage, Arrays]]:
        sharded = {name: x for name, x in self.arrays.items() if EVERY_ROLE[name].is_sharded}
        news = [
            (self.swap, stage, {name: x for name, x in sharded.items() if not self.is_same(name, n - 1, n)})
            for n, stage in enumerate(self.stages)
        ]
        kept = Arrays()
        for number, mine in enumerate(one_ahead(self.call.comm, news, work)):
            stage = self.stages[number]
            mine |= kept | {name: self._my_part(name, stage) for name in self.arrays if name not in sharded}
            kept = {name: mine[name] for name in sharded if self.is_same(name, number, number + 1)}
            yield stage, mine

    def _my_part(self, name: str, stage: heads.Stage) -> Array:
        fw, x, axes, split = self.call.fw, self.arrays[name], EVERY_ROLE[name].axes, self.swap.split
        if name == "block_mask" and self.drops_padding:
            blocks = cdiv(self.swap.rows[0].length, self.call.spec.block_size)
            x = x[:, :, :blocks, :blocks]
        if self.swap.heads.get(name, 1) == 1:
            return x
        mine, _ = heads_of(fw, self.call.comm.rank % split.ranks, self.swap.field(name, stage), split, x)
        return fw.xp.take(x, mine[0], axis=axes.index("heads"))

"""Ulysses: within each run of `ulysses_size` ranks, swap tokens for heads, attend, and swap back.

Across the runs it is a ring, so this is the hybrid too. The backward pass swaps again whatever the forward pass has not
kept for it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator

from xkern.attention import sinks
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.spec import ROLES
from xkern.framework import Array
from xkern.launch.plan import ITEM_SIZE, cdiv
from xkern.ops.sum_parts import sum_parts
from xkern.parallel import heads
from xkern.parallel.call import EVERY_ROLE, SHARDED, Arrays, AttentionPass
from xkern.parallel.communicator import Route, across
from xkern.parallel.repack.messages import Rows
from xkern.parallel.repack.portable import heads_of
from xkern.parallel.ring import Ring
from xkern.parallel.swap import Pipeline, Swap


def kept_name(name: str, stage: int = 0) -> str:
    return f"{name}/{stage}"


class Ulysses:
    def __init__(self, call: AttentionPass, arrays: Arrays) -> None:
        spec, (q, k), ranks = call.spec, (arrays["q"], arrays["k"]), call.spec.ulysses_size or 1
        self.call, text = call, spec.joint_len
        outer, split = across(call.comm, ranks), heads.split_heads(q.shape[2], k.shape[2], ranks)
        shard_bytes = (math.prod(q.shape) + math.prod(k.shape[:3]) * sum(call.dims)) * ITEM_SIZE[call.selector.dtype]
        short_walks = heads.has_short_walks(spec, "q_ids" in arrays)
        self.stages = heads.stages(split, shard_bytes, q.shape[0] * ranks * q.shape[1], short_walks)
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
        sums_keys = context.backward and (split.repeats > 1 or self.stages[-1].members.start > 0)
        inner = call._replace(comm=outer, spec=inner_spec, context=context, fp32_keys=sums_keys)
        self.rings = [Ring(inner) for _ in self.stages]
        self.round_trip: Callable[[Arrays], Result] | None = None  # for shards so short that their time is the host's
        # For each stage, and past the last: the arrays of which it works on the same heads as the stage before.
        self.same: list[set[str]] = [set() for _ in range(len(self.stages) + 1)]
        for n in range(1, len(self.stages)):
            names, before, now = self.swap.heads.keys() & SHARDED, self.stages[n - 1], self.stages[n]
            self.same[n] = {x for x in names if self.swap.field(x, before) == self.swap.field(x, now)}

    def forward(self, arrays: Arrays, kept: Arrays | None = None) -> Result:
        """It fills `kept` with what the backward pass needs on the head side."""
        if self.round_trip and kept is None:
            return self.round_trip(arrays)
        fw, pipeline, results, has_sinks = self.call.fw, Pipeline(self.call.comm), Arrays(), "sinks" in arrays
        returns_lse = self.call.wants_lse or (has_sinks and kept is not None)
        for number, mine in enumerate(self._walk(pipeline, arrays, {}, results)):
            mine["out"], mine["lse"] = self.rings[number].forward(mine)
            results.update({name: mine[name] for name in ("out", "lse")[: 1 + returns_lse]})
            if kept is not None:
                # The gradient of the sinks comes from the result on the token side.
                names = (mine.keys() & SHARDED) - self.same[number] - ({"out", "lse"} if has_sinks else set())
                kept |= {kept_name(name, number): mine[name] for name in sorted(names)}
            pipeline.leaving.append(self.swap.pack_for_tokens(self.stages[number], results, are_gradients=False))
        joined = self.swap.receive_tokens(pipeline.returning, results, {"out": fw.dtype(arrays["q"]), "lse": "float32"})
        out, lse = joined["out"], joined.get("lse")
        if len(arrays) == 3 and len(self.stages) == 1 and kept is None and not returns_lse:
            self.round_trip = self.swap.round_trip(self.call.comm, self.rings[0].forward)
        if lse is not None and has_sinks and self.drops_padding:
            lse = fw.dense(fw.xp.where(lse == -math.inf, fw.cast(arrays["sinks"], "float32")[None, :, None], lse))
        return Result(out, lse)

    def backward(self, arrays: Arrays, kept: Arrays | None = None) -> Gradients:
        """Of an array that was kept, it reads only the shape and dtype."""
        fw, backend, dtypes = self.call.fw, self.call.selector.helpers, self.call.gradient_dtypes(arrays)
        # Here, and not with the heads, so that each rank gets the gradient from its own queries.
        result = ResultAndGrad(*map(arrays.get, ResultAndGrad._fields))
        result, grads = sinks.backward(fw, result, arrays.get("sinks"), backend)
        arrays = {name: x for name, x in arrays.items() if name != "sinks"} | {"lse": result.lse}
        pipeline, terms, finished = Pipeline(self.call.comm), dict[str, list[Array]](), Arrays()
        is_shared = self.swap.split.repeats > 1
        for number, mine in enumerate(self._walk(pipeline, arrays, kept or {}, finished)):
            terms = {name: [*terms.get(name, ()), x] for name, x in self.rings[number].backward(mine).items()}
            finished.clear()
            finished |= {
                name: sum_parts(fw, terms.pop(name), "float32" if is_shared and name != "q" else dtypes[name], backend)
                for name in list(terms)
                if name not in self.same[number + 1]
            }
            pipeline.leaving.append(self.swap.pack_for_tokens(self.stages[number], finished, are_gradients=True))
        grads |= self.swap.receive_tokens(pipeline.returning, finished, dtypes)
        return {name: fw.cast(grads[name], dtypes[name]) for name in ROLES if name in grads}

    def _walk(self, pipeline: Pipeline, arrays: Arrays, kept: Arrays, work: Arrays) -> Iterator[Arrays]:
        whole = [name for name in arrays if name not in SHARDED]
        sent = [name for name in arrays if name in SHARDED and kept_name(name) not in kept]
        inward = [
            (self.swap, stage, {name: arrays[name] for name in sent if name not in same})
            for stage, same in zip(self.stages, self.same, strict=False)
        ]
        staying = Arrays()
        for number, mine in enumerate(pipeline.walk(inward, work)):
            mine |= staying | {name: self._my_part(name, arrays[name], self.stages[number]) for name in whole}
            if kept:
                mine |= {name: kept[key] for name in SHARDED if (key := kept_name(name, number)) in kept}
            staying = {name: x for name, x in mine.items() if name in self.same[number + 1]}
            yield mine

    def _my_part(self, name: str, x: Array, stage: heads.Stage) -> Array:
        fw, axes, split = self.call.fw, EVERY_ROLE[name].axes, self.swap.split
        if name == "block_mask" and self.drops_padding:
            blocks = cdiv(self.swap.rows[0].length, self.call.spec.block_size)
            x = x[:, :, :blocks, :blocks]
        if self.swap.heads.get(name, 1) == 1:
            return x
        mine, _ = heads_of(fw, self.call.comm.rank % split.ranks, self.swap.field(name, stage), split, x)
        return fw.xp.take(x, mine[0], axis=axes.index("heads"))

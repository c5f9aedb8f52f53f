"""Every rank gathers k and v, a few key heads at a time. Their gradients are reduce-scattered in fp32."""

from collections.abc import Iterator, Sequence

from xkern.attention.block import Gradients, Result
from xkern.attention.spec import ROLES
from xkern.framework import Array
from xkern.launch.plan import ITEM_SIZE
from xkern.parallel import heads
from xkern.parallel.call import EVERY_ROLE, Arrays, AttentionPass
from xkern.parallel.communicator import Route
from xkern.parallel.repack.messages import Rows
from xkern.parallel.ring import Ring
from xkern.parallel.swap import Pipeline, Swap


class AllGather:
    def __init__(self, call: AttentionPass, arrays: Arrays) -> None:
        ranks, spec, (batch, size, kv_heads, _) = call.comm.size, call.spec, arrays["k"].shape
        count = heads_at_once(kv_heads, batch * ranks * size * sum(call.dims) * ITEM_SIZE[call.selector.dtype], ranks)
        self.call, self.key_heads = call, [range(kv_heads)[n : n + count] for n in range(0, kv_heads, count)]
        overlapped = len(self.key_heads) > 1
        routes = Route("all_gather", ranks, overlapped), Route("reduce_scatter", ranks, overlapped)

        def rows(shard: int) -> Rows:
            """Striped queries meet keys under a band only if those are striped too, so the shards stay as they are."""
            layout = "contiguous" if spec.layout == "striped" else spec.layout
            return Rows(ranks, layout, shard, spec.joint_len, ranks * shard)

        self.stages = []
        for part in (_some_heads(call, arrays, keys) for keys in self.key_heads):
            split = heads.split_heads(part["q"].shape[2], part["k"].shape[2], 1)
            self.stages.append(
                (Swap(call, part, split, rows, routes), heads.Stage(range(split.keys), range(split.members)))
            )
        context = call.context._replace(beside_transfers=overlapped)
        self.ring = Ring(call._replace(gathered=True, context=context, fp32_keys=context.backward))

    def forward(self, arrays: Arrays) -> Result:
        results: list[Arrays] = []
        for mine in self._walk(Pipeline(self.call.comm), arrays, results):
            results.append(self.ring.forward(mine)._asdict())
        return Result(**_joined(self.call, results))

    def backward(self, arrays: Arrays) -> Gradients:
        dtypes, pipeline, grads = self.call.gradient_dtypes(arrays), Pipeline(self.call.comm), list[Arrays]()

        def receive(number: int) -> None:
            grads[number] |= self.stages[number][0].receive_tokens([pipeline.returning.pop()], grads[-1]["q"], dtypes)

        for number, mine in enumerate(self._walk(pipeline, arrays, grads)):
            grads.append(self.ring.backward(mine))
            if number:
                receive(number - 1)
            (swap, stage), names = self.stages[number], [name for name in grads[-1] if ROLES[name].travels]
            pipeline.leaving.append(
                swap.pack_for_tokens(stage, {x: grads[-1].pop(x) for x in names}, are_gradients=True)
            )
        receive(-1)
        joined = _joined(self.call, grads)
        return {name: joined[name] for name in ROLES if name in joined}

    def _walk(self, pipeline: Pipeline, arrays: Arrays, work: list[Arrays]) -> Iterator[Arrays]:
        """For each few key heads: this rank's queries, and all ranks' keys."""
        parts = [_some_heads(self.call, arrays, keys) for keys in self.key_heads]
        inward = [
            (swap, stage, {name: x for name, x in part.items() if EVERY_ROLE[name].travels})
            for (swap, stage), part in zip(self.stages, parts, strict=True)
        ]
        for number, keys in enumerate(pipeline.walk(inward, work)):
            keys.update(parts[number] | keys)
            yield keys


def heads_at_once(kv_heads: int, gathered_head_bytes: int, ranks: int) -> int:
    """As many key heads as take the memory of one shard of all heads; more if they are small."""
    return min(max(kv_heads // ranks, heads.PIPELINED_BYTES // gathered_head_bytes, 1), kv_heads)


def _some_heads(call: AttentionPass, arrays: Arrays, keys: range) -> Arrays:
    def cut(x: Array, axes: Sequence[str]) -> Array:
        each = x.shape[axes.index("heads")] // arrays["k"].shape[2] if "heads" in axes else 0
        return call.fw.narrow(x, axes.index("heads"), keys.start * each, len(keys) * each) if each else x

    return {name: cut(x, EVERY_ROLE[name].axes) for name, x in arrays.items()}


def _joined(call: AttentionPass, parts: Sequence[Arrays]) -> Arrays:
    return {x: call.fw.concat([part[x] for part in parts], EVERY_ROLE[x].axes.index("heads")) for x in parts[0]}

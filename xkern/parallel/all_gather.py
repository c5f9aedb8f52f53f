"""Every rank gathers k and v, a few key heads at a time. Their gradients are reduce-scattered in fp32."""

from collections.abc import Iterator, Sequence

from xkern.attention.block import Gradients, Result
from xkern.attention.spec import ROLES
from xkern.framework import Array
from xkern.launch.plan import ITEM_SIZE
from xkern.parallel import heads, ring
from xkern.parallel.call import EVERY_ROLE, Arrays, Call
from xkern.parallel.communicator import Route
from xkern.parallel.repack.messages import Rows
from xkern.parallel.swap import Pending, Swap, one_ahead


def forward(call: Call, arrays: Arrays) -> Result:
    results: list[Arrays] = []
    for inner, _, _, mine in _walk(call, arrays, results):
        results.append(ring.forward(inner, mine)._asdict())
    return Result(**_joined(call, results))


def backward(call: Call, arrays: Arrays) -> Gradients:
    dtypes = call.gradient_dtypes(arrays)
    grads: list[Arrays] = []
    returning: list[tuple[Swap, Pending]] = []

    def receive(place: int) -> None:
        swap, pending = returning.pop(0)
        grads[place] |= swap.receive_tokens([pending], grads[-1]["q"], dtypes)

    for inner, swap, stage, mine in _walk(call, arrays, grads):
        grads.append(ring.backward(inner._replace(fp32_keys=True), mine))
        if returning:
            receive(-2)
        names = [name for name in grads[-1] if ROLES[name].travels]
        returning.append((swap, swap.send_to_tokens(stage, {x: grads[-1].pop(x) for x in names}, are_gradients=True)))
    receive(-1)
    joined = _joined(call, grads)
    return {name: joined[name] for name in ROLES if name in joined}


def heads_at_once(kv_heads: int, gathered_head_bytes: int, ranks: int) -> int:
    """As many key heads as take the memory of one shard of all heads; more if they are small."""
    return min(max(kv_heads // ranks, heads.PIPELINED_BYTES // gathered_head_bytes, 1), kv_heads)


def _walk(call: Call, arrays: Arrays, work: list[Arrays]) -> Iterator[tuple[Call, Swap, heads.Stage, Arrays]]:
    """For each few key heads: this rank's queries, and all ranks' keys."""
    ranks, spec, (batch, size, kv_heads, _) = call.comm.size, call.spec, arrays["k"].shape
    head_bytes = batch * ranks * size * sum(call.dims) * ITEM_SIZE[call.fw.dtype(arrays["q"])]
    count = heads_at_once(kv_heads, head_bytes, ranks)
    parts = [_some_heads(call, arrays, range(kv_heads)[n : n + count]) for n in range(0, kv_heads, count)]
    routes = Route("all_gather", ranks, len(parts) > 1), Route("reduce_scatter", ranks, len(parts) > 1)

    def rows(shard: int) -> Rows:
        """Striped queries meet keys under a band only if those are striped too, so the shards stay as they are."""
        return Rows(
            ranks, "contiguous" if spec.layout == "striped" else spec.layout, shard, spec.joint_len, ranks * shard
        )

    stages = []
    for part in parts:
        split = heads.split_heads(part["q"].shape[2], part["k"].shape[2], 1)
        keys = {name: x for name, x in part.items() if EVERY_ROLE[name].travels}
        stages.append(
            (Swap(call, part, split, rows, routes), heads.Stage(range(split.keys), range(split.members)), keys)
        )
    inner = call._replace(gathered=True, context=call.context._replace(beside_transfers=len(parts) > 1))
    for part, (swap, stage, _), keys in zip(parts, stages, one_ahead(call.comm, stages, work), strict=True):
        keys.update(part | keys)
        yield inner, swap, stage, keys


def _some_heads(call: Call, arrays: Arrays, keys: range) -> Arrays:
    def cut(x: Array, axes: Sequence[str]) -> Array:
        each = x.shape[axes.index("heads")] // arrays["k"].shape[2] if "heads" in axes else 0
        return call.fw.narrow(x, axes.index("heads"), keys.start * each, len(keys) * each) if each else x

    return {name: cut(x, EVERY_ROLE[name].axes) for name, x in arrays.items()}


def _joined(call: Call, parts: Sequence[Arrays]) -> Arrays:
    return {x: call.fw.concat([part[x] for part in parts], EVERY_ROLE[x].axes.index("heads")) for x in parts[0]}

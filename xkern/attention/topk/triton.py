"""The launches of top-k attention and of the indexer."""

import dataclasses
from typing import Any

import numpy as np

from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.topk.chunks import Chunks
from xkern.attention.topk.spec import LARGEST_VALUE, Indexer, Operands, Options
from xkern.framework import Array, Framework
from xkern.launch import tiles
from xkern.launch.plan import Launch, Output, cdiv, named_strides, next_power_of_2
from xkern.ops import lse_merge

_MERGING = lse_merge.Options(backend="triton")
_RANKS = 2**27  # that the indexer holds at once: 512 MiB


@dataclasses.dataclass(frozen=True, kw_only=True)
class TopkConfig:
    kv_heads: int
    group: int
    dim: int
    v_dim: int
    width: int  # of a head's first tile of channels
    rest: int  # of its second, or 0
    v_width: int
    latent: bool  # whether the values are channels of the keys
    block_m: int
    block_n: int
    unit: int  # strides come in this many elements, which proves them aligned
    products: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    heads: int
    dim: int
    width: int
    block_m: int
    block_n: int
    sweep: int  # the ranks that the selection reads at once
    lanes: int  # the most keys on a shortlist
    unit: int
    products: str


def _products(fw: Framework) -> str:
    return "tf32" if fw.tf32_allowed() else "ieee"


class TritonTopk:
    def __init__(self, fw: Framework, x: Operands, options: Options) -> None:
        self.fw, self.x = fw, x
        q, k, v = (None if y is None else self._readable(y) for y in x[:3])
        self.inputs = (q, k, v, fw.dense(x.indices))
        (batch, size, heads, dim), (_, keys, kv_heads, _) = x.q.shape, x.k.shape
        arch, v_dim, group = fw.target(q).arch, x.v_dim(options), heads // kv_heads
        v_width = tiles.padded_channels(v_dim, arch)
        width = min(
            max(next_power_of_2(dim + 1) // 2, v_width if v is None else tiles.padded_channels(1, arch)), LARGEST_VALUE
        )
        unit, strides = named_strides(q=fw.describe(q), k=fw.describe(k), v=fw.describe(k if v is None else v))
        rest = tiles.padded_channels(dim - width, arch) if dim > width else 0
        self.tiles = tiles.topk_tiles(
            arch, fw.dtype(q), width + rest + (v is not None) * v_width, next_power_of_2(group)
        )
        self.config = TopkConfig(
            kv_heads=kv_heads, group=group, dim=dim, v_dim=v_dim, width=width, rest=rest, latent=v is None,
            v_width=width if v is None else v_width, block_m=0, block_n=0, unit=unit, products=_products(fw),
        )  # fmt: skip
        self.arguments = strides | {"size": size, "keys": keys, "count": x.indices.shape[2], "batches": batch}
        self.arguments["scale"], self.groups = np.float32(x.scale(options)), batch * size * kv_heads

    def _readable(self, x: Array) -> Array:
        return self.fw.unit_stride(x)

    def _launch_forward(self, plan: Launch) -> list[Array]:
        return self.fw.launch(plan, self.inputs)

    def _walk(self, tile: tiles.AttentionTile, **flags: bool) -> tuple[int, dict[str, Any]]:
        config = dataclasses.replace(self.config, block_m=tile.block_m, block_n=tile.block_n)
        return self.groups * cdiv(config.group, tile.block_m), self.arguments | flags | {"cfg": config}

    def forward(self, dtype: str) -> Result:
        """A few queries split their lists into parts, as in split-KV decoding."""
        fw, (batch, size, heads, _), tile, count = self.fw, self.x.q.shape, self.tiles[0], self.x.indices.shape[2]
        (programs, arguments), steps = self._walk(tile), cdiv(count, tile.block_n)
        span = tiles.topk_span(steps, programs, fw.target(self.x.q).multiprocessors)
        parts, arguments = cdiv(steps, span), arguments | {"span": span * tile.block_n}
        leading = (parts,) * (parts > 1)
        outs = Output((*leading, batch, size, heads, self.config.v_dim), "float32" if leading else dtype)
        outputs = outs, Output((*leading, batch, heads, size), "float32")
        plan = Launch("attention.topk.forward", parts * programs, arguments, outputs, tile.warps, tile.stages)
        result = Result(*self._launch_forward(plan))
        return Result(*lse_merge.merge_stack(fw, result, _MERGING, dtype)) if leading else result

    def backward(self, result: ResultAndGrad) -> Gradients:
        fw, x = self.fw, self.x
        inputs = *self.inputs, *(None if y is None else fw.dense(y) for y in result)

        def walk(tile: tiles.AttentionTile, *outputs: Output | None) -> list[Array]:
            flags = {"LSE_GRAD": result.lse_grad is not None, "FOR_KEYS": outputs[0] is None}
            plan = Launch("attention.topk.backward", *self._walk(tile, **flags), outputs, tile.warps, tile.stages)
            return fw.launch(plan, inputs)

        q_grad = walk(self.tiles[1], Output(tuple(x.q.shape), fw.dtype(x.q)), None, None)[0]
        sums = (None if y is None else Output(tuple(y.shape), "float32", zeroed=True) for y in (x.k, x.v))
        _, k_grad, v_grad = walk(self.tiles[2], None, *sums)
        return {"q": q_grad, "k": k_grad} | ({} if v_grad is None else {"v": v_grad})


def select(fw: Framework, x: Indexer, top_k: int) -> Array:
    q, k, weights, first, last = *map(fw.unit_stride, x[:2]), *map(fw.dense, x[2:])
    (batch, size, heads, dim), keys, arch = q.shape, k.shape[1], fw.target(q).arch
    tile = tiles.indexer_tile(arch, fw.dtype(q), tiles.padded_channels(dim, arch), size <= 16)
    unit, strides = named_strides(q=fw.describe(q), k=fw.describe(k))
    config = IndexerConfig(
        heads=heads, dim=dim, width=tiles.padded_channels(dim, arch), block_m=tile.block_m, block_n=tile.block_n,
        **tiles.choice(arch), unit=unit, products=_products(fw),
    )  # fmt: skip
    count = cdiv(keys, tile.block_n)
    most = _RANKS // (batch * (count * tile.block_n + 2 * config.lanes))
    chunks = Chunks(fw, size, most, tile.block_m if most >= tile.block_m else 1)
    rows, ranks = chunks.rows, Output((batch, chunks.rows, count * tile.block_n), "int32")
    sizes = {"size": size, "rows": rows, "tiles": count, "cfg": config}
    programs, arguments = batch * cdiv(rows, tile.block_m) * count, strides | sizes | {"keys": keys}
    score = Launch("indexer.score_keys", programs, arguments, (ranks,), tile.warps, tile.stages)
    results = Output((batch, rows, top_k), "int32"), Output((batch, rows, 2, config.lanes), "int32")
    choose = Launch("indexer.choose_keys", batch * rows, sizes | {"top_k": top_k}, results)

    def step(carry: Any, number: Any) -> Any:
        ranges = first, last, fw.full((1,), number * rows, "int32", q)
        return carry, (fw.launch(choose, (*fw.launch(score, (q, k, weights, *ranges)), *ranges))[0],)

    return chunks.join(fw.scan(step, None, chunks.count)[1][0])

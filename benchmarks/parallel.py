"""Rows for one rank of 8, by the host's clock, so that launches and the transport count."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

import xkern.torch
from benchmarks.attention import cudnn
from benchmarks.hopper import flash_4_documents
from benchmarks.plain_ulysses import plain_ulysses
from benchmarks.row import JAX, TORCH, Candidate, Row, Thunks, in_torch, lognormal_labels, random, to_jax
from benchmarks.transport import SIZE, JaxRank, TorchRank, join_alone, on_one_device
from jax_api._runtime.framework import framework_for
from xkern.attention.block import ResultAndGrad
from xkern.attention.spec import Operands, Spec
from xkern.parallel.attention import backward, forward

AUTO, RING = "One rank of 8", "One rank of a ring of 8"
PLAIN = "plain Ulysses"


class Workload(NamedTuple):
    name: str
    length: int  # of a shard
    heads: int
    kv_heads: int
    training: bool = False  # causal, forward and backward
    documents: bool = False

    def labels(self, length: int) -> torch.Tensor:
        return lognormal_labels(length, 2048)

    def options(self, strategy: str) -> dict[str, str]:
        """Ranks that divide causal queries among them need the zigzag layout."""
        is_zigzag = self.training and strategy in ("ring", "all_gather", "hybrid")
        return {"strategy": strategy, "layout": "zigzag" if is_zigzag else "contiguous"}

    def vendor(self, length: int) -> Any:
        """One GPU's best attention from another library. cuDNN takes no documents."""
        return flash_4_documents(self.labels(length)) if self.documents else functools.partial(cudnn, self.training)


FLUX, WAN = Workload("1024x24x128 (Flux)", 1024, 24, 24), Workload("9450x40x128 (Wan)", 9450, 40, 40)
TRAINING = Workload("8192x32x128, 8 key heads, causal, forward + backward", 8192, 32, 8, training=True)
DOCUMENTS = TRAINING._replace(name="the same, in documents", documents=True)
WORKLOADS = FLUX, WAN, TRAINING, DOCUMENTS


def rows() -> Iterator[Row]:
    yield from (_row(work, "auto", target) for work, target in zip(WORKLOADS, (0.9, 1.12, 1.04, 0.75), strict=True))
    zigzag = TRAINING._replace(name=TRAINING.name.replace("causal", "causal zigzag"))
    yield from (_row(work, "ring", target) for work, target in ((WAN, 1.1), (FLUX, 0.75), (zigzag, 1.0)))


def _row(work: Workload, strategy: str, target: float) -> Row:
    """Only the zigzag ring gives its ranks different work."""
    layout = work.options(strategy)["layout"]
    ranks = range(SIZE if layout == "zigzag" else 1)
    spec = Spec(causal=work.training, layout=layout, strategy=strategy, backend="auto")
    whole = f"one {'FlashAttention-4' if work.documents else 'cuDNN'} call{' / 8' * work.training}"
    candidates = {f"{name}#{rank}": _ours(name, rank, work, spec) for name in (TORCH, JAX) for rank in ranks}
    candidates[whole] = _whole(work, layout)
    if strategy == "auto":
        candidates[PLAIN] = _plain(work)
    elif not work.training:
        candidates["LightX2V's method"] = _lightx2v()

    def inputs() -> list[torch.Tensor]:
        """One shard's q, k, v and output gradient. All heads are alike, for `transport.py`."""
        counts = work.heads, work.kv_heads, work.kv_heads, work.heads
        return [random(1, work.length, 1, 128).repeat(1, 1, count, 1) for count in counts]

    sizes = work.labels(SIZE * work.length).bincount() if work.documents else torch.tensor(SIZE * work.length)
    operations = float((sizes**2).sum()) / SIZE * work.heads * 128 * (7 if work.training else 4)
    section, passes = AUTO if strategy == "auto" else RING, {"forward": (operations, (whole, target))}
    calls, turns = (20, 6) if work is FLUX else (4, 6) if work.documents else (1, 1)
    return Row(section, work.name, inputs, candidates, whole, passes, "matmul", calls=calls, turns=turns, profiled=True)


def _both_ways(work: Workload, attend: Any, inputs: Sequence[torch.Tensor]) -> Thunks:
    """In training, the first head's output and dQ are checked. The others hold other ranks' rows, as sent to itself."""
    qkv = [x.detach().requires_grad_(work.training) for x in inputs[:3]]

    def run() -> Any:
        out = attend(*qkv)
        return (out[:, :, 0], torch.autograd.grad(out, qkv, inputs[3])[0][:, :, 0]) if work.training else out

    return {"forward": run}


def _shard(work: Workload, layout: str, rank: int) -> Any:
    if not work.training:
        return lambda truth: truth
    return lambda truths: [xkern.torch.to_ring_order(x, SIZE, layout).chunk(SIZE, 1)[rank] for x in truths]


def _whole(work: Workload, layout: str) -> Candidate:
    """All keys on one GPU, with one rank's queries; in training, with all queries."""

    def bind(inputs: Sequence[Any], _: Any) -> Thunks:
        every = [xkern.torch.from_ring_order(x.repeat(1, SIZE, 1, 1), SIZE, layout) for x in inputs]
        return _both_ways(work, work.vendor(SIZE * work.length), every if work.training else [inputs[0], *every[1:]])

    return Candidate(bind, share=1 / SIZE if work.training else 1)


def _plain(work: Workload) -> Candidate:
    def bind(inputs: Sequence[Any], _: Any) -> Thunks:
        join_alone()
        return _both_ways(work, functools.partial(plain_ulysses, work.vendor(SIZE * work.length), SIZE), inputs)

    return Candidate(bind, _shard(work, "contiguous", 0))


@functools.partial(jax.jit, static_argnums=0)
def _in_jax(spec: Spec, *arrays: Any) -> Any:
    def run(rank: Any, operands: Operands, grad: Any, message: Any) -> Any:
        call = framework_for(None), JaxRank(rank, message), operands, spec
        out, lse = forward(*call)
        if grad is None:
            return out, ()
        grads = backward(*call, ResultAndGrad(out, lse, grad, None))
        return (out[:, :, 0], grads["q"][:, :, 0]), (out, grads)

    return on_one_device(run)(*arrays)


def _ours(framework: str, rank: int, work: Workload, spec: Spec) -> Candidate:
    def bind(inputs: Sequence[Any], _: Any) -> Thunks:
        ids = message = None
        if work.documents:
            shards = work.labels(SIZE * work.length).cuda().view(SIZE, 1, -1)
            ids, message = shards[rank], torch.stack([shards, shards], 3)
        if framework == JAX:
            torch.cuda.synchronize()
            q, k, v, grad, ids, message = map(to_jax, (*inputs, ids, message))
            arrays = jnp.int32(rank), Operands(q, k, v, ids, ids), grad if work.training else None, message
            return {"forward": lambda: _in_jax(spec, *arrays)[0]}
        options = {"strategy": spec.strategy, "layout": spec.layout, "causal": spec.causal, "segment_ids": ids}
        attend = functools.partial(xkern.torch.parallel_attention, group=TorchRank(rank, message), **options)
        return _both_ways(work, attend, inputs)

    return Candidate(bind, _shard(work, spec.layout, rank))


def _merge_as_lightx2v(
    out: torch.Tensor, lse: torch.Tensor, block: torch.Tensor, block_lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    gap = lse - block_lse.transpose(1, 2).unsqueeze(-1)
    return out + (block.float() - out) * torch.sigmoid(-gap), lse - torch.nn.functional.logsigmoid(gap)


def _lightx2v() -> Candidate:
    merge, flash = torch.jit.script(_merge_as_lightx2v), torch.ops.aten._flash_attention_forward

    def ring(q: Any, k: Any, v: Any, _: Any) -> Any:
        comm, total, length = TorchRank(0), None, q.shape[1]
        for step in range(SIZE):
            transfer = comm.shift([k, v], 1) if step < SIZE - 1 else lambda _: (None, None)
            out, lse, *_ = flash(q, k, v, None, None, length, length, 0.0, False, False)
            total = (out.float(), lse.mT[..., None]) if total is None else merge(*total, out, lse)
            k, v = transfer(None)
        return total[0].to(q.dtype)

    return in_torch(ring)

"""Rows for one rank of a ring of 8, by the host's clock, so that launches count."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch

import xkern.torch
from benchmarks.attention import cudnn
from benchmarks.one_rank import LocalCommunicator
from benchmarks.row import JAX, TORCH, Candidate, Row, Thunks, in_torch, random, to_jax
from jax_api._runtime.communicator import AxisCommunicator
from jax_api._runtime.framework import framework_for
from xkern.attention.block import ResultAndGrad
from xkern.attention.spec import Operands, Spec
from xkern.parallel.attention import backward, forward

SECTION, SIZE = "One rank of a ring of 8", 8
WHOLE = "one cuDNN call"


def rows() -> Iterator[Row]:
    yield from (diffusion("Wan", 9450, 40, 1.1, calls=1), diffusion("Flux", 1024, 24, 0.75, calls=20), zigzag())


class _TracedRank(LocalCommunicator):
    """As under `shard_map`, one program serves all ranks and branches on the rank."""

    mine, run_mine = AxisCommunicator.mine, AxisCommunicator.run_mine


def _jax_ring(spec: Spec, rank: Any, qkv: Any, keys: Any, grad: Any) -> Any:
    ring = framework_for(None), _TracedRank(rank, keys), Operands(*qkv), spec
    out, lse = forward(*ring)
    return out if grad is None else (out, *backward(*ring, ResultAndGrad(out, lse, grad, None)).values())


_jax_ring_jit = jax.jit(_jax_ring, static_argnums=0)


def _ours(framework: str, rank: int, causal: bool) -> Candidate:
    """The inputs are q, k, v and any output gradient, all whole and in natural order."""
    layout = "zigzag" if causal else "contiguous"

    def chunks(x: torch.Tensor, holder: int) -> list[torch.Tensor]:
        pieces = x.chunk(SIZE * (1 + causal), 1)
        return [pieces[holder], pieces[-1 - holder]][: 1 + causal]

    def bind(inputs: Sequence[Any], _: Any) -> Thunks:
        q, k, v = inputs[:3]
        keys = [
            [x for pair in zip(chunks(k, holder), chunks(v, holder), strict=True) for x in pair]
            for holder in ((rank - shift) % SIZE for shift in range(SIZE))
        ]
        qkv = [torch.cat(chunks(x, rank), 1) for x in (q, k, v)]
        grad = torch.cat(chunks(inputs[3], rank), 1) if causal else None
        if framework == JAX:
            torch.cuda.synchronize()
            spec = Spec(causal=causal, layout=layout, backend="auto")
            arrays = jnp.int32(rank), *jax.tree.map(to_jax, (qkv, keys, grad))
            return {"forward": lambda: _checked_part(_jax_ring_jit(spec, *arrays))}
        qkv, group = [x.requires_grad_(causal) for x in qkv], LocalCommunicator(rank, keys)

        def run() -> Any:
            out = xkern.torch.ring_attention(*qkv, group=group, layout=layout, causal=causal)
            return out if grad is None else _checked_part((out, *torch.autograd.grad(out, qkv, grad)))

        return {"forward": run}

    if not causal:
        return Candidate(bind)
    return Candidate(bind, lambda truths: [torch.cat(chunks(x, rank), 1) for x in truths])


def _checked_part(results: Any) -> Any:
    """The output and dQ. Without the other ranks, dK and dV are computed but incomplete."""
    return results[:2] if isinstance(results, tuple) else results


def _merge_as_lightx2v(
    out: torch.Tensor, lse: torch.Tensor, block: torch.Tensor, block_lse: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    gap = lse - block_lse.transpose(1, 2).unsqueeze(-1)
    return out + (block.float() - out) * torch.sigmoid(-gap), lse - torch.nn.functional.logsigmoid(gap)


def diffusion(model: str, length: int, heads: int, target: float, calls: int) -> Row:
    merge = torch.jit.script(_merge_as_lightx2v)

    def lightx2v(q: Any, k: Any, v: Any) -> Any:
        flash, total = torch.ops.aten._flash_attention_forward, None
        for keys in zip(k.chunk(SIZE, 1), v.chunk(SIZE, 1), strict=True):
            out, lse, *_ = flash(q[:, :length], *keys, None, None, length, length, 0.0, False, False)
            total = (out.float(), lse.mT[..., None]) if total is None else merge(*total, out, lse)
        return total[0].to(q.dtype)

    candidates = {name: _ours(name, 0, False) for name in (TORCH, JAX)}
    candidates[WHOLE] = in_torch(lambda q, k, v: cudnn(False, q[:, :length], k, v))
    candidates["LightX2V's method"] = in_torch(lightx2v)
    inputs = lambda: [random(1, SIZE * length, heads, 128) for _ in range(3)]  # noqa: E731
    passes = {"forward": (4 * SIZE * length**2 * heads * 128, (WHOLE, target))}
    return Row(
        SECTION,
        f"{length}x{heads}x128 ({model})",
        inputs,
        candidates,
        WHOLE,
        passes,
        "matmul",
        calls=calls,
        profiled=True,
    )


def zigzag(length: int = 8192) -> Row:
    def whole(q: Any, k: Any, v: Any, grad: Any) -> Any:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = cudnn(True, *leaves)
        return out.detach(), torch.autograd.grad(out, leaves, grad)[0]

    ideal = f"{WHOLE} / 8"
    candidates = {f"{name}#{rank}": _ours(name, rank, True) for name in (TORCH, JAX) for rank in range(SIZE)}
    candidates[ideal] = in_torch(whole, share=1 / SIZE)
    inputs = lambda: [random(1, SIZE * length, heads, 128) for heads in (32, 8, 8, 32)]  # noqa: E731
    passes = {"forward": (14 * SIZE * length**2 / 2 * 32 * 128, (ideal, 1.0))}
    name = f"{length}x32x128, 8 key heads, causal zigzag, forward + backward"
    return Row(SECTION, name, inputs, candidates, ideal, passes, "matmul", calls=1, profiled=True)

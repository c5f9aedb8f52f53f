"""Rows for `"auto"` against FlashAttention-4, on real activations, and beside NCCL's kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import xkern.torch
from benchmarks import attention
from benchmarks.attention import BLOCK, CUDNN, cudnn
from benchmarks.row import TORCH, Row, in_torch, ours, random
from benchmarks.transport import join_alone
from tests import capture
from torch_api._runtime.background import side_stream
from torch_api._runtime.framework import TORCH as FRAMEWORK
from xkern.attention import local
from xkern.attention.problem import Context
from xkern.attention.spec import Operands, Spec
from xkern.parallel.attention import bind

SECTION, REAL, BESIDE = "Against FlashAttention-4", "Real activations", "Beside NCCL"
FLASH_4, RANDOM = "FlashAttention-4", "random inputs"
_IN_A_RING = Context(beside_transfers=True)


def rows() -> Iterator[Row]:
    for causal in (False, True):
        yield from (dense(length, causal, 1.12, 1.07) for length in (4096, 16384, 65536))
        yield dense(16384, causal, None, deterministic=True)
    yield from (documents(), window(), sparse())
    for sizes in ({"heads": 32, "dim": 64}, {"heads": 8, "dim": 256}, {"dim": 192}, {"heads": 32, "kv_heads": 8}):
        yield dense(16384, True, 1.05 if sizes == {"dim": 192} else 1.0, peers=(FLASH_4, CUDNN), **sizes)
    yield dense(16384, True, 1.0, peers=(FLASH_4, CUDNN), dtype=torch.float16)
    yield from (real(layer, dtype) for layer in capture.LAYERS for dtype in (torch.bfloat16, torch.float16))


def flash_4(q: Any, k: Any, v: Any, *_: Any, **options: Any) -> torch.Tensor:
    from flash_attn.cute import flash_attn_func

    return flash_attn_func(q, k, v, **options)[0]


def _row(name: str, inputs: Any, candidates: Any, products: float, targets: dict[str, Any]) -> Row:
    """`products` counts the multiplications of the forward pass."""
    passes = {phase: (products * (2 if phase == "forward" else 5), goal) for phase, goal in targets.items()}
    gradient = lambda x: random(*x[0].shape[:3], x[2].shape[3], dtype=x[0].dtype)  # noqa: E731
    return Row(SECTION, name, inputs, candidates, FLASH_4, passes, "matmul", gradient, burst=30)


def dense(
    length: int,
    causal: bool,
    forward: float | None,
    backward: float = 1.0,
    heads: int = 16,
    kv_heads: int | None = None,
    dim: int = 128,
    dtype: torch.dtype = torch.bfloat16,
    deterministic: bool = False,
    peers: tuple[str, ...] = (FLASH_4,),
) -> Row:
    v_dim, options = 128 if dim == 192 else dim, {"causal": causal, "deterministic": deterministic}
    shapes = (heads, dim), (kv_heads or heads, dim), (kv_heads or heads, v_dim)
    candidates = ours(lambda xk, *qkv: xk.attention(*qkv, **options))
    candidates[FLASH_4] = in_torch(functools.partial(flash_4, **options))
    if CUDNN in peers:
        candidates[CUDNN] = in_torch(functools.partial(cudnn, causal))
    remarks = {
        " causal": causal,
        " fp16": dtype == torch.float16,
        f", {kv_heads} key heads": kv_heads,
        f", values of {v_dim}": v_dim != dim,
        ", deterministic backward": deterministic,
    }
    name = f"{length}x{heads}x{dim}" + "".join(remark for remark, holds in remarks.items() if holds)
    against = " and ".join(peers)
    targets = ({"forward": (against, forward)} if forward else {}) | {"backward": (against, backward)}
    inputs = lambda: [random(1, length, *shape, dtype=dtype) for shape in shapes]  # noqa: E731
    return _row(name, inputs, candidates, length**2 / (1 + causal) * heads * (dim + v_dim), targets)


def _masked(name: str, extras: Callable[[], Any], length: int, call: Any, peer: Any, pairs: float) -> Row:
    """`extras` gives xkern's mask, and then the peer's, which it need not build from that."""
    candidates = ours(lambda xk, q, k, v, mask, _: call(xk, q, k, v, mask)) | {FLASH_4: in_torch(peer)}
    inputs = lambda: (*(random(1, length, 16, 128) for _ in range(3)), *extras())  # noqa: E731
    targets = {"forward": (FLASH_4, 1.05), "backward": (FLASH_4, 1.0)}
    return _row(f"{length}x16x128 causal, {name}", inputs, candidates, pairs * 16 * 256, targets)


def flash_4_documents(labels: torch.Tensor) -> Callable[..., torch.Tensor]:
    """Causal attention within runs of equal labels, whose bounds it gets ready-made."""
    from flash_attn.cute import flash_attn_varlen_func

    sizes = labels.bincount()
    bounds, longest = torch.nn.functional.pad(sizes.cumsum(0), (1, 0)).int().cuda(), int(sizes.max())
    keywords = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lambda *qkv: flash_attn_varlen_func(*(x.squeeze(0) for x in qkv), causal=True, **keywords)[0].unsqueeze(0)


def documents(length: int = 65536) -> Row:
    labels = attention.document_labels(length)
    extras = lambda: (labels.cuda()[None], flash_4_documents(labels))  # noqa: E731
    call = lambda xk, q, k, v, ids: xk.attention(q, k, v, causal=True, segment_ids=ids)  # noqa: E731
    peer = lambda q, k, v, _, attend: attend(q, k, v)  # noqa: E731
    return _masked("documents of 512 to 8192", extras, length, call, peer, float((labels.bincount() ** 2).sum() / 2))


def window(length: int = 65536, width: int = 4096) -> Row:
    call = lambda xk, q, k, v, _: xk.attention(q, k, v, causal=True, window=(width - 1, 0))  # noqa: E731
    peer = functools.partial(flash_4, causal=True, window_size=(width - 1, 0))
    return _masked(f"window {width}", lambda: (None, None), length, call, peer, (length - width / 2) * width)


def sparse(length: int = 32768, share: float = 0.2) -> Row:
    def extras() -> Any:
        from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

        mask, full = attention.random_mask(length, share), attention.behind(length) > 0
        by_queries, by_keys = (
            BlockSparseTensorsTorch(*attention.block_lists(*x), block_size=(BLOCK, BLOCK))
            for x in ((mask, full), (mask.mT, full.mT))
        )
        return mask, {"block_sparse_tensors": by_queries, "block_sparse_tensors_bwd": by_keys}

    call = lambda xk, q, k, v, mask: xk.attention(q, k, v, causal=True, block_mask=mask)  # noqa: E731
    peer = lambda q, k, v, _, keywords: flash_4(q, k, v, causal=True, **keywords)  # noqa: E731
    return _masked(f"{share:.0%} of blocks", extras, length, call, peer, share * length**2 / 2)


def real(layer: int, dtype: torch.dtype, batch: int = 64) -> Row:
    """One sequence's activations, repeated so that they fill the GPU."""

    def inputs() -> Any:
        qkv = [torch.from_numpy(x).to("cuda", dtype).repeat(batch, 1, 1, 1) for x in capture.load(layer)]
        return *qkv, *map(torch.randn_like, qkv)

    attend = functools.partial(xkern.torch.attention, causal=True)
    candidates = ours(lambda xk, *x: xk.attention(*x[:3], causal=True))
    candidates[RANDOM] = in_torch(lambda *x: attend(*x[3:]), expected=None)
    reference, name = (
        in_torch(functools.partial(cudnn, True)),
        f"{batch}x2048x9x64 causal{' fp16' * (dtype == torch.float16)}, layer {layer}",
    )
    return Row(REAL, name, inputs, candidates, reference, {"forward": (0, (RANDOM, 0.97))})


def beside_nccl(length: int = 16384, gibibytes: int = 1) -> Row:
    """A group of one sends to itself. As in a ring, that starts first, and runs beside attention."""

    def afterwards(q: Any, k: Any, v: Any, sent: Any, received: Any) -> Any:
        """Attention starts first, with the multiprocessors that a ring leaves free."""
        out = local.plan_forward(bind(FRAMEWORK, block := Operands(q, k, v), Spec()), block, Spec(), _IN_A_RING)(
            block
        ).out
        with torch.cuda.stream(side_stream(q.device)):
            beside(lambda *_: None, q, k, v, sent, received)
        torch.cuda.current_stream().wait_stream(side_stream(q.device))
        side_stream(q.device).wait_stream(torch.cuda.current_stream())
        return out

    def beside(attend: Any, q: Any, k: Any, v: Any, sent: Any, received: Any) -> Any:
        join_alone()
        works = dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, 0), dist.P2POp(dist.irecv, received, 0)])
        out = attend(q, k, v)
        for work in works:
            work.wait()
        return out

    alone, peer = "attention alone", functools.partial(cudnn, False)
    candidates = {
        TORCH: in_torch(functools.partial(beside, xkern.torch.attention)),
        "the transfer started after attention": in_torch(afterwards),
        alone: in_torch(lambda *x: xkern.torch.attention(*x[:3])),
        "the transfer alone": in_torch(functools.partial(beside, lambda q, *_: q), expected=None),
        "cuDNN beside it": in_torch(functools.partial(beside, peer)),
        "cuDNN alone": in_torch(peer),
    }
    inputs = lambda: [*(random(1, length, 16, 128) for _ in range(3)), *random(2, gibibytes * 2**29)]  # noqa: E731
    name = f"{length}x16x128 beside a transfer of {gibibytes} GiB"
    return Row(BESIDE, name, inputs, candidates, alone, {"forward": (0, None)}, calls=3)

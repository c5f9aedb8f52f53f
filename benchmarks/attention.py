"""Rows for attention on one GPU: dense, masked and block-sparse."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import xkern.torch
from benchmarks.row import BEST_PEER, JAX, Row, compiled, in_torch, ours, random

DENSE, MASKED, BREAK_EVEN = "Dense attention", "Masks and sparsity", "Break-even"
CUDNN, FLASH, FLEX = "cuDNN", "FlashAttention-2", "FlexAttention"
AUTO = ", auto"
BLOCK = 128


def rows() -> Iterator[Row]:
    for causal in (False, True):
        yield dense(16384, causal, forward=(CUDNN, 0.95), backward=(CUDNN, 0.9))
        yield from (dense(length, causal, forward=(CUDNN, 0.95)) for length in (4096, 65536))
    yield dense(1024, True, forward=None, backward=None)
    for dim, dtype in ((64, torch.bfloat16), (256, torch.bfloat16), (128, torch.float16)):
        beat = f"{FLEX} and {FLASH}", 1.0
        yield dense(16384, True, dim, dtype, forward=beat, backward=beat)
    yield from (documents(), window(), *(sparse(share) for share in (0.1, 0.2, 0.5)), full_mask())
    yield from (estimate(32768, "antidiagonal", 4), estimate(32768, "mean_pool", 20))
    yield from map(break_even, (4096, 8192, 16384, 32768, 65536))


def stock(backend: SDPBackend, causal: bool, q: Any, k: Any, v: Any, *_: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        options = {"is_causal": causal, "enable_gqa": q.shape[2] != k.shape[2]}
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, **options).transpose(1, 2)


cudnn = functools.partial(stock, SDPBackend.CUDNN_ATTENTION)


def _flex(q: Any, k: Any, v: Any, _ours: Any, mask: BlockMask | None) -> torch.Tensor:
    return flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=mask).transpose(1, 2)


def block_lists(needed: torch.Tensor, full: torch.Tensor) -> list[torch.Tensor]:
    """Each row's count and columns: of the blocks that need a mask, and of the full ones."""
    lists = []
    for chosen in (needed & ~full, needed & full):
        chosen = chosen.reshape(1, -1, *chosen.shape[-2:]).int().contiguous()
        lists += [chosen.sum(-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).int()]
    return lists


def _flex_mask(needed: torch.Tensor, full: torch.Tensor, rule: Callable[..., Any]) -> BlockMask:
    return BlockMask.from_kv_blocks(*block_lists(needed, full), BLOCK_SIZE=BLOCK, mask_mod=rule)


def _causal_rule(_batch: Any, _head: Any, query: Any, key: Any) -> Any:
    return key <= query


def behind(length: int) -> torch.Tensor:
    """How many blocks each key block lies before each query block."""
    block = torch.arange(length // BLOCK, device="cuda")
    return block[:, None] - block


def _qkv(length: int, dim: int = 128, dtype: torch.dtype = torch.bfloat16) -> list[torch.Tensor]:
    return [random(1, length, 2048 // dim, dim, dtype=dtype) for _ in range(3)]


def _row(section: str, name: str, inputs: Any, candidates: Any, reference: Any, pairs: float, **targets: Any) -> Row:
    """`pairs` counts the visible ones of one head. All heads together have 2,048 channels."""
    passes = {phase: (pairs * 2048 * (10 if phase == "backward" else 4), goal) for phase, goal in targets.items()}
    row = Row(section, name, inputs, candidates, reference, passes, "matmul")
    if "backward" in targets:
        row.gradient = lambda inputs: torch.randn_like(inputs[0])
    return row


def dense(length: int, causal: bool, dim: int = 128, dtype: torch.dtype = torch.bfloat16, **targets: Any) -> Row:
    def inputs() -> Any:
        mask = _flex_mask(behind(length) >= 0, behind(length) > 0, _causal_rule) if causal else None
        return *_qkv(length, dim, dtype), None, mask

    def call(backend: str, xk: Any, q: Any, k: Any, v: Any, *_: Any) -> Any:
        return xk.attention(q, k, v, causal=causal, backend=backend)

    candidates = ours(functools.partial(call, "triton")) | ours(functools.partial(call, "auto"), AUTO)
    candidates[f"{JAX}, cudnn"] = ours(functools.partial(call, "cudnn"))[JAX]
    candidates[CUDNN] = in_torch(functools.partial(cudnn, causal))
    candidates[FLASH] = in_torch(functools.partial(stock, SDPBackend.FLASH_ATTENTION, causal))
    candidates[FLEX] = compiled(_flex)
    name = f"{length}x{2048 // dim}x{dim}{' causal' * causal}{' fp16' * (dtype == torch.float16)}"
    return _row(DENSE, name, inputs, candidates, FLASH, length**2 / (1 + causal), **targets)


def _against_flex(name: str, inputs: Any, call: Callable[..., Any], pairs: float) -> Row:
    candidates = ours(lambda xk, q, k, v, mask, _: call(xk, q, k, v, mask)) | {FLEX: compiled(_flex)}
    return _row(MASKED, name, inputs, candidates, FLEX, pairs, forward=(BEST_PEER, 1.0), backward=(BEST_PEER, 1.0))


def document_labels(length: int) -> torch.Tensor:
    ends = torch.randint(512, 8193, (128,), generator=torch.Generator().manual_seed(0)).cumsum(0)
    return torch.searchsorted(ends, torch.arange(length), right=True).int()


def documents(length: int = 65536) -> Row:
    labels = document_labels(length)

    def inputs() -> Any:
        ids, gap = labels.cuda(), behind(length)
        first, last = ids[::BLOCK], ids[BLOCK - 1 :: BLOCK]
        needed, full = (gap >= 0) & (last >= first[:, None]), (gap > 0) & (first == last[:, None])
        return *_qkv(length), ids[None], _flex_mask(needed, full, lambda _b, _h, i, j: (j <= i) & (ids[i] == ids[j]))

    def call(xk: Any, q: Any, k: Any, v: Any, ids: Any) -> Any:
        return xk.attention(q, k, v, causal=True, segment_ids=ids, backend="triton")

    pairs = float((labels.bincount() ** 2).sum() / 2)
    return _against_flex(f"{length}x16x128 causal, documents of 512 to 8192", inputs, call, pairs)


def window(length: int = 65536, width: int = 4096) -> Row:
    def inputs() -> Any:
        gap, reach = behind(length), width // BLOCK
        needed, full = (gap >= 0) & (gap <= reach), (gap > 0) & (gap < reach)
        return *_qkv(length), None, _flex_mask(needed, full, lambda _b, _h, i, j: (j <= i) & (i - j < width))

    def call(xk: Any, q: Any, k: Any, v: Any, _: Any) -> Any:
        return xk.attention(q, k, v, causal=True, window=(width - 1, 0), backend="triton")

    return _against_flex(f"{length}x16x128 causal, window {width}", inputs, call, (length - width / 2) * width)


def random_mask(length: int, share: float) -> torch.Tensor:
    """The diagonal, and enough other blocks at random to make up `share` of the causal ones."""
    gap, blocks = behind(length), length // BLOCK
    chance = (share * (blocks + 1) - 2) / (blocks - 1)
    return (gap == 0) | ((gap > 0) & (torch.rand(1, 16, blocks, blocks, device="cuda") < chance))


def _sparse_call(xk: Any, q: Any, k: Any, v: Any, mask: Any, backend: str = "triton") -> Any:
    return xk.attention(q, k, v, causal=True, block_mask=mask, backend=backend)


def sparse(share: float, length: int = 32768) -> Row:
    def inputs() -> Any:
        mask = random_mask(length, share)
        return *_qkv(length), mask, _flex_mask(mask, behind(length) > 0, _causal_rule)

    return _against_flex(f"{length}x16x128 causal, {share:.0%} of blocks", inputs, _sparse_call, share * length**2 / 2)


def full_mask(length: int = 32768) -> Row:
    peer, target = "dense Triton", ("dense Triton", 0.9)
    unmasked = in_torch(lambda q, k, v, _: xkern.torch.attention(q, k, v, causal=True, backend="triton"))
    inputs, candidates = lambda: (*_qkv(length), random_mask(length, 1)), ours(_sparse_call) | {peer: unmasked}
    name = f"{length}x16x128 causal, all blocks"
    return _row(MASKED, name, inputs, candidates, peer, length**2 / 2, forward=target, backward=target)


def _estimate_call(method: str, backend: str, xk: Any, q: Any, k: Any, *_: Any) -> Any:
    return xk.estimate_block_mask(q, k, method=method, backend=backend)


def estimate(length: int, method: str, speedup: float) -> Row:
    candidates = ours(functools.partial(_estimate_call, method, "triton"))
    candidates[CUDNN] = in_torch(functools.partial(cudnn, True), expected=None)
    reference = in_torch(functools.partial(_estimate_call, method, "portable", xkern.torch))
    name, passes = f"{length}x16x128 causal, estimate by {method}", {"forward": (0, (CUDNN, speedup))}
    # Random inputs give nearly equal scores, so a few blocks at the threshold differ.
    return Row(MASKED, name, lambda: _qkv(length), candidates, reference, passes, tolerance=0.05)


def break_even(length: int) -> Row:
    """The parts from which the report finds the density below which estimating pays."""

    def last_rows(q: Any, k: Any, v: Any, *masks: Any) -> Any:
        options = {"causal": True, "backend": "portable"}
        return [xkern.torch.attention(q[:, -BLOCK:], k, v, block_mask=x[:, :, -1:], **options) for x in masks]

    candidates = {"dense": in_torch(lambda *x: xkern.torch.attention(*x[:3], causal=True), expected=None)}
    for method in ("antidiagonal", "mean_pool"):
        candidates[method] = in_torch(functools.partial(_estimate_call, method, "triton", xkern.torch), expected=None)
    for n, name in enumerate(("25%", "75%")):
        call = lambda q, k, v, *masks, n=n: _sparse_call(xkern.torch, q, k, v, masks[n], "auto")  # noqa: E731
        candidates[name] = in_torch(call, expected=lambda truths, n=n: truths[n])
    inputs = lambda: (*_qkv(length), random_mask(length, 0.25), random_mask(length, 0.75))  # noqa: E731
    return Row(BREAK_EVEN, str(length), inputs, candidates, in_torch(last_rows), {"forward": (0, None)})

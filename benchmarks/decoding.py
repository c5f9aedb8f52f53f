"""Rows for decoding, chunked prefill and NOSA."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import xkern.torch as xk
from benchmarks.hopper import FLASH_4
from benchmarks.row import TORCH, Candidate, Row, in_torch, ours, random

SECTION, NOSA = "Decoding", "NOSA"
FULL, PLAIN, DENSE = "the full cache", "`attention`", "dense attention"
_LONG = 131072


def rows() -> Iterator[Row]:
    yield step(f"1 x {_LONG} keys", [_LONG], _LONG)
    yield step("32 x 1K to 16K keys", torch.linspace(1024, 16384, 32).int().tolist(), 16384)
    yield from (an_eighth(), chunk(), nosa_prefill(), nosa_training(), nosa_step())


def cache(lengths: list[int], slots: int, queries: int = 1, heads: tuple[int, int] = (32, 8)) -> list[torch.Tensor]:
    """The arguments of `cached_attention`, with heads of 128."""
    ends, slot = torch.tensor(lengths, dtype=torch.int32)[:, None], torch.arange(slots, dtype=torch.int32)
    positions = ends - queries + slot[:queries], torch.where(slot < ends, slot, -1)
    k, v = (random(len(lengths), slots, heads[1], 128) for _ in range(2))
    return [random(len(lengths), queries, heads[0], 128), k, v, *(x.to(k.device) for x in positions)]


def _cached(front: Any, *arrays: Any) -> Any:
    return front.cached_attention(*arrays)


def _peer(prepare: Callable[..., Callable[[], Any]]) -> Candidate:
    """A peer gets its lengths or its mask ready-made."""
    return Candidate(lambda inputs, _: {"forward": prepare(*inputs[:3], inputs[4] >= 0)})


def _sdpa(*kernels: SDPBackend) -> Candidate:
    def prepare(q: Any, k: Any, v: Any, filled: Any) -> Callable[[], Any]:
        mask = None if filled.all() else filled[:, None, None]
        # A group's heads pass as queries, so that every kernel reads a key head once.
        heads_first = q.view(len(q), k.shape[2], -1, q.shape[3]), k.transpose(1, 2), v.transpose(1, 2)

        def run() -> Any:
            with sdpa_kernel(list(kernels)):
                return torch.nn.functional.scaled_dot_product_attention(*heads_first, mask)

        return run

    return _peer(prepare)


def _flash_4(q: Any, k: Any, v: Any, filled: Any) -> Callable[[], Any]:
    from flash_attn.cute import flash_attn_varlen_func

    lengths = filled.sum(1, dtype=torch.int32)
    return lambda: flash_attn_varlen_func(q, k, v, seqused_k=lengths)[0]


def step(name: str, lengths: list[int], slots: int, heads: Any = (32, 8), target: Any = ("copy", 0.9)) -> Row:
    candidates = ours(_cached) | {
        "SDPA": _sdpa(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION),
        "cuDNN": _sdpa(SDPBackend.CUDNN_ATTENTION),
        FLASH_4: _peer(_flash_4),
    }
    passes = {"forward": (sum(lengths) * heads[1] * 128 * 4, target)}
    return Row(SECTION, name, lambda: cache(lengths, slots, 1, heads), candidates, "SDPA", passes, "copy")


def an_eighth() -> Row:
    def full(inputs: Any, _: Any) -> Any:
        positions = cache([_LONG], _LONG)[3:]
        return {"forward": lambda: xk.cached_attention(*inputs[:3], *positions)}

    candidates = ours(_cached) | {FULL: Candidate(full, expected=None)}
    filled = in_torch(lambda q, k, v, *_: xk.attention(q, k[:, : _LONG // 8], v[:, : _LONG // 8], backend="portable"))
    name, passes = f"1 x {_LONG} slots, an eighth full", {"forward": (_LONG // 8 * 8 * 128 * 4, (FULL, 4))}
    return Row(SECTION, name, lambda: cache([_LONG // 8], _LONG), candidates, filled, passes, "copy")


def chunk(queries: int = 2048, keys: int = 65536) -> Row:
    candidates = ours(_cached) | {PLAIN: in_torch(lambda q, k, v, *_: xk.attention(q, k, v, causal=True))}
    name, passes = (
        f"{queries} queries over {keys} keys",
        {"forward": (queries * (keys - queries / 2) * 32 * 512, (PLAIN, 0.9))},
    )
    return Row(SECTION, name, lambda: cache([keys], keys, queries), candidates, PLAIN, passes, "matmul")


def nosa_inputs(batch: int, queries: int, keys: int) -> list[torch.Tensor]:
    """q, k, v and the bias, and for a decoder their pooled forms."""
    q, k, v = (random(batch, *shape, 128) for shape in ((queries, 32), (keys, 2), (keys, 2)))
    bias, bounds = random(batch, keys, 2), torch.arange(batch + 1, device=q.device) * keys
    return [q, k, v, bias, *(xk.mean_pool(x.flatten(0, 1), bounds, keys) for x in (k, bias) if queries == 1)]


def nosa(front: Any, q: Any, k: Any, v: Any, bias: Any, *pooled: Any) -> Any:
    indices = front.nosa_select_blocks(q, k, bias, pooled=pooled or None)
    return front.attention(q, k, v, causal=True, block_indices=indices, key_bias=bias)


def _last_rows(q: Any, k: Any, v: Any, bias: Any, *_: Any) -> Any:
    indices = xk.nosa_select_blocks(q, k, bias)[:, :, -128:]
    return xk.attention(q[:, -128:], k, v, causal=True, block_indices=indices, key_bias=bias, backend="portable")


def _nosa_row(name: str, sizes: tuple[int, int, int], target: float) -> Row:
    candidates = ours(nosa) | {DENSE: in_torch(lambda q, k, v, *_: xk.attention(q, k, v, causal=True), expected=None)}
    passes = {"forward": (0, (DENSE, target))}
    return Row(NOSA, name, lambda: nosa_inputs(*sizes), candidates, in_torch(_last_rows), passes, profiled=True)


def nosa_prefill(length: int = 65536) -> Row:
    return _nosa_row(f"prefill, {length} tokens", (1, length, length), 2)


def nosa_step() -> Row:
    return _nosa_row(f"decoding, 16 x {_LONG} keys", (16, 1, _LONG), 5)


def nosa_training(length: int = 65536) -> Row:
    """No other kernel has this backward pass, so the frameworks check each other."""
    row = _nosa_row(f"backward, {length} tokens", (1, length, length), 0)
    row.reference, row.passes, row.gradient = TORCH, {"backward": (0, None)}, lambda x: torch.randn_like(x[0])
    row.profiled = False
    return row

"""Rows for linear attention and its convolution, against FlashQLA and flash-linear-attention (FLA)."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.row import TORCH, Row, in_torch, ours, random

SECTION = "Linear attention"
_DELTA = {"FlashQLA": "flash_qla.chunk_gated_delta_rule", "FLA": "fla.ops.gated_delta_rule.chunk_gated_delta_rule"}


def rows(length: int = 32768) -> Iterator[Row]:
    yield delta_rule("usual decay", length, (16, 32), 1 / 16)
    yield delta_rule("very weak decay", length, (16, 32), 1 / 160_000)
    yield delta_rule("few heads", 2 * length, (2, 4), 1 / 16)
    yield from (by_channel(length), mamba_2(length), convolution(length), one_token())


def _peer(path: str, *arrays: Any, **options: Any) -> torch.Tensor:
    module, name = path.rsplit(".", 1)
    return getattr(importlib.import_module(module), name)(*arrays, **options)[0]


def _log_decay(strength: float, *shape: int) -> torch.Tensor:
    return torch.nn.functional.logsigmoid(random(*shape).float()) * strength


def _gated(batch: int, length: int, heads: tuple[int, int], strength: float, *channels: int) -> list[torch.Tensor]:
    qkv = [random(batch, length, count, 128) for count in (heads[0], *heads)]
    return [*qkv, _log_decay(strength, batch, length, heads[1], *channels), random(batch, length, heads[1]).sigmoid()]


def _against(name: str, inputs: Any, candidates: Any, peer: str, target: float) -> Row:
    """Each side rounds its chunks to bf16 in its own way, hence the tolerance."""
    passes = dict.fromkeys(("forward", "backward"), (0, (peer, target)))
    return Row(SECTION, name, inputs, candidates, peer, passes, gradient=lambda x: random(*x[2].shape), tolerance=0.02)


def _delta_candidates(peers: dict[str, str]) -> Any:
    return ours(lambda front, *x: front.gated_delta_rule(*x, normalize_qk=True)) | {
        name: in_torch(functools.partial(_peer, path, use_qk_l2norm_in_kernel=True)) for name, path in peers.items()
    }


def delta_rule(what: str, length: int, heads: tuple[int, int], strength: float) -> Row:
    name = f"gated delta rule, {length} tokens, {heads[0]} and {heads[1]} heads of 128, {what}"
    return _against(name, lambda: _gated(1, length, heads, strength), _delta_candidates(_DELTA), "FlashQLA", 1.0)


def by_channel(length: int) -> Row:
    name, candidates = f"a decay for each channel, {length}x32x128", _delta_candidates({"FLA": "fla.ops.kda.chunk_kda"})
    return _against(name, lambda: _gated(1, length, (32, 32), 1 / 16, 128), candidates, "FLA", 1.2)


def mamba_2(length: int) -> Row:
    """FLA has no grouped heads here, so its users repeat q and k."""

    def repeated(q: Any, k: Any, *rest: Any) -> torch.Tensor:
        return _peer("fla.ops.simple_gla.chunk_simple_gla", *(x.repeat_interleave(16, 2) for x in (q, k)), *rest)

    def inputs() -> Any:
        qkv = (random(1, length, *shape) for shape in ((8, 128), (8, 128), (128, 64)))
        return *qkv, _log_decay(1 / 16, 1, length, 128)

    candidates = ours(lambda front, *x: front.linear_attention(*x)) | {"FLA": in_torch(repeated)}
    return _against(f"Nemotron-H's scan, {length} tokens, 8 heads of 128 and 128 of 64", inputs, candidates, "FLA", 1.2)


def convolution(length: int, channels: int = 8192) -> Row:
    def stock(x: Any, weight: Any, bias: Any) -> torch.Tensor:
        out = torch.nn.functional.conv1d(x.mT, weight[:, None], bias, padding=3, groups=channels)
        return torch.nn.functional.silu(out[..., :length]).mT

    def inputs() -> Any:
        return random(1, length, channels), random(channels, 4), random(channels)

    candidates = ours(lambda front, *x: front.causal_conv(*x, activation="silu")) | {"eager PyTorch": in_torch(stock)}
    size = 2 * length * channels
    passes = {"forward": (2 * size, ("copy", 0.9)), "backward": (3 * size, ("copy", 0.9))}
    name = f"convolution, {length}x{channels}, 4 taps"
    return Row(SECTION, name, inputs, candidates, "eager PyTorch", passes, "copy", lambda x: random(*x[0].shape))


def one_token(batch: int = 128) -> Row:
    """It reads and writes each state once. The frameworks check each other."""

    def inputs() -> Any:
        return *_gated(batch, 1, (16, 32), 1 / 16), random(batch, 32, 128, 128).float()

    def step(front: Any, *x: Any) -> Any:
        return front.gated_delta_rule(*x[:5], normalize_qk=True, initial_state=x[5], return_state=True)

    passes = {"forward": (8 * batch * 32 * 128 * 128, ("copy", 0.9))}
    return Row(SECTION, f"a decoding step of {batch} sequences", inputs, ours(step), TORCH, passes, "copy")

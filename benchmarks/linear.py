"""Rows for linear attention and its convolution, against FlashQLA and flash-linear-attention (FLA).

python -m benchmarks.linear   the time of a first call of the gated delta rule, both passes, with nothing compiled
"""

import dataclasses
import functools
import importlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch

import xkern.torch as xk
from benchmarks.row import JAX, TORCH, Candidate, Row, Thunks, in_torch, ours, random, to_jax
from benchmarks.transport import JaxRank, TorchRank, on_one_device
from jax_api._runtime.framework import framework_for
from xkern.linear.spec import Options, Recurrence
from xkern.parallel import handover
from xkern.parallel.pieces import Pieces

SECTION, AGAINST_FLA, SPLIT = "Linear attention", "Against FLA", "Linear attention over ranks"
_DELTA = {"FlashQLA": "flash_qla.chunk_gated_delta_rule", "FLA": "fla.ops.gated_delta_rule.chunk_gated_delta_rule"}


def rows(length: int = 32768) -> Iterator[Row]:
    decays = {"usual decay": 1 / 16, "very weak decay": 1 / 160_000}
    yield from (delta_rule(what, length, (16, 32), strength) for what, strength in decays.items())
    yield delta_rule("few heads", 2 * length, (2, 4), 1 / 16)
    yield from (by_channel(length), mamba_2(length), convolution(length), one_token())
    for what, strength in decays.items():
        yield dataclasses.replace(delta_rule(what, length, (16, 32), strength, "FLA", 1.5), section=AGAINST_FLA)


def _peer(path: str, *arrays: Any, **options: Any) -> torch.Tensor:
    os.environ["FLA_FLASH_QLA"] = "0"  # or FLA would hand the call to the other peer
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
    gradient = lambda x: random(*x[2].shape)  # noqa: E731
    return Row(
        SECTION, name, inputs, candidates, peer, passes, gradient=gradient, tolerance=0.02, heavy="FLA" in candidates
    )


def _delta_candidates(peer: str, path: str) -> Any:
    theirs = in_torch(functools.partial(_peer, path, use_qk_l2norm_in_kernel=True))
    return ours(lambda front, *x: front.gated_delta_rule(*x, normalize_qk=True)) | {peer: theirs}


def delta_rule(
    what: str, length: int, heads: tuple[int, int], strength: float, peer: str = "FlashQLA", target: float = 1.0
) -> Row:
    name = f"gated delta rule, {length} tokens, {heads[0]} and {heads[1]} heads of 128, {what}"
    candidates = _delta_candidates(peer, _DELTA[peer])
    return _against(name, lambda: _gated(1, length, heads, strength), candidates, peer, target)


def by_channel(length: int) -> Row:
    name, candidates = f"a decay for each channel, {length}x32x128", _delta_candidates("FLA", "fla.ops.kda.chunk_kda")
    return _against(name, lambda: _gated(1, length, (32, 32), 1 / 16, 128), candidates, "FLA", 1.2)


def mamba_2(length: int) -> Row:
    """FLA has no grouped heads here, so its users repeat q and k. Under Triton 3.6 it refuses the backward pass."""

    def repeated(q: Any, k: Any, *rest: Any) -> torch.Tensor:
        return _peer("fla.ops.simple_gla.chunk_simple_gla", *(x.repeat_interleave(16, 2) for x in (q, k)), *rest)

    def inputs() -> Any:
        qkv = (random(1, length, *shape) for shape in ((8, 128), (8, 128), (128, 64)))
        return *qkv, _log_decay(1 / 16, 1, length, 128)

    candidates = ours(lambda front, *x: front.linear_attention(*x)) | {"FLA": in_torch(repeated)}
    name = f"Nemotron-H's scan, {length} tokens, 8 heads of 128 and 128 of 64"
    return Row(SECTION, name, inputs, candidates, "FLA", {"forward": (0, ("FLA", 1.2))}, tolerance=0.02, heavy=True)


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


def _both_ways(**group: Any) -> Any:
    """The output and dQ, which the first rank's later ranks do not change."""

    def run(*x: torch.Tensor) -> Any:
        out = xk.parallel_gated_delta_rule(q := x[0].detach().requires_grad_(), *x[1:5], normalize_qk=True, **group)
        return out, torch.autograd.grad(out, q, x[5])[0]

    return run


@jax.jit
@on_one_device
def _in_jax(rank: Any, grad: Any, *arrays: Any) -> Any:
    options, x = Options(False, None, normalize_qk=True), Recurrence(*arrays, None, None)
    pieces = Pieces(framework_for(None), JaxRank(rank), options, *x.q.shape[:2])
    out, _, saved = handover.forward(pieces, x)
    grads = handover.backward(pieces, x, saved, grad, None)
    return (out, grads["q"]), grads


def one_rank(length: int = 32768) -> Row:
    """All ranks do the same work."""

    def inputs() -> Any:
        return *_gated(1, length, (16, 32), 1 / 16), random(1, length, 32, 128)

    def torch_rank(inputs: Sequence[Any], _: Any) -> Thunks:
        return {"forward": functools.partial(_both_ways(group=TorchRank(0)), *inputs)}

    def jax_rank(inputs: Sequence[Any], _: Any) -> Thunks:
        arrays = jax.numpy.int32(0), *map(to_jax, (inputs[5], *inputs[:5]))
        return {"forward": lambda: _in_jax(*arrays)[0]}

    alone, name = "the same tokens alone", f"gated delta rule, {length} tokens a rank of 8, forward + backward"
    candidates = {TORCH: Candidate(torch_rank), JAX: Candidate(jax_rank), alone: in_torch(_both_ways())}
    return Row(SPLIT, name, inputs, candidates, alone, {"forward": (0.0, (alone, 0.7))}, calls=4)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        given, started = one_rank().inputs(), time.perf_counter()
        _both_ways()(*given)
        torch.cuda.synchronize()
        print(f"{time.perf_counter() - started:.1f} s on one {torch.cuda.get_device_name()}; the target is 20 s")

"""Rows for the ops that memory bandwidth limits."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import torch

import xkern.torch
from benchmarks.results import CEILINGS
from benchmarks.row import BEST_PEER, JAX, TORCH, Row, cast, compiled, frameworks, in_jax, in_torch, ours, random
from jax_api._runtime.framework import framework_for
from torch_api._runtime import framework
from xkern.formats import FORMATS
from xkern.launch.plan import Output
from xkern.ops import quantize

USUAL, OTHER = "Memory-bound ops", "Memory-bound ops at other sizes"
Target = tuple[str, float]


def rows() -> Iterator[Row]:
    yield merge(16384, 40, ("copy", 0.95))
    for kind in ("contiguous", "one row broadcast", "two rows broadcast", "half-width slices"):
        yield addcmul(kind, 32768, 5120, ("copy", 0.95))
    yield addcmul("one transposed", 32768, 5120, ("copy", 0.8))
    yield addcmul_backward()
    yield from (nosa(1, 16384, ("fill", 0.6)), nosa(8, 4096, ("fill", 0.6)), pool(131072, 8, 128, ("copy", 0.8)))
    yield whole_mean(131072, 8, 128)
    for name, fmt in FORMATS.items():
        target = "copy", 0.93 if fmt.bits == 8 and name != "hif8" else 0.6
        yield from (encode(name, 2**28, target), decode_and_sum(name, 2**25, target))
    best = BEST_PEER, 0.97
    for scale in (0.1, 10):
        others = [
            merge(int(16384 * scale), 40, best),
            addcmul("two rows broadcast", int(32768 * scale), 5120, best),
            nosa(1, int(16384 * scale**0.5), best),
            pool(int(8192 * scale) * 16, 8, 128, best),
            encode("int8", int(2**21 * scale) * 128, best),
            decode_and_sum("int8", int(2**18 * scale) * 128, best),
        ]
        for row in others:
            row.heavy = scale > 1
            yield row
    yield from (merge(16381, 39, best), addcmul("two rows broadcast", 32767, 5119, best), nosa(3, 9001, best))
    yield from (pool(131069, 7, 100, best), encode("int8", 128 * 2097143, best))
    yield decode_and_sum("int8", 128 * 262139, best)


def _row(name: str, inputs: Callable[[], Any], candidates: Any, moved: float, target: Target, **fields: Any) -> Row:
    section = OTHER if target[0] == BEST_PEER else USUAL
    return Row(section, name, inputs, candidates, "eager PyTorch", {"forward": (moved, target)}, "copy", **fields)


def merge(length: int, heads: int, target: Target) -> Row:
    def inputs() -> Any:
        lses = [random(1, heads, length, dtype=torch.float32) for _ in range(2)]
        return random(1, length, heads, 128, dtype=torch.float32), lses[0], random(1, length, heads, 128), lses[1]

    def plain(xp: Any, out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> Any:
        lse = xp.logaddexp(lse_a, lse_b)
        return out_a + (out_b - out_a) * xp.exp(lse_b - lse).mT[..., None], lse

    candidates = ours(lambda xk, *parts: xk.lse_merge(*parts)) | frameworks(plain)
    return _row(f"merge {length}x{heads}x128, fp32 + bf16", inputs, candidates, length * heads * 1292, target)


def _modulate(xp: Any, a: Any, b: Any, c: Any) -> Any:
    if xp is torch:
        return torch.addcmul(a, b, c)
    return cast(cast(a, "float32") + cast(b, "float32") * cast(c, "float32"), "bfloat16")


def addcmul(kind: str, height: int, width: int, target: Target) -> Row:
    full, row = (height, width), (1, width)
    shapes, view = {
        "contiguous": ([full] * 3, lambda *x: x),
        "one row broadcast": ([full, full, row], lambda *x: x),
        "two rows broadcast": ([row, full, row], lambda *x: x),
        "half-width slices": ([(height, 2 * width)] * 3, lambda *operands: [x[:, :width] for x in operands]),
        "one transposed": ([full, full, full[::-1]], lambda a, b, c: (a, b, c.T)),
    }[kind]
    candidates = ours(lambda xk, *x: xk.addcmul(*view(*x))) | frameworks(lambda xp, *x: _modulate(xp, *view(*x)))
    moved = 2 * height * width * (4 - shapes.count(row))
    name, viewed = f"addcmul {height}x{width}, {kind}", kind in ("half-width slices", "one transposed")
    return _row(name, lambda: [random(*x) for x in shapes], candidates, moved, target, profiled=viewed)


def addcmul_backward() -> Row:
    return Row(
        USUAL,
        "addcmul 32768x5120, two rows broadcast, backward",
        lambda: [random(rows, 5120) for rows in (1, 32768, 1)],
        ours(lambda xk, *x: xk.addcmul(*x)) | frameworks(_modulate),
        "eager PyTorch",
        {"backward": (6 * 32768 * 5120, ("torch.compile", 1.0))},
        "copy",
        lambda _: random(32768, 5120),
    )


def _window_means(xp: Any, x: Any, count: int) -> Any:
    """Of `count` equal sequences, which spares the peers all work on `cu_seqlens`."""
    x = x.reshape(count, x.shape[0] // count, -1)
    if xp is torch:
        return x.unfold(1, 32, 16).mean(-1)
    halves = x[:, : x.shape[1] // 16 * 16].reshape(count, -1, 16, x.shape[2]).sum(2, dtype=jnp.float32)
    return cast((halves[:, :-1] + halves[:, 1:]) / 32, "bfloat16")


def _packed(count: int, length: int, *shape: int) -> Callable[[], Any]:
    return lambda: (random(count * length, *shape), torch.arange(count + 1, device="cuda", dtype=torch.int32) * length)


def pool(length: int, heads: int, dim: int, target: Target) -> Row:
    candidates = ours(lambda xk, *x: xk.mean_pool(*x, length)) | frameworks(lambda xp, x, _: _window_means(xp, x, 1))
    moved = 2 * heads * dim * (length + length // 16 - 1)
    return _row(f"mean_pool {length}x{heads}x{dim}", _packed(1, length, heads, dim), candidates, moved, target)


def whole_mean(length: int, heads: int, dim: int) -> Row:
    candidates = ours(lambda xk, *x: xk.mean_pool(*x, length, kernel_size=length))
    candidates |= frameworks(lambda _xp, x, _: x.mean(0))
    name, moved = f"mean_pool {length}x{heads}x{dim}, one window", 2 * length * heads * dim
    return _row(name, _packed(1, length, heads, dim), candidates, moved, ("eager PyTorch", 0.8))


def nosa(count: int, length: int, target: Target) -> Row:
    shape = 2, count * length, length // 16 - 1

    def plain(xp: Any, x: Any, _: Any) -> Any:
        means = xp.moveaxis(_window_means(xp, x, count), 2, 0)[:, :, None]
        spread = xp.broadcast_to(means, (2, count, length, shape[2]))
        return (spread.contiguous() if xp is torch else spread).reshape(shape)

    candidates = ours(lambda xk, *x: xk.nosa_mean_pooling(*x, length)) | frameworks(plain)
    candidates["fill"] = in_torch(lambda x, _: x.new_ones(shape), expected=None)
    name = f"nosa_mean_pooling {count} x {length} tokens, H=2"
    return _row(name, _packed(count, length, 2), candidates, 2 * math.prod(shape), target)


def _peers(name: str, plain: Callable[..., Any], portable: Callable[..., Any]) -> dict[str, Any]:
    """The frameworks have no types for some formats. There the peers run xkern's portable arithmetic."""
    if FORMATS[name].dtype != "uint8":
        return frameworks(plain)
    arithmetic = lambda *x: portable(framework.TORCH, *x)  # noqa: E731
    xla = in_jax(lambda *x: portable(framework_for(None), *x))
    return {"eager PyTorch": in_torch(arithmetic), "torch.compile": compiled(arithmetic), "XLA": xla}


def encode(name: str, count: int, target: Target) -> Row:
    fmt = FORMATS[name]

    def plain(xp: Any, x: Any) -> Any:
        x = cast(x, "float32")
        scales = xp.clip(xp.amax(abs(x), -1)[:, None] / fmt.largest, 2.0**-126, None)
        if fmt.power_of_two:
            exponents = xp.ceil(xp.log2(scales))
            return cast(x * xp.exp2(-exponents), fmt.dtype), cast(exponents + 127, "uint8")
        return cast(xp.round(x / scales) if name == "int8" else x / scales, fmt.dtype), scales

    candidates = ours(lambda xk, x: xk.quantize(x, name))
    candidates |= _peers(name, plain, lambda fw, x: quantize.codecs.encode(fw, x, fmt, True))
    moved = 2 * count + fmt.message_bytes(count // fmt.group)
    # The peers' approximate division rounds a few ties the other way, and a packed code is no measure of distance.
    inputs, tolerance = lambda: [random(count // fmt.group, fmt.group)], 0.05
    return _row(f"quantize {_power(count)}, {name}", inputs, candidates, moved, target, tolerance=tolerance)


def decode_and_sum(name: str, length: int, target: Target) -> Row:
    """The kernel that follows the exchange in a reduce-scatter over 8 ranks."""
    fmt, pieces = FORMATS[name], quantize.Pieces(8 * length, 8, length)

    def inputs() -> Any:
        data, scales = xkern.torch.quantize(random(8, length // fmt.group, fmt.group), name)
        return quantize.pack(framework.TORCH, data, scales, fmt, 8), data, scales

    def fused(fw: Any, messages: Any) -> Any:
        result, arch = Output((length,), "bfloat16"), fw.target(messages).arch
        return quantize.decoder(fw, pieces, fmt, result, arch, quantize.Reduction(0, False))(messages)

    def plain(xp: Any, _: Any, data: Any, scales: Any) -> Any:
        scales = xp.exp2(cast(scales, "float32") - 127) if fmt.power_of_two else scales
        return cast(sum(cast(data[rank], "float32") * scales[rank] for rank in range(8)), "bfloat16")

    def portable(fw: Any, _: Any, data: Any, scales: Any) -> Any:
        return cast(sum(quantize.codecs.decode(fw, data[rank], scales[rank], fmt) for rank in range(8)), "bfloat16")

    candidates = {
        TORCH: in_torch(lambda messages, *_: fused(framework.TORCH, messages)),
        JAX: in_jax(lambda messages, *_: fused(framework_for(None), messages)),
    }
    moved = 2 * length + 8 * fmt.message_bytes(length // fmt.group)
    return _row(
        f"dequantize and sum 8 x {_power(length)}, {name}",
        inputs,
        candidates | _peers(name, plain, portable),
        moved,
        target,
    )


def _power(count: int) -> str:
    return f"2^{count.bit_length() - 1}" if count.bit_count() == 1 else str(count)


def ceilings() -> Iterator[Row]:
    copy = {"copy": in_torch(torch.clone)}
    yield Row(CEILINGS, "copy", lambda: [random(2**29)], copy, "copy", {"forward": (2**31, None)})
    product = {"matmul": in_torch(lambda x: x @ x)}
    yield Row(CEILINGS, "matmul", lambda: [random(8192, 8192)], product, "matmul", {"forward": (2 * 8192**3, None)})

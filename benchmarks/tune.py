"""Times candidate tiles for the tables in `xkern/launch/tiles.py`: python -m benchmarks.tune [name ...]"""

import functools
import itertools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.testing

import xkern.torch as xk
from benchmarks import decoding
from torch_api._runtime.binding import forget_all
from torch_api._runtime.framework import TORCH
from xkern.attention.backends.plans import Task
from xkern.attention.block import Band, ResultAndGrad
from xkern.attention.problem import Context, sizes_of
from xkern.attention.select import Selector
from xkern.attention.spec import Operands, Spec
from xkern.formats import FORMATS
from xkern.launch import tiles
from xkern.launch.plan import Output
from xkern.launch.tiles import AttentionTile, Case, MainKernel, StreamingTile
from xkern.ops import quantize
from xkern.ops.sum_parts import sum_parts

Thunk = Callable[[], Any]
Trial = tuple[str, Any, Any]  # workload, table key, tile


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def attention_kernel(
    kernel: MainKernel, dim: int, causal: bool, dtype: torch.dtype = torch.bfloat16, biased: bool = False
) -> Thunk:
    size = 4096 if dtype == torch.float32 else 16384
    q, k, v, grad = (random(1, size, 2048 // dim, dim, dtype=dtype) for _ in range(4))
    block = Operands(q, k, v, key_bias=random(*k.shape[:3], dtype=torch.float32) if biased else None)
    band, name = Band(size, size, 1 - size, 0 if causal else size - 1), TORCH.dtype(q)
    backend = Selector(TORCH, block, Spec(backend="triton")).select(block, sizes_of(1, size, size, [band]), Context())
    if kernel is MainKernel.FORWARD:
        return lambda: backend.plan_forward(band, block, name)(block)
    lse = torch.full((1, q.shape[2], size), 10.0, device=q.device)
    prepared = backend.prepare(ResultAndGrad(v, lse, grad, None))
    task = Task(kernel, name, wants_values=kernel is MainKernel.QUERY_GRAD or dim <= 128)
    extra = (*prepared, None, None)[: 3 + (kernel is MainKernel.KEY_GRAD)]
    return lambda: backend.plan_main(task, band, block)(block, *extra)


def merge() -> Thunk:
    lse = random(1, 40, 16384, dtype=torch.float32)
    parts = random(1, 16384, 40, 128, dtype=torch.float32), lse, random(1, 16384, 40, 128), lse + 1
    return lambda: xk.lse_merge(*parts)


def addcmul(kind: str) -> Thunk:
    x = random(32768, 5120)
    a, c = (random(1, 5120), random(1, 5120)) if kind in ("rows", "backward") else (x + 1, x + 2)
    if kind == "backward":
        leaves = [t.requires_grad_() for t in (a, x, c)]
        out, grad = xk.addcmul(*leaves), random(32768, 5120)
        return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True)
    return functools.partial(xk.addcmul, a, x, c.view(5120, 32768).T if kind == "transposed" else c)


def pooling(function: Any, shape: tuple[int, ...], length: int) -> Thunk:
    bounds = torch.arange(0, shape[0] + 1, length, device="cuda")
    return functools.partial(function, random(*shape), bounds, length)


def dequantize_sum(name: str) -> Thunk:
    pieces = quantize.Pieces(2**28, 8, 2**25)
    fmt, arch = FORMATS[name], TORCH.target(x := random(2**28)).arch
    messages = quantize.encoder(TORCH, pieces, fmt, arch)(x)
    arguments = pieces, fmt, Output((2**25,), "bfloat16"), arch, quantize.Reduction(3, False)
    return lambda: quantize.decoder(TORCH, *arguments)(messages)


def _streaming(*elements: int) -> list[StreamingTile]:
    return [StreamingTile(n, warps) for n in elements for warps in (1, 2, 4, 8) if 4 <= n // (32 * warps) <= 64]


def _attention(*candidates: tuple[Any, ...]) -> list[AttentionTile]:
    return list(itertools.starmap(AttentionTile, candidates))


_ATTENTION = {
    64: _attention(
        (128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 3, False, 128), (64, 64, 4, 3), (64, 128, 4, 3), (128, 32, 4, 3)
    ),
    128: _attention(
        (128, 128, 8, 3),
        (128, 64, 8, 3),
        (128, 32, 8, 3, False, 128),
        (128, 32, 8, 4, False, 128),
        (64, 32, 4, 3, False, 168),
        (64, 64, 4, 3),
        (64, 64, 4, 3, True),
        (64, 64, 4, 3, True, 0, 16),
        (64, 32, 4, 3, True),
    ),
    256: _attention((128, 64, 8, 2), (128, 32, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2), (64, 32, 4, 2), (64, 32, 8, 3)),
}
_SCORING = _attention((128, 64, 8, 3, False, 128), (64, 128, 4, 3), (64, 64, 4, 3), (128, 128, 8, 3), (128, 64, 4, 3))
_PREFILL, _STEP = (1, 65536, 65536), (16, 1, 131072)

# Workload: the table key that it tunes, the candidates, and how to set it up.
WORKLOADS: dict[str, tuple[Any, list[Any], Callable[[], Thunk]]] = {
    "merge": ("lse_merge", _streaming(512, 1024, 2048, 4096), merge),
    "sum": (
        "sum_parts",
        _streaming(1024, 2048, 4096),
        lambda: functools.partial(
            sum_parts, TORCH, [random(2**25, dtype=torch.float32), random(2**25), random(2**25)], "float32", "triton"
        ),
    ),
    "addcmul dense": ("addcmul", _streaming(1024, 2048, 4096), lambda: addcmul("dense")),
    "addcmul rows": ("addcmul_broadcast", _streaming(1024, 2048, 4096), lambda: addcmul("rows")),
    "addcmul transposed": ("addcmul_transposed", _streaming(2048, 4096, 8192), lambda: addcmul("transposed")),
    "addcmul backward": ("addcmul_backward", _streaming(1024, 2048, 4096), lambda: addcmul("backward")),
    "pool": ("mean_pool", _streaming(1024, 2048, 4096), lambda: pooling(xk.mean_pool, (131072, 8, 128), 131072)),
    "nosa": ("nosa_spread", _streaming(4096, 8192, 16384), lambda: pooling(xk.nosa_mean_pooling, (16384, 2), 16384)),
    "estimate": (
        128,
        _attention((128, 64, 8, 3), (128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 4), (128, 32, 4, 4)),
        lambda: functools.partial(xk.estimate_block_mask, random(1, 32768, 16, 128), random(1, 32768, 16, 128)),
    ),
}
for _name, _key in (
    ("int8", "8_bits"),
    ("mxfp8_e4m3", "8_bits"),
    ("hif8", "hifloat"),
    ("int4", "4_bits"),
    ("mxfp4", "4_bits"),
):
    WORKLOADS[f"quantize {_name}"] = (
        f"quantize_{_key}",
        _streaming(1024, 2048, 4096, 8192),
        lambda name=_name: functools.partial(xk.quantize, random(2**28), name),
    )
    WORKLOADS[f"dequantize {_name}"] = (
        f"dequantize_{_key}",
        _streaming(1024, 2048, 4096),
        functools.partial(dequantize_sum, _name),
    )
for _kernel, _dim, _causal in itertools.product(MainKernel, _ATTENTION, (False, True)):
    if _causal or _dim == 128:
        # At this length, only an unmasked forward pass counts as long.
        _case = Case.LONG if _kernel is MainKernel.FORWARD and not _causal else Case.USUAL
        _setup = functools.partial(attention_kernel, _kernel, _dim, _causal)
        WORKLOADS[f"{_kernel.name.lower()} {_dim}{' causal' * _causal}"] = (
            (_kernel, _case, _dim),
            _ATTENTION[_dim],
            _setup,
        )
for _kernel in MainKernel:
    _setup = functools.partial(attention_kernel, _kernel, 128, False, torch.float32)
    _candidates = _attention((64, 32, 4, 2), (128, 32, 8, 1), (64, 64, 4, 1), (128, 64, 8, 1), (128, 16, 8, 2))
    WORKLOADS[f"fp32 {_kernel.name.lower()}"] = (_kernel, _candidates, _setup)
_setup = functools.partial(attention_kernel, MainKernel.FORWARD, 128, True, biased=True)
WORKLOADS["biased forward"] = ((MainKernel.FORWARD, Case.BIASED, 128), _ATTENTION[128], _setup)
WORKLOADS["decode"] = (
    "indirect",
    _attention(
        (64, 64, 4, 2), (64, 64, 4, 3), (64, 64, 4, 5), (64, 128, 4, 3), (64, 32, 4, 5), (64, 32, 2, 5), (64, 64, 2, 3)
    ),
    lambda: functools.partial(xk.cached_attention, *decoding.cache([131072], 131072)),
)
for _name, _key, _sizes, _candidates in (
    ("attention", (MainKernel.FORWARD, Case.SELECTED, 128), _PREFILL, _ATTENTION[128][1:]),
    ("normalizers", ("normalizers", False), _PREFILL, _SCORING),
    ("weights", ("weights", False), _PREFILL, _SCORING),
    ("choice", "nosa_choice", _PREFILL, [StreamingTile(1024, warps) for warps in (1, 2, 4)]),
    ("step's normalizers", ("normalizers", True), _STEP, _attention((16, 64, 4, 3), (16, 128, 4, 3), (16, 64, 2, 3))),
    ("step's weights", ("weights", True), _STEP, _attention((16, 128, 4, 1), (16, 64, 2, 1), (16, 64, 4, 1))),
):
    _setup = lambda sizes=_sizes: functools.partial(decoding.nosa, xk, *decoding.nosa_inputs(*sizes))  # noqa: E731
    WORKLOADS[f"selection, {_name}"] = (_key, _candidates, _setup)


@functools.lru_cache(maxsize=1)
def _prepared(workload: str) -> Thunk:
    torch.cuda.empty_cache()
    return WORKLOADS[workload][2]()


def table_of(key: Any) -> dict[Any, Any]:
    return next(x for name, x in vars(tiles).items() if name.startswith(("STREAMING", "HOPPER")) and key in x)


def apply(key: Any, tile: Any) -> None:
    table_of(key)[key] = tile
    for name, module in list(sys.modules.items()):
        if name.startswith(("xkern.ops", "xkern.attention")):
            for cached in filter(lambda item: hasattr(item, "cache_clear"), vars(module).values()):
                cached.cache_clear()
    forget_all()


def attempt(trial: Trial) -> str | None:
    """Compiles and runs a candidate once. Returns why it failed, such as too much shared memory."""
    try:
        run = _prepared(trial[0])
        apply(*trial[1:])
        run()
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:80]}"
    return None


def sweep(trials: list[Trial]) -> Iterator[str]:
    with multiprocessing.get_context("spawn").Pool(os.cpu_count()) as pool:
        failures = dict(zip(trials, pool.map(attempt, trials, chunksize=1), strict=True))
    for workload, group in itertools.groupby(trials, lambda trial: trial[0]):
        cells = []
        for trial in group:
            failure = failures[trial] or attempt(trial)
            milliseconds = failure or f"{triton.testing.do_bench(_prepared(workload), 5, 25, return_mode='median'):.4f}"
            cells.append(f"{','.join(map(str, trial[2]))}: {milliseconds}")
        yield f"{workload} | {' | '.join(cells)}"


def main() -> None:
    chosen = [name for name in WORKLOADS if any(word in name for word in sys.argv[1:] or [""])]
    for line in sweep([(name, WORKLOADS[name][0], tile) for name in chosen for tile in WORKLOADS[name][1]]):
        print(line, flush=True)


if __name__ == "__main__":
    main()

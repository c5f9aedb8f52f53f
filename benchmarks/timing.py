"""Checks a row's candidates, and then times them in turns."""

import collections
import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.row import Row, Thunks

_SAMPLE = 2**21
# By a part of the kernel's name; the first match counts.
_KINDS = {
    "transport": ("nccl", "Memcpy"),
    "packing": ("repack",),
    "attention": ("sdpa", "forward", "backward", "_grad", "attend_part", "join_parts"),
    "scoring": ("normalizers", "window_weights"),
    "choosing": ("choose_blocks",),
    "merges and sums": ("merge", "sum_parts"),
    "addcmul": ("flat", "tiled"),
}
_BURST_SECONDS = 0.5  # for each candidate, unless one burst takes longer
_SLOW_SECONDS, _SLOW_ON_HOST_SECONDS = 0.06, 0.4  # a call that takes longer varies little
_FLUSH_BYTES = 2**27
# JAX's results go straight back to the driver. It wipes them in the background, which would slow the next candidate.
_WIPE_RATE = 100e9


def prepare(row: Row) -> dict[str, Thunks]:
    """Compiles each candidate, and raises if its result is not the reference's."""
    torch.manual_seed(0)
    inputs = row.inputs()
    grad = row.gradient(inputs)
    torch.cuda.synchronize()
    bound = {name: candidate.bind(inputs, grad) for name, candidate in row.candidates.items()}
    reference = bound[row.reference] if isinstance(row.reference, str) else row.reference.bind(inputs, grad)
    for phase in row.passes:
        truth = _finished(reference[phase]())
        for name, candidate in row.candidates.items():
            torch.cuda.empty_cache()  # other processes need the memory while this one compiles
            result = _finished(bound[name][phase]())
            if candidate.expected is not None:
                for pair in zip(jax.tree.leaves(result), jax.tree.leaves(candidate.expected(truth)), strict=True):
                    error = _distance(*pair)
                    if not error <= row.tolerance:
                        raise RuntimeError(f"{row.name}, {phase}: {name} is off by {error:.3g}")
    return bound


def measure(row: Row) -> list[dict[str, Any]]:
    bound, results = prepare(row), []
    for phase, (work, target) in row.passes.items():
        thunks = {name: passes[phase] for name, passes in bound.items()}
        started = time.perf_counter()
        _finished(next(iter(thunks.values()))())
        first = time.perf_counter() - started
        is_steady = first > (_SLOW_ON_HOST_SECONDS if row.calls else _SLOW_SECONDS)
        rounds = 3 if is_steady else 5 if row.calls and len(thunks) > 8 else 9
        samples = _host_times(thunks, row, rounds) if row.calls else _device_times(thunks, rounds)
        times: dict[str, list[float]] = {}
        slowest = {}
        for name, seconds in samples.items():
            low, median, high = (round(x * 1e3 * row.candidates[name].share, 5) for x in statistics.quantiles(seconds))
            key = name.partition("#")[0]
            if [median, low, high] > times.get(key, []):
                times[key], slowest[key] = [median, low, high], name
        name = f"{row.name}, {phase}" if len(row.passes) > 1 else row.name
        facts = {"clock": "host" if row.calls else "device", "work": work, "ceiling": row.ceiling, "target": target}
        results.append({"section": row.section, "name": name, **facts, "median_q1_q3_ms": times})
        if row.burst:
            rounds = min(max(int(_BURST_SECONDS / row.burst / max(map(max, samples.values()))), 1), 5)
            bursts = _traces({name: _repeated(thunk, row.burst) for name, thunk in thunks.items()}, rounds)
            seconds_of = {name: statistics.median(sum(x.values()) for x in calls) for name, calls in bursts.items()}
            results[-1]["burst_ms"] = {name: round(x * 1e3 / row.burst, 5) for name, x in seconds_of.items()}
        if row.profiled:
            traces = _traces({name: thunks[name] for name in slowest.values()}, 3)
            results[-1]["kernels_ms"] = {
                k: _by_kind(traces[name], row.candidates[name].share) for k, name in slowest.items()
            }
    return results


def _repeated(thunk: Callable[[], Any], calls: int) -> Callable[[], Any]:
    return lambda: collections.deque((thunk() for _ in range(calls)), maxlen=1).pop()


def _finished(result: Any) -> Any:
    jax.block_until_ready(result)
    torch.cuda.synchronize()
    return result


def _distance(actual: Any, expected: Any) -> float:
    """Relative, over a sample. A shorter `expected` is the end of the result."""
    flat = [(x.detach() if isinstance(x, torch.Tensor) else _to_torch(x)).reshape(-1) for x in (actual, expected)]
    count = len(flat[1])
    ours, theirs = (x[-count :: count // _SAMPLE | 1].float() for x in flat)
    return float((ours - theirs).norm() / theirs.norm())


def _to_torch(x: jax.Array) -> torch.Tensor:
    if x.dtype.itemsize > 1:
        return torch.from_dlpack(x)
    return torch.from_dlpack(x.view("uint8").block_until_ready()).view(getattr(torch, x.dtype.name))


def _turns(names: list[str], rounds: int) -> list[str]:
    """A hot card slows down, so nobody may always follow the same neighbour."""
    shuffler = random.Random(0)
    return [name for _ in range(rounds) for name in shuffler.sample(names, len(names))]


def _host_times(thunks: Mapping[str, Callable[[], Any]], row: Row, rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in thunks}
    for name in _turns(list(thunks), rounds * row.turns):
        thunk, started = thunks[name], time.perf_counter()
        for _ in range(row.calls):
            result = thunk()
        _finished(result)
        seconds[name].append((time.perf_counter() - started) / row.calls)
    return {name: np.reshape(x, (rounds, -1)).mean(1).tolist() for name, x in seconds.items()}


def _device_times(thunks: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """The sum of a call's kernels."""
    return {name: [sum(call.values()) for call in calls] for name, calls in _traces(thunks, rounds).items()}


def _by_kind(calls: list[dict[str, float]], share: float) -> dict[str, float]:
    return {kind: round(statistics.median(call[kind] for call in calls) * 1e3 * share, 5) for kind in calls[0]}


def _kind(kernel: str) -> str:
    return next((kind for kind, parts in _KINDS.items() if any(x in kernel for x in parts)), "the rest")


def _traces(thunks: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[dict[str, float]]]:
    """Each call's seconds by kind of kernel, from a cold L2 cache. The profiler sees both frameworks alike."""
    flush, turns = torch.zeros(_FLUSH_BYTES // 4, device="cuda"), _turns(list(thunks), rounds)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for name in turns:
            flush.sum()
            _mark()
            made = sum(x.nbytes for x in jax.tree.leaves(_finished(thunks[name]())) if isinstance(x, jax.Array))
            _mark()
            time.sleep(made / _WIPE_RATE)
    events = [e for e in trace.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
    stretches: list[dict[str, float]] = [collections.defaultdict(float)]
    for event in sorted(events, key=lambda event: event.start_ns()):
        if "spin_kernel" in event.name():
            stretches.append(collections.defaultdict(float))
        else:
            stretches[-1][_kind(event.name())] += event.duration_ns() * 1e-9
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in thunks}
    for name, seconds in zip(turns, stretches[1::2], strict=True):
        samples[name].append(seconds)
    return samples


def _mark() -> None:
    torch.cuda._sleep(1000)
    torch.cuda.synchronize()

"""Compiles the rows in parallel processes, and then times them one at a time."""

import contextlib
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.results import CEILINGS, Report, rate

_MAX_WORKERS = 16


def run(words: Sequence[str], failures: list[str]) -> Iterator[Report]:
    """Measures the rows whose section or name holds one of `words`, or else all. Yields the results so far."""
    context, count = multiprocessing.get_context("spawn"), max(min(_MAX_WORKERS, os.cpu_count() or 1), 7)
    gate, workers, started = context.Semaphore(1), [], time.monotonic()
    for number in range(count):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(number, count, words, gate, theirs))
        process.start()
        theirs.close()
        workers.append((process, ours))
    try:
        total = sum(pipe.recv() for _, pipe in workers)
        if not total:
            sys.exit(f"No row holds any of {list(words)}.")
        ceilings: dict[str, float] = {}
        done: dict[int, list[Any]] = {}
        for process, pipe in workers:
            pipe.send("time")
            for index, name, outcome in iter(pipe.recv, None):
                failures += [name] if isinstance(outcome, str) else []
                done[index] = [] if isinstance(outcome, str) else [_with_ceiling(x, ceilings) for x in outcome]
                progress = f"{len(done)}/{total}, {time.monotonic() - started:.0f} s"
                print(f"[{progress}] {name}: {_summary(outcome)}", flush=True)
                yield {"rows": [result for index in sorted(done) for result in done[index]]}
            process.kill()
            process.join()
    finally:
        for process, _ in workers:
            process.kill()


def _with_ceiling(result: dict[str, Any], ceilings: dict[str, float]) -> dict[str, Any]:
    """Adds the time that the work would take at the ceiling's rate. `ceilings` learns these rates."""
    if result["section"] == CEILINGS:
        ceilings[result["name"]] = rate(result)
    return result | {"ceiling_ms": result["ceiling"] and round(result["work"] / ceilings[result["ceiling"]], 5)}


def _summary(outcome: Any) -> str:
    if isinstance(outcome, str):
        return f"FAILED\n{outcome}"
    return " | ".join("; ".join(f"{k} {v[0]:.4g}" for k, v in x["median_q1_q3_ms"].items()) + " ms" for x in outcome)


def _work(number: int, count: int, words: Sequence[str], gate: Any, pipe: Connection) -> None:
    """Worker 0 takes the small calls and the ceilings. The next ones take the rows with NCCL, and those with bursts.

    The last three take the heavy rows, whose turn comes when the others have given their memory back. The very last
    takes those that need a world of their own.
    """
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    bursting = range(1, 1 + (count - 3) // 2)
    if number and number not in bursting:
        # This allocator returns memory at once, and its slowness does not show in device time.
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    import torch
    import torch._dynamo
    import torch._functorch.config

    from benchmarks import (
        attention,
        decoding,
        everyday,
        hopper,
        host,
        linear,
        llama,
        one_gpu,
        options,
        parallel,
        streaming,
        timing,
        topk,
        video,
    )
    from benchmarks.one_rank import as_torch_groups

    torch._functorch.config.donated_buffer = False  # each backward pass runs many times
    torch._dynamo.config.recompile_limit = 64
    every = [*streaming.rows(), *hopper.rows(), *attention.rows(), *options.rows(), *host.rows(), *llama.rows()]
    every += *everyday.rows(), *one_gpu.rows(), *linear.rows(), linear.one_rank(), *topk.rows(), *video.rows()
    every += *decoding.rows(), *parallel.rows(), hopper.beside_nccl()
    chosen = [(n, row) for n, row in enumerate(every) if any(word in row.section + row.name for word in words or [""])]
    # NCCL's threads would disturb the small calls.
    with_nccl = [x for x in chosen if x[1].section in (parallel.AUTO, parallel.RING, hopper.BESIDE, linear.SPLIT)]
    split = [x for x in chosen if x[1].section == video.SPLIT]
    heavy = [x for x in chosen if x[1].heavy and x not in split]
    by_host = [x for x in chosen if x[1].calls and x not in with_nccl + heavy + split]
    light = [x for x in chosen if not (x[1].heavy or x[1].calls or x[1].burst)]
    # Once the profiler has run in a process, each launch there takes 2 µs more. So the host's clock comes first.
    bursts, others = with_nccl + [x for x in chosen if x[1].burst], count - 4 - len(bursting)
    first = [*by_host, *enumerate(streaming.ceilings(), -2)] if chosen else []
    shares = [bursts[n - 1 :: len(bursting)] for n in bursting] + [light[n::others] for n in range(others)]
    mine = [first, *shares, heavy[::2], heavy[1::2], split][number]

    with video.world() if mine and mine is split else as_torch_groups():
        for _, row in mine:
            # This only fills the caches. A real failure shows again below, when memory is not short.
            for turn in (gate,) if row.heavy else (contextlib.nullcontext(), gate):
                with contextlib.suppress(Exception), turn:
                    timing.prepare(row)
                    break
            torch.cuda.empty_cache()
            print(f"compiled: {row.name}", file=sys.stderr, flush=True)
        pipe.send(len(mine))
        pipe.recv()
        for index, row in mine:
            try:
                pipe.send((index, row.name, timing.measure(row)))
            except Exception:
                pipe.send((index, row.name, traceback.format_exc()[-1500:]))
            torch.cuda.empty_cache()
    pipe.send(None)

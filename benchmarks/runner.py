"""Compiles the rows in parallel processes, and then times them one at a time."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

_MAX_WORKERS = 14


def run(words: Sequence[str]) -> dict[str, Any]:
    """Measures the rows whose section or name holds one of `words`; all, if there are none."""
    context, count = multiprocessing.get_context("spawn"), max(min(_MAX_WORKERS, os.cpu_count() or 1), 4)
    gate, workers, started = context.Semaphore(1), [], time.monotonic()
    for number in range(count):
        ours, theirs = context.Pipe()
        process = context.Process(target=_work, args=(number, count, words, gate, theirs))
        process.start()
        theirs.close()
        workers.append((process, ours))
    try:
        total = sum(pipe.recv() for _, pipe in workers)
        report: dict[str, Any] = {"rows": [], "failures": []}
        done: dict[int, Any] = {}
        # The heavy rows come last, when the other processes have given their memory back.
        for process, pipe in reversed(workers):
            pipe.send("time")
            for index, name, results in iter(pipe.recv, None):
                if index is None:
                    report.update(results)
                    continue
                done[index] = [] if isinstance(results, str) else results
                report["failures"] += [f"{name}\n{results}"] if isinstance(results, str) else []
                progress = f"{len(done)}/{total}, {time.monotonic() - started:.0f} s"
                print(f"[{progress}] {name}: {_summary(results)}", flush=True)
            process.kill()
    finally:
        for process, _ in workers:
            process.kill()
    return report | {"rows": [result for index in sorted(done) for result in done[index]]}


def _summary(results: Any) -> str:
    if isinstance(results, str):
        return f"FAILED\n{results}"
    return " | ".join("; ".join(f"{k} {v[0]:.4g}" for k, v in x["median_q1_q3_ms"].items()) + " ms" for x in results)


def _work(number: int, count: int, words: Sequence[str], gate: Any, pipe: Connection) -> None:
    """Workers 0 and 1 take the heavy rows, and worker 2 those that use the host's clock."""
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    if number != 2:
        # This allocator returns memory at once, and its slowness does not show in device time.
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    import torch
    import torch._dynamo
    import torch._functorch.config

    from benchmarks import attention, host, ring, streaming, timing
    from benchmarks.one_rank import as_torch_groups

    torch._functorch.config.donated_buffer = False  # each backward pass runs many times
    torch._dynamo.config.recompile_limit = 64
    every = [*streaming.ceilings(), *streaming.rows(), *attention.rows(), *ring.rows(), *host.rows()]
    chosen = [(n, row) for n, row in enumerate(every) if any(word in row.section + row.name for word in words or [""])]
    heavy, by_host = [x for x in chosen if x[1].heavy], [x for x in chosen if x[1].calls]
    light = [x for x in chosen if not x[1].heavy and not x[1].calls]
    mine = heavy[number::2] if number < 2 else by_host if number == 2 else light[number - 3 :: count - 3]

    with as_torch_groups():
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
    if number == 2:
        versions = {name: importlib.metadata.version(name) for name in ("torch", "jax", "triton", "jax-triton")}
        versions["cuDNN"] = str(torch.backends.cudnn.version())
        facts = {"gpu": torch.cuda.get_device_name(), "versions": versions, "ring_peak_bytes": ring.peak_memory()}
        pipe.send((None, None, facts))
    pipe.send(None)

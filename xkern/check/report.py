"""Starts the ranks of each installed framework, and judges what they computed."""

import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import xkern
from xkern.check.cases import RANKS, cases
from xkern.check.processes import free_port

_TIMEOUT_SECONDS = 900


class Outcome(NamedTuple):
    device: str
    backends: list[str]
    results: list[np.ndarray]
    obstacle: str | None = None  # to the Gluon kernels, in the installed versions


def check() -> int:
    frameworks = [name for name in ("torch", "jax") if importlib.util.find_spec(name)]
    print(f"xkern {xkern.__version__}, Python {platform.python_version()}{_versions()}", flush=True)
    if not frameworks:
        print('Neither PyTorch nor JAX is installed. In a checkout: pip install ".[torch]" or ".[jax]"')
        return 1
    with tempfile.TemporaryDirectory() as name:
        failure = _run_ranks(frameworks, Path(name))
        if failure:
            print(failure, file=sys.stderr)
            return 1
        return judge({framework: _load(framework, Path(name)) for framework in frameworks})


def judge(outcomes: dict[str, Outcome]) -> int:
    for framework, outcome in outcomes.items():
        print(f"{framework}: {RANKS} ranks on {outcome.device}")
        if outcome.obstacle:
            print(f"{framework}: the fastest attention kernel, for Hopper, is not available: {outcome.obstacle}")
    titles = [*outcomes, *["between them"] * (len(outcomes) > 1)]
    print("\nRelative L2 error against fp64, and the backend that ran")
    print(f"{'op':30}{''.join(f'{title:19}' for title in titles)}limit")
    mismatches = 0
    for index, case in enumerate(cases()):
        results = [outcome.results[index] for outcome in outcomes.values()]
        errors = [_error(x, case.expected) for x in results] + [_error(x, results[0]) for x in results[1:]]
        backends = [outcome.backends[index] for outcome in outcomes.values()] + [""]
        cells = "".join(f"{error:<8.1e} {name:10}" for error, name in zip(errors, backends, strict=False))
        passed = all(error <= case.tolerance for error in errors)
        mismatches += not passed
        print(f"{case.name:30}{cells}{case.tolerance:<9.1e}{'ok' if passed else 'MISMATCH'}")
    print(f"\n{mismatches} mismatched." if mismatches else "\nAll ops match.")
    return int(mismatches > 0)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected * 1.0))


def _versions() -> str:
    found = ""
    for package in ("torch", "jax", "triton", "jax-triton", "flash-attn", "flash-attn-4"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found += f", {package} {importlib.metadata.version(package)}"
    return found


def _run_ranks(frameworks: list[str], folder: Path) -> str | None:
    """What went wrong, if anything did."""
    port, running = free_port(), {}
    try:
        for framework in frameworks:
            for rank in range(RANKS):
                arguments = ["-m", "xkern.check.worker", framework, str(rank), str(port), str(folder)]
                log = folder / f"{framework} rank {rank}"
                with log.open("w") as output:
                    running[log] = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            codes = {log: process.poll() for log, process in running.items()}
            for log in filter(codes.__getitem__, codes):
                return f"{log.read_text(errors='replace')[-4000:]}\n{log.name} failed with status {codes[log]}."
            if None not in codes.values():
                return None
            time.sleep(0.1)
        return f"The ranks did not finish in {_TIMEOUT_SECONDS} seconds."
    finally:
        for process in running.values():
            process.kill()
            process.wait()


def _load(framework: str, folder: Path) -> Outcome:
    by_rank = []
    for rank in range(RANKS):
        with np.load(folder / f"{framework}{rank}.npz") as arrays:
            by_rank.append(list(arrays.values()))
    facts = json.loads((folder / f"{framework}0.json").read_text())
    return Outcome(results=[np.stack(x) for x in zip(*by_rank, strict=True)], **facts)

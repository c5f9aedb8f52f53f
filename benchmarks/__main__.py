"""Runs the benchmarks and rewrites the docs' figures. Under torchrun, times the real collectives."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import counters, report, results, runner


def measure(words: Sequence[str], path: Path) -> int:
    """Saves after each row, so an interrupted run keeps what it has. Returns how many rows failed."""
    measured = earlier = (machine := results.machine()) | {"rows": []}
    if path.exists():
        stored = results.load(path)
        if all(stored[key] == value for key, value in machine.items()):
            earlier = stored
        elif words:
            sys.exit(f"{path} comes from another GPU or other versions. Run all rows, or name a new file with --out.")
    failures: list[str] = []
    row_words = [word for word in words if word not in ("counters", "peaks")]
    for so_far in runner.run(row_words, failures) if row_words or not words else ():
        measured = machine | so_far
        results.save(results.updated(earlier, measured), path)
    if ("counters" in words or not words) and (counted := counters.read()):
        measured = measured | {"counters": counted}
        results.save(results.updated(earlier, measured), path)
    if "peaks" in words or not words:
        measured = measured | _peaks_and_errors()
        results.save(results.updated(earlier, measured), path)
    if not words and not failures:
        results.save(measured, path)  # without the rows that no longer exist
    return len(failures)


def _peaks_and_errors() -> results.Report:
    from benchmarks import memory, wire
    from benchmarks.one_rank import as_torch_groups

    video = memory.video_peaks()  # its world ends before the ring joins one
    with as_torch_groups():
        peaks = {"ring_peak_bytes": memory.ring_peaks(), "strategy_peak_bytes": memory.strategy_peaks()}
        return peaks | {"wire_errors": wire.errors(), "video_peak_bytes": video}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "words", nargs="*", help="renew only the rows whose section or name holds one of these; or counters, or peaks"
    )
    parser.add_argument("--out", type=Path, help="keep the results in this file, and leave the docs alone")
    parser.add_argument("--docs-only", action="store_true", help="rewrite the docs from the stored results")
    arguments = parser.parse_args()
    if arguments.docs_only and (arguments.words or arguments.out):
        parser.error("--docs-only takes no other argument")
    if not arguments.docs_only:
        import torch

        if not torch.cuda.device_count():
            parser.error("the benchmarks need an NVIDIA GPU")
        if "LOCAL_RANK" in os.environ:
            from benchmarks import collectives

            if arguments.words:
                parser.error("under torchrun there are no rows to choose")
            if timed := collectives.run():
                results.save(timed, arguments.out or results.STORED.with_name("collectives.json"))
            return 0
        if failures := measure(arguments.words, arguments.out or results.STORED):
            sys.exit(f"{failures} rows failed.")
    if not arguments.out:
        report.rewrite_docs(results.load(results.STORED))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())

"""Runs every benchmark and rewrites the docs' figures. Under torchrun, times the real collectives."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parent / "results.json"


def save(report: dict[str, Any], path: Path) -> None:
    # Lists of numbers stay on one line.
    text = re.sub(r"\[[^][{}]*\]", lambda found: " ".join(found[0].split()), json.dumps(report, indent=1))
    path.write_text(text + "\n")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these, and leave the docs alone")
    parser.add_argument("--out", type=Path, help="write the results here, and leave the docs alone")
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
            if report := collectives.run():
                save(report, arguments.out or RESULTS.with_name("collectives.json"))
            return 0
        from benchmarks import runner

        report = runner.run(arguments.words)
        failures = report.pop("failures")
        if arguments.out:
            save(report, arguments.out)
        if failures or arguments.out or arguments.words:
            print(f"{len(failures)} rows failed.")
            return int(bool(failures))
        save(report, RESULTS)
    from benchmarks.report import rewrite_docs

    rewrite_docs(json.loads(RESULTS.read_text()))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())

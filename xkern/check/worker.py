"""One rank of `xkern check`: python -m xkern.check.worker FRAMEWORK RANK PORT FOLDER"""

import importlib.util
import json
import logging.handlers
import sys
from pathlib import Path

import numpy as np

from xkern.check.cases import RANKS, cases


def main(framework: str, rank: int, port: int, folder: Path) -> None:
    front = importlib.import_module(f"{framework}_api._check")
    front.join(rank, RANKS, port, folder)
    api = importlib.import_module(f"xkern.{framework}")
    log, choices = logging.getLogger("xkern"), logging.handlers.BufferingHandler(sys.maxsize)
    log.addHandler(choices)
    log.setLevel(logging.DEBUG)
    results, backends = [], []
    for case in cases():
        choices.flush()
        results.append(front.run(api, case, rank))
        backends.append(next(x.getMessage().split()[-1] for x in choices.buffer if x.msg.startswith("backend")))
    np.savez(folder / f"{framework}{rank}.npz", *results)
    obstacle = front.version_obstacle() if importlib.util.find_spec("triton") else "it needs Triton"
    facts = {"device": front.device(), "backends": backends, "obstacle": obstacle}
    (folder / f"{framework}{rank}.json").write_text(json.dumps(facts))
    front.leave()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))

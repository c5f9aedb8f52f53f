"""The file of results. All its rows come from one kind of machine, each with the ceiling of its own run."""

import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

STORED = Path(__file__).parent / "results.json"
LONG_CONTEXT = STORED.with_name("long_context.json")
CEILINGS = "Ceilings"
Report = dict[str, Any]


def machine() -> Report:
    import torch

    versions = {name: importlib.metadata.version(name) for name in ("torch", "jax", "triton", "jax-triton")}
    return {"gpu": torch.cuda.get_device_name(), "versions": versions | {"cuDNN": str(torch.backends.cudnn.version())}}


def load(path: Path) -> Report:
    return json.loads(path.read_text())


def save(report: Report, path: Path) -> None:
    # Lists of numbers stay on one line.
    text = re.sub(r"\[[^][{}]*\]", lambda found: " ".join(found[0].split()), json.dumps(report, indent=1))
    draft = path.with_suffix(".draft")
    draft.write_text(text + "\n")
    draft.replace(path)


def updated(earlier: Report, later: Report) -> Report:
    rows = {(row["section"], row["name"]): row for row in (*earlier["rows"], *later["rows"])}
    return earlier | later | {"rows": list(rows.values())}


def rate(ceiling: dict[str, Any]) -> float:
    """Bytes or operations a millisecond."""
    return ceiling["work"] / ceiling["median_q1_q3_ms"][ceiling["name"]][0]

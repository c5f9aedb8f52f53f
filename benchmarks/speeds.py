"""A stored row as speeds, and whether they meet its target."""

from collections.abc import Iterable
from typing import Any

OURS = ("xkern, PyTorch", "xkern, JAX")
_YARDSTICKS = ("fill",)


def _in_bursts(stored: dict[str, Any]) -> dict[str, Any]:
    times = {name: [ms] for name, ms in stored["burst_ms"].items()}
    return {key: x for key, x in stored.items() if key != "burst_ms"} | {"median_q1_q3_ms": times}


class Result:
    def __init__(self, stored: dict[str, Any]) -> None:
        self.section, self.name, self.work, self.target = (stored[k] for k in ("section", "name", "work", "target"))
        self.ms: dict[str, float] = {name: times[0] for name, times in stored["median_q1_q3_ms"].items()}
        self.ours = [self.ms[name] for name in OURS if name in self.ms]
        self.peers = {k: ms for k, ms in self.ms.items() if not k.startswith("xkern") and k not in _YARDSTICKS}
        self.best_peer = min(self.peers, key=self.peers.__getitem__, default="")  # some rows have only a ceiling
        self.ceiling_ms = stored["ceiling_ms"]
        self.kernels_ms: dict[str, dict[str, float]] = stored.get("kernels_ms", {})
        self.by_device = stored["clock"] == "device"
        self.burst = Result(_in_bursts(stored)) if "burst_ms" in stored else None

    def speeds(self, other_ms: float) -> list[float]:
        return [other_ms / ms for ms in self.ours]

    def verdict(self) -> tuple[str, str]:
        """The target, and the measured speeds with those that miss it in bold."""
        if self.target is None:
            return "", ""
        against, wanted = self.target
        known = self.ms | dict.fromkeys(("copy", "matmul"), self.ceiling_ms)
        known["the best peer"] = self.peers.get(self.best_peer, 0.0)
        speeds = self.speeds(min(known[name] for name in against.split(" and ")))
        return f"{wanted:g} of {against}", marked(speeds, wanted)


def marked(speeds: Iterable[float], target: float) -> str:
    return " / ".join(f"{x:.2f}" if x >= target else f"**{x:.2f}**" for x in speeds)

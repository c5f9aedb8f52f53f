"""The docs' plots of speeds."""

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speeds import OURS, Result


def against_peers(results: Sequence[Result], gpu: str, path: Path) -> None:
    """Each bar is a ratio within one row, so both of its times come from one run."""
    from matplotlib.figure import Figure

    figure, plain = (
        Figure(figsize=(9, 3.2), layout="constrained"),
        r"(\d{4,})x16x128( causal)?(?:, (forward|backward))?",
    )
    peers = {
        "FlashAttention-4": ("Against FlashAttention-4", OURS[0]),
        "cuDNN": ("Dense attention", f"{OURS[0]}, auto"),
    }
    rows = {
        peer: [x for x in results if x.section == section and re.fullmatch(plain, x.name)]
        for peer, (section, _) in peers.items()
    }
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[max(len(x), 1) for x in rows.values()])
    for axes, (peer, (_, ours)) in zip(panels, peers.items(), strict=True):
        for backward, color in ((False, "C0"), (True, "C1")):
            mine = [x for x in rows[peer] if x.name.endswith("backward") == backward]
            mine.sort(key=lambda x: ("causal" in x.name, x.work))
            labels = [
                f"{int(x.name.partition('x')[0]) // 1024}K\n{'causal' if 'causal' in x.name else 'full'}"
                + " " * backward
                for x in mine
            ]
            bars = axes.bar(
                labels, [x.ms[peer] / x.ms[ours] for x in mine], color=color, label=("forward", "backward")[backward]
            )
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=f"speed against {peer}", ylim=(0, 1.6))
        axes.tick_params(labelsize=7)
    panels[0].legend(ncols=2, loc="upper left")
    figure.suptitle(f"16 heads of 128 in bf16, from PyTorch, on one {gpu}", fontsize=9)
    figure.savefig(path, dpi=100)


def every_row(results: Sequence[Result], gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.17 * len(results) + 1), layout="constrained")
    axes = figure.subplots()
    for index, (name, marker) in enumerate(zip(OURS, "ox", strict=True)):
        axes.plot(
            [x.speeds(x.peers[x.best_peer])[index] for x in results], range(len(results)), marker, label=name, ms=5
        )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(results), -1), xlabel=f"speed against the best peer, {gpu}")
    ticks = [0.25, 0.5, 1, 2, 4]
    axes.set_xticks(ticks, labels=list(map(str, ticks)))
    axes.minorticks_off()
    axes.set_yticks(range(len(results)), labels=[x.name for x in results], fontsize=7)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)

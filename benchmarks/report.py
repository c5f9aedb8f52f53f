"""Turns the stored results into the docs' tables."""

import contextlib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import features, models, plots
from benchmarks.results import CEILINGS, LONG_CONTEXT, Report, load, rate
from benchmarks.speeds import OURS, Result, marked
from benchmarks.summaries import SUMMARIES

ROOT = Path(__file__).parent.parent
UNMEASURED = "No figures are stored for this table yet. `make bench` fills it in."
_SECOND_TARGETS = {("plain Ulysses", "the same, in documents"): 1.3}


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _time(ms: float) -> str:
    return f"{ms * 1e3:.1f} µs" if ms < 0.1 else f"{ms:.3g} ms" if ms < 100 else f"{ms:.0f} ms"


def _section(results: Sequence[Result]) -> str:
    header = ["work", "PyTorch", "JAX", "best peer", "share of ceiling", "target", "measured", "in bursts of 30"]
    rows = [
        [
            x.name,
            *map(_time, x.ours),
            *[""] * (2 - len(x.ours)),
            f"{_time(x.peers[x.best_peer])}, {x.best_peer}" if x.peers else "",
            " / ".join(f"{share:.0%}" for share in x.speeds(x.ceiling_ms)) if x.ceiling_ms else "",
            *x.verdict(),
            x.burst.verdict()[1] if x.burst else "",
        ]
        for x in results
    ]
    filled = [n for n in range(len(header)) if any(row[n] for row in rows)]
    return table([header[n] for n in filled], [[row[n] for n in filled] for row in rows])


def _summary(corner: str, results: Sequence[tuple[str, Result]]) -> str:
    rows = [
        [label, _time(x.ours[0]), " / ".join(f"{n:.2f}" for n in x.speeds(x.peers[x.best_peer])), x.best_peer]
        for label, x in results
    ]
    return table([corner, "time", "speed, PyTorch / JAX", "relative to"], rows)


def _backends(results: Sequence[Result]) -> str:
    peers, rows = ("cuDNN", "FlashAttention-2", "FlexAttention"), []
    for x in results:
        best = [min(x.ms[OURS[0]], x.ms[peers[0]], x.ms[peers[1]]), min(x.ms[OURS[1]], x.ms[f"{OURS[1]}, cudnn"])]
        speeds = (ms / x.ms[f"{name}, auto"] for name, ms in zip(OURS, best, strict=True))
        auto = marked(speeds, 0.97)
        rows.append([x.name, *(_time(x.ms[name]) for name in (f"{OURS[0]}, auto", OURS[0], *peers)), auto])
    return table(["work", '`"auto"`', "Triton", *peers, '`"auto"` against the best of those'], rows)


def _kernels(results: Sequence[Result], kinds: Sequence[str], with_peers: bool) -> str:
    def cells(times: dict[str, float]) -> list[str]:
        rest = sum(ms for kind, ms in times.items() if kind not in kinds)
        return [_time(ms) if ms else "" for ms in (*map(times.get, kinds), rest)]

    rows = [
        [x.name if name == OURS[0] else "", name, *cells(times)]
        for x in results
        for name, times in x.kernels_ms.items()
        if name in OURS or (with_peers and "LightX2V" not in name)
    ]
    return table(["work", "by", *kinds, "the rest"], rows)


def _against(results: Sequence[Result], peer: str) -> str:
    """A second peer of these rows."""
    targets = {x: _SECOND_TARGETS.get((peer, x.name), 1) for x in results}
    rows = [[x.name, _time(x.ms[peer]), goal, marked(x.speeds(x.ms[peer]), goal)] for x, goal in targets.items()]
    return table(["work", peer, "target", "measured"], rows)


def _jax_against_torch(results: Sequence[Result]) -> str:
    """Rows on the host's clock count by their profiled kernels."""
    times = [
        (x, *(x.ours if x.by_device else [sum(x.kernels_ms[name].values()) for name in OURS]))
        for x in results
        if len(x.ours) == 2 and (x.by_device or x.kernels_ms) and not x.section.startswith("Memory-bound")
    ]
    rows = [
        [x.section, x.name, _time(torch), _time(jax), f"**{jax / torch - 1:+.0%}**"]
        for x, torch, jax in times
        if jax > 1.03 * torch
    ]
    summary = f"JAX's kernels take at most 3% longer than PyTorch's in {len(times) - len(rows)} of {len(times)} rows."
    return f"{summary}\n\n{table(['table', 'work', 'PyTorch', 'JAX', 'difference'], rows)}"


def _grid(corner: str, values: dict[str, dict[str, float]], as_text: Callable[[float], str]) -> str:
    rows = [[name, *map(as_text, row.values())] for name, row in values.items()]
    return table([corner, *next(iter(values.values()))], rows)


def _counters(kernels: dict[str, dict[str, float]]) -> str:
    rows = [[name, _time(x["ms"]), f"{x['tensor']:.0f}%", f"{x['l2']:.0f}%"] for name, x in kernels.items()]
    return table(["kernel, 16384x16x128", "time", "tensor cores busy", "L2 bandwidth used"], rows)


def _break_even(results: Sequence[Result]) -> str:
    def density(x: Result, method: str) -> str:
        slope = (x.ms["75%"] - x.ms["25%"]) / 0.5
        share = 0.25 + (x.ms["dense"] - x.ms[method] - x.ms["25%"]) / slope
        return f"{_time(x.ms[method])}; pays below {share:.0%}" if share > 0 else f"{_time(x.ms[method])}; never pays"

    rows = [
        [
            x.name,
            *(_time(x.ms[k]) for k in ("dense", "25%", "75%")),
            density(x, "antidiagonal"),
            density(x, "mean_pool"),
        ]
        for x in results
    ]
    return table(["tokens", "dense", "25% of blocks", "75%", "antidiagonal estimate", "mean-pool estimate"], rows)


def _results(report: Report) -> list[Result]:
    return [Result(row) for row in report["rows"] if row["section"] != CEILINGS]


def _machine(report: Report) -> str:
    rates = {x["name"]: rate(x) for x in report["rows"] if x["section"] == CEILINGS}
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    ceilings = f"{rates['copy'] / 1e6:,.0f} GB/s for a copy, and {rates['matmul'] / 1e9:.0f} TFLOP/s for a bf16 product"
    return f"One {report['gpu']}; {versions}. Its measured ceilings are {ceilings}."


def generated(report: Report) -> dict[str, str]:
    """The text that goes between `<!-- name -->` and `<!-- end -->`, by name. A part needs stored rows."""
    results = _results(report)
    by_name, sections = {x.name: x for x in reversed(results)}, {}  # of namesakes, the first is `"auto"`
    for x in results:
        sections.setdefault(x.section, []).append(x)
    parts = {name: (_break_even if name == "Break-even" else _section)(rows) for name, rows in sections.items()}
    parts["machine"] = _machine(report)
    named = {(x.section, x.name): x for x in results}
    for name, rows in SUMMARIES.items():
        if found := [(label, x) for *key, label in rows if (x := named.get((key[0], key[1])))]:
            parts[name] = _summary(f"bf16, one {report['gpu']}" if name == "headlines" else "work", found)
    verdicts = [x.verdict()[1] for x in results if x.target]
    parts["targets"] = f"Of {len(verdicts)} measured targets, {sum('**' in x for x in verdicts)} are missed."
    parts["JAX against PyTorch"] = _jax_against_torch(results)
    if drawn := sections.get("Random shapes"):
        speeds = [speed for x in drawn for speed in x.speeds(x.peers[x.best_peer])]
        parts["random shapes, in brief"] = (
            f"On {len(drawn) // 2} random shapes of real models, the median speed against the best peer is "
            f"{median(speeds):.2f}, and the worst {min(speeds):.2f}. The targets are 1.08 and 0.95."
        )
    if dense := sections.get("Dense attention"):
        parts["backends"] = _backends(dense)
    for x in sections.get("Beside NCCL", ()):
        parts["Beside NCCL"] = table([x.name, "time"], [[name, _time(ms)] for name, ms in x.ms.items()])
    for peer in ("LightX2V's method", "plain Ulysses"):
        if with_peer := [x for x in results if peer in x.ms]:
            parts[peer] = _against(with_peer, peer)
    for section, helpers in (("One rank of 8", "packing"), ("One rank of a ring of 8", "merges and sums")):
        if section in sections:
            parts[f"{section}, kernels"] = _kernels(sections[section], ("attention", "transport", helpers), True)
    if "NOSA" in sections:
        parts["NOSA, kernels"] = _kernels(sections["NOSA"], ("scoring", "choosing", "attention"), False)
    if views := [x for x in results if x.kernels_ms and x.name.startswith("addcmul")]:
        parts["addcmul kernels"] = _kernels(views, ("addcmul",), False)
    if counters := report.get("counters"):
        parts["counters"] = _counters(counters)
    if peaks := report.get("ring_peak_bytes"):
        parts["memory"] = table(["ranks", *peaks], [["peak", *(f"{x / 2**20:.0f} MiB" for x in peaks.values())]])
    if peaks := report.get("strategy_peak_bytes"):
        parts["memory of the strategies"] = _grid("work", peaks, lambda x: f"{x / 2**20:.0f} MiB")
    if peaks := report.get("video_peak_bytes"):
        cells = [*(f"{x / 2**20:.0f} MiB" for x in peaks.values()), f"{peaks['a rank of 8'] / peaks['one GPU']:.2f}"]
        parts["memory of a video step"] = table([*peaks, "their ratio", "target"], [[*cells, "at most 0.2"]])
    if errors := report.get("wire_errors"):
        parts["wire errors"] = _grid("`wire`", errors, "{:.2%}".format)
    parts["long context"] = _long_context(list(load(LONG_CONTEXT).values()))
    parts["features"] = table(*features.matrix())
    parts["worked example"] = table(*models.worked_example())
    for name, model in (("ring model", models.ring), ("link model", models.quantized)):
        with contextlib.suppress(KeyError):  # one of the model's rows is not stored
            parts[name] = table(*model(by_name))
    return parts


def _long_context(steps: Sequence[dict[str, Any]]) -> str:
    rows = [
        [
            x["model"],
            x["layers"],
            f"{x['tokens']:,}",
            x["ranks"],
            ", ".join(x["options"]),
            f"{x['bytes'] / 2**30:.1f} GiB",
            x["gpu"].split()[1],
        ]
        for x in steps
    ]
    one, two = (x["seconds"] for x in steps if "seconds" in x)
    return (
        f"{table(['shapes', 'layers', 'tokens', 'ranks', 'options', 'peak', 'GPU'], rows)}\n\n"
        f"With `keep_attention`, a step takes {one:.1f} s with 1 layer and {two:.1f} s with 2.\n"
        f"Extrapolated to 36 layers, that is {one + 35 * (two - one):.0f} s."
    )


def filled(text: str, parts: dict[str, str]) -> str:
    pattern = re.compile(r"<!-- (?!end)([^>\n]+) -->\n.*?<!-- end -->", re.DOTALL)
    return pattern.sub(lambda found: f"<!-- {found[1]} -->\n{parts.get(found[1], UNMEASURED)}\n<!-- end -->", text)


def pages() -> list[Path]:
    return [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def rewrite_docs(report: Report) -> None:
    parts = generated(report)
    for page in pages():
        page.write_text(filled(page.read_text(), parts))
    results, gpu, docs = _results(report), report["gpu"], ROOT / "docs"
    models.plot_strategies(docs / "splitting.png")
    plots.every_row([x for x in results if x.ceiling_ms and x.peers], gpu, docs / "performance.png")
    plots.against_peers(results, gpu, docs / "attention.png")

"""Models of time on a link: kernel times or rates, and bytes over a nominal bandwidth."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xkern.attention.spec import Spec
from xkern.formats import FORMATS
from xkern.parallel import cost

LINKS = {"NVLink, 450 GB/s": 450e9, "PCIe 5.0 x16, 64 GB/s": 64e9, "400 Gb/s": 50e9}  # one direction
Table = tuple[list[str], list[list[str]]]
_RANKS, _ELEMENTS = 8, 2**28


def ring(results: Mapping[str, Any]) -> Table:
    """A step computes `operations * S^2 * Hq * D` and sends `sent * S * Hkv * D` bytes, whatever the rank count."""
    rows = []
    for heads, share, causal in (
        ("as many key heads as query heads", 1, ""),
        ("4 query heads a key head", 1 / 4, " causal"),
    ):
        for phase, operations, sent in (("forward", 4, 4), ("backward", 10, 12)):
            measured = results[f"16384x16x128{causal}, {phase}"]
            rate = measured.work / measured.ours[0] * 1e3
            shards = [sent * share * rate / (operations / (2 if causal else 1) * speed) for speed in LINKS.values()]
            cells = [f"{x:,.0f} ({8 * x / 1e3:,.0f}K; {64 * x / 1e3:,.0f}K)" for x in (round(x, -2) for x in shards)]
            rows.append([f"{'causal zigzag' if causal else 'no mask'}, {heads}, {phase}", *cells])
    return ["ring", *LINKS], rows


def quantized(results: Mapping[str, Any]) -> Table:
    """The bytes saved must repay both kernels, and the host time of a call."""
    fixed, rows = results["reduce_scatter"].ours[0] / 1e3, []
    for name, fmt in FORMATS.items():
        kernels = results[f"quantize 2^28, {name}"].ours[0] + results[f"dequantize and sum 8 x 2^25, {name}"].ours[0]
        saved = (2 - fmt.message_bytes(_ELEMENTS // fmt.group) / _ELEMENTS) * (_RANKS - 1) / _RANKS
        gains = [saved / speed - kernels / 1e3 / _ELEMENTS for speed in LINKS.values()]
        rows.append([f"`{name}`", *(f"{2 * fixed / gain / 1e6:,.0f} MB" if gain > 0 else "never" for gain in gains)])
    return ["format", *LINKS], rows


def _work(shard: int, training: bool, backward: bool = False, links: cost.Links = cost.Links()) -> cost.Work:  # noqa: B008
    spec = Spec(strategy="auto", causal=training, layout="zigzag" if training else "contiguous")
    heads = (32, 8) if training else (40, 40)
    return cost.Work(spec, _RANKS, 1, shard, shard, *heads, 128, 128, 2, False, backward, links)


def _label(choice: cost.Choice) -> str:
    return f"hybrid of {choice.ulysses_size}" if choice.strategy == "hybrid" else choice.strategy


def worked_example() -> Table:
    work = _work(1024, training=False)._replace(heads=24, kv_heads=24)
    costs = {choice: cost.cost(work, choice) for choice in cost.choices(work)}
    rows = [
        [
            _label(choice),
            *(f"{x * 1e6:,.0f} µs" for x in (*found[:4], found.seconds)),
            f"{found.memory / 2**20:.0f} MiB",
        ]
        for choice, found in costs.items()
    ]
    return ["strategy", "compute", "host", "hidden", "exposed", "time", "memory"], rows


def plot_strategies(path: Path) -> None:
    from matplotlib.figure import Figure

    figure, shards = Figure(figsize=(10, 6), layout="constrained"), [round(2 ** (n / 4)) for n in range(36, 61)]
    for training, row in enumerate(figure.subplots(2, len(LINKS), sharex=True, sharey="row")):
        row[0].set_ylabel(
            ("40 heads, forward", "32 heads, 8 key heads, causal zigzag,\nboth passes")[training] + ": ms"
        )
        for axes, (name, speed) in zip(row, LINKS.items(), strict=True):
            links = cost.Links(speed, speed)
            passes = [[_work(x, bool(training), back, links) for back in (False, True)[: 1 + training]] for x in shards]
            for choice in cost.choices(passes[0][0]):
                times = [sum(cost.cost(work, choice).seconds for work in both) * 1e3 for both in passes]
                axes.loglog([_RANKS * x for x in shards], times, label=_label(choice))
            axes.set(title=None if training else name, xlabel="tokens in all" if training else None)
            axes.set_xticks([2**12, 2**14, 2**16, 2**18], labels=["4K", "16K", "64K", "256K"])
            axes.tick_params(axis="x", which="minor", bottom=False)
            axes.grid(alpha=0.25)
    figure.axes[0].legend()
    figure.suptitle("A model, not a measurement: one call on 8 H100s, heads of 128, bf16")
    figure.savefig(path, dpi=100)

"""Models of time on a link: measured kernel times, and bytes over a nominal bandwidth."""

from collections.abc import Mapping
from typing import Any

from xkern.formats import FORMATS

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

"""Tile sizes. `python -m benchmarks.tune` measures the candidates; the winners are copied here."""

from typing import NamedTuple


class StreamingTile(NamedTuple):
    """For a kernel that memory bandwidth limits."""

    elements: int
    warps: int


class AttentionTile(NamedTuple):
    """A program keeps `own` rows of one side and walks over the other side `step` rows at a time."""

    own: int
    step: int
    warps: int
    stages: int
    in_registers: bool = False  # where the own rows stay; else in shared memory
    registers: int = 0  # a limit for each thread, so that more programs fit a multiprocessor; 0 for none
    l2_mebibytes: int = 32  # how much of the cache the heads that run side by side may fill


STREAMING = {
    "lse_merge": StreamingTile(1024, 4),
    "sum_parts": StreamingTile(1024, 4),
    "attention_rows": StreamingTile(2048, 4),
    "addcmul": StreamingTile(1024, 4),
    "addcmul_broadcast": StreamingTile(2048, 4),
    "addcmul_transposed": StreamingTile(4096, 4),
    "addcmul_backward": StreamingTile(2048, 4),
    "mean_pool": StreamingTile(1024, 4),
    "nosa_spread": StreamingTile(4096, 4),
    "quantize_8_bits": StreamingTile(4096, 4),
    "quantize_4_bits": StreamingTile(4096, 4),
    "quantize_hifloat": StreamingTile(8192, 4),
    "dequantize_8_bits": StreamingTile(2048, 8),
    "dequantize_4_bits": StreamingTile(4096, 4),
    "dequantize_hifloat": StreamingTile(4096, 4),
}

# By kernel and padded head size, for 16-bit inputs on compute capability 90. Some cases have tiles of their own:
# "short" has too few rows to fill the GPU with larger tiles, "long" walks far enough to repay a slower start, and
# "crowded" has no registers to spare.
HOPPER = {
    ("forward", 64): AttentionTile(128, 64, 8, 3, registers=128),
    ("forward", 128): AttentionTile(128, 32, 8, 3, registers=128),
    ("short forward", 128): AttentionTile(64, 32, 4, 3, registers=168),
    ("short banded forward", 128): AttentionTile(64, 64, 4, 3),
    ("long forward", 128): AttentionTile(64, 64, 4, 3, in_registers=True, l2_mebibytes=16),
    ("forward", 256): AttentionTile(128, 32, 8, 3),
    ("query_grad", 64): AttentionTile(64, 64, 4, 3),
    ("query_grad", 128): AttentionTile(64, 64, 4, 3, in_registers=True),
    ("query_grad", 256): AttentionTile(128, 32, 8, 3),
    ("key_grad", 64): AttentionTile(64, 64, 4, 3),
    ("key_grad", 128): AttentionTile(64, 32, 4, 3, in_registers=True),
    ("crowded key_grad", 128): AttentionTile(64, 32, 4, 3),
    ("key_grad", 256): AttentionTile(128, 32, 8, 3),
    ("estimate", 128): AttentionTile(128, 128, 8, 3),
}


def attention_tile(
    kernel: str, case: str, arch: int, dtype: str, padded_dim: int, largest: int | None
) -> AttentionTile:
    """`largest` caps both sides, so that a tile never straddles two blocks of a block mask."""
    if arch == 0:
        # The interpreter's time goes by the tile, and unequal sides exercise more of the index logic.
        tile = AttentionTile(64, 32, 4, 1, in_registers=padded_dim == 128)
    elif dtype == "float32":
        tile = AttentionTile(32, 32, 4, 1) if padded_dim <= 128 else AttentionTile(16, 16, 4, 1)
    elif arch == 90:
        tile = HOPPER.get((f"{case} {kernel}", padded_dim)) or HOPPER[kernel, max(padded_dim, 64)]
    else:
        # These fit the 99 KiB of shared memory that every GPU since Ampere has.
        tile = AttentionTile(64, 64, 4, 2) if padded_dim <= 128 else AttentionTile(32, 32, 4, 1)
    if largest is None or max(tile.own, tile.step) <= largest:
        return tile
    return tile._replace(own=min(tile.own, largest), step=min(tile.step, largest), warps=4)


def estimate_tile(arch: int, dtype: str) -> AttentionTile:
    """`own` cells on each side, and `step` channels at a time."""
    if arch == 0:
        return AttentionTile(32, 64, 4, 1)
    if dtype == "float32":
        return AttentionTile(32, 32, 4, 2)
    return HOPPER["estimate", 128] if arch == 90 else AttentionTile(128, 64, 8, 3)

"""Tile sizes. `python -m benchmarks.tune` measures the candidates; the winners are copied here."""

import enum
import math
from typing import NamedTuple

from xkern.launch.plan import cdiv, next_power_of_2

# On Hopper, Triton 3.6 miscompiles products of narrower rows beside wider ones, such as heads of 64 and 32.
NARROWEST = 64


class StreamingTile(NamedTuple):
    """For a kernel that memory bandwidth limits."""

    elements: int
    warps: int


class AttentionTile(NamedTuple):
    """A program keeps `block_m` rows of one side and walks over the other side `block_n` rows at a time."""

    block_m: int
    block_n: int
    warps: int
    stages: int
    in_registers: bool = False  # where the kept rows stay; else in shared memory
    registers: int = 0  # a limit for each thread, so that more programs fit a multiprocessor; 0 for none
    l2_mebibytes: int = 32  # how much of the cache the heads that run side by side may fill

    def within(self, block_m: int, block_n: int) -> "AttentionTile":
        if self.block_m <= block_m and self.block_n <= block_n:
            return self
        return self._replace(block_m=min(self.block_m, block_m), block_n=min(self.block_n, block_n), warps=4)


class GluonTile(NamedTuple):
    block_m: int
    block_n: int
    stages: int
    outer_stages: int = 1
    registers: int = 232  # for each thread of the consumer warpgroups; the producer has what they leave
    l2_mebibytes: int = 32
    early: int = 0  # keys of a forward step whose weights are computed under the product before
    stack: int = 1  # heads that share their keys, and a forward job


class MainKernel(enum.Enum):
    FORWARD = "attention.forward.forward"
    QUERY_GRAD = "attention.backward.query_grad"
    KEY_GRAD = "attention.backward.key_grad"

    __hash__ = object.__hash__  # an enum's own is slow, and every call hashes a few


class Case(enum.Enum):
    """Situations that may have a tile of their own."""

    USUAL = enum.auto()
    SHORT = enum.auto()  # too few rows to fill the GPU with larger tiles
    SHORT_BANDED = enum.auto()
    LONG = enum.auto()  # walks far enough to repay a slower start
    BIASED = enum.auto()
    SELECTED = enum.auto()  # the more queries a tile has, the more blocks they choose between them
    FP16_UNDERFLOW = enum.auto()  # holds a second accumulator, and rounds once a tile
    FEW_REGISTERS = enum.auto()  # extra work leaves none to spare
    PAIRWISE = enum.auto()  # a tile of a mask or a bias shares the memory, or dropout or pages the registers

    __hash__ = object.__hash__


STREAMING = {
    "lse_merge": StreamingTile(1024, 4),
    "sum_parts": StreamingTile(1024, 4),
    "repack": StreamingTile(4096, 4),
    "attention_rows": StreamingTile(2048, 4),
    "addcmul": StreamingTile(1024, 4),
    "addcmul_broadcast": StreamingTile(2048, 4),
    "addcmul_transposed": StreamingTile(4096, 4),
    "addcmul_backward": StreamingTile(2048, 4),
    "mean_pool": StreamingTile(1024, 4),
    "long_mean_pool": StreamingTile(4096, 4),
    "state_step": StreamingTile(4096, 4),
    "nosa_spread": StreamingTile(4096, 4),
    "nosa_choice": StreamingTile(1024, 4),
    "quantize_8_bits": StreamingTile(2048, 2),
    "quantize_4_bits": StreamingTile(1024, 1),
    "quantize_hifloat": StreamingTile(8192, 4),
    "dequantize_8_bits": StreamingTile(1024, 1),
    "dequantize_4_bits": StreamingTile(1024, 1),
    "dequantize_hifloat": StreamingTile(4096, 4),
}

# By kernel, case and padded head size, for 16-bit inputs on compute capability 90. A case without an entry is usual.
HOPPER = {
    (MainKernel.FORWARD, Case.USUAL, 64): AttentionTile(128, 64, 8, 3, registers=128),
    (MainKernel.FORWARD, Case.USUAL, 128): AttentionTile(128, 32, 8, 3, registers=128),
    (MainKernel.FORWARD, Case.SHORT, 128): AttentionTile(64, 32, 4, 3, registers=168),
    (MainKernel.FORWARD, Case.SHORT_BANDED, 128): AttentionTile(64, 64, 4, 3),
    (MainKernel.FORWARD, Case.LONG, 128): AttentionTile(64, 64, 4, 3, in_registers=True, l2_mebibytes=16),
    (MainKernel.FORWARD, Case.BIASED, 128): AttentionTile(64, 64, 4, 3, in_registers=True, l2_mebibytes=16),
    (MainKernel.FORWARD, Case.SELECTED, 64): AttentionTile(64, 64, 4, 3),
    (MainKernel.FORWARD, Case.SELECTED, 128): AttentionTile(64, 64, 4, 3),
    (MainKernel.FORWARD, Case.FP16_UNDERFLOW, 128): AttentionTile(64, 64, 4, 3, l2_mebibytes=16),
    (MainKernel.FORWARD, Case.USUAL, 256): AttentionTile(128, 32, 8, 3),
    (MainKernel.FORWARD, Case.USUAL, 512): AttentionTile(64, 32, 8, 2),
    (MainKernel.QUERY_GRAD, Case.USUAL, 64): AttentionTile(64, 64, 4, 3),
    (MainKernel.QUERY_GRAD, Case.USUAL, 128): AttentionTile(64, 64, 4, 3, in_registers=True),
    (MainKernel.QUERY_GRAD, Case.USUAL, 256): AttentionTile(128, 32, 8, 3),
    (MainKernel.QUERY_GRAD, Case.USUAL, 512): AttentionTile(32, 32, 8, 2),
    (MainKernel.KEY_GRAD, Case.USUAL, 64): AttentionTile(64, 64, 4, 3),
    (MainKernel.KEY_GRAD, Case.USUAL, 128): AttentionTile(64, 32, 4, 3, in_registers=True),
    (MainKernel.KEY_GRAD, Case.FEW_REGISTERS, 128): AttentionTile(64, 32, 4, 3),
    (MainKernel.KEY_GRAD, Case.USUAL, 256): AttentionTile(128, 32, 8, 3),
    (MainKernel.KEY_GRAD, Case.USUAL, 512): AttentionTile(32, 32, 8, 2),
}

# Those for heads over 128 are chosen to fit, and not timed.
HOPPER_PAIRWISE = {
    64: AttentionTile(64, 64, 4, 3),
    128: AttentionTile(64, 32, 4, 3),
    256: AttentionTile(64, 32, 4, 2),
    512: AttentionTile(32, 32, 8, 1),
}

# The same for fp32 heads of up to 128, whose products are sums of several on the tensor cores.
FP32_PRODUCTS = "bf16x6"
HOPPER_FP32 = {
    MainKernel.FORWARD: AttentionTile(128, 64, 8, 1),
    MainKernel.QUERY_GRAD: AttentionTile(128, 32, 8, 1),
    MainKernel.KEY_GRAD: AttentionTile(128, 32, 8, 1),
}

# By the padded head size of q and k. The backward pass of heads over 128 leaves dQ to the plain kernel.
GLUON_FORWARD = {
    64: GluonTile(128, 128, 3, outer_stages=2, early=128),
    128: GluonTile(128, 128, 2, outer_stages=2, early=48),
    192: GluonTile(128, 128, 2, early=48),
    256: GluonTile(128, 64, 2, early=16),
}
# With heads of 64 a softmax outlasts its products, so large blocks without extra work get four warpgroups.
GLUON_LARGE_FORWARD = {64: GluonTile(256, 64, 3, outer_stages=2, registers=112, early=8)}
# Four heads of one group do as well at any length, and their 64 queries waste less on the edges.
GLUON_STACKED_FORWARD = {64: GLUON_LARGE_FORWARD[64]._replace(block_m=64, stack=4)}
# Rows of 144 bytes load slowly. Four warpgroups share each load, and fit their registers if the sums are 72 wide.
GLUON_FORWARD_OF_72 = GLUON_LARGE_FORWARD[64]._replace(outer_stages=1)
# For a producer that reads ids, or products that skip some channels.
GLUON_DEEP_FORWARD = {128: GLUON_FORWARD[128]._replace(stages=3, outer_stages=1)}
GLUON_BACKWARD = {
    64: GluonTile(128, 128, 2, registers=240),
    128: GluonTile(128, 64, 3, registers=240),
    192: GluonTile(128, 32, 4, registers=240),
    256: GluonTile(64, 64, 2),
}

# For a recurrence, by whether it has a decay for each channel.
GLUON_SCAN = {False: AttentionTile(64, 64, 4, 3), True: AttentionTile(64, 64, 4, 2)}

HOPPER_ESTIMATE = {128: AttentionTile(128, 128, 8, 3)}
# Keys that wait for their positions or their page's number get no second buffer from a third stage, only more code.
# Unpaged heads of 64 are faster with three all the same.
HOPPER_DECODE = {"decode": AttentionTile(64, 64, 4, 3), "indirect": AttentionTile(64, 64, 4, 2)}
# By the step, and whether the queries are few.
HOPPER_NOSA = {
    ("normalizers", False): AttentionTile(64, 64, 4, 3),
    ("normalizers", True): AttentionTile(16, 64, 4, 3),
    ("weights", False): AttentionTile(64, 64, 4, 3),
    ("weights", True): AttentionTile(16, 64, 4, 1),
}


def attention_tile(kernel: MainKernel, case: Case, arch: int, dtype: str, padded_dim: int) -> AttentionTile:
    if arch == 0:
        # The interpreter's time goes by the tile, and unequal sides exercise more of the index logic.
        tile = AttentionTile(64, 32, 4, 1, in_registers=padded_dim == 128)
    elif dtype == "float32" and padded_dim > 128:
        tile = AttentionTile(16, 16, 8 if padded_dim > 256 else 4, 1)
    elif dtype == "float32":
        tile = HOPPER_FP32[kernel] if arch == 90 else AttentionTile(32, 32, 4, 1)
    elif arch == 90 and case is Case.PAIRWISE:
        tile = HOPPER_PAIRWISE[max(padded_dim, 64)]
    elif arch == 90:
        tile = HOPPER.get((kernel, case, padded_dim)) or HOPPER[kernel, Case.USUAL, max(padded_dim, 64)]
    else:
        # These fit the 99 KiB of shared memory that every GPU since Ampere has.
        size = min(64, 2**13 // padded_dim)
        tile = AttentionTile(size, size, 4, 2 if size == 64 and case is not Case.PAIRWISE else 1)
    return tile


def decode_tile(arch: int, dtype: str, padded_dim: int, paged: bool, positions: bool) -> AttentionTile:
    """`block_m` is the most rows that a tile takes."""
    if arch == 0:
        return AttentionTile(32, 64, 4, 1)
    if dtype == "float32":
        return AttentionTile(16, 32 if padded_dim <= 128 else 16, 4, 2 if padded_dim <= 256 else 1)
    if arch == 90 and padded_dim <= 128:
        return HOPPER_DECODE["indirect" if paged or (positions and padded_dim == 128) else "decode"]
    size = min(64, 2**13 // padded_dim)
    return AttentionTile(size, size, 4, 2)


def nosa_tile(arch: int, dtype: str, padded_dim: int, step: str, few_queries: bool) -> AttentionTile:
    """`block_m` rows of q against `block_n` windows."""
    if arch == 0:
        return AttentionTile(16 if few_queries else 64, 32, 4, 1)
    if arch == 90 and dtype != "float32" and padded_dim <= 128:
        return HOPPER_NOSA[step, few_queries]
    size = max(min(64, 2**12 // padded_dim), 16)
    return AttentionTile(16 if few_queries else size, size, 4, 1)


def estimate_tile(arch: int, dtype: str) -> AttentionTile:
    """`block_m` cells on each side, and `block_n` channels at a time."""
    if arch == 0:
        return AttentionTile(32, 64, 4, 1)
    if dtype == "float32":
        return AttentionTile(32, 32, 4, 2)
    return HOPPER_ESTIMATE[128] if arch == 90 else AttentionTile(128, 64, 8, 3)


def padded_channels(channels: int, arch: int) -> int:
    """The width of a product's operand that holds them."""
    return max(next_power_of_2(channels), NARROWEST if arch else 16)


def scan_tile(arch: int, dtype: str, padded_dim: int) -> AttentionTile:
    """A recurrence takes `block_m` tokens and `block_n` columns of its state at once."""
    if arch == 0:
        return AttentionTile(16, 32, 4, 1)
    if dtype != "bfloat16" or padded_dim > 128:
        return AttentionTile(16, 16 if padded_dim > 128 and dtype != "bfloat16" else 32, 4, 1)
    return AttentionTile(64, 64, 4, 2 if arch == 90 else 1)


def prepared_heads(group: int, delta: bool) -> int:
    """How many of the heads that share their keys one program prepares. An inverse takes far longer than the keys."""
    return math.gcd(group, 2 if delta else 8)


def scan_span(chunks: int, programs: int, multiprocessors: int) -> int:
    """The chunks that one program walks. A sequence is cut only where its `programs` leave most of the GPU idle.

    Segments take three walks in place of one, so fewer than four gain nothing. Reckoned, not timed.
    """
    return _span(chunks, min(multiprocessors // programs, chunks // 16))


def conv_tile(arch: int, backward: bool) -> AttentionTile:
    """`block_m` tokens of `block_n` channels."""
    return AttentionTile(6 if backward else 4, 512, 4, 1) if arch else AttentionTile(2, 32, 4, 1)


def conv_span(arch: int, elements: int) -> int:
    """The tokens that one program takes."""
    return min(max(elements >> 20, 32), 125) if arch else 16


def topk_tiles(arch: int, dtype: str, channels: int, group: int) -> tuple[AttentionTile, ...]:
    """`block_m` heads against `block_n` keys, for the forward pass, dQ, and dK with dV. Chosen to fit, not timed.

    `channels` are those that are read of a key and its value, with their padding.
    """
    if arch == 0:
        return (AttentionTile(16, 16, 4, 1),) * 3
    if dtype == "float32" or channels > (576 if arch == 90 else 256):
        return (AttentionTile(16, 16, 8, 1),) * 3
    heads = max(min(group, 64), 16)
    warps = 8 if heads * channels > 2**13 else 4
    return AttentionTile(heads, 64, warps, 2), AttentionTile(heads, 32, warps, 1), AttentionTile(heads, 16, warps, 2)


def topk_span(steps: int, programs: int, multiprocessors: int) -> int:
    """The steps of a list that one program takes. Fewer than four parts do not repay their merge. Not timed."""
    return _span(steps, min(multiprocessors // programs, steps // 2))


def _span(steps: int, parts: int) -> int:
    return cdiv(steps, parts) if parts >= 4 else steps


def indexer_tile(arch: int, dtype: str, padded_dim: int, few_queries: bool) -> AttentionTile:
    """`block_m` queries against `block_n` keys."""
    if arch == 0 or dtype == "float32":
        return AttentionTile(16, 32, 4, 1)
    if few_queries or padded_dim > 128:
        return AttentionTile(16 if few_queries else 64, 64, 4, 2)
    return AttentionTile(64, 128, 4, 3 if arch == 90 else 2)


def choice(arch: int) -> dict[str, int]:
    """How the indexer reads a query's scores."""
    return {"sweep": 1024, "lanes": 4096} if arch else {"sweep": 32, "lanes": 32}

"""What a backend is chosen by: a `Problem`, which no length changes, and the `Sizes` of one call."""

from collections.abc import Collection
from typing import NamedTuple

from xkern.attention.block import Band
from xkern.framework import Target

KEY_STEP = 64  # choices change only at multiples of this many keys, which `growth.py` relies on
PAIRWISE = frozenset({"mask", "bias", "dropout"})  # the options that differ for each pair of a query and a key
_TILE = 128


class Context(NamedTuple):
    """What a pass must know of the call around it."""

    backward: bool = False
    partial: bool = False  # whether blocks are combined further, so that fp32 results are worth keeping
    beside_transfers: bool = False
    whole_heads: int = 0  # the query heads of all ranks, where a rank has whole sequences of some


class Problem(NamedTuple):
    """One pass on one rank. A single backend computes all its blocks."""

    target: Target
    dtype: str
    uses: frozenset[str]  # the operands and options that a backend must support
    context: Context
    heads: int
    # The count by which kernels and tiles are chosen, so that a whole group of heads gets the same bits on any rank.
    whole_heads: int
    kv_heads: int
    dim: int
    v_dim: int
    bias_heads: int  # 0 without a key bias
    selected: bool  # whether each query has its own block indices
    block_size: int  # 0 without a block mask or block indices
    page_size: int  # 0 without a page table
    dropout: float
    scale: float | None  # None if it is an array
    softcap: float | None
    lookback: int  # the window over a cache's positions; -1 is unbounded
    deterministic: bool  # by the argument, or by the framework's switch
    tf32: bool
    learns_bias: bool  # whether this pass gives the gradient of `bias`
    fp16_may_underflow: bool  # whether fp16 queries see so many keys that weights too small for fp16 add up

    @property
    def widest(self) -> int:
        return max(self.dim, self.v_dim)

    @property
    def is_listed(self) -> bool:
        """Whether tile lists say what the kernels visit."""
        return "q_ids" in self.uses or "mask" in self.uses or self.block_size > 0

    @property
    def drop_threshold(self) -> int:
        """A pair is dropped if the int32 product of its draws is below this."""
        return min(round(self.dropout * 2**32), 2**32 - 1) - 2**31


class Sizes(NamedTuple):
    batch: int
    queries: int  # of this rank
    keys: int  # of all ranks
    bands: Collection[Band]  # of the blocks
    pairs: int  # of queries and keys in the largest block, for each head
    tiled_pairs: int  # the same where a block has at least one tile's queries


def sizes_of(batch: int, queries: int, keys: int, bands: Collection[Band]) -> Sizes:
    pairs = tiled = 0
    for band in bands:
        rows, columns = band.rows, band.columns + -band.columns % KEY_STEP
        pairs, tiled = max(pairs, rows * columns), max(tiled, rows * columns, _TILE * columns)
    return Sizes(batch, queries, keys, bands, batch * pairs, batch * tiled)

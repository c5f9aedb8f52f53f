"""What every attention backend computes: one block of queries against one block of keys."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from xkern.framework import Array, Framework


class Band(NamedTuple):
    """Query i < rows sees key j < columns where `low <= j - i <= high`. Later rows are padding."""

    rows: int
    columns: int
    low: int
    high: int

    @property
    def cuts(self) -> bool:
        """Whether any pair of real tokens is masked."""
        return self.low > 1 - self.rows or self.high < self.columns - 1


class Scores(NamedTuple):
    scale: float
    softcap: float | None
    faint: bool = False  # whether fp16 queries see so many keys that weights too small for fp16 add up


class Block(NamedTuple):
    band: Band
    q: Array
    k: Array
    v: Array
    q_ids: Array | None
    k_ids: Array | None
    block_mask: Array | None


BlockArrays = tuple[Array, Array, Array, Array | None, Array | None, Array | None]  # a block without its band


class Upstream(NamedTuple):
    """For some queries: the result over all their keys, and the gradients that came for it."""

    out: Array
    lse: Array
    grad: Array
    lse_grad: Array | None


class BlockAttention(ABC):
    """`partial` says that results will be combined further, so fp32 is worth keeping where there is any."""

    def __init__(self, fw: Framework, scores: Scores, block_size: int, dtype: str, partial: bool) -> None:
        self.fw = fw
        self.scores = scores
        self.block_size = block_size
        self.result_dtype = "float32" if partial else dtype

    @abstractmethod
    def forward(self, block: Block) -> tuple[Array, Array]:
        """The output and the LSE."""

    @abstractmethod
    def prepare(self, upstream: Upstream) -> Any:
        """Whatever `backward` needs of these queries, computed once for all key blocks."""

    @abstractmethod
    def backward(self, block: Block, prepared: Any) -> tuple[Array, Array, Array]:
        """This block's terms of dQ, dK and dV."""

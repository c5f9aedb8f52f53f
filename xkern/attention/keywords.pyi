"""The attention functions' keywords, for the overloads in `torch.pyi` and `jax.pyi`."""

from typing import Generic, TypedDict, TypeVar

from xkern.attention.spec import Sparse

_A = TypeVar("_A")

class Keywords(TypedDict, Generic[_A], total=False):
    causal: bool
    scale: float | _A | None
    window: tuple[int, int] | None
    softcap: float | None
    segment_ids: _A | tuple[_A, _A] | None
    block_mask: _A | None
    block_size: int
    sinks: _A | None
    key_bias: _A | None
    dropout: float
    seed: int | _A | None
    deterministic: bool
    backend: str | None

class LocalKeywords(Keywords[_A], total=False):
    mask: _A | None
    bias: _A | None
    block_indices: _A | None

class CacheKeywords(TypedDict, Generic[_A], total=False):
    page_table: _A | None
    scale: float | _A | None
    window: tuple[int, int] | None
    softcap: float | None
    sinks: _A | None
    key_bias: _A | None
    backend: str | None

class RingKeywords(Keywords[_A], total=False):
    layout: str
    seq_len: int | None
    joint_len: int

class ParallelKeywords(RingKeywords[_A], total=False):
    strategy: str
    ulysses_size: int | None
    wire: str | None
    sparse: Sparse | None

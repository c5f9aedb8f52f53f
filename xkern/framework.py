"""What shared code asks of PyTorch or JAX. Each front-end implements this once."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xkern.launch.plan import ArraySpec, Launch, suits_tma

Array = Any


class Target(NamedTuple):
    """Where an array lives."""

    gpu: bool
    arch: int = 0  # CUDA compute capability, such as 90; 0 off the GPU
    no_triton: str | None = None  # why Triton cannot run here, if it cannot
    no_gluon: str | None = None  # the same for the Gluon kernels, given that Triton can
    multiprocessors: int = 1


class Framework(ABC):
    """Array services that the array API lacks, or that the frameworks spell differently.

    Dtypes travel as their NumPy names, such as "bfloat16".
    """

    xp: Any
    vendor_kernels: Mapping[str, Callable[[], Any]]  # its attention kernels by backend, loaded when first considered

    @abstractmethod
    def is_array(self, x: object) -> bool: ...

    @abstractmethod
    def is_unread(self, scalar: Array, beside: Array) -> bool:
        """Whether a 0-d array is better left to the kernel, since the host could not read it, or would have to wait."""

    @abstractmethod
    def dtype_name(self, dtype: Any) -> str: ...

    @abstractmethod
    def device(self, x: Array) -> object:
        """The device that the operands of one call must share; None where the framework checks that."""

    @abstractmethod
    def target(self, x: Array) -> Target: ...

    @abstractmethod
    def describe(self, x: Array) -> ArraySpec: ...

    @abstractmethod
    def unit_stride(self, x: Array) -> Array:
        """`x` with adjacent elements along its last axis, copied only if they are not."""

    @abstractmethod
    def dense(self, x: Array) -> Array:
        """`x` in row-major order, copied only if it is not."""

    @abstractmethod
    def launch(self, plan: Launch, inputs: Sequence[Array | None], into: Sequence[Array] | None = None) -> list[Array]:
        """Runs a kernel and returns its outputs, with None for those the plan leaves out.

        Only a framework with mutable arrays accepts `into`, the arrays to write to.
        """

    @abstractmethod
    def cast(self, x: Array, dtype: str) -> Array: ...

    @abstractmethod
    def bitcast(self, x: Array, dtype: str) -> Array:
        """Reinterprets the bytes. A change of item size scales the last axis."""

    @abstractmethod
    def full(self, shape: Sequence[int], value: float, dtype: str, like: Array) -> Array: ...

    @abstractmethod
    def arange(self, count: int, like: Array) -> Array: ...

    @abstractmethod
    def pad(self, x: Array, axis: int, before: int, after: int, value: float = 0) -> Array: ...

    @abstractmethod
    def narrow(self, x: Array, axis: int, start: int | Array, size: int) -> Array:
        """A slice whose start may be a traced value."""

    @abstractmethod
    def sum_by_index(self, rows: Array, index: Array, count: int) -> Array:
        """Row i of the result is the sum of the rows whose index is i."""

    @abstractmethod
    def add_rows(self, x: Array, index: Array, rows: Array) -> Array:
        """Adds `rows[b, n]` to `x[b, index[b, n]]`. It uses `x` up."""

    @abstractmethod
    def running_max(self, x: Array, axis: int) -> Array: ...

    @abstractmethod
    def exact_matmul(self, a: Array, b: Array) -> Array:
        """In fp32, even where `tf32_allowed`."""

    @abstractmethod
    def divide(self, a: Array, b: Array) -> Array:
        """fp32 division, correctly rounded."""

    @abstractmethod
    def einsum(self, equation: str, a: Array, b: Array) -> Array:
        """An fp32 product, at full precision unless `tf32_allowed`."""

    @abstractmethod
    def tf32_allowed(self) -> bool: ...

    @abstractmethod
    def scan(self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, count: int) -> tuple[Any, Any]:
        """Runs `carry, outputs = step(carry, index)` `count` times, and stacks each of the outputs."""

    def concat(self, arrays: Sequence[Array], axis: int) -> Array:
        """A dense result, which may be the only array given."""
        return self.dense(arrays[0]) if len(arrays) == 1 else self.xp.concat(list(arrays), axis=axis)

    def layouts(self, arrays: Iterable[Array | None]) -> Hashable:
        """All that a plan may depend on of these arrays."""
        return tuple([None if x is None else self.describe(x) for x in arrays])

    def launcher(self, plan: Launch) -> Callable[..., list[Array]]:
        """`launch`, for many calls on inputs of the same dtypes and device. It also takes any changed integers."""
        return lambda inputs, changes=None: self.launch(
            dataclasses.replace(plan, arguments={**plan.arguments, **changes}) if changes else plan, inputs
        )

    def starts_aligned(self, *arrays: Array) -> bool:  # noqa: ARG002
        """Whether their addresses are multiples of 16 bytes."""
        return True

    def copy(self, x: Array) -> Array:
        """Dense and aligned."""
        return x

    def for_tma(self, x: Array) -> Array:
        """A 16-bit [B, S, H, D], copied only if TMA cannot read it where it is."""
        return x if suits_tma(self.describe(x)) and self.starts_aligned(x) else self.copy(x)

    def columns(self, rows: Array, count: int, start: int, heads: int, channels: int) -> Array:
        """Of a dense array's first `count` rows along its last axis, some columns, as [1, count, heads, channels]."""
        part = rows.reshape((-1, rows.shape[-1]))[:count, start : start + heads * channels]
        return part.reshape((1, count, heads, channels))

    def switched_off(self) -> Collection[str]:
        """The vendor kernels that the user has turned off in the framework's own attention."""
        return ()

    def wants_determinism(self) -> bool:
        return False

    def dtype(self, x: Array) -> str:
        return self.dtype_name(x.dtype)

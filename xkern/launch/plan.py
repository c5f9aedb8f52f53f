"""A kernel launch as plain data, the same for every framework. Needs no Triton."""

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

P = ParamSpec("P")
Plan = TypeVar("Plan")

ITEM_SIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
RECENT = 32  # the most sizes that any cache holds plans for

# A call has three stages. Binding checks what no length changes, chooses the backend, and gives a `Bound`. That checks
# the sizes of some arrays, computes the launches' integers, and gives a `Run`. That allocates and launches, for any
# arrays with the same shapes and strides. Neither keeps an array.
Run = Callable[..., Any]
Bound = Callable[..., Run]


class ArraySpec(NamedTuple):
    """An array without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str

    @property
    def extent(self) -> int:
        """How many elements the view spans in memory."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class Output(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    zeroed: bool = False  # before the kernel starts
    reuses: str | None = None  # the input whose memory it takes over, and which nothing may read afterwards
    bitcast: str | None = None  # the dtype that it is about to be viewed as, which a launcher may give it at once


class Descriptor(NamedTuple):
    """How Hopper's TMA sees an array, and the block that it copies at once. It reads zeros outside `shape`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Launch:
    """A kernel's parameters go: input pointers, scalars, output pointers, constexprs.

    Launchers specialize on constexprs alone, so both frameworks compile the same code and a new
    length compiles nothing. The grid has one axis, the only one that may exceed 65,535.
    """

    kernel: str  # "module.function" under xkern.kernels
    programs: int
    arguments: Mapping[str, Any]  # scalars and constexprs, by name; np.float32 marks an fp32 scalar
    outputs: tuple[Output | None, ...]
    warps: int = 4
    stages: int = 1
    gluon: bool = False
    registers: int = 0  # that each thread of a Gluon kernel starts with, before its warpgroups share them out
    channels: int = 0  # if not 0, a Gluon kernel's products skip the padding past this many
    descriptors: Mapping[str, Descriptor] = field(default_factory=dict)  # for a Gluon kernel's parameters, by name


def planner(function: Callable[P, Plan]) -> Callable[P, Plan]:
    """Remembers the last plans of a pure function of layouts and options, for callers that hold none themselves."""
    return cast("Callable[P, Plan]", functools.lru_cache(maxsize=RECENT)(function))


class Recent(dict[Hashable, Any]):
    """Plans by their sizes. A model's layers repeat a few, and any others are planned again."""

    def keep(self, sizes: Hashable, plan: Plan) -> Plan:
        if len(self) >= RECENT:
            self.clear()
        self[sizes] = plan
        return plan


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*itertools.accumulate(shape[:0:-1], operator.mul, initial=1),)[::-1] if shape else ()


def dense_spec(shape: tuple[int, ...], dtype: str) -> ArraySpec:
    return ArraySpec(shape, dense_strides(shape), dtype)


def live_strides(array: ArraySpec) -> tuple[int, ...]:
    """The strides, with 0 for axes of one element, whose stride may be anything."""
    return tuple([0 if size == 1 else s for size, s in zip(array.shape, array.strides)])  # noqa: B905  (it is slow)


def suits_tma(x: ArraySpec) -> bool:
    """For 16-bit [B, S, H, D]. TMA needs strides of whole 16 bytes, like the address."""
    batch, row, head, channel = live_strides(x)
    return channel == 1 and (batch | row | head) % 8 == 0


def stride_unit(values: Iterable[int]) -> int:
    """8 if it divides all of `values`, else 1.

    Plans pass `value // unit` and kernels multiply it back, which proves to the compiler that
    wide loads are aligned. jax-triton offers no other way to say so.
    """
    return 8 if all(value % 8 == 0 for value in values) else 1


def named_strides(**arrays: ArraySpec) -> tuple[int, dict[str, Any]]:
    """For arrays [B, S, channels] or [B, S, H, channels]: a `stride_unit`, and the strides in it, named as `q_s`."""
    strides = {
        f"{name}_{axis}": n for name, x in arrays.items() for axis, n in zip("bsh", live_strides(x)[:-1], strict=False)
    }
    unit = stride_unit(strides.values())
    return unit, {name: n // unit for name, n in strides.items()}


def needs_int64(*extents: int) -> bool:
    # The margin covers masked lanes past the end of the last tile.
    return max(extents) >= 2**31 - 2**20

"""Judges code by its operations, whatever the values: does it treat each token of a shard alone?

The shard's length has a prime factor that no other size has, so an axis of tokens can be told by its size.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api._runtime import compat

_SMALLEST_PRIME = 53
_LONG = 2**30
# Beside the pointwise ops and those with a `dim`, these keep tokens apart as long as their axis stays.
_SAFE = frozenset(
    """view _unsafe_view _reshape_alias transpose permute t expand repeat squeeze unsqueeze stack alias detach clone
    _to_copy copy fill zero lift_fresh mm addmm bmm baddbmm mv embedding native_layer_norm _fused_rms_norm gelu
    softplus hardswish leaky_relu log_sigmoid_forward _prelu_kernel masked_fill floor_divide rsub complex polar
    view_as_real view_as_complex native_dropout bernoulli uniform normal""".split()  # noqa: SIM905
)
_SIZING = ("mul", "rmul", "add", "radd", "sub")
_FACTORIES = ("empty", "zeros", "ones", "full", "rand", "new_", "expand", "repeat")


def distinct_prime(least: int, sizes: Collection[int]) -> int:
    """One that divides none of the `sizes`."""
    numbers = itertools.count(max(least, _SMALLEST_PRIME))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(n for n in primes if all(size % n for size in sizes if size))


def watched(call: Any, owner: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """What the function does is held against the module `owner`, or against nobody."""
    if torch.compiler.is_dynamo_compiling() or call is None or (watch := call.watch) is None:
        return function(*args, **kwargs)
    is_first = owner is not None and not any(x is not None for x in watch.owners)
    watch.owners.append(owner)
    try:
        if not is_first:
            return function(*args, **kwargs)
        with watch, _Reads(watch):
            return function(*args, **kwargs)
    finally:
        watch.owners.pop()


def unwatched(call: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return watched(call, None, function, *args, **kwargs)


def outside(call: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`unwatched`, and with the watch off the dispatcher, so that attention runs as it will when it is recomputed."""
    if torch.compiler.is_dynamo_compiling() or call.watch is None:
        return function(*args, **kwargs)
    with compat.without_mode(call.watch):
        return unwatched(call, function, *args, **kwargs)


class Watch(compat.DispatchMode):
    def __init__(self, count: int, report: Callable[[Any, str], Any]) -> None:
        """`report` gets the module at fault, and what it does."""
        super().__init__()
        self.count, self.report = count, report
        self.owners: list[Any] = []

    @property
    def is_on(self) -> bool:
        return bool(self.owners) and self.owners[-1] is not None

    def object_to(self, deed: str) -> None:
        if self.is_on:
            self.report(self.owners[-1], deed)

    def axes(self, x: Any) -> list[int]:
        sizes = x.shape if isinstance(x, Tensor) else ()
        return [axis for axis, size in enumerate(sizes) if size and size % self.count == 0]

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or op.namespace != "aten":  # the probe judges another library's kernel by its values
            return op(*args, **kwargs)
        with self:  # inference mode hands over composite ops
            if torch.is_inference_mode_enabled() and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result, name = op(*args, **kwargs), op.overloadpacket.__name__.removesuffix("_")
        if not self._keeps_tokens_apart(op, name, compat.named_arguments(op, args, kwargs), result):
            self.object_to(f"uses {name} across the tokens")
        return result

    def _keeps_tokens_apart(self, op: Any, name: str, given: dict[str, Any], result: Any) -> bool:
        inputs = [x for x in compat.tree_leaves(given) if self.axes(x)]
        counts = [len(self.axes(x)) for x in compat.tree_leaves(result) if isinstance(x, Tensor) and x.numel()]
        if not inputs and not any(counts):  # one draw for a whole row would differ between the ranks
            return torch.Tag.nondeterministic_seeded not in op.tags
        if name.startswith(_FACTORIES):
            return max(counts, default=0) <= 1
        if not inputs or set(counts) - {1} or not (counts or isinstance(result, Tensor)):
            return False
        if torch.Tag.pointwise in op.tags or name in _SAFE or (name == "cat" and len(given["tensors"]) == 1):
            return True
        x = next(x for x in compat.tree_leaves(given) if isinstance(x, Tensor))
        if "indices" in given:
            spans = [1 if i is None or i.dtype != torch.bool else i.ndim for i in given["indices"]]
            indices = [i for i, span in zip(given["indices"], spans, strict=True) for _ in range(span)]
            touched = [axis for axis, i in enumerate(indices) if i is not None]
        elif "pad" in given:
            touched = [-1 - n // 2 for n, width in enumerate(given["pad"]) if width]
        elif (dims := given.get("dim", given.get("dims"))) not in (None, []):
            touched = compat.tree_leaves(dims)
        else:
            return False
        return not {axis % x.ndim for axis in touched} & {*self.axes(x)}


class _Reads(TorchFunctionMode):
    """Sees what never reaches the dispatcher: sizes, values read by Python, and a slice that takes all of a shard."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor_split and _cuts_nothing_off(args[1:2], self.watch.count):
            with compat.without_mode(self.watch):
                return func(*args, **(kwargs or {}))
        result, watch = func(*args, **(kwargs or {})), self.watch
        if not (watch.is_on and args and (axes := watch.axes(args[0]))):
            return result
        if func in (Tensor.tolist, Tensor.numpy):
            watch.object_to("reads the tokens' values")
        elif func in (Tensor.__getitem__, Tensor.__setitem__) and _picks(args[0], args[1], axes[0]):
            watch.object_to("picks tokens by their index")
        elif func is Tensor.size or func == Tensor.shape.__get__:  # type: ignore[attr-defined]
            return torch.Size(map(self._marked, result)) if isinstance(result, tuple) else self._marked(result)
        return result

    def _marked(self, size: int) -> int:
        return size if size % self.watch.count else _Count(size, self.watch)


def _cuts_nothing_off(given: tuple[Any, ...], count: int) -> bool:
    """Whether the only index is the shard's own length, as where a recurrence sets no tokens aside."""
    return given == ([count],) and isinstance(given[0][0], _Count)


def _picks(x: Tensor, index: Any, axis: int) -> bool:
    """On a long row, since a slice such as `:100` takes all of a short one. The dispatcher sees tensors as indices."""
    if any(isinstance(part, Tensor) for part in compat.tree_leaves(index)):
        return False
    return _LONG not in torch.empty((*x.shape[:axis], _LONG, *x.shape[axis + 1 :]), device="meta")[index].shape


class _Count(int):
    """A number of tokens. It may size an array, but a shard's says nothing of the sequence's."""

    watch: Watch

    def __new__(cls, value: int, watch: Watch) -> "_Count":
        count = super().__new__(cls, value)
        count.watch = watch
        return count

    def _apply(self, other: Any, name: str) -> Any:
        result = getattr(int, f"__{name}__")(self, other)
        if name in _SIZING and isinstance(other, int):
            return _Count(result, self.watch)
        if not (isinstance(other, _Count) or (isinstance(other, int) and other in (0, 1))):
            self.watch.object_to("goes by the number of tokens")
        return result


for _name in (*_SIZING, "lt", "le", "gt", "ge", "floordiv", "truediv", "rtruediv", "pow"):
    setattr(_Count, f"__{_name}__", functools.partialmethod(_Count._apply, name=_name))

"""A `shard_map` axis as the ring and the collectives use it."""

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_api._runtime.transforms import vary_over, varying_axes
from xkern.parallel.communicator import ALONE, Branch, Communicator, PendingTransfer, Route, Shift, Unpack

T = TypeVar("T")
AxisName = Hashable  # one mesh axis, or a tuple of them
_LARGEST_SELECTED = 2**25  # bytes
_LARGEST_COMBINED = 30 * 2**20  # XLA's default for xla_gpu_collective_permute_combine_threshold_bytes


def check_named(axis_name: AxisName | None) -> None:
    """A forgotten `axis_name` inside `shard_map` would silently treat one shard as the whole."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axis_name is None and axes:
        raise ValueError(f"axis_name is None; inside shard_map it must name the ranks' axis, out of {axes}")


def axis_size(axis_name: AxisName | None) -> int:
    if axis_name is None:
        return 1
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ValueError(f"axis_name is {axis_name!r}; it must name an axis of an enclosing shard_map") from None


def vary_with_ranks(tree: Any, axis_name: AxisName | None) -> Any:
    """As `vary_together`, and over the ranks too."""
    return vary_over(tree, varying_axes(tree, None if axis_name is None else lax.axis_index(axis_name)))


def find(axis_name: AxisName | None) -> Communicator:
    return ALONE if axis_name is None else AxisCommunicator(axis_name)


class AxisCommunicator(Communicator):
    has_loops = True

    def __init__(self, axis_name: AxisName) -> None:
        self.axis_name, self.size, self.rank = axis_name, lax.axis_size(axis_name), lax.axis_index(axis_name)

    def pack(self, arrays: Sequence[Array]) -> tuple[list[Array], Unpack]:
        """XLA hides one `ppermute` at a time, and runs the others beside nothing. It joins small ones by itself."""
        sizes = [x.size * x.dtype.itemsize for x in arrays]
        if len(arrays) == 1 or sum(sizes) <= _LARGEST_COMBINED:
            return list(arrays), list
        pieces = [x.reshape(-1).view(f"uint{8 * math.gcd(4, *sizes)}") for x in arrays]
        ends, like = np.cumsum([x.size for x in pieces])[:-1], [(x.dtype, x.shape) for x in arrays]

        def unpack(message: list[Array]) -> list[Array]:
            parts = jnp.split(message[0], ends)
            return [x.view(dtype).reshape(shape) for x, (dtype, shape) in zip(parts, like, strict=True)]

        return [jnp.concatenate(pieces)], unpack

    def shift(self, arrays: Sequence[Array], hops: int) -> PendingTransfer:
        (packed, unpack), targets = self.pack(arrays), [(n + hops) % self.size for n in range(self.size)]
        arriving = _pending([send(x, self.axis_name, targets) for x in packed])
        return lambda work: unpack(arriving(work))

    def shift_both(self, first: Shift, second: Shift) -> tuple[PendingTransfer, PendingTransfer]:
        if first[1] != second[1]:
            return self.shift(*first), self.shift(*second)
        wait, count, received = self.shift([*first[0], *second[0]], first[1]), len(first[0]), []

        def wait_for_first(work: Any) -> list[Array]:
            received.extend(wait(work))
            return received[:count]

        return wait_for_first, lambda _: received[count:]

    def start(self, route: Route, arrays: Sequence[Array]) -> PendingTransfer:
        if route.kind == "all_to_all":
            runs = None if route.ranks == self.size else np.arange(self.size).reshape(-1, route.ranks).tolist()
            received = lax.all_to_all(list(arrays), self.axis_name, 0, 0, axis_index_groups=runs, tiled=True)
        elif route.kind == "all_gather":
            received = lax.all_gather(list(arrays), self.axis_name, tiled=True)
        else:
            received = lax.psum_scatter(list(arrays), self.axis_name, tiled=True)
        return _pending(received) if route.overlapped else lambda _: received

    def together(self, arrays: Any) -> Any:
        return lax.optimization_barrier(arrays)

    def all_to_all(self, pieces: Array) -> Array:
        return lax.all_to_all(pieces, self.axis_name, 0, 0, tiled=True)

    def all_gather(self, piece: Array) -> Array:
        return lax.all_gather(piece, self.axis_name, tiled=True, to="invarying")

    def loop(self, count: int, turn: Callable[[Communicator, T], T], state: T, unroll: int) -> T:
        def body(state: T, number: Array) -> tuple[T, None]:
            inside = copy.copy(self)
            inside.rank = number * self.size + self.rank  # its place in the tables
            return turn(inside, state), None

        return lax.scan(body, state, jnp.arange(count, dtype=jnp.int32), unroll=unroll)[0]

    def mine(self, values: Sequence[int]) -> int | Array:
        if len(set(values)) == 1:
            return values[0]
        return jnp.asarray(values, np.min_scalar_type(max(values)))[self.rank].astype(jnp.int32)

    def run_mine(self, branches: Sequence[Branch], work: Callable[..., Any]) -> list[Any]:
        large = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(branches[0].operands)) > _LARGEST_SELECTED
        if len(branches) == 1 or large or len({jax.tree.structure(branch.operands) for branch in branches}) > 1:
            return [_switch(self, branch, work) for branch in branches]
        # On a GPU each switch makes the host wait for its index. Selecting small operands and results costs less.
        ranks = range(len(branches[0].bands))
        owners = [next((n for n, branch in enumerate(branches) if branch.bands[rank]), 0) for rank in ranks]
        bands, mine = [branches[n].bands[rank] for rank, n in enumerate(owners)], self.mine(owners)
        operands = jax.tree.map(functools.partial(lax.select_n, mine), *(branch.operands for branch in branches))
        result = _switch(self, Branch(bands, operands, branches[0].idle), work)
        return [
            jax.tree.map(functools.partial(jnp.where, mine == n), result, branch.idle())
            for n, branch in enumerate(branches)
        ]


def send(x: Array, axis_name: AxisName, targets: Sequence[int]) -> Array:
    """Rank r's `x` goes to rank `targets[r]`."""
    axes, places = _in_mesh_order(axis_name)
    return lax.ppermute(x, axes, [(places[rank], places[target]) for rank, target in enumerate(targets)])


def _pending(received: list[Array]) -> PendingTransfer:
    # Without the barrier XLA may run every transfer first, and hold the whole sequence.
    return lambda work: lax.optimization_barrier((received, work))[0]


def _in_mesh_order(axis_name: AxisName) -> tuple[tuple[Hashable, ...], list[int]]:
    """The axes in the mesh's order, and each rank's place in that order.

    `axis_index` counts through the axes in the order that they are named, but `ppermute` in the mesh's.
    """
    named = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    mesh = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in named]
    axes = (*mesh, *(axis for axis in named if axis not in mesh))  # the rest are vmap's
    places = np.arange(lax.axis_size(axes)).reshape([lax.axis_size(axis) for axis in axes])
    return axes, places.transpose([axes.index(axis) for axis in named]).ravel().tolist()


def _switch(comm: Communicator, branch: Branch, work: Callable[..., Any]) -> Any:
    distinct = list(dict.fromkeys(branch.bands))
    cases = [branch.idle if band is None else functools.partial(work, band, *branch.operands) for band in distinct]
    if len(distinct) == 1:
        return cases[0]()
    return lax.switch(comm.mine([distinct.index(band) for band in branch.bands]), cases)

"""Turns a rank's contiguous shard [B, rows, ...] into its shard of a layout and back, inside `shard_map`."""

import jax.numpy as jnp
from jax import Array, lax

from jax_api._runtime.communicator import AxisName, send


def multiple(layout: str, size: int) -> int:
    """Of the whole length, for these functions."""
    return {"contiguous": size, "zigzag": 2 * size, "striped": size * size}[layout]


def into_layout(x: Array, layout: str, axis_name: AxisName) -> Array:
    size = lax.axis_size(axis_name)
    if layout == "contiguous" or size == 1 or x.size == 0:
        return x
    if layout == "striped":
        by_rank = x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(1, 2)
        return lax.all_to_all(by_rank, axis_name, 1, 1, tiled=True).reshape(x.shape)
    halves = [send(half, axis_name, _owners(size, parity)) for parity, half in enumerate(jnp.split(x, 2, 1))]
    return jnp.concatenate(_swapped_on_odd_ranks(halves, axis_name), 1)


def out_of_layout(x: Array, layout: str, axis_name: AxisName) -> Array:
    size = lax.axis_size(axis_name)
    if layout == "contiguous" or size == 1 or x.size == 0:
        return x
    if layout == "striped":
        by_rank = lax.all_to_all(x.reshape(len(x), size, -1, *x.shape[2:]), axis_name, 1, 1, tiled=True)
        return by_rank.swapaxes(1, 2).reshape(x.shape)
    halves = enumerate(_swapped_on_odd_ranks(jnp.split(x, 2, 1), axis_name))
    return jnp.concatenate([send(x, axis_name, [*map(_owners(size, n).index, range(size))]) for n, x in halves], 1)


def _owners(size: int, parity: int) -> list[int]:
    """The zigzag rank of each even or each odd chunk. Every rank has one of either."""
    return [min(chunk, 2 * size - 1 - chunk) for chunk in range(parity, 2 * size, 2)]


def _swapped_on_odd_ranks(halves: list[Array], axis_name: AxisName) -> list[Array]:
    """An odd rank's earlier chunk is the odd one."""
    is_odd = lax.axis_index(axis_name) % 2 == 1
    return [jnp.where(is_odd, halves[1], halves[0]), jnp.where(is_odd, halves[0], halves[1])]

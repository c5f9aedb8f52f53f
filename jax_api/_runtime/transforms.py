"""What makes an op built on custom calls behave under `vmap` and `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_api._runtime import compat


def varying_axes(*trees: Any) -> frozenset[Any]:
    return frozenset().union(*(compat.varying(x) for x in jax.tree.leaves(trees)))


def vary_over(tree: Any, axes: frozenset[Any]) -> Any:
    def vary(x: jax.Array) -> jax.Array:
        missing = axes - varying_axes(x)
        return jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying") if missing else x

    return jax.tree.map(vary, tree)


def vary_like(tree: Any, *others: Any) -> Any:
    return vary_over(tree, varying_axes(*others))


def vary_together(tree: Any) -> Any:
    """Outside a `custom_vjp`, this makes JAX sum the gradient of a replicated operand, and of no other."""
    return vary_like(tree, tree)


def _with_mapped_axis(size: int, batched: Any, arguments: Any) -> Any:
    return jax.tree.map(
        lambda x, mapped: x if mapped else jnp.broadcast_to(x, (size, *x.shape)), list(arguments), list(batched)
    )


def over_leading_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """One launch under `vmap`, for a function whose arrays all take any leading axes."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> Any:
        results = wrapped(*_with_mapped_axis(size, batched, arguments))
        return results, jax.tree.map(lambda _: True, results)

    return wrapped


def over_batch_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """One launch under `vmap`, for a function whose arrays all start with the first one's batch axis, or with 1."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(size: int, batched: Any, *arguments: Any) -> Any:
        mapped = _with_mapped_axis(size, batched, arguments)
        batch = jax.tree.leaves(mapped)[0].shape[1]

        def fold(x: jax.Array) -> jax.Array:
            return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

        results = wrapped(*jax.tree.map(fold, mapped))
        unfolded = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)
        return unfolded, jax.tree.map(lambda _: True, results)

    return wrapped

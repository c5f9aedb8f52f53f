"""From dropout's seed to its draws. They are made before any op is partitioned, so they follow their tokens."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_api._runtime import communicator
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import JaxFramework, framework_for
from xkern.attention.spec import Operands, Spec
from xkern.parallel import dropout


def with_draws(
    operands: Operands, spec: Spec, seed: Any, axis_name: AxisName | None, broadcast: bool = False
) -> Operands:
    """With `broadcast`, all sequences and heads drop the same pairs."""
    if not spec.dropout:
        return operands
    if seed is None:
        raise ValueError("seed is None; with dropout it must be an integer, such as jax.random.bits(key)")
    fw, shapes = framework_for(operands.q), (operands.q.shape[:3], operands.k.shape[:2])
    q_draws, k_draws = _draws(fw, shapes, spec, axis_name, broadcast, _words(dropout.checked_seed(fw, seed)))
    return operands._replace(q_draws=q_draws, k_draws=k_draws)


def _words(seed: Any) -> Any:
    if not isinstance(seed, Array):
        return np.array([seed]).astype("<i8").view("<i4")
    if seed.dtype.itemsize == 8:
        return seed[None].view("int32")
    return jnp.stack([seed.astype("int32"), -(seed < 0).astype("int32")])


@functools.partial(jax.jit, static_argnums=range(5))
def _draws(fw: JaxFramework, shapes: Any, spec: Spec, axis_name: AxisName | None, broadcast: bool, seed: Array) -> Any:
    def draw(shape: tuple[int, ...]) -> Array:
        distinct = (1, shape[1], 1)[: len(shape)] if broadcast else shape
        return jnp.broadcast_to(dropout.draws(fw, seed, distinct, spec, comm.size, comm.rank, False), shape)

    comm = communicator.find(axis_name)
    return tuple(map(draw, shapes))

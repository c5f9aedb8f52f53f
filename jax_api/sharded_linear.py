"""Linear attention and its short convolution for global arrays, `shard_map` included."""

import functools
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api._runtime import linear_ops
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import framework_for
from jax_api._runtime.placement import Placement, place, ring_axes
from jax_api.sharded import ORDERS
from xkern import docstrings, validate
from xkern.backends import requested
from xkern.linear.spec import Convolution, Options, Recurrence, required
from xkern.parallel.halo import CONVOLUTION
from xkern.parallel.handover import RECURRENCE
from xkern.parallel.layouts import chunks_per_rank
from xkern.parallel.pieces import Op
from xkern.scalars import plain_scalars


@docstrings.recurrence
@plain_scalars
def sharded_gated_delta_rule(
    q: Array, k: Array, v: Array, g: Array, beta: Array, *,
    mesh: Mesh | AbstractMesh, axis_name: AxisName, spec: P | None = None, order: str = "natural",
    layout: str = "contiguous", seq_len: int | None = None,
    scale: float | None = None, normalize_qk: bool = False, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """`gated_delta_rule` of global arrays, with the sequence spread over a mesh axis. Any length will do."""
    options = Options(return_state, backend, layout, seq_len, scale=scale, normalize_qk=normalize_qk)
    return _run(
        RECURRENCE,
        Recurrence(q, k, v, g, required("beta", beta), initial_state, segment_ids),
        options,
        mesh,
        axis_name,
        spec,
        order,
    )


@docstrings.recurrence
@plain_scalars
def sharded_linear_attention(
    q: Array, k: Array, v: Array, g: Array | None = None, *,
    mesh: Mesh | AbstractMesh, axis_name: AxisName, spec: P | None = None, order: str = "natural",
    layout: str = "contiguous", seq_len: int | None = None,
    scale: float | None = None, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """`linear_attention` of global arrays, with the sequence spread over a mesh axis. Any length will do."""
    options = Options(return_state, backend, layout, seq_len, scale=scale)
    return _run(
        RECURRENCE, Recurrence(q, k, v, g, None, initial_state, segment_ids), options, mesh, axis_name, spec, order
    )


@docstrings.conv
@plain_scalars
def sharded_causal_conv(
    x: Array, weight: Array, bias: Array | None = None, *,
    mesh: Mesh | AbstractMesh, axis_name: AxisName, spec: P | None = None, order: str = "natural",
    layout: str = "contiguous", seq_len: int | None = None,
    activation: str | None = None, segment_ids: Array | None = None,
    initial_state: Array | None = None, return_state: bool = False, backend: str | None = None,
) -> Any:  # fmt: skip
    """`causal_conv` of global arrays, with the sequence spread over a mesh axis. Any length will do."""
    options = Options(return_state, backend, layout, seq_len, activation=activation)
    return _run(
        CONVOLUTION, Convolution(x, weight, bias, initial_state, segment_ids), options, mesh, axis_name, spec, order
    )


def _run(op: Op, x: Any, options: Options, mesh: Any, axis_name: AxisName, spec: P | None, order: str) -> Any:
    ring = ring_axes(mesh, axis_name)
    x.check(framework_for(x[0]), options, 1)
    validate.one_of("order", order, ORDERS)
    where = place(x[0], x[0], mesh, ring, spec)
    if where.of_type(AxisType.Manual):
        raise NotImplementedError(f"inside a shard_map, split the sequence there too, and call the parallel {op.name}")
    # Every piece has the same work, so rows in their natural order stay where they are.
    options = options._replace(
        backend=requested(options.backend, x.backends), layout=options.layout if order == "ring" else "contiguous"
    )
    if order == "ring" and x[0].shape[1] % (multiple := where.size(ring) * chunks_per_rank(options.layout)):
        raise validate.wrong_shape(x._fields[0], x[0], f"a multiple of {multiple} long, as to_ring_order makes it")
    return linear_ops.results_of(functools.partial(_over_mesh, op, options, where), x, options)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _over_mesh(op: Op, options: Options, where: Placement, x: Any) -> tuple[Array, ...]:
    inputs, outputs = linear_ops.axes_of(x, tokens="s")
    by_letter = {"b": where.batch or None, "s": where.ring, "h": where.heads or None}
    specs = jax.tree.map(lambda axes: P(*map(by_letter.get, axes)), (inputs, outputs[: 1 + options.return_state]))
    size, padding = x[0].shape[1], -x[0].shape[1] % where.size(where.ring)
    options = options._replace(seq_len=size) if padding and options.seq_len is None else options

    def compute(x: Any) -> tuple[Array, ...]:
        mesh = jax.sharding.get_abstract_mesh() if explicit else where.mesh
        padded = jax.tree.map(lambda y, axes: framework_for(y).pad(y, 1, 0, padding * ("s" in axes)), x, inputs)

        def on_rank(x: Any) -> tuple[Array, ...]:
            result = linear_ops.run(op, x, options, where.ring)
            return result if options.return_state else (result,)

        out, *state = jax.shard_map(on_rank, mesh=mesh, in_specs=specs[:1], out_specs=specs[1])(padded)
        return out[:, :size], *state

    if not (explicit := where.of_type(AxisType.Explicit)):
        return compute(x)
    # Padding moves rows between devices, which only Auto axes allow.
    batch, tokens, heads = (*jax.typeof(x[0]).sharding.spec, None, None, None)[:3]
    given, mesh = {"b": batch, "s": tokens, "h": heads}, where.mesh.abstract_mesh
    shardings = tuple(NamedSharding(mesh, P(*map(given.get, axes))) for axes in outputs[: 1 + options.return_state])
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(compute, axes=explicit, out_sharding=shardings)(x)

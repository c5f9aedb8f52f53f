"""Which axes of a mesh `sharded_attention` splits its work over."""

import math
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api._runtime import compat
from jax_api._runtime.communicator import AxisName
from jax_api._runtime.partitioning import names
from xkern import validate

Names = tuple[Any, ...]


def ring_axes(mesh: Mesh | AbstractMesh, axis_name: AxisName) -> Names:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise validate.wrong_type("mesh", mesh, "a Mesh")
    ring = names(axis_name)
    if not ring or not set(ring) <= set(mesh.axis_names):
        raise validate.invalid("axis_name", axis_name, f"among the mesh's axes, {mesh.axis_names}")
    return ring


def batch_and_heads(spec: P, mesh: Mesh | AbstractMesh, ring: Names) -> tuple[Names, Names]:
    if not isinstance(spec, P):
        raise validate.wrong_type("spec", spec, "a PartitionSpec")
    batch, tokens, heads, *rest = map(names, (*spec, None, None, None))
    if len(spec) > 4 or any(rest) or tokens not in ((), ring):
        raise validate.invalid("spec", spec, f"over [B, S, H, D], with S over {ring} or nothing, and D whole")
    if len({*batch, *heads} & ({*mesh.axis_names} - {*ring})) < len(batch + heads):
        raise validate.invalid("spec", spec, f"made of the mesh's axes {mesh.axis_names}, each once")
    return batch, heads


class Placement(NamedTuple):
    """The mesh axes over which the sequence, the batch and the heads are split."""

    mesh: Mesh | AbstractMesh
    ring: Names
    batch: Names
    heads: Names

    def size(self, axes: Names) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def of_type(self, kind: AxisType) -> Names:
        return tuple(name for name, x in zip(self.mesh.axis_names, self.mesh.axis_types, strict=True) if x == kind)


def place(q: Array, k: Array, mesh: Mesh | AbstractMesh, ring: Names, spec: P | None) -> Placement:
    if (outer := jax.sharding.get_abstract_mesh()).manual_axes:
        if outer.shape != mesh.shape:
            raise validate.invalid("mesh", mesh, f"that of the enclosing shard_map, {outer}")
        if set(ring) & set(outer.manual_axes):
            raise ValueError(
                f"the enclosing shard_map has already split {ring}; leave that out of its axis_names, "
                "or call parallel_attention on the shards"
            )
        mesh = outer
    taken = {*ring, *outer.manual_axes, *compat.axes_of_vmap()}
    traced = isinstance(q, jax.core.Tracer)
    if spec is not None:
        parts = batch_and_heads(spec, mesh, ring)
    else:
        sharding = jax.typeof(q).sharding if traced else getattr(q, "sharding", None)
        entries = (*sharding.spec, None, None, None) if isinstance(sharding, NamedSharding) else (None,) * 3
        parts = names(entries[0]), names(entries[2])
    found = Placement(mesh, ring, *(tuple(a for a in x if a in mesh.axis_names and a not in taken) for x in parts))
    if spec is None:
        return _guessed(found, [x for x in found.of_type(AxisType.Auto) if traced and x not in taken], q, k)
    if q.shape[0] % found.size(found.batch) or q.shape[2] % found.size(found.heads):
        raise validate.wrong_shape("q", q, f"one that {spec} divides")
    return found


def _guessed(found: Placement, hidden: list[Any], q: Array, k: Array) -> Placement:
    """Under jit, an Auto axis does not show what it shards. Splitting the work over it is right in any case."""
    for axis in hidden:
        if q.shape[0] % found.size((*found.batch, axis)) == 0 and not (axis == hidden[-1] and len(hidden) > 1):
            found = found._replace(batch=(*found.batch, axis))
        elif k.shape[2] % found.size((*found.heads, axis)) == 0:
            found = found._replace(heads=(*found.heads, axis))
    return found

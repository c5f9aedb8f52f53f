"""`parallel_attention` for global arrays in natural order, `shard_map` included."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, Unpack, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import framework_for
from jax_api._runtime.segments import spoiled, with_signed_ids
from jax_api.attention import SegmentIds, attend, from_ring_order, parsed, to_ring_order
from xkern import validate
from xkern.attention.spec import DEFAULT_BLOCK_SIZE, ROLES, Operands, ParallelKeywords, Sparse, Spec
from xkern.launch.plan import cdiv
from xkern.parallel.attention import check, check_strategy
from xkern.parallel.layouts import chunks_per_rank, pad_image_blocks
from xkern.scalars import plain_scalars


@overload
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    return_lse: Literal[False] = False,
    **_: Unpack[ParallelKeywords[Array]],
) -> Array: ...
@overload
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    return_lse: Literal[True],
    **_: Unpack[ParallelKeywords[Array]],
) -> tuple[Array, Array]: ...
@overload
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    return_lse: bool,
    **_: Unpack[ParallelKeywords[Array]],
) -> Array | tuple[Array, Array]: ...
@plain_scalars
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    strategy: str = "ring",
    ulysses_size: int | None = None,
    wire: str | None = None,
    sparse: Sparse | None = None,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | Array | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Array | None = None,
    block_size: int = DEFAULT_BLOCK_SIZE,
    sinks: Array | None = None,
    key_bias: Array | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` with the sequence spread over the mesh axis `axis_name`. Any length will do.

    The last `joint_len` rows are text that every rank holds.
    """
    operands, spec = parsed(locals())
    ring = ring_axes(mesh, axis_name)
    check(framework_for(q), operands, spec, 1)
    check_strategy(spec, math.prod(mesh.shape[axis] for axis in ring))
    operands, too_large = with_signed_ids(operands)
    out, lse = _sharded(_Placement.of(q, k, mesh, ring), spec, operands)
    out, lse = spoiled(out, lse, too_large)
    return (out, lse) if return_lse else out


def ring_axes(mesh: Mesh | AbstractMesh, axis_name: AxisName) -> tuple[Any, ...]:
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise validate.wrong_type("mesh", mesh, "a Mesh")
    names = _names(axis_name)
    if not names or not set(names) <= set(mesh.axis_names):
        raise validate.invalid("axis_name", axis_name, f"among the mesh's axes, {mesh.axis_names}")
    return names


def _names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


class _Placement(NamedTuple):
    """The mesh axes over which the sequence, the batch and the heads are split."""

    mesh: Mesh | AbstractMesh
    ring: tuple[Any, ...]
    batch: tuple[Any, ...]
    heads: tuple[Any, ...]

    def count(self, axes: tuple[Any, ...]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def explicit(self) -> tuple[Any, ...]:
        kinds = zip(self.mesh.axis_names, self.mesh.axis_types, strict=True)
        return tuple(name for name, kind in kinds if kind == AxisType.Explicit)

    @staticmethod
    def of(q: Array, k: Array, mesh: Mesh | AbstractMesh, ring: tuple[Any, ...]) -> "_Placement":
        traced = isinstance(q, jax.core.Tracer)
        sharding = jax.typeof(q).sharding if traced else getattr(q, "sharding", None)
        spec = (*sharding.spec, None, None, None) if isinstance(sharding, NamedSharding) else (None,) * 3
        batch, heads = (tuple(a for a in _names(spec[i]) if a in mesh.axis_names and a not in ring) for i in (0, 2))
        place = _Placement(mesh, ring, batch, heads)
        # Under jit, an Auto axis does not show what it shards. Splitting the work over it is right in any case.
        hidden = [axis for axis in mesh.axis_names if traced and axis not in (*ring, *place.explicit)]
        for axis in hidden:
            if q.shape[0] % place.count((*place.batch, axis)) == 0 and not (axis == hidden[-1] and len(hidden) > 1):
                place = place._replace(batch=(*place.batch, axis))
            elif k.shape[2] % place.count((*place.heads, axis)) == 0:
                place = place._replace(heads=(*place.heads, axis))
        return place


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sharded(place: _Placement, spec: Spec, operands: Operands) -> tuple[Array, Array]:
    compute = functools.partial(_pad_run_and_crop, place, spec)
    if not place.explicit:
        return compute(operands)
    # Padding and reordering move rows between devices, which only Auto axes allow.
    axes = (*jax.typeof(operands.q).sharding.spec, None, None, None)
    shardings = tuple(NamedSharding(place.mesh.abstract_mesh, x) for x in (P(*axes[:3]), P(axes[0], axes[2], axes[1])))
    with jax.sharding.use_abstract_mesh(place.mesh.abstract_mesh):
        return jax.sharding.auto_axes(compute, axes=place.explicit, out_sharding=shardings)(operands)


def _pad_run_and_crop(place: _Placement, spec: Spec, operands: Operands) -> tuple[Array, Array]:
    size, text, layout = place.count(place.ring), spec.joint_len, spec.layout
    q_length, k_length = (x.shape[1] - text for x in operands[:2])
    multiple = size * chunks_per_rank(layout) * (1 if operands.block_mask is None else spec.block_size)
    q_padding, k_padding = -q_length % multiple, -k_length % multiple
    if q_length == k_length and spec.seq_len is None:
        spec = dataclasses.replace(spec, seq_len=q_length)
    elif q_length != k_length and (q_padding or k_padding):
        if spec.sparse_method:
            raise validate.wrong_shape("k", operands.k, f"as long as q, or both multiples of {multiple}, for sparse")
        operands = _with_segment_ids(operands, spec, q_padding != k_padding)
    if operands.block_mask is not None:
        operands = operands._replace(block_mask=_pad_mask(operands.block_mask, spec, (q_length, k_length), multiple))
    operands = _with_divisible_heads(operands, place.count(place.heads))

    def shard(x: Array, pad_value: int) -> Array:
        """[B, ranks, rows, ...], with a copy of the text for each rank."""
        length = x.shape[1] - text
        padded = framework_for(x).pad(x[:, :length], 1, 0, -length % multiple, pad_value)
        image = to_ring_order(padded, size, layout).reshape(x.shape[0], size, padded.shape[1] // size, *x.shape[2:])
        copies = jnp.broadcast_to(x[:, None, length:], (x.shape[0], size, text, *x.shape[2:]))
        return jnp.concatenate([image, copies], axis=2)

    def unshard(x: Array) -> Array:
        image = x[:, :, : x.shape[2] - text]
        flat = image.reshape(x.shape[0], size * image.shape[2], *x.shape[3:])
        return jnp.concatenate(
            [from_ring_order(flat, size, layout, seq_len=q_length), x[:, 0, image.shape[2] :]], axis=1
        )

    def on_rank(arrays: dict[str, Array]) -> tuple[Array, Array]:
        mine = {name: x[:, 0] if ROLES[name].is_sharded else x for name, x in arrays.items()}
        out, lse = attend(Operands(**mine), spec, place.ring)
        return out[:, None], lse.mT[:, None]

    given = operands.given()
    specs = {name: _partition(place, ROLES[name].axes, x.shape) for name, x in given.items()}
    mesh = jax.sharding.get_abstract_mesh() if place.explicit else place.mesh
    ring = jax.shard_map(on_rank, mesh=mesh, in_specs=(specs,), out_specs=P(*specs["q"][:4]))
    out, lse = ring({name: shard(x, ROLES[name].padding) if ROLES[name].is_sharded else x for name, x in given.items()})
    return unshard(out), unshard(lse).mT


def _partition(place: _Placement, axes: tuple[str, ...], shape: tuple[int, ...]) -> P:
    """An axis of size 1 broadcasts. A token axis has become two, of which the first runs over the ranks."""
    entries: list[Any] = []
    for axis, size in zip(axes, shape, strict=True):
        split = {"batch": place.batch, "heads": place.heads}.get(axis) if size != 1 else None
        entries += (place.ring, None) if axis in ("queries", "keys") else (split or None,)
    return P(*entries)


def _with_divisible_heads(operands: Operands, parts: int) -> Operands:
    """Key heads that cannot be split into `parts` are repeated for each query head."""
    heads, kv_heads = operands.q.shape[2], operands.k.shape[2]
    if kv_heads % parts == 0:
        return operands
    grouped = {name: x for name, x in operands.given().items() if ROLES[name].travels and x.shape[2:3] == (kv_heads,)}
    return operands._replace(**{name: jnp.repeat(x, heads // kv_heads, 2) for name, x in grouped.items()})


def _with_segment_ids(operands: Operands, spec: Spec, diagonal_moves: bool) -> Operands:
    """Where one `seq_len` cannot describe the padding of both q and k, segment ids do."""
    if diagonal_moves and (spec.causal or spec.left >= 0 or spec.right >= 0):
        must = "as far from a multiple of the ring's chunks as q, under causal or window"
        raise validate.wrong_shape("k", operands.k, must)
    if operands.q_ids is None:
        operands = operands._replace(
            q_ids=jnp.zeros(operands.q.shape[:2], jnp.int32), k_ids=jnp.zeros(operands.k.shape[:2], jnp.int32)
        )
    return operands


def _pad_mask(mask: Array, spec: Spec, lengths: tuple[int, int], multiple: int) -> Array:
    text_blocks = cdiv(spec.joint_len, spec.block_size)
    for axis, length in zip((2, 3), lengths, strict=True):
        mask = pad_image_blocks(
            framework_for(mask), mask, axis, cdiv(length, multiple) * multiple // spec.block_size, text_blocks
        )
    return mask

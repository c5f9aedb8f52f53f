"""Ring attention for global arrays in natural order, `shard_map` included."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api import _ranks
from jax_api._framework import framework_for
from jax_api._segments import spoiled, with_signed_ids
from jax_api._vendors import VENDORS
from jax_api.attention import SegmentIds, from_ring_order, run, to_ring_order
from xkern import validate
from xkern.backends import requested
from xkern.launch.plan import cdiv
from xkern.ops.attention.options import Inputs, Options, check, parse_segments, parse_window
from xkern.ring.layouts import chunks_per_rank, pad_image_blocks
from xkern.scalars import plain_scalars


@plain_scalars
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: _ranks.AxisName,
    layout: str = "contiguous",
    seq_len: int | None = None,
    joint_len: int = 0,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: SegmentIds = None,
    block_mask: Array | None = None,
    block_size: int = 128,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` with the sequence spread over the mesh axis `axis_name`. Any length will do.

    The last `joint_len` rows are text that every rank holds.
    """
    ring = ring_axes(mesh, axis_name)
    validate.flag("return_lse", return_lse)
    inputs = Inputs(q, k, v, *parse_segments(segment_ids), block_mask)
    backend = requested(backend, VENDORS.backends)
    options = Options(
        causal, scale, *parse_window(window), softcap, block_size, layout, seq_len, joint_len, backend, deterministic
    )
    check(framework_for(q), inputs, options, 1)
    inputs, too_large = with_signed_ids(inputs)
    out, lse = _sharded(_Placement.of(q, k, mesh, ring), options, inputs)
    out, lse = spoiled(out, lse, too_large)
    return (out, lse) if return_lse else out


def ring_axes(mesh: Mesh | AbstractMesh, axis_name: _ranks.AxisName) -> tuple[Any, ...]:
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
def _sharded(place: _Placement, options: Options, inputs: Inputs) -> tuple[Array, Array]:
    compute = functools.partial(_pad_run_and_crop, place, options)
    if not place.explicit:
        return compute(inputs)
    # Padding and reordering move rows between devices, which only Auto axes allow.
    spec = (*jax.typeof(inputs.q).sharding.spec, None, None, None)
    shardings = tuple(NamedSharding(place.mesh.abstract_mesh, x) for x in (P(*spec[:3]), P(spec[0], spec[2], spec[1])))
    with jax.sharding.use_abstract_mesh(place.mesh.abstract_mesh):
        return jax.sharding.auto_axes(compute, axes=place.explicit, out_sharding=shardings)(inputs)


def _pad_run_and_crop(place: _Placement, options: Options, inputs: Inputs) -> tuple[Array, Array]:
    size, text, layout = place.count(place.ring), options.joint_len, options.layout
    q_length, k_length = (x.shape[1] - text for x in inputs[:2])
    multiple = size * chunks_per_rank(layout) * (1 if inputs.block_mask is None else options.block_size)
    q_padding, k_padding = -q_length % multiple, -k_length % multiple
    if q_length == k_length and options.seq_len is None:
        options = options._replace(seq_len=q_length)
    elif q_length != k_length and (q_padding or k_padding):
        inputs = _with_segment_ids(inputs, options, q_padding != k_padding)
    if inputs.block_mask is not None:
        inputs = inputs._replace(block_mask=_pad_mask(inputs.block_mask, options, (q_length, k_length), multiple))
    if inputs.k.shape[2] % place.count(place.heads):
        repeats = inputs.q.shape[2] // inputs.k.shape[2]
        inputs = inputs._replace(k=jnp.repeat(inputs.k, repeats, 2), v=jnp.repeat(inputs.v, repeats, 2))

    def shard(x: Array | None, pad_value: int) -> Any:
        if x is None:
            return None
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

    def on_rank(shards: list[Any], mask: Array | None) -> tuple[Array, Array]:
        q, k, v, q_ids, k_ids = jax.tree.map(lambda x: x[:, 0], shards)
        out, lse = run(Inputs(q, k, v, q_ids, k_ids, mask), options, place.ring, True)
        return out[:, None], lse.mT[:, None]

    batch, heads, mask = place.batch or None, place.heads or None, inputs.block_mask
    rows, ids = P(batch, place.ring, None, heads), P(batch, place.ring)
    mask_spec = P() if mask is None else P(batch if mask.shape[0] > 1 else None, heads if mask.shape[1] > 1 else None)
    mesh = jax.sharding.get_abstract_mesh() if place.explicit else place.mesh
    ring = jax.shard_map(on_rank, mesh=mesh, in_specs=([rows] * 3 + [ids] * 2, mask_spec), out_specs=rows)
    out, lse = ring([shard(x, fill) for x, fill in zip(inputs[:5], (0, 0, 0, -1, -1), strict=True)], mask)
    return unshard(out), unshard(lse).mT


def _with_segment_ids(inputs: Inputs, options: Options, diagonal_moves: bool) -> Inputs:
    """Where one `seq_len` cannot describe the padding of both q and k, segment ids do."""
    if diagonal_moves and (options.causal or options.left >= 0 or options.right >= 0):
        must = "as far from a multiple of the ring's chunks as q, under causal or window"
        raise validate.wrong_shape("k", inputs.k, must)
    if inputs.q_ids is None:
        inputs = inputs._replace(
            q_ids=jnp.zeros(inputs.q.shape[:2], jnp.int32), k_ids=jnp.zeros(inputs.k.shape[:2], jnp.int32)
        )
    return inputs


def _pad_mask(mask: Array, options: Options, lengths: tuple[int, int], multiple: int) -> Array:
    text_blocks = cdiv(options.joint_len, options.block_size)
    for axis, length in zip((2, 3), lengths, strict=True):
        mask = pad_image_blocks(
            framework_for(mask), mask, axis, cdiv(length, multiple) * multiple // options.block_size, text_blocks
        )
    return mask

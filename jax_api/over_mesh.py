"""Pads global arrays, runs attention on their shards under `shard_map`, and crops the result."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_api._runtime import reorder
from jax_api._runtime.framework import framework_for
from jax_api._runtime.placement import Placement
from jax_api.attention import SAVED_NAME, attend, check
from xkern import validate
from xkern.attention.block import Result
from xkern.attention.spec import ROLES, Operands, Spec
from xkern.launch.plan import cdiv
from xkern.parallel.call import Arrays
from xkern.parallel.layouts import chunks_per_rank, pad_image_blocks


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def attend_over_mesh(
    where: Placement, spec: Spec, order: str, return_lse: bool, operands: Operands
) -> tuple[Array, ...]:
    compute = functools.partial(_pad_run_and_crop, where, spec, order, return_lse)
    if not (explicit := where.of_type(AxisType.Explicit)):
        return compute(operands)
    # Padding moves rows between devices, which only Auto axes allow.
    axes, mesh = (*jax.typeof(operands.q).sharding.spec, None, None, None), where.mesh.abstract_mesh
    shardings = tuple(NamedSharding(mesh, x) for x in (P(*axes[:3]), P(axes[0], axes[2], axes[1])))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(compute, axes=explicit, out_sharding=shardings[: 1 + return_lse])(operands)


def length_multiple(where: Placement, spec: Spec, operands: Operands) -> int:
    """Of a sequence's length, for it to split into the ring's chunks."""
    block = 1 if operands.block_mask is None else spec.block_size
    return where.size(where.ring) * chunks_per_rank(spec.layout) * block


def _pad_run_and_crop(
    where: Placement, spec: Spec, order: str, return_lse: bool, operands: Operands
) -> tuple[Array, ...]:
    size, text, multiple = where.size(where.ring), spec.joint_len, length_multiple(where, spec, operands)
    layout = spec.layout if order == "natural" else "contiguous"  # into which the rows are yet to be moved
    operands, spec = _hiding_the_padding(operands, spec, multiple)
    given, fw = _with_divisible_heads(operands, where.size(where.heads)).given(), framework_for(operands.q)
    lengths = {name: x.shape[1] - text for name, x in given.items() if ROLES[name].is_sharded}

    def padded(name: str) -> Array:
        """Striping may need more padding than the ring, which then comes last in every shard."""
        padding = -lengths[name] % math.lcm(multiple, reorder.multiple(layout, size))
        x = given[name][:, : lengths[name]]
        if padding and where.of_type(AxisType.Manual):  # there JAX cannot differentiate a pad under `auto_axes`
            return jnp.concatenate([x, jnp.full((len(x), padding, *x.shape[2:]), ROLES[name].padding, x.dtype)], 1)
        return fw.pad(x, 1, 0, padding, ROLES[name].padding)

    def on_rank(shards: Arrays, whole: Arrays, known: Any = None) -> Any:
        """The output and the LSE, each as the sequence's rows and the text's; and both as attention gave them."""
        mine = dict(whole)
        for name, x in shards.items():
            rows = reorder.into_layout(x, layout, where.ring)[:, : cdiv(lengths[name], multiple) * multiple // size]
            mine[name] = jnp.concatenate([rows, whole[name]], axis=1) if text else rows
        check(Operands(**mine), spec, where.ring)
        out, lse = attend(Operands(**mine), spec, where.ring, known and Result(known[0], known[1].mT))
        count, both = out.shape[1] - text, (out, lse.mT)
        extra = shards["q"].shape[1] - count
        wanted = both[: 1 + return_lse]
        sequences = [reorder.out_of_layout(fw.pad(x[:, :count], 1, 0, extra), layout, where.ring) for x in wanted]
        # Not an empty text, on whose gradient XLA crashes inside another `shard_map`.
        return [(rows, x[:, count:] if text else None) for rows, x in zip(sequences, wanted, strict=True)], both

    shards = {name: padded(name) for name in lengths}
    whole = {name: x for name, x in given.items() if name not in shards}
    whole |= {name: given[name][:, length:] for name, length in lengths.items() if text}
    results, q_length = _on_every_rank(where, on_rank, shards, whole), lengths["q"]
    # Each rank has computed the text's rows, and the first one's serve.
    out, *lse = (fw.concat([x[:, :q_length], texts[:, :text]], 1) if text else x[:, :q_length] for x, texts in results)
    return out, *(x.mT for x in lse)


def _hiding_the_padding(operands: Operands, spec: Spec, multiple: int) -> tuple[Operands, Spec]:
    q_length, k_length = (x.shape[1] - spec.joint_len for x in operands[:2])
    q_padding, k_padding = -q_length % multiple, -k_length % multiple
    if q_length == k_length and spec.seq_len is None:
        spec = dataclasses.replace(spec, seq_len=q_length)
    elif q_length != k_length and (q_padding or k_padding):
        if spec.sparse_method:
            raise validate.wrong_shape("k", operands.k, f"as long as q, or both multiples of {multiple}, for sparse")
        operands = _with_segment_ids(operands, spec, q_padding != k_padding)
    if operands.block_mask is not None:
        operands = operands._replace(block_mask=_pad_mask(operands.block_mask, spec, (q_length, k_length), multiple))
    return operands, spec


def _on_every_rank(where: Placement, on_rank: Any, shards: Arrays, whole: Arrays) -> Any:
    split = {name: _partition(where, name, x.shape, where.ring) for name, x in shards.items()}
    same = {name: _partition(where, name, x.shape, None) for name, x in whole.items()}
    mesh = jax.sharding.get_abstract_mesh() if where.of_type(AxisType.Explicit) else where.mesh
    specs, rows = (split, same), P(*split["q"][:3])
    if outer := where.of_type(AxisType.Manual):
        inner = functools.partial(jax.shard_map, mesh=mesh, axis_names={*mesh.axis_names} - {*outer})
        return _with_own_gradient(inner, on_rank, specs, rows)(shards, whole)
    return jax.shard_map(on_rank, mesh=mesh, in_specs=specs, out_specs=rows)(shards, whole)[0]


def _with_own_gradient(shard_map: Any, on_rank: Any, specs: tuple[Any, Any], rows: P) -> Any:
    """JAX cannot lower the gradient of one `shard_map` inside another, so each pass gets a map of its own."""
    run = shard_map(on_rank, in_specs=specs, out_specs=rows)

    def forward(*arrays: Arrays) -> Any:
        results, known = jax.tree.map(lambda x: checkpoint_name(x, SAVED_NAME), run(*arrays))
        return results, (arrays, known)

    def pull_back(arrays: Any, known: Any, grads: Any) -> Any:
        gradients = jax.vjp(lambda *x: on_rank(*x, known)[0], *arrays)[1](grads)
        return tuple(
            {name: x if ROLES[name].differentiable else None for name, x in part.items()} for part in gradients
        )

    function = jax.custom_vjp(lambda *arrays: run(*arrays)[0])
    backward = shard_map(pull_back, in_specs=(specs, rows, rows), out_specs=specs)
    function.defvjp(forward, lambda saved, grads: backward(*saved, grads))
    return function


def _partition(where: Placement, name: str, shape: tuple[int, ...], ring: Any) -> P:
    """An axis of size 1 broadcasts."""
    by_size = {"batch": where.batch, "heads": where.heads}
    pairs = zip(ROLES[name].axes, shape, strict=True)
    return P(*(ring if x in ("queries", "keys") else (size != 1 and by_size.get(x)) or None for x, size in pairs))


def _with_divisible_heads(operands: Operands, parts: int) -> Operands:
    """Key heads are repeated until they can be split into `parts`."""
    kv_heads = operands.k.shape[2]
    if (repeats := parts // math.gcd(kv_heads, parts)) == 1:
        return operands
    grouped = {name: x for name, x in operands.given().items() if ROLES[name].travels and x.shape[2:3] == (kv_heads,)}
    return operands._replace(**{name: jnp.repeat(x, repeats, 2) for name, x in grouped.items()})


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

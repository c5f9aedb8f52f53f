"""`parallel_attention` for global arrays, `shard_map` included."""

from typing import Any

from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.dropout import with_draws
from jax_api._runtime.framework import framework_for
from jax_api._runtime.placement import place, ring_axes
from jax_api._runtime.segments import spoiled, with_signed_ids
from jax_api.attention import SegmentIds, parsed
from jax_api.over_mesh import attend_over_mesh, length_multiple
from xkern import docstrings, validate
from xkern.attention.spec import DEFAULT_BLOCK_SIZE, Sparse
from xkern.parallel.attention import check, check_strategy
from xkern.parallel.layouts import to_ring_order
from xkern.scalars import plain_scalars

ORDERS = ("natural", "ring")


@docstrings.attention_over_mesh
@plain_scalars
def sharded_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mesh: Mesh | AbstractMesh,
    axis_name: AxisName,
    strategy: str = "ring",
    spec: P | None = None,
    order: str = "natural",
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
    dropout: float = 0.0,
    seed: int | Array | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` of global arrays, with the sequence spread over a mesh axis. Any length will do."""
    return run_over_mesh(locals())


def run_over_mesh(arguments: dict[str, Any], broadcast_dropout: bool = False) -> Any:
    (operands, options), mesh, order = parsed(arguments), arguments["mesh"], arguments["order"]
    (q, k), return_lse, ring = operands[:2], arguments["return_lse"], ring_axes(mesh, arguments["axis_name"])
    check(fw := framework_for(q), operands, options, 1)
    validate.one_of("order", order, ORDERS)
    where, text = place(q, k, mesh, ring, arguments["spec"]), options.joint_len
    check_strategy(options, where.size(ring))
    for name, x in {"q": q, "k": k}.items() if order == "ring" else ():
        if (x.shape[1] - text) % (multiple := length_multiple(where, options, operands)):
            raise validate.wrong_shape(name, x, f"a multiple of {multiple} long, as to_ring_order makes it")

    def in_ring_order(x: Array) -> Array:
        image = to_ring_order(fw, x[:, : x.shape[1] - text], where.size(ring), options.layout, 1, 0)
        return fw.concat([image, x[:, x.shape[1] - text :]], 1)

    operands, too_large = with_signed_ids(with_draws(operands, options, arguments["seed"], None, broadcast_dropout))
    if options.dropout and order == "ring":
        operands = operands._replace(q_draws=in_ring_order(operands.q_draws), k_draws=in_ring_order(operands.k_draws))
    results = attend_over_mesh(where, options, order, return_lse or too_large is not None, operands)
    if too_large is not None:
        results = spoiled(results[0], results[1], too_large)
    return results if return_lse else results[0]

"""`parallel_attention` for global arrays, `shard_map` included."""

from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jax_api._runtime.communicator import AxisName
from jax_api._runtime.framework import framework_for
from jax_api._runtime.placement import place, ring_axes
from jax_api._runtime.segments import spoiled, with_signed_ids
from jax_api.attention import SegmentIds, parsed
from jax_api.over_mesh import attend_over_mesh, length_multiple
from xkern import docstrings, validate
from xkern.attention.spec import DEFAULT_BLOCK_SIZE, Sparse
from xkern.parallel.attention import check, check_strategy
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
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Array | tuple[Array, Array]:
    """`attention` of global arrays, with the sequence spread over a mesh axis. Any length will do."""
    operands, options = parsed(locals())
    ring = ring_axes(mesh, axis_name)
    check(framework_for(q), operands, options, 1)
    validate.one_of("order", order, ORDERS)
    where = place(q, k, mesh, ring, spec)
    check_strategy(options, where.size(ring))
    for name, x in {"q": q, "k": k}.items() if order == "ring" else ():
        if (x.shape[1] - joint_len) % (multiple := length_multiple(where, options, operands)):
            raise validate.wrong_shape(name, x, f"a multiple of {multiple} long, as to_ring_order makes it")
    operands, too_large = with_signed_ids(operands)
    results = attend_over_mesh(where, options, order, return_lse or too_large is not None, operands)
    if too_large is not None:
        results = spoiled(results[0], results[1], too_large)
    return results if return_lse else results[0]

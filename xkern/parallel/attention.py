"""Attention over a sequence that any number of ranks share. Both front-ends enter here."""

from collections.abc import Collection

from xkern import backends, validate
from xkern.attention import local
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.checks import check_operands, check_spec
from xkern.attention.select import offered
from xkern.attention.spec import Operands, Spec
from xkern.framework import Framework
from xkern.launch.plan import cdiv
from xkern.parallel import backward as backward_pass
from xkern.parallel import forward as forward_pass
from xkern.parallel import layouts
from xkern.parallel.communicator import Communicator
from xkern.parallel.ring import RingExchange
from xkern.parallel.shards import Shards


def forward(fw: Framework, comm: Communicator, operands: Operands, spec: Spec) -> Result:
    operands = _in_kernel_types(fw, operands)
    if _is_one_block(comm, spec):
        return local.forward(fw, operands, spec)
    shards = Shards(fw, comm, operands, spec, backward=False)
    return forward_pass.forward(shards, RingExchange(comm, shards.schedule, shards.keys))


def backward(
    fw: Framework,
    comm: Communicator,
    operands: Operands,
    spec: Spec,
    result: ResultAndGrad,
    unwanted: Collection[str] = (),
) -> Gradients:
    """`unwanted` are the backends that were switched off during the forward pass."""
    operands = _in_kernel_types(fw, operands)
    if _is_one_block(comm, spec):
        return local.backward(fw, operands, spec, result, unwanted)
    shards = Shards(fw, comm, operands, spec, backward=True, unwanted=unwanted)
    return backward_pass.backward(shards, RingExchange(comm, shards.schedule, shards.keys), result)


def _is_one_block(comm: Communicator, spec: Spec) -> bool:
    return comm.size == 1 and spec.seq_len is None and not spec.joint_len


def _in_kernel_types(fw: Framework, operands: Operands) -> Operands:
    if operands.q_ids is not None:
        dtype = "int64" if {"int64", "uint32"} & {fw.dtype(operands.q_ids), fw.dtype(operands.k_ids)} else "int32"
        operands = operands._replace(q_ids=fw.cast(operands.q_ids, dtype), k_ids=fw.cast(operands.k_ids, dtype))
    if operands.scale_array is not None:
        operands = operands._replace(scale_array=fw.cast(operands.scale_array, "float32"))
    return operands


def check(fw: Framework, operands: Operands, spec: Spec, world_size: int) -> None:
    if spec.backend is not None:
        backends.check_backend(spec.backend, offered(fw))
    check_operands(fw, operands)
    check_spec(spec)
    sizes = {"q": operands.q.shape[1] - spec.joint_len, "k": operands.k.shape[1] - spec.joint_len}
    if sizes["q"] < 0 or sizes["k"] < 0:
        raise validate.invalid("joint_len", spec.joint_len, f"at most {min(sizes.values()) + spec.joint_len}")
    if world_size > 1 and spec.layout == "zigzag":
        for name, size in sizes.items():
            if size % 2:
                must = "an even number of sharded rows in the zigzag layout"
                raise validate.wrong_shape(name, getattr(operands, name), must)
    if spec.seq_len is not None:
        if sizes["q"] != sizes["k"]:
            raise validate.invalid("seq_len", spec.seq_len, "None when q and k differ in length")
        if spec.seq_len > sizes["q"] * world_size:
            raise validate.invalid("seq_len", spec.seq_len, f"at most {sizes['q'] * world_size}")
    if operands.block_mask is not None:
        _check_block_mask(operands, spec, world_size, sizes)


def _check_block_mask(operands: Operands, spec: Spec, world_size: int, sizes: dict[str, int]) -> None:
    mask, block, text = operands.block_mask, spec.block_size, spec.joint_len
    if world_size > 1 and spec.layout == "striped":
        raise validate.invalid("layout", "striped", "'contiguous' or 'zigzag' when block_mask is given")
    multiple = block * layouts.chunks_per_rank(spec.layout) if world_size > 1 else block
    for name, size in sizes.items():
        if (world_size > 1 or text) and size % multiple:
            must = f"a multiple of {multiple} sharded rows, such as {cdiv(size, multiple) * multiple}"
            raise validate.wrong_shape(name, getattr(operands, name), f"{must}, to line up with block_mask")
    allowed = [tuple(cdiv(size * world_size + text, block) for size in sizes.values())]
    if spec.seq_len is not None and (text == 0 or spec.seq_len % block == 0):
        allowed.append((cdiv(spec.seq_len + text, block),) * 2)
    batch, _, heads, _ = operands.q.shape
    if mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads) or tuple(mask.shape[2:]) not in allowed:
        rows, columns = allowed[-1]
        raise validate.wrong_shape("block_mask", mask, f"[{batch} or 1, {heads} or 1, {rows}, {columns}]")

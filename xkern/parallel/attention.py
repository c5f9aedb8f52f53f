"""Attention over a sequence that any number of ranks share. Both front-ends enter here."""

import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from xkern import backends, validate
from xkern.attention import documents, estimate, local
from xkern.attention.block import Context, Gradients, Problem, Result, ResultAndGrad
from xkern.attention.checks import check_operands, check_spec
from xkern.attention.select import offered, refuse_early
from xkern.attention.spec import STRATEGIES, Operands, Spec
from xkern.framework import Framework
from xkern.launch.plan import cdiv
from xkern.parallel import all_gather, cached, cost, layouts, ring, ulysses, wire
from xkern.parallel.call import Arrays, Call
from xkern.parallel.communicator import Communicator

NO_CACHED_GRADIENT = "attention over a cache has no gradient"
_BY_NAME = {"ring": ring, "ulysses": ulysses, "hybrid": ulysses, "all_gather": all_gather}
_ALONE = Context()
_log = logging.getLogger("xkern")


def forward(fw: Framework, comm: Communicator, operands: Operands, spec: Spec, wants_lse: bool = True) -> Result:
    """An LSE that is not wanted may be None."""
    operands = _in_kernel_types(fw, operands)
    if spec.positions:
        return cached.forward(fw, comm, operands, spec)
    if comm.size == 1 and spec.seq_len is None and not (spec.joint_len or spec.wire or spec.sparse_method):
        return local.forward(fw, operands, spec, _ALONE)  # the same as below, in less host time
    strategy, call, arrays = _start(fw, comm, operands, spec, is_backward=False)
    return strategy.forward(call._replace(wants_lse=wants_lse), arrays)


def backward(
    fw: Framework,
    comm: Communicator,
    operands: Operands,
    spec: Spec,
    result: ResultAndGrad,
    unwanted: Collection[str] = (),
) -> Gradients:
    """`unwanted` are the backends that were switched off during the forward pass."""
    if spec.positions:
        raise NotImplementedError(NO_CACHED_GRADIENT)
    strategy, call, arrays = _start(fw, comm, _in_kernel_types(fw, operands), spec, is_backward=True)
    arrays |= {name: x for name, x in result._asdict().items() if x is not None}
    grads = strategy.backward(call._replace(context=Context(unwanted)), arrays)
    if (bias := operands.key_bias) is not None and grads["key_bias"].shape != bias.shape:
        grads["key_bias"] = fw.cast(fw.xp.sum(grads["key_bias"], axis=2, keepdims=True), fw.dtype(bias))
    return grads


def _start(
    fw: Framework, comm: Communicator, operands: Operands, spec: Spec, is_backward: bool
) -> tuple[Any, Call, Arrays]:
    q, k, v, bias, name = operands.q, operands.k, operands.v, operands.key_bias, "ring"
    has_work = 0 not in (*q.shape, *k.shape)
    if spec.sparse_method and has_work:
        # One rank swaps with itself only to drop its padding, and to join its text.
        name = "ring" if comm.size == 1 and spec.seq_len is None and not spec.joint_len else "ulysses"
        spec = dataclasses.replace(spec, ulysses_size=comm.size)
    elif spec.strategy != "ring" and comm.size > 1 and has_work:
        name, ulysses_size = cost.choose(cost.work_of(fw, operands, spec, comm.size, is_backward))
        spec = dataclasses.replace(spec, ulysses_size=ulysses_size)
    if spec.strategy in ("auto", "hybrid"):
        _log.debug("strategy %s", f"hybrid, ulysses_size={spec.ulysses_size}" if name == "hybrid" else name)
    if name != "ring":
        refuse_early(fw, Problem(operands, spec, fw.dtype(q), fw.target(q), (), k.shape[1], False, is_backward))
        if bias is not None and bias.shape[2] < k.shape[2]:  # key heads part ways, and each takes a copy along
            operands = operands._replace(key_bias=fw.xp.broadcast_to(fw.cast(bias, "float32"), k.shape[:3]))
    call = Call(fw, comm, spec, (k.shape[3], v.shape[3]))
    return _BY_NAME[name], call, wire.encode(call, operands.given())


def _in_kernel_types(fw: Framework, operands: Operands) -> Operands:
    if operands.q_ids is not None:
        q_ids, k_ids = documents.in_one_type(fw, operands.q_ids, operands.k_ids)
        operands = operands._replace(q_ids=q_ids, k_ids=k_ids)
    if operands.scale_array is not None:
        operands = operands._replace(scale_array=fw.cast(operands.scale_array, "float32"))
    return operands


def check(fw: Framework, operands: Operands, spec: Spec, world_size: int) -> None:
    if spec.backend is not None:
        backends.check_backend(spec.backend, offered(fw))
    check_operands(fw, operands, spec)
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
    if spec.sparse_method:
        _check_sparse(fw, operands, spec)


def _check_sparse(fw: Framework, operands: Operands, spec: Spec) -> None:
    estimate.check(fw, operands.q, operands.k, None, None, estimate.Options.of(spec))
    if operands.block_mask is not None:
        raise ValueError("sparse and block_mask are both given; a call takes one of them")
    if spec.strategy not in ("auto", "ulysses"):
        raise validate.invalid("strategy", spec.strategy, "'ulysses' or 'auto' when sparse is given")
    if spec.seq_len == 0:
        raise validate.invalid("seq_len", 0, "at least 1 when sparse is given")


def check_strategy(spec: Spec, world_size: int) -> None:
    validate.one_of("strategy", spec.strategy, STRATEGIES)
    validate.one_of("wire", spec.wire, (None, *wire.WIRE_FORMATS))
    if (size := spec.ulysses_size) is not None:
        validate.integer("ulysses_size", size, 1)
        if world_size % size:
            raise validate.invalid("ulysses_size", size, f"a divisor of {world_size}, the rank count")
        if size != {"ring": 1, "all_gather": 1, "ulysses": world_size}.get(spec.strategy, size):
            raise validate.invalid("ulysses_size", size, f"None for the strategy {spec.strategy!r}; 'hybrid' takes any")
    if spec.strategy == "hybrid" and spec.layout == "striped" and world_size > 1 and size not in (1, world_size):
        raise validate.invalid("layout", "striped", "'contiguous' or 'zigzag' for the strategy 'hybrid'")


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

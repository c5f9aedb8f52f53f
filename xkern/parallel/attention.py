"""Attention over a sequence that any number of ranks share. Both front-ends enter here."""

import dataclasses
import logging
from collections.abc import Callable, Collection
from typing import Any

from xkern import backends, validate
from xkern.attention import checks, documents, estimate, local
from xkern.attention.block import Gradients, Result, ResultAndGrad
from xkern.attention.problem import Context
from xkern.attention.select import Selector, offered
from xkern.attention.spec import STRATEGIES, Operands, Spec
from xkern.framework import Framework
from xkern.launch.plan import cdiv
from xkern.parallel import cached, cost, heads, layouts, wire
from xkern.parallel.all_gather import AllGather
from xkern.parallel.call import Arrays, AttentionPass
from xkern.parallel.communicator import Communicator
from xkern.parallel.ring import Ring
from xkern.parallel.ulysses import Ulysses

NO_CACHED_GRADIENT = "attention over a cache has no gradient"
_BY_NAME: dict[str, Any] = {"ring": Ring, "ulysses": Ulysses, "hybrid": Ulysses, "all_gather": AllGather}
_FORWARD, _BACKWARD = Context(), Context(backward=True)
_log = logging.getLogger("xkern")


def forward(fw: Framework, comm: Communicator, operands: Operands, spec: Spec) -> Result:
    return plan_forward(bind(fw, operands, spec), comm, operands, spec)(operands)


def backward(fw: Framework, comm: Communicator, operands: Operands, spec: Spec, result: ResultAndGrad) -> Gradients:
    return plan_backward(bind(fw, operands, spec), comm, operands, spec)(operands, result)


def bind(fw: Framework, operands: Operands, spec: Spec, unwanted: Collection[str] = ()) -> Selector:
    """For all sizes, `seq_len` and `joint_len` among them. `"auto"` passes over the `unwanted` backends."""
    return Selector(fw, _in_kernel_types(fw, operands), spec, unwanted)


def bind_alone(selector: Selector, comm: Communicator, example: Operands, spec: Spec) -> Callable[..., Any] | None:
    """`check_sizes` and `plan_forward` in less host time, for a call that is one block as it stands."""
    if not _is_local(comm, spec) or _in_kernel_types(selector.fw, example) is not example:
        return None
    return local.bind_forward(selector, spec, lambda operands: check_sizes(operands, spec, 1))


def plan_forward(
    selector: Selector, comm: Communicator, operands: Operands, spec: Spec, wants_lse: bool = True
) -> Callable[..., Result]:
    """An LSE that is not wanted may be None. Where `can_keep` holds, the result also takes a dict to fill."""
    fw, typed = selector.fw, _in_kernel_types(selector.fw, operands)
    if typed is operands and _is_local(comm, spec):
        return local.plan_forward(selector, operands, spec, _FORWARD)  # the same as below, in less host time
    if spec.positions:
        over_cache = cached.plan_forward(selector, comm, typed, spec)
        return over_cache if typed is operands else lambda operands: over_cache(_in_kernel_types(fw, operands))
    strategy, call, arrays_of = _plan(selector, comm, operands, spec, _FORWARD, wants_lse)
    return lambda operands, *kept: strategy.forward(wire.encode(call, arrays_of(operands)), *kept)


def plan_backward(selector: Selector, comm: Communicator, operands: Operands, spec: Spec) -> Callable[..., Gradients]:
    """The result takes the operands, a `ResultAndGrad`, and whatever the forward pass kept in their place."""
    fw = selector.fw
    if spec.positions:
        raise NotImplementedError(NO_CACHED_GRADIENT)
    if _is_local(comm, spec) and _in_kernel_types(fw, operands) is operands:
        return local.plan_backward(selector, operands, spec, _BACKWARD)
    strategy, call, arrays_of = _plan(selector, comm, operands, spec, _BACKWARD)

    def run(operands: Operands, result: ResultAndGrad, *kept: Arrays) -> Gradients:
        arrays = arrays_of(operands) if kept else wire.encode(call, arrays_of(operands))
        grads = strategy.backward(arrays | {name: x for name, x in result._asdict().items() if x is not None}, *kept)
        if (bias := operands.key_bias) is not None and grads["key_bias"].shape != bias.shape:
            grads["key_bias"] = fw.cast(fw.xp.sum(grads["key_bias"], axis=2, keepdims=True), fw.dtype(bias))
        return grads

    return run


def can_keep(fw: Framework, comm: Communicator, operands: Operands, spec: Spec) -> bool:
    """Whether the backward pass can use what the forward pass swapped. A shared key head would cost memory."""
    name, size = choice = _choose(fw, comm, operands, spec, False)
    if comm.size == 1 or _BY_NAME[name] is not Ulysses or choice != _choose(fw, comm, operands, spec, True):
        return False
    return heads.split_heads(operands.q.shape[2], operands.k.shape[2], size).repeats == 1


def _is_local(comm: Communicator, spec: Spec) -> bool:
    return comm.size == 1 and spec.seq_len is None and not (spec.joint_len or spec.wire or spec.sparse_method)


def _choose(fw: Framework, comm: Communicator, operands: Operands, spec: Spec, is_backward: bool) -> cost.Choice:
    has_work = 0 not in (*operands.q.shape, *operands.k.shape)
    if spec.sparse_method and has_work:
        # One rank swaps with itself only to drop its padding, and to join its text.
        is_whole = comm.size == 1 and spec.seq_len is None and not spec.joint_len
        return cost.Choice("ring" if is_whole else "ulysses", comm.size)
    if spec.strategy != "ring" and comm.size > 1 and has_work:
        return cost.choose(cost.work_of(fw, operands, spec, comm.size, is_backward))
    return cost.Choice("ring", 1)


def _plan(
    selector: Selector, comm: Communicator, operands: Operands, spec: Spec, context: Context, wants_lse: bool = True
) -> tuple[Any, AttentionPass, Callable[[Operands], Arrays]]:
    """The strategy, its pass, and what turns the operands into its arrays."""
    fw, (name, size) = selector.fw, _choose(selector.fw, comm, operands, spec, context.backward)
    if spec.strategy in ("auto", "hybrid"):
        _log.debug("strategy %s", f"hybrid, ulysses_size={size}" if name == "hybrid" else name)
    if name != "ring":
        selector.candidates(operands, operands.k.shape[1], context)  # a named backend refuses before any transfer
        spec = dataclasses.replace(spec, ulysses_size=size)

    def arrays_of(operands: Operands) -> Arrays:
        arrays, k, bias = _in_kernel_types(fw, operands).given(), operands.k, operands.key_bias
        if name != "ring" and bias is not None and bias.shape[2] < k.shape[2]:  # each key head takes a copy along
            arrays["key_bias"] = fw.xp.broadcast_to(fw.cast(bias, "float32"), k.shape[:3])
        return arrays

    call = AttentionPass(selector, comm, spec, (operands.k.shape[3], operands.v.shape[3]), context, wants_lse)
    return _BY_NAME[name](call, arrays_of(operands)), call, arrays_of


def _in_kernel_types(fw: Framework, operands: Operands) -> Operands:
    if operands.q_ids is not None:
        q_ids, k_ids = documents.in_one_type(fw, operands.q_ids, operands.k_ids)
        if q_ids is not operands.q_ids or k_ids is not operands.k_ids:
            operands = operands._replace(q_ids=q_ids, k_ids=k_ids)
    if operands.scale_array is not None:
        operands = operands._replace(scale_array=fw.cast(operands.scale_array, "float32"))
    return operands


def check(fw: Framework, operands: Operands, spec: Spec, world_size: int) -> None:
    if spec.backend is not None:
        backends.check_backend(spec.backend, offered(fw))
    checks.check_types(fw, operands, spec)
    checks.check_spec(spec)
    check_sizes(operands, spec, world_size)
    if spec.sparse_method:
        _check_sparse(fw, operands, spec)


def check_sizes(operands: Operands, spec: Spec, world_size: int) -> None:
    """The part of `check` that a bound call repeats."""
    checks.check_sizes(operands, spec)
    if world_size == 1 and spec.seq_len is None and not spec.joint_len and operands.block_mask is None:
        return
    checks.check_lengths(spec)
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
    if spec.sparse_method and spec.seq_len == 0:
        raise validate.invalid("seq_len", 0, "at least 1 when sparse is given")


def _check_sparse(fw: Framework, operands: Operands, spec: Spec) -> None:
    estimate.check(fw, operands.q, operands.k, None, None, estimate.Options.of(spec))
    if operands.block_mask is not None:
        raise ValueError("sparse and block_mask are both given; a call takes one of them")
    if spec.strategy not in ("auto", "ulysses"):
        raise validate.invalid("strategy", spec.strategy, "'ulysses' or 'auto' when sparse is given")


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

"""Attention as `torch.library` ops. Their schemas, gradients and agreement follow from `Spec` and `Operands`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import communicator, recording
from torch_api._runtime.agreement import describe
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define, eager_function, is_direct, needs_grad
from torch_api._runtime.replay import replayable
from xkern.attention.block import ResultAndGrad
from xkern.attention.spec import OPTIONS, ROLES, Operands, Spec
from xkern.parallel import attention
from xkern.parallel.communicator import ALONE, Communicator

_NAMES = (*ROLES, "group", *OPTIONS)
_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    str: "str",
    int | None: "SymInt?",
    float | None: "float?",
    str | None: "str?",
}
FORWARD, _BACKWARD = "ring_attention or parallel_attention", "attention's backward pass"
_AS_USERS_SAY = {"q_ids": "segment_ids", "k_ids": "the keys' segment_ids", "left": "window[0]", "right": "window[1]"}


def _parameter(name: str) -> str:
    if name == "group":
        return "str? group"
    if name in ROLES:
        return f"Tensor? {name}" if name in Operands._field_defaults else f"Tensor {name}"
    (field,) = (field for field in dataclasses.fields(Spec) if field.name == name)
    return f"{_SCHEMA_TYPES[field.type]} {name}"


_PARAMETERS = ", ".join(map(_parameter, _NAMES))
_RESULT_AND_GRAD = "Tensor out, Tensor lse, Tensor grad, Tensor? lse_grad"


def settings(q: Tensor) -> tuple[Any, ...]:
    """The global state that decides what a call launches."""
    return TORCH.wants_determinism(), TORCH.switched_off(), q.dtype is torch.float32 and TORCH.tf32_allowed()


def attend(operands: Operands, spec: Spec, group: str | None, wants_lse: bool) -> tuple[Tensor, Tensor]:
    if is_direct(operands):
        # The ring's LSEs never travel, so its ranks need not agree on this.
        wants_lse |= spec.strategy == "ring"
        comm = _connect(FORWARD, operands, spec, group, False, wants_lse)
        return attention.forward(TORCH, comm, operands, spec, wants_lse)
    if group is None:
        return _attention(*_flat(operands, spec, group))
    return _ring(*_flat(operands, spec, group), needs_grad(*operands.differentiable().values()))


def resume(operands: Operands, spec: Spec, group: str | None, known: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attaches the backward pass to the output and LSE that an earlier forward pass gave."""
    return _resume(*_flat(operands, spec, group), known)


def _flat(operands: Operands, spec: Spec, group: str | None) -> list[Any]:
    return [group if x == "group" else getattr(operands if x in ROLES else spec, x) for x in _NAMES]


def _parse(arguments: Sequence[Any]) -> tuple[Operands, Spec, str | None]:
    given = dict(zip(_NAMES, arguments, strict=False))
    group, operands = given.pop("group"), Operands(*[given.pop(name) for name in ROLES])
    return operands, Spec(**given), group


def _connect(
    function: str, operands: Operands, spec: Spec, group: str | None, requires_grad: bool, wants_lse: bool = True
) -> Communicator:
    if group is None:
        return ALONE
    comm = recording.recorded(communicator.find(group))
    arguments = operands._asdict() | vars(spec)
    if spec.positions:  # the ranks' caches may differ in size
        function, arguments["q_positions"] = "parallel_cached_attention", arguments.pop("q_ids")
        arguments |= {name: repr(tuple(x.shape[2:])) for name, x in operands.given().items() if ROLES[name].travels}
    shared = ("block_mask", "sinks", "scale_array", *["q"] * spec.positions) if function != _BACKWARD else ()
    same = {f"the values of {x.removesuffix('_array')}": arguments[x] for x in shared if arguments[x] is not None}
    arguments = {_AS_USERS_SAY.get(name, name): x for name, x in arguments.items()}
    comm.agree(describe(function, arguments | {"requires_grad": requires_grad, "return_lse": wants_lse}), same)
    return comm


@replayable(settings, group_at=_NAMES.index("group"))
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands, spec, group = _parse(arguments)
    comm = _connect(FORWARD, operands, spec, group, any(arguments[len(_NAMES) :]))
    return tuple(attention.forward(TORCH, comm, operands, spec))


def _fake(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _dim = q.shape
    return q.new_empty((batch, length, heads, v.shape[3])), q.new_empty((batch, heads, length), dtype=torch.float32)


@replayable(settings, group_at=5 + _NAMES.index("group"))
def _backward(
    out: Tensor, lse: Tensor, grad: Tensor, lse_grad: Any, switched_off: str, *arguments: Any
) -> tuple[Tensor, ...]:
    operands, spec, group = _parse(arguments)
    comm, result = _connect(_BACKWARD, operands, spec, group, True), ResultAndGrad(out, lse, grad, lse_grad)
    return tuple(attention.backward(TORCH, comm, operands, spec, result, switched_off.split()).values())


def _fake_backward(
    _out: Any, _lse: Any, _grad: Any, _lse_grad: Any, _switched_off: str, *arguments: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _parse(arguments)[0].differentiable().values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    operands, ctx.spec, ctx.group = _parse(inputs)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *operands)
    ctx.switched_off = " ".join(TORCH.switched_off())  # `sdpa_kernel` usually surrounds the forward pass alone


def _define(name: str, extra: str, compute: Any, ordered: bool) -> tuple[Any, Any]:
    """The op, and its gradient."""
    signature = f"{name}_gradients({_RESULT_AND_GRAD}, str switched_off, {_PARAMETERS}) -> Tensor[]"
    backward = define(signature, lambda *arguments: list(_backward(*arguments)), _fake_backward, ordered=ordered)

    def gradients(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *saved = ctx.saved_tensors
        operands, grad = Operands(*saved), torch.zeros_like(out) if grad is None else grad
        grads = backward(out, lse, grad, lse_grad, ctx.switched_off, *_flat(operands, ctx.spec, ctx.group))
        by_name = dict(zip(operands.differentiable(), grads, strict=True))
        return tuple(map(by_name.get, (*_NAMES, "requires_grad")[: len(ctx.needs_input_grad)]))

    signature = f"{name}({_PARAMETERS}{extra}) -> (Tensor, Tensor)"
    return define(signature, compute, _fake, _save, gradients, ordered=ordered), gradients


# Two ops, so that compilers stay free to drop or recompute attention on one rank.
_attention, _ = _define("attention", "", _forward, ordered=False)
_ring, _gradients = _define("ring_attention", ", bool requires_grad", _forward, ordered=True)
_resume = eager_function("resumed_attention", lambda *given: tuple(x.detach() for x in given[-1]), _save, _gradients)

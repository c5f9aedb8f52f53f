"""Attention as `torch.library` ops, for whatever traces a call. Their schemas follow from `Spec` and `Operands`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import attention_plans, communicator, compat
from torch_api._runtime.attention_plans import SIZES, resized, settings
from torch_api._runtime.binding import bound
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import define, eager_function, needs_grad
from xkern.attention.block import Gradients, ResultAndGrad
from xkern.attention.spec import OPTIONS, ROLES, Operands, Spec
from xkern.launch.plan import Bound, Run
from xkern.parallel import attention
from xkern.parallel.communicator import Communicator

NAMES = (*ROLES, "group", *OPTIONS)
_BIAS = NAMES.index("bias")
_ALONE = False, True  # `requires_grad` and `wants_lse`, which the op for one rank does not take
_SCHEMA_TYPES: dict[object, str] = {
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    int | None: "SymInt?",
    float | None: "float?",
    str | None: "str?",
}


def _parameter(name: str) -> str:
    if name == "group":
        return "str? group"
    if name in ROLES:
        return f"Tensor? {name}" if name in Operands._field_defaults else f"Tensor {name}"
    (field,) = (field for field in dataclasses.fields(Spec) if field.name == name)
    return f"{_SCHEMA_TYPES[field.type]} {name}"


def attend(operands: Operands, spec: Spec, group: str | None, return_lse: bool) -> tuple[Tensor, Tensor]:
    if group is None:
        return _attention(*flat(operands, spec, group))
    requires_grad = needs_grad(*operands.differentiable().values())
    # Any other trace may be differentiated later, and would then need the LSE.
    is_guarded = torch.compiler.is_dynamo_compiling() and not (compat.is_exporting() or compat.transforms_active())
    return _ring(*flat(operands, spec, group), requires_grad, return_lse or requires_grad or not is_guarded)


def resume(operands: Operands, spec: Spec, group: str | None, known: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Attaches the backward pass to the output and LSE that an earlier forward pass gave."""
    return _resume(*flat(operands, spec, group), known)


def gradients(
    result: ResultAndGrad, operands: Operands, spec: Spec, group: str | None, switched_off: str, kept: Mapping[str, Any]
) -> Gradients:
    op = _attention_gradients if group is None else _ring_gradients
    grads = op([*kept.values()], " ".join(kept), *result, switched_off, *flat(operands, spec, group))
    return dict(zip(operands.with_gradients(spec), grads, strict=True))


def flat(operands: Operands, spec: Spec, group: str | None) -> list[Any]:
    return [*operands, group, *[getattr(spec, name) for name in OPTIONS]]


def parse(given: Mapping[str, Any]) -> tuple[Operands, Spec]:
    return Operands(*[given[name] for name in ROLES]), Spec(**{name: given[name] for name in OPTIONS})


def bound_flat(bind: Callable[..., Bound], before: Sequence[str], arrays: Sequence[str] = ()) -> Callable[..., Any]:
    """A function of the communicator, the arguments named `before`, and then those that `flat` gives."""
    names, arrays = ("comm", *before, *NAMES), (*arrays, *ROLES)

    def fresh(*values: Any) -> Any:
        given = dict(zip(names, values, strict=True))
        return bind(**given)(*(tensors := [given[name] for name in arrays]))(*tensors)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    fresh.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return bound(bind, arrays, SIZES, settings, records_gradients=True)(fresh)


def _bind_forward(comm: Communicator, requires_grad: bool, wants_lse: bool, **given: Any) -> Bound:
    example, bound_spec = parse(given)
    selector = attention.bind(TORCH, example, bound_spec)

    def plan(*arrays: Tensor, **sizes: Any) -> Run:
        call = comm, Operands(*arrays), resized(bound_spec, sizes)
        # An eager rank would keep its swapped operands, and send other messages.
        is_apart = requires_grad and attention.can_keep(TORCH, *call)
        run = attention_plans.forward(selector, *call, wants_lse, requires_grad=requires_grad, is_traced=is_apart)
        if wants_lse:
            return lambda *x: tuple(run(Operands(*x)))
        return lambda *x: (run(Operands(*x)).out, x[0].new_empty(0, dtype=torch.float32))

    return plan


def _bind_backward(comm: Communicator, switched_off: str, **given: Any) -> Bound:
    example, bound_spec = parse(given)
    selector = attention.bind(TORCH, example, bound_spec, switched_off.split())

    def plan(*arrays: Tensor, **sizes: Any) -> Run:
        run = attention_plans.backward(selector, comm, Operands(*arrays[4:]), resized(bound_spec, sizes))
        return lambda *x, kept=(): list(run(Operands(*x[4:]), ResultAndGrad(*x[:4]), *kept).values())

    return plan


_forward = bound_flat(_bind_forward, ["requires_grad", "wants_lse"])
_backward = bound_flat(_bind_backward, [*ResultAndGrad._fields, "switched_off"], ResultAndGrad._fields)


def _compute(*arguments: Any) -> tuple[Tensor, Tensor]:
    flags = arguments[len(NAMES) :] or _ALONE
    return _forward(communicator.find(arguments[len(ROLES)]), *flags, *arguments[: len(NAMES)])


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    (q, _, v), (_, wants_lse) = arguments[:3], arguments[len(NAMES) :] or _ALONE
    batch, length, heads, _ = q.shape
    lse = q.new_empty((batch, heads, length) if wants_lse else 0, dtype=torch.float32)
    return q.new_empty((batch, length, heads, v.shape[3])), lse


def _compute_gradients(kept: list[Tensor], kept_names: str, *arguments: Any) -> list[Tensor]:
    given = dict(zip(NAMES, arguments[5:], strict=True))
    comm, arrays = communicator.find(given["group"]), (*arguments[:4], *arguments[5 : 5 + len(ROLES)])
    if not kept:
        return _backward(comm, *arguments)
    run = _bind_backward(comm, arguments[4], **given)(*arrays)
    return run(*arrays, kept=[dict(zip(kept_names.split(), kept, strict=True))])


def _fake_gradients(*arguments: Any) -> list[Tensor]:
    operands, spec = parse(dict(zip(NAMES, arguments[7:], strict=True)))
    return [x.new_empty(x.shape) for x in operands.with_gradients(spec).values()]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    given = dict(zip(NAMES, inputs, strict=False))
    (operands, ctx.spec), ctx.group = parse(given), given["group"]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *operands)
    ctx.switched_off = " ".join(TORCH.switched_off())  # `sdpa_kernel` usually surrounds the forward pass alone


def _gradients(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *saved = ctx.saved_tensors
    result = ResultAndGrad(out, lse, torch.zeros_like(out) if grad is None else grad, lse_grad)
    spec = dataclasses.replace(ctx.spec, constant_bias=saved[_BIAS] is not None and not ctx.needs_input_grad[_BIAS])
    grads = gradients(result, Operands(*saved), spec, ctx.group, ctx.switched_off, {})
    return tuple(map(grads.get, (*NAMES, "requires_grad", "wants_lse")[: len(ctx.needs_input_grad)]))


def _define(name: str, extra: str, ordered: bool) -> tuple[Any, Any]:
    """The op, and that of its gradients."""
    parameters = ", ".join(map(_parameter, NAMES))
    saved = "Tensor[] kept, str kept_names, Tensor out, Tensor lse, Tensor grad, Tensor? lse_grad, str switched_off"
    forward, backward = f"{name}({parameters}{extra}) -> (Tensor, Tensor)", f"{name}_gradients({saved}, {parameters})"
    return (
        define(forward, _compute, _fake, _save, _gradients, ordered=ordered),
        define(f"{backward} -> Tensor[]", _compute_gradients, _fake_gradients, ordered=ordered),
    )


# Two ops, so that compilers stay free to drop or recompute attention on one rank.
_attention, _attention_gradients = _define("attention", "", ordered=False)
_ring, _ring_gradients = _define("ring_attention", ", bool requires_grad, bool wants_lse", ordered=True)
_resume = eager_function("resumed_attention", lambda *given: tuple(x.detach() for x in given[-1]), _save, _gradients)

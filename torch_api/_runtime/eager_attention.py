"""An eager call of attention: bound once for all lengths, and kept on autograd's context for its backward pass."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import attention_ops, attention_plans, communicator
from torch_api._runtime.attention_plans import resized, settings
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import is_direct, needs_grad
from xkern.attention.block import ResultAndGrad
from xkern.attention.select import Selector
from xkern.attention.spec import Operands, Spec
from xkern.launch.plan import Bound, Recent, Run
from xkern.parallel import attention
from xkern.parallel.communicator import Communicator
from xkern.parallel.ulysses import kept_name


def attend(operands: Operands, spec: Spec, group: str | None, return_lse: bool) -> Any:
    return _attend(communicator.find(group), return_lse, *attention_ops.flat(operands, spec, group))


def bind(example: Operands, bound_spec: Spec, group: str | None, return_lse: bool) -> Bound:
    """For a call that has been checked."""
    if example.bias is not None:
        bound_spec = dataclasses.replace(bound_spec, constant_bias=not example.bias.requires_grad)
    comm, selector = communicator.find(group), attention.bind(TORCH, example, bound_spec)
    differentiates, state = needs_grad(*example.differentiable().values()), (settings(example.q), TORCH.switched_off())
    is_plain = not differentiates and example.page_table is None
    alone = attention.bind_alone(selector, comm, example, bound_spec) if is_plain else None

    def plan(*arrays: Tensor, **sizes: Any) -> Run:
        operands, spec = Operands(*arrays), resized(bound_spec, sizes) if sizes else bound_spec
        if alone and spec is bound_spec:
            run = alone(operands)
        else:
            attention.check_sizes(operands, spec, comm.size)
            if differentiates:
                return _Passes(selector, comm, group, operands, spec, return_lse, *state).run
            run = attention_plans.forward(
                selector, comm, operands, spec, return_lse, requires_grad=False, is_traced=False
            )
        return (lambda *x: tuple(run(Operands(*x)))) if return_lse else lambda *x: run(Operands(*x))[0]

    return plan


class _Passes:
    """Both passes for one set of sizes."""

    def __init__(
        self, selector: Selector, comm: Communicator, group: str | None, operands: Operands, spec: Spec,
        return_lse: bool, settings: Hashable, switched_off: tuple[str, ...],
    ) -> None:  # fmt: skip
        self.selector, self.comm, self.group, self.spec, self.return_lse = selector, comm, group, spec, return_lse
        self.settings, self.switched_off, self.backwards = settings, " ".join(switched_off), Recent()
        self.keeps = comm.size > 1 and attention.can_keep(TORCH, comm, operands, spec)
        self.dtype, self.qkv_shapes = operands.q.dtype, [x.shape for x in operands[:3]]
        self.out_shape = (*operands.q.shape[:3], operands.v.shape[3])
        self.count = max(n + 1 for n, x in enumerate(operands) if x is not None)  # autograd would look at each None
        self.forward = attention_plans.forward(
            selector, comm, operands, spec, return_lse or not self.keeps, requires_grad=True, is_traced=False
        )

    def run(self, *arrays: Tensor) -> Any:
        results = _Attention.apply(self, *arrays[: self.count])
        return results if self.return_lse else results[0]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *arrays: Tensor) -> tuple[Tensor, Tensor]:
        ctx.passes, ctx.kept_names = passes, ()
        ctx.set_materialize_grads(False)
        if not passes.keeps:
            out, lse = passes.forward(Operands(*arrays))
            ctx.save_for_backward(out, lse, *arrays)
            return out, lse
        out, lse = passes.forward(Operands(*arrays), kept := dict[str, Tensor]())
        # A saved result is also how the backward pass notices `create_graph`.
        lse, ctx.kept_names = out.new_empty(0) if lse is None else lse, tuple(kept)
        ctx.save_for_backward(None if kept_name("out") in kept else out, lse, *[None] * 3, *arrays[3:], *kept.values())
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        passes, (out, lse, *saved) = ctx.passes, ctx.saved_tensors
        grad = lse.new_zeros(passes.out_shape, dtype=passes.dtype) if grad is None else grad
        kept = dict(zip(ctx.kept_names, saved[passes.count :], strict=True))
        if kept:  # these stand for the arrays whose shape alone is read
            scalar = lse.new_empty((), dtype=passes.dtype)
            saved[:3] = [scalar.expand(shape) for shape in passes.qkv_shapes]
            out = scalar.expand(passes.out_shape) if out is None else out
        operands, result = Operands(*saved[: passes.count]), ResultAndGrad(out, lse, grad, lse_grad)
        if is_direct(arrays := (*result, *saved)) and settings(grad) == passes.settings:
            run = passes.backwards.get(layouts := TORCH.layouts(arrays)) or passes.backwards.keep(
                layouts, attention_plans.backward(passes.selector, passes.comm, operands, passes.spec)
            )
            grads = run(operands, result, kept) if kept else run(operands, result)
        else:
            grads = attention_ops.gradients(result, operands, passes.spec, passes.group, passes.switched_off, kept)
        return None, *map(grads.get, Operands._fields[: passes.count])


def _bind_flat(return_lse: bool, group: str | None, **given: Any) -> Bound:
    return bind(*attention_ops.parse(given), group, return_lse)


_attend = attention_ops.bound_flat(_bind_flat, ["return_lse"])

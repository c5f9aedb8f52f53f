"""xkern as the kernel behind PyTorch's own flash attention, after `activate_flash_attention_impl("xkern")`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from torch_api._runtime import attention_ops, compat
from torch_api._runtime.dropout import seed_for, with_draws
from torch_api.attention import attention
from xkern.attention.block import ResultAndGrad
from xkern.attention.spec import Operands, Spec


class Activation:
    """It replaces SDPA's two ops, and not those below them, which `backend="flash"` calls."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self.library: Any = torch.library.Library("aten", "IMPL")
        for name, function in zip(compat.FLASH_SDPA_OPS, (_forward, _backward), strict=True):
            self.library.impl(name, function, dispatch_key)

    def remove(self) -> None:
        self.library = None


def _forward(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    return_debug_mask: bool = False, *, scale: float | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    """This op aligns a causal mask at the bottom right. Its random state carries the seed to the backward pass."""
    if return_debug_mask:
        raise NotImplementedError("return_debug_mask is given, and xkern never stores dropout's mask")
    state = query.new_empty(2, dtype=torch.int64)
    seed = state.copy_(seed_for(None, query.device, None))[0] if dropout_p else None
    q, k, v = (x.detach().transpose(1, 2) for x in (query, key, value))
    out, lse = attention(q, k, v, causal=is_causal, scale=scale, dropout=dropout_p, seed=seed, return_lse=True)
    rest = state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)
    return _laid_out_as(query, out), lse, None, None, q.shape[1], k.shape[1], *rest


def _backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, _q_bounds: Any, _k_bounds: Any,
    _q_length: int, _k_length: int, dropout_p: float, is_causal: bool, state: Tensor, _offset: Tensor,
    *, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    q, k, v, out, grad = (x.detach().transpose(1, 2) for x in (query, key, value, out, grad))
    operands, spec = Operands(q, k, v), Spec(causal=is_causal, scale=scale, dropout=dropout_p)
    if dropout_p:
        operands = with_draws(operands, spec, state.view(torch.int64)[0], None)
    grads = attention_ops.gradients(ResultAndGrad(out, lse.detach(), grad, None), operands, spec, None, "", {})
    return tuple(map(_laid_out_as, (query, key, value), grads.values()))


def _laid_out_as(like: Tensor, x: Tensor) -> Tensor:
    """Compiled code takes the op's strides to be those of its argument."""
    x, wanted = x.transpose(1, 2), torch.empty_like(like, device="meta")
    return x if x.stride() == wanted.stride() else torch.empty_like(like).copy_(x)


register_flash_attention_impl("xkern", register_fn=Activation)

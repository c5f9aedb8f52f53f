"""cuDNN attention. JAX's public call rounds the LSE to bf16, so this binds the private primitives beneath it."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_api._transforms import vary_like
from xkern.ops.attention.block import Scores, Upstream
from xkern.ops.attention.dispatch import Vendors
from xkern.ops.attention.vendor import CAUSAL, Window

_UNUSED_OPERANDS = 7  # a bias, lengths, offsets and page tables


@functools.cache
def _private() -> Any:
    try:
        from jax._src.cudnn import fused_attention_stablehlo as module

        module.check_cudnn_version()
    except (ImportError, AttributeError, RuntimeError):
        return None
    names = ("_dot_product_attention_fwd_p", "_dot_product_attention_bwd_p", "MaskType", "AttentionLayout")
    return module if all(hasattr(module, name) for name in names) else None


class Cudnn:
    def missing(self, scores: Scores) -> str | None:  # noqa: ARG002
        return None if _private() else "this JAX has no cuDNN attention that returns an fp32 LSE"

    def forward(self, q: Array, k: Array, v: Array, window: Window, scores: Scores) -> tuple[Array, Array]:
        primitive = _private()._dot_product_attention_fwd_p
        out, lse = self._bind(primitive, (q, k, v), (), window, scores, is_training=True)
        return out, lse

    def backward(
        self, q: Array, k: Array, v: Array, upstream: Upstream, window: Window, scores: Scores
    ) -> tuple[Array, Array, Array]:
        primitive, saved = (_private()._dot_product_attention_bwd_p, (upstream.lse, upstream.out, upstream.grad))
        q_grad, k_grad, v_grad = self._bind(primitive, (q, k, v), saved, window, scores)
        return q_grad, k_grad, v_grad

    def _bind(
        self,
        primitive: Any,
        qkv: tuple[Array, ...],
        saved: tuple[Array, ...],
        window: Window,
        scores: Scores,
        **extra: Any,
    ) -> Any:
        module = _private()
        results = primitive.bind(
            *qkv,
            *[jnp.zeros(0, qkv[0].dtype)] * _UNUSED_OPERANDS,
            *saved,
            scale=scores.scale,
            seed=0,
            dropout_rate=0.0,
            variadic_args=(False, False),
            mask_type=module.MaskType.CAUSAL if window == CAUSAL else module.MaskType.NO_MASK,
            layout=module.AttentionLayout.BTNH.value,
            sliding_window_length=0,
            **extra,
        )
        return vary_like(results, qkv)


VENDORS = Vendors({"cudnn": Cudnn()})

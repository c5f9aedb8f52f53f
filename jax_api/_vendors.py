"""cuDNN attention."""

from jax import Array

from jax_api import _compat
from jax_api._transforms import vary_like
from xkern.ops.attention.block import Scores, Upstream
from xkern.ops.attention.dispatch import Vendors
from xkern.ops.attention.vendor import CAUSAL, Window


class Cudnn:
    def missing(self, scores: Scores) -> str | None:  # noqa: ARG002
        return None if _compat.has_cudnn() else "this JAX has no cuDNN attention that returns an fp32 LSE"

    def forward(self, q: Array, k: Array, v: Array, window: Window, scores: Scores) -> tuple[Array, Array]:
        out, lse = vary_like(_compat.cudnn_attention((q, k, v), (), scores.scale, window == CAUSAL), q, k, v)
        return out, lse

    def backward(
        self, q: Array, k: Array, v: Array, upstream: Upstream, window: Window, scores: Scores
    ) -> tuple[Array, Array, Array]:
        saved = upstream.lse, upstream.out, upstream.grad
        grads = vary_like(_compat.cudnn_attention((q, k, v), saved, scores.scale, window == CAUSAL), q, k, v)
        return grads[0], grads[1], grads[2]


VENDORS = Vendors({"cudnn": Cudnn})

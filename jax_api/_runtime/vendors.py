"""cuDNN attention."""

from jax import Array

from jax_api._runtime import compat
from jax_api._runtime.transforms import vary_like
from xkern.attention.backends.vendor import CAUSAL, Scores, Window
from xkern.attention.block import ResultAndGrad
from xkern.attention.problem import Problem, Sizes


class Cudnn:
    def admits(self, problem: Problem, sizes: Sizes) -> bool:  # noqa: ARG002
        return True  # a new size is a new compilation in any case

    def missing(self, problem: Problem) -> str | None:  # noqa: ARG002
        return None if compat.has_cudnn() else "this JAX has no cuDNN attention that returns an fp32 LSE"

    def forward(self, q: Array, k: Array, v: Array, window: Window, scores: Scores) -> tuple[Array, Array]:
        out, lse = vary_like(compat.cudnn_attention((q, k, v), (), scores.scale, window == CAUSAL), q, k, v)
        return out, lse

    def backward(
        self, q: Array, k: Array, v: Array, result: ResultAndGrad, window: Window, scores: Scores
    ) -> tuple[Array, Array, Array]:
        saved = result.lse, result.out, result.grad
        grads = vary_like(compat.cudnn_attention((q, k, v), saved, scores.scale, window == CAUSAL), q, k, v)
        return grads[0], grads[1], grads[2]

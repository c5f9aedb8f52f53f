"""cuDNN and FlashAttention, through the calls that return and accept the LSE."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from xkern.attention.backends.vendor import CAUSAL, Scores, VendorKernel, Window
from xkern.attention.block import ResultAndGrad
from xkern.attention.problem import Problem, Sizes

_SIZES_PLANNED = 4  # for each kind of layer
_log = logging.getLogger("xkern")


def _aligned(x: Tensor) -> Tensor:
    return x if x.data_ptr() % 16 == 0 else x.clone()


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    # Fresh strides, since PyTorch's graph cache tells layouts apart by those of q, k and v alone.
    return [_aligned(x).as_strided(*_heads_first_layout(*x.shape)) for x in tensors]


def _heads_first_layout(batch: int, size: int, heads: int, dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (batch, heads, size, dim), (size * heads * dim, dim, heads * dim, 1)


class Cudnn:
    def __init__(self) -> None:
        self._planned: dict[Any, set[Any]] = {}

    def admits(self, problem: Problem, sizes: Sizes) -> bool:
        """cuDNN builds a plan for each new size, which takes far longer than a call, and never frees it.

        A model with fixed sizes has few. One whose lengths keep changing gets Triton for all but the first ones.
        """
        is_causal = any(band.cuts for band in sizes.bands)
        kind = problem.heads, problem.kv_heads, problem.dim, problem.dtype, is_causal
        planned, size = self._planned.setdefault(kind, set()), (*sizes[:3], frozenset(sizes.bands))
        if len(planned) < _SIZES_PLANNED:
            planned.add(size)
        return size in planned

    def missing(self, problem: Problem) -> str | None:  # noqa: ARG002
        return None if torch.backends.cudnn.is_available() else "this PyTorch was built without cuDNN"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = compat.cudnn_forward(
            *_heads_first(q, k, v), None, True, 0.0, window == CAUSAL, False, scale=scores.scale
        )
        return out.transpose(1, 2), lse.view(lse.shape[:3])

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, result: ResultAndGrad, window: Window, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_seed = q.new_empty((), dtype=torch.int64)
        q_grad, k_grad, v_grad = compat.cudnn_backward(
            *_heads_first(result.grad, q, k, v, result.out),
            _aligned(result.lse)[..., None],
            *(no_seed, no_seed, None, None, None, q.shape[1], k.shape[1], 0.0, window == CAUSAL),
            scale=scores.scale,
        )
        return q_grad.transpose(1, 2), k_grad.transpose(1, 2), v_grad.transpose(1, 2)


class _Flash:
    def admits(self, problem: Problem, sizes: Sizes) -> bool:  # noqa: ARG002
        return True

    def missing(self, problem: Problem) -> str | None:
        return None if problem.dim == problem.v_dim else "its values need the keys' head size before FlashAttention-4"


class BuiltinFlash(_Flash):
    """The FlashAttention-2 kernel inside PyTorch."""

    def missing(self, problem: Problem) -> str | None:
        if problem.softcap is not None:
            return "its softcap needs the flash-attn package"
        built = torch.backends.cuda.is_flash_attention_available()
        return super().missing(problem) if built else "this PyTorch was built without it"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: Scores) -> tuple[Tensor, Tensor]:
        out, lse, *_ = compat.flash_forward(
            *map(_aligned, (q, k, v)),
            *(None, None, q.shape[1], k.shape[1], 0.0, window == CAUSAL, False),
            **self._keywords(window, scores),
        )
        return out, lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, result: ResultAndGrad, window: Window, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        no_seed = q.new_empty((2,), dtype=torch.uint64)
        return compat.flash_backward(
            *map(_aligned, (result.grad, q, k, v, result.out, result.lse)),
            *(None, None, q.shape[1], k.shape[1], 0.0, window == CAUSAL, no_seed, no_seed),
            **self._keywords(window, scores),
        )

    def _keywords(self, window: Window, scores: Scores) -> dict[str, Any]:
        return {"scale": scores.scale, "window_size_left": window[0], "window_size_right": window[1]}


class PackagedFlash(_Flash):
    """The `flash-attn` package, 2.7 or later. Its +inf LSE for a row without keys cannot arise after cropping."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: Scores) -> tuple[Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_forward

        keywords = self._keywords(window, scores)
        out, lse, *_ = _flash_attn_forward(*map(_aligned, (q, k, v)), return_softmax=False, **keywords)
        return out, lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, result: ResultAndGrad, window: Window, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_backward

        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        _flash_attn_backward(
            *map(_aligned, (result.grad, q, k, v, result.out, result.lse)),
            *grads,
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._keywords(window, scores),
        )
        return grads

    def _keywords(self, window: Window, scores: Scores) -> dict[str, Any]:
        return {
            "dropout_p": 0.0,
            "softmax_scale": scores.scale,
            "causal": window == CAUSAL,
            "window_size_left": window[0],
            "window_size_right": window[1],
            "softcap": scores.softcap or 0.0,
            "alibi_slopes": None,
        }


class Flash4(_Flash):
    """The `flash-attn-4` package. It compiles each variant at its first call."""

    def missing(self, problem: Problem) -> str | None:
        lacking = problem.heads != problem.kv_heads and problem.dim != problem.v_dim
        return "its values need the keys' head size where heads are grouped" if lacking else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window, scores: Scores) -> tuple[Tensor, Tensor]:
        from flash_attn.cute.interface import _flash_attn_fwd

        out, lse, *_ = _flash_attn_fwd(*self._plain(q, k, v), return_lse=True, **self._keywords(window, scores))
        return out, lse

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, result: ResultAndGrad, window: Window, scores: Scores
    ) -> tuple[Tensor, Tensor, Tensor]:
        from flash_attn.cute.interface import _flash_attn_bwd

        return _flash_attn_bwd(
            *self._plain(q, k, v, result.out, result.grad, result.lse),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            **self._keywords(window, scores),
        )

    def _plain(self, *tensors: Tensor) -> list[Tensor]:
        return [_aligned(x.detach()) for x in tensors]

    def _keywords(self, window: Window, scores: Scores) -> dict[str, Any]:
        left, right = (None if side < 0 else side for side in window)
        keywords = {"softmax_scale": scores.scale, "window_size_left": left, "window_size_right": right}
        return keywords | ({} if scores.softcap is None else {"softcap": scores.softcap})


@functools.cache
def _flash() -> VendorKernel:
    """The newest that imports. Version 4 is taken on Hopper only. A build for another PyTorch fails to load."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        try:
            from flash_attn.cute.interface import _flash_attn_fwd
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            _log.info("backend 'flash' is not FlashAttention-4, since that does not import: %s", error)
        else:
            if "return_lse" in inspect.signature(_flash_attn_fwd).parameters:  # flash-attn 2.8 ships an early draft
                return Flash4()
    try:
        from flash_attn.flash_attn_interface import _flash_attn_forward  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        _log.info("backend 'flash' is the kernel inside PyTorch, since the package does not import: %s", error)
        return BuiltinFlash()
    return PackagedFlash()


KERNELS: dict[str, Callable[[], VendorKernel]] = {"cudnn": functools.cache(Cudnn), "flash": _flash}

"""Makes `scaled_dot_product_attention` take and return this rank's shard."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_api._runtime import compat
from torch_api._runtime.attention_plans import FORWARD
from torch_api._runtime.communicator import functions_called, identify
from torch_api._runtime.framework import TORCH
from torch_api.hooks import origins
from torch_api.hooks.padding import Padding, define_check, objects
from xkern import validate
from xkern.attention.masks import ids_of_keys

_EXPORTED = torch.ops.aten.scaled_dot_product_attention.default
_LIKE = (Tensor.to, Tensor.type_as, Tensor.expand_as, Tensor.view_as, Tensor.reshape_as)
_HIDES_ATTENTION = "nn.MultiheadAttention hides its attention from xkern; call scaled_dot_product_attention yourself"


class KeyMask(NamedTuple):
    """What an `attn_mask` says of the keys."""

    real: Tensor | None = None  # bool [B, Sk]
    bias: Tensor | None = None  # [B, Sk, Hkv or 1]

    def options(self, q: Tensor) -> dict[str, Any]:
        ids = None if self.real is None else ids_of_keys(TORCH, self.real, q)
        return {"segment_ids": ids, "key_bias": self.bias}


def read_mask(mask: Tensor | None, k: Tensor) -> KeyMask:
    """`k` is [B, Sk, Hkv, D]. A mask with rows would need a column for each key of the other ranks."""
    if mask is None:
        return KeyMask()
    (batch, keys, heads, _), given = k.shape, mask
    mask = mask[(None,) * (4 - mask.ndim)]
    allowed = (1,) if mask.dtype == torch.bool else (1, heads)
    if mask.shape[2:] != (1, keys) or mask.shape[1] not in allowed:
        raise NotImplementedError(
            f"attn_mask has shape {list(given.shape)}; xkern takes a mask of this rank's keys, [B, 1, 1, {keys}], "
            "which may differ by key head if it is added"
        )
    mask = mask[:, :, 0].mT.expand(batch, -1, -1)
    return KeyMask(real=mask[..., 0]) if mask.dtype == torch.bool else KeyMask(bias=mask)


@contextlib.contextmanager
def redirected(padding: Padding, seq_len: int | None) -> Iterator[None]:
    mode = _Redirect(padding, seq_len)
    _mark(torch.empty(0, device="cpu"), padding.key, False)
    if torch.compiler.is_compiling():
        with mode:
            yield
    else:
        with compat.around_checkpointed(mode.again), mode:
            yield
    _mark(torch.empty(0, device="cpu"), padding.key, True)


def _start_or_end(_: Tensor, owner: int, is_end: bool) -> None:
    padding = objects[owner]
    if is_end:
        padding.recent.clear()
        if padding.key_ends:
            padding.refuse_whole_keys()
    padding.key_ends.clear()
    if (functions := functions_called(identify(padding.split.group)[0])) is None:
        return
    if not is_end:
        functions.discard(FORWARD)
    elif FORWARD not in functions:
        raise NotImplementedError(
            "no attention crossed the ranks in this sdpa block, so each has seen only its own tokens; it must call "
            "scaled_dot_product_attention from Python, in this thread, and not a traced module or a softmax of its own"
        )


_mark = define_check("mark_sdpa_block", "int owner, bool is_end", _start_or_end)


class _Redirect(TorchFunctionMode):
    def __init__(self, padding: Padding, seq_len: int | None) -> None:
        super().__init__()
        self.padding, self.seq_len, self.may_be_recomputed = padding, seq_len, torch.is_grad_enabled()

    def again(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The backward pass recomputes outside the `with` block."""

        def call(*args: Any, **kwargs: Any) -> Any:
            mode = _Redirect(self.padding, self.seq_len)
            mode.may_be_recomputed = False
            with compat.around_checkpointed(self.again), mode:
                return function(*args, **kwargs)

        return call

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sources: Any = args, kwargs
        if func is torch.nn.functional.scaled_dot_product_attention or func is _EXPORTED:
            func, sources = self._attend, (args[:1], kwargs.get("query"))
        elif func is torch.nn.functional.multi_head_attention_forward:
            raise NotImplementedError(_HIDES_ATTENTION)
        elif func is Tensor.unflatten:
            func = torch.unflatten  # torch.compile cannot follow the method from inside a mode
        if torch.compiler.is_compiling() or (self.seq_len is None and not self.padding.has_padded):
            return func(*args, **kwargs)
        # These take only the type or the shape of their second argument.
        found = origins.of(args[:1] if func in _LIKE else sources)
        result = func(*args, **kwargs)
        origins.assign(args[0] if func is Tensor.__setitem__ else result, found)
        return result

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if self.may_be_recomputed and compat.in_custom_function():
            raise NotImplementedError(
                "attention runs inside an autograd.Function, whose backward pass could recompute it on one shard; "
                "use torch.utils.checkpoint, or SequenceParallel.attention"
            )
        for name, x in {"query": query, "key": key, "value": value}.items():
            validate.axes(name, x, "B", "H", "S", "D")
        if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
            raise validate.wrong_shape("key", key, f"{query.shape[1]} heads, unless enable_gqa is set")
        if is_causal and query.shape[2] != key.shape[2]:
            raise NotImplementedError("is_causal needs as many keys as queries; for a cache, use xkern's cached calls")
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        options = read_mask(attn_mask, k).options(q) | {"causal": is_causal, "scale": scale, "dropout": dropout_p}
        if self.seq_len is not None:
            options["seq_len"] = self.padding.seq_len_of_keys(q, k, self.seq_len)
        self.padding.refuse_if_visible(q, k, options)
        return self.padding.split.attention(q, k, v, **options).transpose(1, 2)

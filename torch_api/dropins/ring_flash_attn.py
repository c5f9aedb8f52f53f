"""Drop-ins for the `ring-flash-attn` package: its names, arguments and shard layouts."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.agreement import describe
from torch_api._runtime.communicator import Group, find, identify, refusing_together
from torch_api._runtime.framework import TORCH
from torch_api._runtime.library import can_check_values, define
from torch_api._runtime.scalars import plain_scalars
from torch_api.attention import ring_attention
from torch_api.dropins import alibi
from torch_api.dropins.flash_attn import check_cu_seqlens, unpack
from xkern import validate
from xkern.attention.spec import parse_window
from xkern.ops.mean_pool import check_bounds

Function = Callable[..., Any]

_DOCSTRING = """ring-flash-attn's function of this name: `ring_attention` in the {layout} layout.

It takes {packing}, and then the package's other arguments. A `kv` or `qkv` is packed on the axis before the heads.
The varlen forms take [tokens, H, D] with this rank's piece of every document, and `cu_seqlens` of those pieces.
`return_attn_probs` gives `(out, lse, None)`.
"""


def check_unbatched(q: Tensor, k: Tensor, v: Tensor, first_axis: str) -> None:
    """All three are [first_axis, H, D], and equally long."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        validate.array(TORCH, name, x, validate.FLOATS)
        validate.axes(name, x, first_axis, "H", "D")
        if x.shape[0] != q.shape[0]:
            raise validate.wrong_shape(name, x, f"[{q.shape[0]}, H, D]")


@plain_scalars
def _dense(
    layout: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    backend: str | None = None,
) -> Any:
    keywords = _keywords(layout, dropout_p, softmax_scale, causal, window_size, deterministic, group, backend)
    out, lse = alibi.attend(ring_attention, q, k, v, alibi_slopes, keywords)
    return (out, lse, None) if return_attn_probs else out


@plain_scalars
def _varlen(
    layout: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    group: Group = None,
    *,
    backend: str | None = None,
) -> Any:
    """Every rank holds a piece of every document, so ring order keeps each document's tokens in order."""
    _check_varlen(q, k, v, cu_seqlens, max_seqlen)
    keywords = _keywords(layout, dropout_p, softmax_scale, causal, window_size, deterministic, group, backend)
    zigzag = layout == "zigzag"
    if (name := identify(group)[0]) is not None:
        _agree_on_bounds(cu_seqlens, name)
    slopes = None if alibi_slopes is None else alibi.checked(alibi_slopes, q, len(cu_seqlens) - 1, causal)
    if parse_window(window_size) != (-1, -1):
        # Ring order does not keep distances, so each document gets a ring of its own.
        bounds = _host_bounds(cu_seqlens, len(q), max_seqlen, zigzag)
        documents = zip(*(x[None].tensor_split(bounds[1:-1], 1) for x in (q, k, v)), strict=True)
        results = [
            alibi.attend(ring_attention, queries, keys, values, None if slopes is None else slopes[n], keywords)
            for n, (queries, keys, values) in enumerate(documents)
        ]
        out, lse = (torch.cat(column, axis) for column, axis in zip(zip(*results, strict=True), (1, 2), strict=True))
    else:
        ids, order = _documents(cu_seqlens, len(q), max_seqlen, zigzag)
        bias = None if slopes is None else alibi.for_documents(slopes, cu_seqlens, ids, group, layout)
        rows = (None, order) if zigzag else None
        keywords |= {"segment_ids": ids[rows], "key_bias": None if bias is None else bias[rows]}
        out, lse = ring_attention(q[rows], k[rows], v[rows], **keywords)
        if zigzag:
            back = order.argsort()
            out, lse = out[:, back], lse[..., back]
        lse = lse if bias is None else lse - bias.T[None]
    return (out[0], lse[0], None) if return_attn_probs else out[0]


def _keywords(
    layout: str,
    dropout: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    deterministic: bool,
    group: Group,
    backend: str | None,
) -> dict[str, Any]:
    if deterministic and backend is None:
        backend = "auto"  # XKERN_BACKEND may name a backend that does not repeat
    options = {"causal": causal, "window": window, "scale": scale, "deterministic": bool(deterministic)}
    return {"layout": layout, "group": group, "return_lse": True, "backend": backend, "dropout": dropout, **options}


def _check_varlen(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> None:
    check_unbatched(q, k, v, "tokens")
    check_cu_seqlens("", cu_seqlens, max_seqlen, q)


def _host_bounds(cu_seqlens: Tensor, tokens: int, max_seqlen: int, zigzag: bool) -> list[int]:
    bounds = cu_seqlens.tolist()
    check_bounds(bounds, tokens, max_seqlen)
    if (bounds[0], bounds[-1]) != (0, tokens):
        raise validate.invalid("cu_seqlens", bounds, f"from 0 to {tokens}, this rank's tokens")
    if zigzag and any((end - start) % 2 for start, end in itertools.pairwise(bounds)):
        raise validate.invalid("cu_seqlens", bounds, "even throughout in the zigzag layout")
    return bounds


def _find_documents(cu_seqlens: Tensor, tokens: int, max_seqlen: int, zigzag: bool) -> tuple[Tensor, Tensor]:
    """Each token's document, and the order that puts all documents' first halves before the second ones."""
    if can_check_values(cu_seqlens):
        _host_bounds(cu_seqlens, tokens, max_seqlen, zigzag)
    token, bounds = torch.arange(tokens, device=cu_seqlens.device), cu_seqlens.long().contiguous()
    ids = torch.searchsorted(bounds[1:-1], token, right=True)
    return ids, (2 * token >= bounds[ids] + bounds[ids + 1]).argsort(stable=True) if zigzag else token


def _compare_bounds(cu_seqlens: Tensor, group: str) -> None:
    """Bounds on a GPU are read only when the call is compared anyway, so that a repeated call does not wait."""
    on_host = None if cu_seqlens.is_cuda else tuple(cu_seqlens.tolist())
    known = {"the number of documents": len(cu_seqlens) - 1, "cu_seqlens": on_host}
    find(group).agree(describe("a varlen function", known), {"cu_seqlens": cu_seqlens})


_agree_on_bounds = define(
    "agree_on_bounds(Tensor cu_seqlens, str group) -> ()", _compare_bounds, lambda *_: None, ordered=True
)
_documents = define(
    "find_documents(Tensor cu_seqlens, SymInt tokens, SymInt max_seqlen, bool zigzag) -> (Tensor, Tensor)",
    _find_documents,
    lambda bounds, tokens, *_: tuple(bounds.new_empty(tokens, dtype=torch.int64) for _ in range(2)),
)


def _forms(function: Function, layout: str, prefix: str) -> tuple[Function, Function, Function]:
    rest = list(inspect.signature(function).parameters.values())[len(("layout", "q", "k", "v")) :]

    def form(infix: str, *packing: str) -> Function:
        first = [inspect.Parameter(x, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Tensor) for x in packing]
        signature, name = inspect.Signature(first + rest), f"{prefix}{infix}_func"
        names = list(signature.parameters)
        positional = [x.name for x in first + rest if x.kind is x.POSITIONAL_OR_KEYWORD]
        required = [x.name for x in first + rest if x.default is x.empty]

        def call(*arguments: Any, **keywords: Any) -> Any:
            given = {positional[n]: x for n, x in enumerate(arguments[: len(positional)])} | keywords
            # Python's own error would name the private function.
            wrong = [f"has no argument {x!r}" for x in given if x not in names]
            wrong += [f"needs the argument {x!r}" for x in required if x not in given]
            if wrong or len(given) < len(arguments) + len(keywords):
                raise TypeError(f"{name}() {wrong[0] if wrong else 'got too many arguments, or one twice'}")
            arrays = [given.pop(x) for x in packing]
            if len(packing) < 3:
                arrays[-1:] = unpack(packing[-1], arrays[-1], len(packing[-1]))
            return function(layout, *arrays, **given)

        call.__name__ = call.__qualname__ = name
        call.__doc__ = _DOCSTRING.format(layout=layout, packing=", ".join(packing))
        call.__signature__ = signature  # type: ignore[attr-defined]
        return refusing_together(call)

    return form("", "q", "k", "v"), form("_kvpacked", "q", "kv"), form("_qkvpacked", "qkv")


ring_flash_attn_func, ring_flash_attn_kvpacked_func, ring_flash_attn_qkvpacked_func = _forms(
    _dense, "contiguous", "ring_flash_attn"
)
zigzag_ring_flash_attn_func, zigzag_ring_flash_attn_kvpacked_func, zigzag_ring_flash_attn_qkvpacked_func = _forms(
    _dense, "zigzag", "zigzag_ring_flash_attn"
)
stripe_flash_attn_func, stripe_flash_attn_kvpacked_func, stripe_flash_attn_qkvpacked_func = _forms(
    _dense, "striped", "stripe_flash_attn"
)
ring_flash_attn_varlen_func, ring_flash_attn_varlen_kvpacked_func, ring_flash_attn_varlen_qkvpacked_func = _forms(
    _varlen, "contiguous", "ring_flash_attn_varlen"
)
(
    zigzag_ring_flash_attn_varlen_func,
    zigzag_ring_flash_attn_varlen_kvpacked_func,
    zigzag_ring_flash_attn_varlen_qkvpacked_func,
) = _forms(_varlen, "zigzag", "zigzag_ring_flash_attn_varlen")

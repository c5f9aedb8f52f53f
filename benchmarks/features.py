"""The table of which backend and strategy serves which option, from asking the code about an H100."""

import inspect
from typing import Any
from unittest import mock

import torch

import xkern.torch
from torch_api._runtime.framework import TORCH
from xkern.attention.block import band_of
from xkern.attention.problem import Context, sizes_of
from xkern.attention.select import Selector
from xkern.attention.spec import parse
from xkern.framework import Target
from xkern.parallel.attention import check, check_strategy

_BACKENDS, _STRATEGIES = ("gluon", "triton", "cudnn", "portable"), ("ring", "ulysses", "all_gather", "hybrid")
_TOKENS, _RANKS, _H100 = 1024, 4, Target(True, 90)


def _array(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _qkv(dim: int = 128, dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    return {name: _array(1, _TOKENS, heads, dim, dtype=dtype) for name, heads in zip("qkv", (8, 2, 2), strict=True)}


_FEATURES: dict[str, dict[str, Any]] = {
    "causal, grouped heads": {"causal": True},
    "fp32": _qkv(dtype=torch.float32),
    "heads of 512": _qkv(512),
    "`window`": {"window": (64, 0)},
    "`softcap`": {"softcap": 30.0},
    "`segment_ids`": {"segment_ids": _array(1, _TOKENS, dtype=torch.int32)},
    "`block_mask`": {"block_mask": None},
    "`sinks`": {"sinks": _array(8)},
    "`key_bias`": {"key_bias": _array(1, _TOKENS, 2)},
    "`dropout`": {"dropout": 0.1},
    "`mask`, `bias`": {"mask": _array(_TOKENS, _TOKENS, dtype=torch.bool), "bias": _array(_TOKENS, _TOKENS)},
    "`deterministic`": {"deterministic": True},
    "`block_indices`": {"block_indices": _array(1, 2, _TOKENS, 4, dtype=torch.int32)},
    "the striped layout": {"layout": "striped"},
    "`wire`": {"wire": "int8"},
    "`sparse`": {"sparse": {}},
}


def _serves(function: Any, ranks: int, given: dict[str, Any]) -> str:
    parameters = inspect.signature(function).parameters
    if not given.keys() <= parameters.keys():
        return "no" if ranks > 1 else ""
    if "block_mask" in given:
        given = given | {"block_mask": _array(1, 1, *[_TOKENS * ranks // 128] * 2, dtype=torch.bool)}
    try:
        defaults = {name: x.default for name, x in parameters.items() if name != "group"}
        operands, spec = parse(TORCH, defaults | _qkv() | given)
        check(TORCH, operands, spec, ranks)
        check_strategy(spec, ranks)
        with mock.patch.object(TORCH, "target", lambda _: _H100):
            sizes = sizes_of(1, _TOKENS, _TOKENS, [band_of(_TOKENS, _TOKENS, 0, spec.left, spec.reach)])
            Selector(TORCH, operands, spec).select(operands, sizes, Context())
    except ValueError:
        return "no"
    return "yes"


@mock.patch("torch.backends.cudnn.is_available", lambda: True)
def matrix() -> tuple[list[str], list[list[str]]]:
    rows = [
        [
            name,
            *(_serves(xkern.torch.attention, 1, given | {"backend": x}) for x in _BACKENDS),
            *(_serves(xkern.torch.parallel_attention, _RANKS, given | {"strategy": x}) for x in _STRATEGIES),
        ]
        for name, given in _FEATURES.items()
    ]
    return ["", *(f"`{name}`" for name in (*_BACKENDS, *_STRATEGIES))], rows

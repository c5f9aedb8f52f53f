"""Runs a function of each token on a few tokens at a time, and again in the backward pass."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from torch_api.hooks.transformers.call import Call
from torch_api.hooks.transformers.watch import distinct_prime, unwatched


def in_tiles(function: Callable[..., Any], tiles: Sequence[Sequence[Tensor]], weights: Iterable[Tensor]) -> list[Any]:
    """The gradients of the `weights` are summed in fp32; in bf16 the later of many tiles would be lost."""
    if not torch.is_grad_enabled() or len(tiles) == 1:
        return [function(*tile) for tile in tiles]
    weights = [] if torch.compiler.is_compiling() else [x for x in weights if x.requires_grad]
    sums, results = list(weights), []
    for tile in tiles:
        copies = {}
        for n, weight in enumerate(weights):
            sums[n], copies[id(weight)] = _Summed.apply(sums[n], weight.detach())
        run = functools.partial(_with_copies, copies, function) if copies else function
        results.append(run(*tile) if tile is tiles[-1] else checkpoint(run, *tile, use_reentrant=False))
    return results


class _Summed(torch.autograd.Function):
    """A link in a chain from the weight through all tiles, along which the sum of their gradients comes back."""

    @staticmethod
    def forward(ctx: Any, _link: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return weight.new_zeros((), dtype=torch.float32).expand(weight.shape), weight.view_as(weight)

    @staticmethod
    def backward(_ctx: Any, later: Tensor | None, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return later, None
        return grad.to(torch.float32, copy=True) if later is None else later.add_(grad), None


def _with_copies(copies: dict[int, Tensor], function: Callable[..., Any], *tile: Tensor) -> Any:
    with _Replace(copies):
        return function(*tile)


class _Replace(TorchFunctionMode):
    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__()
        self.copies = copies

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*(self.copies.get(id(x), x) for x in args), **(kwargs or {}))


def run(call: Call, module: Any, forward: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """A module's `forward(args, kwargs)`, on `mlp_tile` tokens at a time."""
    tokens, size = call.tokens, call.settings.mlp_tile
    if tokens.is_distinct:
        size = distinct_prime(size or 0, call.decoder.sizes | {tokens.rows})  # so that the watch can follow
    given = dict(enumerate(args)) | kwargs
    axes = {name: tokens.axis_of(x, tokens.count) for name, x in given.items() if isinstance(x, Tensor)}
    split = {name: axis for name, axis in axes.items() if axis is not None}
    if not split or tokens.count <= size:
        return forward(args, kwargs)

    # The checkpoints keep `one`, so it must not refer to the whole inputs.
    others, count, names = {name: x for name, x in given.items() if name not in split}, len(args), list(kwargs)

    def one(*tile: Tensor) -> Any:
        mine = others | dict(zip(split, tile, strict=True))
        return forward([mine[n] for n in range(count)], {name: mine[name] for name in names})

    def join(results: Sequence[Any]) -> Any:
        if isinstance(results[0], tuple):
            return tuple(map(join, zip(*results, strict=True)))
        return None if results[0] is None else torch.cat(list(results), next(iter(split.values())))

    pieces = unwatched(call, lambda: [given[name].split(size, axis) for name, axis in split.items()])
    tiles = list(zip(*pieces, strict=True))
    if (watch := call.watch) is not None:
        watch.count = size
    results = in_tiles(one, tiles, module.parameters())
    if watch is not None:
        watch.count = tokens.count
    return unwatched(call, join, results)

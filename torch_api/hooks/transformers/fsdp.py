"""FSDP gathers a unit's weights at each call. So a head that is a unit is called once, for all chunks of the loss."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import Tensor
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from torch_api._runtime import compat


def units(module: Any) -> list[Any]:
    return [x for x in module.modules() if isinstance(x, FSDPModule | FullyShardedDataParallel)]


def _is_unit(head: Any) -> bool:
    return isinstance(head, FSDPModule)


def in_one_call(head: Any, function: Callable[..., Any], forward: Callable[..., Any], hidden: Tensor) -> Any:
    """`function(forward, hidden)`, where the model's `forward` calls the head."""
    if not _is_unit(head):
        return function(forward, hidden)
    inner = mock.patch.object(head, compat.CALL_WITH_HOOKS, head.forward)(forward)
    with mock.patch.object(head, "forward", functools.partial(function, inner)):
        return head(hidden)


def without_weights(head: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a call whose logits nobody reads."""
    if not _is_unit(head):
        return forward
    return mock.patch.object(head, compat.CALL_WITH_HOOKS, lambda x: x.new_zeros(*x.shape[:-1], len(head.weight)))(
        forward
    )

"""Rotary embeddings whose frequencies follow the sequence's length, which they read from the last position.

A shard's last position is not the sequence's. So such a module gets that one as an extra token, and loses it again.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from torch_api.hooks.shards import gather
from torch_api.hooks.transformers.rings import Ring, ring_of

known_last: ContextVar[int | None] = ContextVar("known_last", default=None)  # set where the ranks do not take part


def last_position(positions: Tensor, ring: Ring) -> Tensor:
    return gather(positions.amax().view(1, 1), ring.group).amax()


def follow_whole_sequence(model: torch.nn.Module) -> None:
    for module in model.modules():
        kinds = str(getattr(module, "rope_type", ""))  # one, or one for each kind of layer
        if ("dynamic" in kinds or "longrope" in kinds) and not hasattr(module, "follows_whole_sequence"):
            module.register_forward_pre_hook(_add_last, with_kwargs=True)
            module.register_forward_hook(_drop_last)
            module.follows_whole_sequence = True  # type: ignore[assignment]


def _shared_ring(module: torch.nn.Module) -> Ring | None:
    ring = ring_of(module)
    return ring if ring and ring.size > 1 else None


def _add_last(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (ring := _shared_ring(module)) is None:
        return None
    positions = args[1] if len(args) > 1 else kwargs["position_ids"]
    last = last_position(positions, ring) if (known := known_last.get()) is None else positions.new_tensor(known)
    longer = torch.cat([positions, last.expand(*positions.shape[:-1], 1)], -1)
    return ((args[0], longer, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"position_ids": longer})


def _drop_last(module: torch.nn.Module, _args: Any, tables: Any) -> Any:
    if _shared_ring(module) is None:
        return None
    return tables[..., :-1, :] if isinstance(tables, Tensor) else tuple(x[..., :-1, :] for x in tables)

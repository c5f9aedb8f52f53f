"""The group and layout behind each name that `register_transformers` was given."""

from typing import Any, NamedTuple

import torch.distributed as dist

from torch_api._runtime.communicator import Group, identify


class Ring(NamedTuple):
    group: Group
    layout: str

    @property
    def size(self) -> int:
        return identify(self.group)[1]

    def place(self) -> str:
        """Equal for two rings that give this rank the same tokens."""
        if self.size == 1:
            return "the whole sequence"
        members = dist.get_process_group_ranks(dist.group.WORLD if self.group is None else self.group)
        return f"the {self.layout} shard of rank {dist.get_rank()} in the group of ranks {members}"


RINGS: dict[str, Ring] = {}


def ring_of(module: Any) -> Ring | None:
    """The ring that a module's configuration names, for itself or for its language model."""
    config = getattr(module, "config", None)
    for part in (config, getattr(config, "text_config", None)):
        if (name := getattr(part, "_attn_implementation", None)) in RINGS:
            return RINGS[name]
    return None

"""Cuts this rank's shard out of a batch, and notes where it came from."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_api._runtime.communicator import Group
from torch_api._runtime.framework import TORCH
from torch_api.hooks.shards import shard
from torch_api.hooks.transformers.rings import Ring
from xkern import docstrings, validate
from xkern.attention.spec import LAYOUTS

IGNORED_LABEL = -100
_COPIES = ("to", "cuda", "cpu", "long", "clone", "contiguous", "detach", "pin_memory", "__getitem__", "split", "chunk")


class Origin(NamedTuple):
    place: str
    is_part: bool
    checksum: str  # of the whole batch
    length: int
    counted: bool  # whether `shard_batch` made the positions, by counting from 0
    gaps: bool  # whether padding comes before a real token


class ShardPositions(Tensor):
    """Position ids that carry their `origin` to the model.

    `shard_batch` may run in a data loader's worker, so it can neither ask the other ranks nor leave a note elsewhere.
    """

    origin: Origin

    @classmethod
    def __torch_function__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = Tensor.__torch_function__(func, (), args, kwargs)
        if getattr(func, "__name__", None) in _COPIES and isinstance(args[0], cls):
            if isinstance(result, tuple):
                return tuple(_marked(x, args[0].origin) for x in result)
            return _marked(result, args[0].origin)
        return result

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _marked, (self.as_subclass(Tensor), tuple(self.origin))


def _marked(positions: Tensor, origin: tuple[Any, ...]) -> Tensor:
    marked = positions.as_subclass(ShardPositions)
    marked.origin = Origin(*origin)
    return marked


torch.serialization.add_safe_globals([_marked])  # so that a saved batch loads


@docstrings.model_hook
def shard_batch(
    input_ids: Tensor,
    *,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    group: Group = None,
    layout: str = "contiguous",
) -> dict[str, Tensor]:
    """This rank's keyword arguments for a causal language model, from a whole [B, S] batch.

    Labels are shifted before they are sharded, and `num_items_in_batch` counts those of all ranks. So the
    ranks' losses and gradients add up to those of the whole batch.
    """
    validate.one_of("layout", layout, LAYOUTS)
    validate.array(TORCH, "input_ids", input_ids, validate.INDICES)
    validate.axes("input_ids", input_ids, "B", "S")
    counted = position_ids is None
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
    validate.array(TORCH, "position_ids", position_ids, validate.INDICES)
    if position_ids.shape == (1, input_ids.shape[1]):
        position_ids = position_ids.expand_as(input_ids)
    given = {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": attention_mask, "labels": labels}
    whole = {name: x for name, x in given.items() if x is not None}
    for name, x in whole.items():
        validate.array(TORCH, name, x, shape=input_ids.shape, beside=input_ids)
    if labels is not None:
        whole["shift_labels"] = torch.nn.functional.pad(labels, (-1, 1), value=IGNORED_LABEL)
    batch = {
        name: shard(x, group, layout, pad_value=IGNORED_LABEL if "labels" in name else 0) for name, x in whole.items()
    }
    if labels is not None:
        batch["num_items_in_batch"] = (whole["shift_labels"] != IGNORED_LABEL).sum()
    mark = torch.compiler.disable(_mark) if torch.compiler.is_compiling() else _mark
    return batch | {"position_ids": mark(batch["position_ids"], whole, Ring(group, layout), counted)}


def _mark(positions: Tensor, whole: Mapping[str, Tensor], ring: Ring, counted: bool) -> Tensor:
    on_host = {name: x.long().cpu() for name, x in whole.items()}
    checksum = f"checksum {zlib.crc32(torch.stack(list(on_host.values())).numpy().tobytes()):08x}"
    gaps = "attention_mask" in on_host and bool((on_host["attention_mask"].diff() > 0).any())
    return _marked(positions, Origin(ring.place(), ring.size > 1, checksum, whole["input_ids"].shape[1], counted, gaps))

"""Keeps attention from seeing the padding of `SequenceParallel.shard`. What it cannot know, it refuses.

Compiled code cannot be followed, so there ops check the lengths, and that keys are shards, each time the graph runs.
"""

import collections
import weakref
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime.library import define
from torch_api.hooks import origins
from torch_api.hooks.shards import Split, stack

Lengths = collections.defaultdict[int, set[int]]  # of the sequences, by that of their shards
_of_all_objects: dict[int, Lengths] = collections.defaultdict(lambda: Lengths(set))  # by the size of the group
objects: "weakref.WeakValueDictionary[int, Padding]" = weakref.WeakValueDictionary()


class Padding:
    def __init__(self, split: Split) -> None:
        self.split, self.lengths, self.has_padded = split, Lengths(set), False
        self.recent = Lengths(set)  # since the last `sdpa` block
        self.key_ends: list[tuple[torch.device, Tensor]] = []  # of the keys that compiled code took for shards
        self.key = id(self)  # by which an op finds it
        objects[self.key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return Padding, (self.split,)

    def note(self, shard: Tensor, count: int, length: int) -> None:
        if self.split.size > 1:
            _note(shard.detach(), self.key, count, length)
        if not torch.compiler.is_compiling():
            origins.start(shard, (count,), length)

    def seq_len_of_keys(self, q: Tensor, k: Tensor, seq_len: int) -> int | None:
        """`seq_len` counts the queries, and the keys too if they are of the same sequence."""
        count = q.shape[1]
        if k.shape[1] != count:
            return None if count == self.split.shard_length(seq_len) else seq_len
        if seq_len == count * self.split.size:
            return None
        if torch.compiler.is_compiling():
            _refuse_two_sequences(k.detach(), self.key)
            return seq_len
        queries, keys = origins.of_tokens(q), origins.of_tokens(k)
        if not (queries or keys):
            queries, keys = origins.of(q), origins.of(k)
        lengths = {x.length for x in keys}
        if keys == queries or lengths == {seq_len}:
            return seq_len
        if len(lengths) == 1 and None not in lengths and seq_len in {x.length for x in queries}:
            return None
        raise _unknown_keys(count)

    def refuse_whole_keys(self) -> None:
        """A shard's first and last keys differ from rank to rank, unless all keys are alike."""
        (device, *_), ends = zip(*self.key_ends, strict=True)
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        found = stack(torch.stack(ends).to(device), self.split.group)  # [ranks, calls, 2]
        if ((found == found[0]).all(2).all(0) & (found[0, :, 0] != found[0, :, 1])).any():
            raise ValueError("every rank holds the same keys, and seq_len took them for the queries' own; shard them")

    def refuse_if_visible(self, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        if options.get("seq_len") is not None or self.split.size == 1:
            return
        count, ids = k.shape[1] - options.get("joint_len", 0), options.get("segment_ids")
        ids = ids[-1] if isinstance(ids, tuple | list) and ids else ids
        if ids is not None and not (isinstance(ids, Tensor) and ids.ndim == 2 and ids.shape[1] >= count):
            return  # attention says what is wrong with them
        if torch.compiler.is_compiling():
            if not options.get("causal"):
                _refuse_visible(k.detach(), ids, self.key, count)
            return
        lengths = _lengths(k) if count == k.shape[1] else None
        # A causal query sees the padding only if its own sequence is longer.
        if not options.get("causal") or (lengths and max(_lengths(q) or {0}) > max(lengths) and q.shape[1] == count):
            self.refuse(count, ids, lengths)

    def refuse(self, count: int, ids: Tensor | None, lengths: set[int] | None) -> None:
        """Unless the keys' `lengths` are known, they may be any that have given shards of `count` tokens."""
        # An object that has never sharded gets its shards from another.
        lengths = lengths or (self.lengths or _of_all_objects[self.split.size]).get(count)
        if not lengths or (length := min(lengths) if ids is None else max(lengths)) == count * self.split.size:
            return
        # Ids that `shard` padded with 0 join the first document. A mask made from such tokens shows them too.
        if ids is None or (self.split.gather(ids[:, :count])[:, length:] >= 0).any():
            raise ValueError(
                f"shard padded a sequence of {length} tokens, and attention would see the padding; "
                f"pass seq_len={length} to attention or sdpa (or your keys' own length, if they are not those), "
                "or hide it with a mask or negative segment_ids"
            )


def _lengths(x: Tensor) -> Any:
    """Of the sequences that `x` is a shard of, if all are known."""
    lengths = {origin.length for origin in origins.of_tokens(x)}
    return None if None in lengths else lengths


def _unknown_keys(count: int) -> ValueError:
    return ValueError(
        f"the queries and the keys both have {count} tokens here, and xkern cannot tell whether seq_len counts the "
        "keys; shard the inputs and compute q and k inside the sdpa block, or call attention with the keys' seq_len"
    )


def _add(_shard: Tensor, owner: int, count: int, length: int) -> None:
    padding = objects[owner]
    padding.has_padded |= length < count * padding.split.size
    for lengths in (padding.lengths, padding.recent, _of_all_objects[padding.split.size]):
        lengths[count].add(length)


def _check_one_sequence(k: Tensor, owner: int) -> None:
    if len(objects[owner].recent[k.shape[1]]) > 1:
        raise _unknown_keys(k.shape[1])
    if not (k.is_cuda and torch.cuda.is_current_stream_capturing()):  # the host waits once, at the block's end
        ends = torch.stack([k[:, 0], k[:, -1]]).flatten(1).sum(1, dtype=torch.float32)
        objects[owner].key_ends.append((k.device, ends.to("cpu", non_blocking=k.is_cuda)))


def define_check(name: str, arguments: str, compute: Any) -> Any:
    return define(f"{name}(Tensor x, {arguments}) -> ()", compute, lambda *_: None, ordered=True)


_note = define_check("note_shard", "int owner, SymInt count, SymInt length", _add)
_refuse_two_sequences = define_check("refuse_two_sequences", "int owner", _check_one_sequence)
_refuse_visible = define_check(
    "refuse_visible_padding",
    "Tensor? ids, int owner, SymInt count",
    lambda _k, ids, owner, count: objects[owner].refuse(count, ids, None),
)

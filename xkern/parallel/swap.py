"""Turns shards of tokens into shards of heads, and back. Arrays of one dtype travel together."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xkern.attention.select import helpers
from xkern.backends import choose
from xkern.framework import Array
from xkern.parallel.call import EVERY_ROLE, Arrays, Call
from xkern.parallel.communicator import Communicator, PendingTransfer, Route
from xkern.parallel.heads import HeadSplit, Stage
from xkern.parallel.repack import portable, triton
from xkern.parallel.repack.messages import MAX_FIELDS, Field, Rows, local_heads, side_by_side


class Bundle(NamedTuple):
    names: tuple[str, ...]
    fields: tuple[Field, ...]
    rows: Rows


class Pending(NamedTuple):
    bundles: list[Bundle]
    transfer: PendingTransfer


class Swap:
    def __init__(
        self, call: Call, arrays: Arrays, split: HeadSplit, rows: Callable[[int], Rows], routes: tuple[Route, Route]
    ) -> None:
        """`arrays` are on the token side. `rows` takes the size of a shard. `routes` lead to the heads, and back."""
        self.fw, self.comm, self.split, self.routes = call.fw, call.comm, split, routes
        uses_kernel = choose(helpers(call.fw, call.spec), call.fw.target(arrays["q"])) == "triton"
        self.repack = triton if uses_kernel else portable
        self.rows = {travels: rows(arrays[name].shape[1] - call.spec.joint_len) for travels, name in enumerate("qk")}
        self.heads = dict.fromkeys(("out", "lse"), arrays["q"].shape[2]) | dict.fromkeys(("q_ids", "k_ids"), 1)
        for name, x in arrays.items():
            if "heads" in (axes := EVERY_ROLE[name].axes):
                self.heads[name] = x.shape[axes.index("heads")]

    def field(self, name: str, stage: Stage, channels: int = 1, is_gradient: bool = False) -> Field:
        """An array with one key head, or with one head in each group, is the same in stages that differ only there."""
        keys = min(self.heads[name], self.heads["k"])
        members = self.heads[name] // keys
        my_keys, my_members = stage.keys if keys > 1 else range(1), stage.members if members > 1 else range(1)
        return Field(
            keys=keys,
            members=members,
            first_key=my_keys.start,
            local_keys=len(my_keys),
            first_member=my_members.start,
            local_members=len(my_members),
            channels=channels,
            is_gradient=is_gradient or name in ("grad", "lse_grad"),
            heads_first=name in ("lse", "lse_grad"),
        )

    def send_to_heads(self, stage: Stage, arrays: Arrays) -> Pending:
        return self._send(
            stage,
            arrays,
            False,
            self.routes[0],
            lambda xs, x: self.repack.split_heads(self.fw, xs, x.fields, self.split),
        )

    def send_to_tokens(self, stage: Stage, arrays: Arrays, are_gradients: bool) -> Pending:
        return self._send(stage, arrays, are_gradients, self.routes[1], self._split_rows)

    def receive_heads(self, pending: Pending, work: Any) -> Arrays:
        """`work` is what the transfer was meant to hide behind."""
        arrays = Arrays()
        for bundle, message in zip(pending.bundles, pending.transfer(work), strict=True):
            if _is_in_order(bundle, message.shape[1]):
                joined = [_view(message, field, bundle.rows.length) for field in bundle.fields]
            else:
                joined = self.repack.join_rows(self.fw, message, bundle.fields, bundle.rows)
            arrays |= {name: _with_own_axes(name, x) for name, x in zip(bundle.names, joined, strict=True)}
        return arrays

    def receive_tokens(self, stages: Sequence[Pending], work: Any, dtypes: dict[str, str]) -> Arrays:
        """Joins the heads of all stages."""
        pieces: dict[str, list[tuple[Array, Field]]] = {}
        for pending in stages:
            for bundle, message in zip(pending.bundles, pending.transfer(work), strict=True):
                for name, field in zip(bundle.names, bundle.fields, strict=True):
                    pieces.setdefault(name, []).append((message, field))
        arrays = {}
        for name, column in pieces.items():
            messages, fields = zip(*column, strict=True)
            joined = self.repack.join_heads(self.fw, messages, fields, self.split, dtypes[name])
            arrays[name] = _with_own_axes(name, joined)
        return arrays

    def _send(
        self, stage: Stage, arrays: Arrays, are_gradients: bool, route: Route, pack: Callable[[Any, Bundle], Array]
    ) -> Pending:
        arrays = {name: x if x.ndim == 4 else x.reshape((*x.shape, 1, 1)[:4]) for name, x in arrays.items()}
        alike: dict[tuple[Rows, str, bool], list[str]] = {}
        for name, x in arrays.items():
            # An odd number of channels would leave the others unaligned.
            kind = self.rows[EVERY_ROLE[name].travels], self.fw.dtype(x), x.shape[3] % 8 == 0
            alike.setdefault(kind, []).append(name)
        bundles = []
        for (rows, _, _), names in alike.items():
            for some in (tuple(names[n : n + MAX_FIELDS]) for n in range(0, len(names), MAX_FIELDS)):
                fields = [self.field(name, stage, arrays[name].shape[3], are_gradients) for name in some]
                bundles.append(Bundle(some, side_by_side(fields), rows))
        return Pending(bundles, self.comm.start(route, [pack([arrays[name] for name in x.names], x) for x in bundles]))

    def _split_rows(self, arrays: Sequence[Array], bundle: Bundle) -> Array:
        rows = bundle.rows
        if len(arrays) == 1 and _is_in_order(bundle, len(arrays[0])) and rows.length == rows.ranks * rows.shard:
            return arrays[0].reshape((rows.ranks, 1, rows.shard, -1))
        return self.repack.split_rows(self.fw, arrays, bundle.fields, rows)


def one_ahead(comm: Communicator, stages: Sequence[tuple[Swap, Stage, Arrays]], work: Any) -> Iterator[Arrays]:
    """Yields each stage's arrays on the head side, with the next stage's already on their way.

    The caller keeps its latest results in `work`. A stage's dict is emptied when the next is asked for, to free it.
    """
    pending = [stages[0][0].send_to_heads(*stages[0][1:])]
    for number, (swap, _, _) in enumerate(stages):
        mine = swap.receive_heads(pending.pop(), work)
        for following, stage, arrays in stages[number + 1 : number + 2]:
            tied, mine = comm.together((arrays, mine))
            pending.append(following.send_to_heads(stage, tied))
        yield mine
        mine.clear()


def _is_in_order(bundle: Bundle, batch: int) -> bool:
    """Whether a message's rows are those of the head side as they stand."""
    rows = bundle.rows
    return (
        batch == 1 and rows.layout == "contiguous" and not rows.text and not any(x.heads_first for x in bundle.fields)
    )


def _view(message: Array, field: Field, length: int) -> Array:
    end = field.offset + local_heads(field) * field.channels
    columns = message.reshape((1, -1, field.width))[:, :length, field.offset : end]
    return columns.reshape((1, length, local_heads(field), field.channels))


def _with_own_axes(name: str, x: Array) -> Array:
    return x.reshape(x.shape[: len(EVERY_ROLE[name].axes)])

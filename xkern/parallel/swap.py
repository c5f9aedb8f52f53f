"""Turns shards of tokens into shards of heads, and back. Arrays of one dtype travel together."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xkern.attention.block import Result, ResultAndGrad
from xkern.backends import choose
from xkern.framework import Array
from xkern.launch.plan import Run
from xkern.parallel.call import EVERY_ROLE, Arrays, AttentionPass
from xkern.parallel.communicator import Communicator, PendingTransfer, Route
from xkern.parallel.heads import HeadSplit, Stage
from xkern.parallel.repack import portable, triton
from xkern.parallel.repack.messages import MAX_FIELDS, Field, Rows, local_heads, side_by_side

_IDS = ("q_ids", "k_ids", "k_draws")


@dataclasses.dataclass(eq=False)
class Bundle:
    """The arrays that share a message."""

    names: tuple[str, ...]
    fields: tuple[Field, ...]
    rows: Rows
    is_in_order: bool  # whether the message's rows are those of the head side as they stand
    pack: Run | None = None  # these two are planned when their arrays first come
    unpack: Run | None = None


class Pending(NamedTuple):
    bundles: list[Bundle]
    transfer: PendingTransfer


class Messages(NamedTuple):
    bundles: list[Bundle]
    route: Route
    arrays: list[Array]

    def start(self, comm: Communicator) -> Pending:
        return Pending(self.bundles, comm.start(self.route, self.arrays))


class Swap:
    def __init__(
        self,
        call: AttentionPass,
        arrays: Arrays,
        split: HeadSplit,
        rows: Callable[[int], Rows],
        routes: tuple[Route, Route],
    ) -> None:
        """`arrays` are like the token side's. `rows` takes a shard's size. `routes` lead to the heads, and back."""
        self.fw, self.split, self.routes = call.fw, split, routes
        self.repack = triton if choose(call.selector.helpers, call.selector.target) == "triton" else portable
        self.rows = {travels: rows(arrays[name].shape[1] - call.spec.joint_len) for travels, name in enumerate("qk")}
        self._bundles: dict[tuple[Any, ...], list[Bundle]] = {}
        self._joins: dict[str, Run] = {}
        self.heads = dict.fromkeys(ResultAndGrad._fields, arrays["q"].shape[2]) | dict.fromkeys(_IDS, 1)
        self.heads |= dict.fromkeys(("k_scales", "v_scales"), arrays["k"].shape[2])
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

    def pack_for_heads(self, stage: Stage, arrays: Arrays) -> Messages:
        bundles, messages = self._bundle(stage, arrays, False), []
        for bundle in bundles:
            some = _with_4_axes(arrays, bundle)
            bundle.pack = bundle.pack or self.repack.split_heads(self.fw, some, bundle.fields, self.split)
            messages.append(bundle.pack(some))
        return Messages(bundles, self.routes[0], messages)

    def pack_for_tokens(self, stage: Stage, arrays: Arrays, are_gradients: bool) -> Messages:
        bundles, messages = self._bundle(stage, arrays, are_gradients), []
        for bundle in bundles:
            some = _with_4_axes(arrays, bundle)
            bundle.pack = bundle.pack or self._plan_rows(bundle, some)
            messages.append(bundle.pack(some))
        return Messages(bundles, self.routes[1], messages)

    def _plan_rows(self, bundle: Bundle, arrays: Sequence[Array]) -> Run:
        rows = bundle.rows
        if len(arrays) == 1 and bundle.is_in_order and rows.length == rows.ranks * rows.shard:
            return lambda arrays: arrays[0].reshape((rows.ranks, 1, rows.shard, -1))
        return self.repack.split_rows(self.fw, arrays, bundle.fields, rows)

    def receive_heads(self, pending: Pending, work: Any) -> Arrays:
        """`work` is what the transfer was meant to hide behind."""
        arrays = Arrays()
        for bundle, message in zip(pending.bundles, pending.transfer(work), strict=True):
            bundle.unpack = bundle.unpack or self._plan_fields(bundle, message)
            arrays.update(zip(bundle.names, map(_with_own_axes, bundle.names, bundle.unpack(message)), strict=True))
        return arrays

    def _plan_fields(self, bundle: Bundle, message: Array) -> Run:
        if not bundle.is_in_order:
            return self.repack.join_rows(self.fw, message, bundle.fields, bundle.rows)
        columns, length = self.fw.columns, bundle.rows.length
        places = [(length, x.offset, local_heads(x), x.channels) for x in bundle.fields]
        return lambda message: [columns(message, *place) for place in places]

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
            if name not in self._joins:
                self._joins[name] = self.repack.join_heads(self.fw, messages, fields, self.split, dtypes[name])
            arrays[name] = _with_own_axes(name, self._joins[name](messages))
        return arrays

    def round_trip(self, comm: Communicator, attend: Callable[[Arrays], Result]) -> Callable[[Arrays], Result] | None:
        """Once q, k and v alone have gone in one message and their output has come back: the same in less host time."""
        bundles: list[Any] = [bundle for some in self._bundles.values() for bundle in some]
        if [bundle.names for bundle in bundles] != [("q", "k", "v"), ("out",)]:
            return None
        (inward, outward), (there, back), join = bundles, self.routes, self._joins["out"]

        def run(arrays: Arrays) -> Result:
            arriving = comm.start(there, [inward.pack([*arrays.values()])])
            out = attend(dict(zip("qkv", inward.unpack(arriving(None).pop()), strict=True))).out
            return Result(join(comm.start(back, [outward.pack([out])])(None)), None)

        return run

    def _bundle(self, stage: Stage, arrays: Arrays, are_gradients: bool) -> list[Bundle]:
        if (known := self._bundles.get(key := (stage, are_gradients, *arrays))) is not None:
            return known
        channels = {name: x.shape[3] if x.ndim == 4 else 1 for name, x in arrays.items()}
        alike: dict[tuple[Rows, str, bool], list[str]] = {}
        for name, x in arrays.items():
            # An odd number of channels would leave the others unaligned.
            kind = self.rows[EVERY_ROLE[name].travels], self.fw.dtype(x), channels[name] % 8 == 0
            alike.setdefault(kind, []).append(name)
        bundles = []
        for (rows, _, _), names in alike.items():
            for some in (tuple(names[n : n + MAX_FIELDS]) for n in range(0, len(names), MAX_FIELDS)):
                fields = [self.field(name, stage, channels[name], are_gradients) for name in some]
                is_plain = arrays[some[0]].shape[0] == 1 and rows.layout == "contiguous" and not rows.text
                # The kernels want ids dense, which columns of a message are not.
                is_in_order = is_plain and some[0] not in _IDS and not any(x.heads_first for x in fields)
                bundles.append(Bundle(some, side_by_side(fields), rows, is_in_order))
        return self._bundles.setdefault(key, bundles)


class Pipeline:
    """While a stage runs, the next one's arrays arrive and the last one's results return.

    Those start as one transfer. A second would find every multiprocessor taken by attention, and wait for its end.
    """

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.leaving: list[Messages] = []  # the caller puts each stage's results here
        self.returning: list[Pending] = []

    def walk(self, stages: Sequence[tuple[Swap, Stage, Arrays]], work: Any) -> Iterator[Arrays]:
        """Yields each stage's arrays on the head side, in a dict that is then emptied, to free them.

        The caller keeps its latest results in `work`.
        """
        arriving = self._start(stages[0][0].pack_for_heads(*stages[0][1:]))
        for number, (swap, _, _) in enumerate(stages):
            mine = swap.receive_heads(arriving.pop(), work)
            if number + 1 < len(stages):
                following, stage, arrays = stages[number + 1]
                tied, mine = self.comm.together((arrays, mine))
                arriving = self._start(following.pack_for_heads(stage, tied))
            else:
                self._start()
            yield mine
            mine.clear()
        self._start()

    def _start(self, *inward: Messages) -> list[Pending]:
        if self.leaving and inward:
            back, (ahead,) = self.leaving.pop(), inward
            returning, arriving = self.comm.start_both(back[1:], ahead[1:])
            self.returning.append(Pending(back.bundles, returning))
            return [Pending(ahead.bundles, arriving)]
        if self.leaving:
            self.returning.append(self.leaving.pop().start(self.comm))
        return [x.start(self.comm) for x in inward]


def _with_4_axes(arrays: Arrays, bundle: Bundle) -> list[Array]:
    return [x if (x := arrays[name]).ndim == 4 else x.reshape((*x.shape, 1, 1)[:4]) for name in bundle.names]


def _with_own_axes(name: str, x: Array) -> Array:
    count = len(EVERY_ROLE[name].axes)
    return x if count == 4 else x.reshape(x.shape[:count])

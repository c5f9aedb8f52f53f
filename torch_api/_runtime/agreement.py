"""Makes sure that the ranks of a group make the same call, before any of them sends anything.

Ranks that have agreed so far have the same history of calls, so they all expect the same next one. A rank that makes
that call goes ahead at no cost. Any other call is compared through the group's store, without touching the GPU. If
some rank does not come to compare, it has gone ahead with another call, and waits in vain for this one's data.
"""

import contextlib
import functools
import hashlib
import json
import logging
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import compat
from xkern.backends import checks_enabled

Details = Callable[[], Mapping[str, str]]

_HISTORY = 4096  # calls; a longer training step is compared a few times more
_DIGEST_BYTES = 8
_PATIENCE = timedelta(seconds=30)  # until a waiting rank logs why it waits
_AGREED, _ABSENT = "agreed", "the ranks are out of step: "
_FUNCTION, _REFUSAL = "the function", "refusal"
_log = logging.getLogger("xkern")


class DisagreementError(ValueError, RuntimeError):
    """The cause may be an argument or a dead rank, hence both bases."""


class Call(NamedTuple):
    fields: Mapping[str, str]
    digest: bytes


def describe(function: str, arguments: Mapping[str, Any]) -> Call:
    values = [_Form(x.shape, x.dtype, x.is_cuda) if isinstance(x, Tensor) else x for x in arguments.values()]
    return _describe(function, tuple(arguments), tuple(values))


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    on_gpu: bool

    def __repr__(self) -> str:
        return f"shape {tuple(self.shape)}, {self.dtype} on {'cuda' if self.on_gpu else 'cpu'}"


@functools.lru_cache(maxsize=1024)
def _describe(function: str, names: tuple[str, ...], values: tuple[Any, ...]) -> Call:
    # The cache takes 2 and 2.0 for the same, so the ranks must too.
    texts = [repr(int(x) if isinstance(x, float) and x.is_integer() else x) for x in values]
    fields = {_FUNCTION: function, **dict(zip(names, texts, strict=True))}
    return Call(fields, hashlib.blake2b(json.dumps(fields).encode(), digest_size=_DIGEST_BYTES).digest())


class Agreement:
    """One rank's side of it, for one group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._size = group.rank(), group.size()
        # A little early, so that this rank names the cause before the others time out and the job is killed.
        self._timeout = 0.9 * compat.group_timeout(group)
        store = group.get_group_store()
        # A store can outlive a group, and then serves another of the same name.
        self._store: Any = dist.PrefixStore(f"xkern/{store.add(f'xkern/groups/{self._rank}', 1)}", store)
        self._round = 0
        self._history: deque[Call] = deque(maxlen=_HISTORY)
        self._period = 0  # the expected call is the one this many calls ago; 0 expects none
        self._out_of_step: str | None = None

    def check(self, call: Call, details: Details | None = None, always: bool = False) -> None:
        """`details` are compared too whenever the call is, which `always` forces. They may be slow to read."""
        history = self._history
        expected = self._period and history[-self._period].digest == call.digest
        if not expected or always or checks_enabled():
            self._compare(call, details() if details else {})
        history.append(call)
        if not expected:
            self._period = _period(b"".join(x.digest for x in history))

    def refuse(self, error: Exception) -> None:
        """Tells the others that this rank will not make its call, without waiting for them."""
        self._period = 0
        if self._out_of_step is None:
            self._post({_REFUSAL: f"{type(error).__name__}: {error}"})

    def _compare(self, call: Call, details: Mapping[str, str]) -> None:
        verdict = self._out_of_step or self._post({**call.fields, **details}) or self._await_verdict(call)
        if verdict != _AGREED:
            self._period = 0
            if verdict.startswith(_ABSENT):
                # The others may still wait inside a transfer, which a later call of this rank would complete.
                self._out_of_step = verdict
            raise DisagreementError(verdict)

    def _post(self, fields: Mapping[str, str]) -> str | None:
        """The last rank to post judges, and gets the verdict."""
        store, now = self._store, self._round + 1
        self._round = now
        store.append(f"{now}/calls", json.dumps([self._rank, fields]) + "\n")
        if store.add(f"{now}/count", 1) < self._size:
            return None
        calls = dict(map(json.loads, store.get(f"{now}/calls").splitlines()))
        verdict = self._settle(_judge([calls[rank] for rank in range(self._size)]))
        for spent in (f"{now}/calls", f"{now}/count", f"{now - 1}/verdict"):
            store.delete_key(spent)
        return verdict

    def _await_verdict(self, call: Call) -> str:
        key, patience = f"{self._round}/verdict", min(_PATIENCE, self._timeout / 2)
        with contextlib.suppress(RuntimeError):
            self._store.wait([key], patience)
            return self._store.get(key).decode()
        _log.warning("%s, and waits for the other ranks to do the same", change := self._change(call))
        with contextlib.suppress(RuntimeError):
            self._store.wait([key], self._timeout - patience)
        seconds = self._timeout.total_seconds()
        return self._settle(f"{_ABSENT}{change}, but not every rank did the same within {seconds:.0f} s")

    def _settle(self, verdict: str) -> str:
        """The first verdict stands, so that all ranks go ahead or none does."""
        return self._store.compare_set(f"{self._round}/verdict", "", verdict).decode()

    def _change(self, call: Call) -> str:
        now = call.fields
        usual = self._history[-(self._period or 1)].fields if self._history else {}
        changes = [f"{name} from {usual.get(name)} to {x}" for name, x in now.items() if usual.get(name) != x]
        if usual.get(_FUNCTION) != now[_FUNCTION] or not changes:
            return f"rank {self._rank} calls {now[_FUNCTION]}"
        return f"rank {self._rank} calls {now[_FUNCTION]} and has changed {'; '.join(changes)}"


def _judge(calls: list[dict[str, str]]) -> str:
    for rank, call in enumerate(calls):
        if _REFUSAL in call:
            return f"rank {rank} refused the call with {call[_REFUSAL]}"
    for rank, call in enumerate(calls):
        for name in calls[0] | call:
            if call.get(name) != calls[0].get(name):
                return f"ranks disagree on {name}: rank 0 has {calls[0].get(name)}, rank {rank} has {call.get(name)}"
    return _AGREED


def _period(digests: bytes) -> int:
    """How many calls ago the longest run that ends the history was last seen; 1 if the last call is new."""
    period, length = 1, _DIGEST_BYTES
    while (found := digests.rfind(digests[-length:], 0, len(digests) - _DIGEST_BYTES)) >= 0:
        period, length = (len(digests) - length - found) // _DIGEST_BYTES, 2 * length
    return period

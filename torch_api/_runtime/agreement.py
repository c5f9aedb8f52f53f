"""Makes sure that the ranks of a group make the same call, before any of them sends anything.

A call that follows the pattern of the previous step goes ahead at no cost. Any other call is compared through the
group's store. A rank that does not come to compare is either slow, or has gone ahead with the expected call and waits
in vain for this one's data. Its reported progress tells which.
"""

import functools
import hashlib
import json
import logging
import math
import threading
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from torch_api._runtime import compat, fingerprint, store
from xkern.backends import checks_enabled
from xkern.launch.plan import RECENT

_HISTORY = 4096  # calls; a longer training step is compared a few times more
_DIGEST_BYTES = 8
_PATIENCE = 30.0  # seconds until a waiting rank logs why it waits
_AGREED, _ABSENT = "agreed", "the ranks are out of step: "
_FUNCTION, _REFUSAL = "the function", "refusal"
_log = logging.getLogger("xkern")


class DisagreementError(ValueError, RuntimeError):
    """The cause may be an argument or a dead rank, hence both bases."""


class Description(NamedTuple):
    fields: Mapping[str, str]
    digest: bytes


def describe(function: str, arguments: Mapping[str, Any]) -> Description:
    values = [_Form(x.shape, x.dtype, x.is_cuda) if isinstance(x, Tensor) else x for x in arguments.values()]
    return _describe(function, tuple(arguments), tuple(values))


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    on_gpu: bool

    def __repr__(self) -> str:
        return f"shape {tuple(self.shape)}, {self.dtype} on {'cuda' if self.on_gpu else 'cpu'}"


@functools.lru_cache(maxsize=RECENT)
def _describe(function: str, names: tuple[str, ...], values: tuple[Any, ...]) -> Description:
    # The cache takes 2 and 2.0 for the same, so the ranks must too.
    texts = [repr(int(x) if isinstance(x, float) and x.is_integer() else x) for x in values]
    fields = {_FUNCTION: function, **dict(zip(names, texts, strict=True))}
    return Description(fields, hashlib.blake2b(json.dumps(fields).encode(), digest_size=_DIGEST_BYTES).digest())


class Agreement:
    """One rank's side of it, for one group."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._rank, self._size = group.rank(), group.size()
        # A little early, so that this rank names the cause before the others time out and the job is killed.
        self._timeout = 0.9 * compat.group_timeout(group).total_seconds()
        self._group_store = group.get_group_store()
        self._store: Any = None  # from the first comparison on
        self._round = self._calls = 0
        self._progress = store.Progress()
        self._history: deque[Description] = deque(maxlen=_HISTORY)
        self._period = 0  # the expected call is the one this many calls ago; 0 expects none
        self._out_of_step: str | None = None
        self._refusing: threading.Thread | None = None
        self.functions: set[str] = set()  # those that were called since someone cleared this

    def check(self, call: Description, same: Mapping[str, Tensor] | None = None) -> None:
        """The values of the tensors in `same` are compared too whenever the call is, which waits for the GPU."""
        history = self._history
        expected = self._period and history[-self._period].digest == call.digest
        if not expected or checks_enabled():
            self._compare(call, {name: fingerprint.on_host(x) for name, x in (same or {}).items()})
        else:
            self._progress.call = self._calls + 1
        self._calls += 1
        self.functions.add(call.fields[_FUNCTION])
        history.append(call)
        if not expected:
            self._period = _period(b"".join(x.digest for x in history))

    def refuse(self, error: Exception) -> None:
        """Tells the others that this rank will not make its call. At its first, a thread has to wait for them."""
        earlier, fields, self._period = self._refusing, {_REFUSAL: f"{type(error).__name__}: {error}"}, 0

        def post() -> None:
            if earlier is not None:
                earlier.join()
            if self._out_of_step is None and self._join():
                self._post(fields)

        self._refusing = threading.Thread(target=post, name="xkern refusal", daemon=True)
        self._refusing.start()
        self._refusing.join(1)

    def _compare(self, call: Description, values: Mapping[str, Any]) -> None:
        if self._refusing is not None:
            self._refusing.join()
        if self._out_of_step is None and not self._join():
            self._out_of_step = self._too_late(call)
        verdict = self._out_of_step or self._post({**call.fields, **values}) or self._await_verdict(call)
        if verdict != _AGREED:
            self._period = 0
            if verdict.startswith(_ABSENT):
                # The others may still wait inside a transfer, which a later call of this rank would complete.
                self._out_of_step = verdict
            raise DisagreementError(verdict)

    def _join(self) -> bool:
        if self._store is None:
            self._store = store.fresh(self._group_store, self._rank, self._size, self._timeout)
            if self._store is not None:
                self._progress.report_to(self._store, self)
        return self._store is not None

    def _post(self, fields: Mapping[str, Any]) -> str | None:
        """The last rank to post judges, and gets the verdict."""
        self._round = now = self._round + 1
        self._store.append(f"{now}/calls", json.dumps([self._rank, fields]) + "\n")
        if self._store.add(f"{now}/count", 1) < self._size:
            return None
        calls = dict(map(json.loads, self._store.get(f"{now}/calls").splitlines()))
        verdict = self._settle(_judge([calls[rank] for rank in range(self._size)]))
        for spent in (f"{now}/calls", f"{now}/count", f"{now - 1}/verdict"):
            self._store.delete_key(spent)
        return verdict

    def _await_verdict(self, call: Description) -> str:
        key, has_logged = f"{self._round}/verdict", False
        for waited in store.polls(self._timeout):
            if self._store.check([key]):
                return self._store.get(key).decode()
            if waited > 0.5 and store.furthest(self._store) > self._calls:
                return self._settle(f"{_ABSENT}{self._change(call)}, but another rank has gone on as before")
            if waited > _PATIENCE and not has_logged:
                has_logged = True
                _log.warning("%s, and waits for the other ranks to do the same", self._change(call))
        return self._settle(self._too_late(call))

    def _too_late(self, call: Description) -> str:
        return f"{_ABSENT}{self._change(call)}, but not every rank did the same within {self._timeout:.0f} s"

    def _settle(self, verdict: str) -> str:
        """The first verdict stands, so that all ranks go ahead or none does."""
        return self._store.compare_set(f"{self._round}/verdict", "", verdict).decode()

    def _change(self, call: Description) -> str:
        now = call.fields
        usual = self._history[-(self._period or 1)].fields if self._history else {}
        changes = [f"{name} from {usual.get(name)} to {x}" for name, x in now.items() if usual.get(name) != x]
        if usual.get(_FUNCTION) != now[_FUNCTION] or not changes:
            return f"rank {self._rank} calls {now[_FUNCTION]}"
        return f"rank {self._rank} calls {now[_FUNCTION]} and has changed {'; '.join(changes)}"


def _judge(calls: list[dict[str, Any]]) -> str:
    for rank, call in enumerate(calls):
        if _REFUSAL in call:
            return f"rank {rank} refused the call with {call[_REFUSAL]}"
    for rank, call in enumerate(calls):
        for name in calls[0] | call:
            first, other = calls[0].get(name), call.get(name)
            if isinstance(first, list) and isinstance(other, list):
                if math.dist(first, other) > fingerprint.ROUNDING * math.hypot(*first):
                    return f"ranks disagree on {name}: ranks 0 and {rank} have other values, and all need the same"
            elif first != other:
                return f"ranks disagree on {name}: rank 0 has {first}, rank {rank} has {other}"
    return _AGREED


def _period(digests: bytes) -> int:
    """How many calls ago the longest run that ends the history was last seen; 1 if the last call is new."""
    period, length = 1, _DIGEST_BYTES
    while (found := digests.rfind(digests[-length:], 0, len(digests) - _DIGEST_BYTES)) >= 0:
        period, length = (len(digests) - length - found) // _DIGEST_BYTES, 2 * length
    return period

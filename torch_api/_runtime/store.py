"""What the ranks of a group tell each other through its store, beside their calls."""

import contextlib
import threading
import time
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

_TICK = 2.0  # seconds between two reports of a rank's progress
_FURTHEST = "furthest"


def polls(seconds: float) -> Iterator[float]:
    """Yields the time waited, at growing intervals. The store's own wait would log an error at each timeout."""
    start = time.monotonic()
    while (waited := time.monotonic() - start) < seconds and threading.main_thread().is_alive():
        yield waited
        time.sleep(min(waited / 8 + 1e-4, 0.25))


def fresh(store: Any, rank: int, size: int, seconds: float) -> Any:
    """A part of the store that only these processes have used, or None if some rank did not come.

    A store outlives an elastic restart, and a group of the same name. So each rank asks under a name of its own, which
    no earlier answer can have, and rank 0 answers with its name.
    """
    name, answered = uuid.uuid4().hex, set[str]()
    if size == 1:  # as in the benchmarks, whose one rank sends to itself
        return dist.PrefixStore(f"xkern/{name}", store)
    if rank:
        store.append("xkern/asking", f"{name} ")
    for _ in polls(seconds):
        if rank and store.check([f"xkern/answer/{name}"]):
            (part := dist.PrefixStore(store.get(f"xkern/answer/{name}").decode(), store)).add("joined", 1)
            return part
        if not rank and store.check(["xkern/asking"]):
            for other in set(store.get("xkern/asking").decode().split()) - answered:
                store.set(f"xkern/answer/{other}", f"xkern/{name}")
                answered.add(other)
            if (part := dist.PrefixStore(f"xkern/{name}", store)).add("joined", 0) == size - 1:
                store.delete_key("xkern/asking")
                return part
    return None


class Progress:
    """The number of the latest call that a rank made without comparing it.

    A thread reports it, since the rank itself may be waiting inside that call's transfer.
    """

    def __init__(self) -> None:
        self.call = 0

    def report_to(self, store: Any, owner: object) -> None:
        """For as long as `owner` lives."""
        stopped, busy = threading.Event(), threading.RLock()

        def report() -> None:
            seen = 0
            with contextlib.suppress(RuntimeError):  # the store has gone
                while not stopped.wait(_TICK):
                    call = self.call
                    with busy:
                        while seen < call and not stopped.is_set():
                            seen = furthest(store)
                            if seen < call:  # another rank may get in between
                                seen = int(store.compare_set(_FURTHEST, str(seen), str(call)))

        def stop() -> None:
            stopped.set()
            busy.acquire(timeout=_TICK)  # a thread that is inside the store as Python exits would abort the process

        weakref.finalize(owner, stop)
        threading.Thread(target=report, name="xkern progress", daemon=True).start()


def furthest(store: Any) -> int:
    """The highest `Progress.call` that any rank has reported."""
    return int(store.compare_set(_FURTHEST, "", "0"))

"""The peer transport: each rank writes into its own window of symmetric memory, and the others read it there.

Two windows alternate, so one barrier a call is enough.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from torch_api._runtime import compat
from torch_api._runtime.communicator import GroupCommunicator
from torch_api._runtime.framework import TORCH
from xkern.backends import choose
from xkern.launch.plan import next_power_of_2
from xkern.parallel.collectives import Reader, Transport, Writer

TIMEOUT_MS = 600_000  # as long as a NCCL group waits by default
_SMALLEST_WINDOW = 2**20


def obstacle(x: Tensor, backend: str | None) -> str | None:
    if not x.is_cuda or choose(backend, TORCH.target(x)) != "triton":
        return "it needs GPU tensors and the Triton backend"
    if (memory := compat.symmetric_backend(x.device)) != "CUDA":
        return f"it needs the barrier of symmetric memory's CUDA backend, and that backend is {memory}"
    return None


class _Windows:
    """Two windows, used in turn.

    A rank that passes the barrier of call n + 1 knows that all have finished reading in call n, so
    call n + 2 may overwrite that window. Their places do not depend on the size of a message.
    """

    def __init__(self, size: int, like: Tensor, comm: GroupCommunicator) -> None:
        self.size, self.turn = size, 0
        self.memory, self.handle = compat.symmetric_memory(2 * size, like.device, comm.group)
        starts = self.handle.buffer_ptrs
        self.peers = torch.tensor([(start - starts[comm.rank]) // 16 for start in starts], device=like.device)
        self.last_stream: torch.cuda.Stream | None = None

    def barrier(self) -> None:
        self.handle.barrier(timeout_ms=TIMEOUT_MS)

    def follow_last_call(self) -> None:
        """The argument above needs this rank's calls in order, whichever streams they are on."""
        stream = torch.cuda.current_stream(self.memory.device)
        if self.last_stream is not None and self.last_stream != stream:
            stream.wait_stream(self.last_stream)
        self.last_stream = stream


# Outgrown windows stay, since a peer or a CUDA graph may still read them. Each is half the next at most.
_windows: "weakref.WeakKeyDictionary[Any, list[_Windows]]" = weakref.WeakKeyDictionary()


class PeerTransport(Transport):
    comm: GroupCommunicator

    def __init__(self, comm: GroupCommunicator, like: Tensor) -> None:
        super().__init__(comm)
        self.like = like

    def exchange(self, shape: tuple[int, int], write: Writer, read: Reader) -> Tensor:
        rows, width = shape
        capturing = self.like.is_cuda and torch.cuda.is_current_stream_capturing()
        windows = self._windows_for(rows * width, capturing)
        if capturing:
            # A graph replays the same window every time, so it fences that window on both sides.
            windows.barrier()
        elif self.like.is_cuda:
            windows.follow_last_call()
        start = windows.turn * windows.size
        windows.turn = 1 - windows.turn
        window = windows.memory[start : start + rows * width].view(shape)
        written = write(window)
        if written is not window:
            window.copy_(written)
        windows.barrier()
        result = read(window[self.comm.rank if rows > 1 else 0], windows.peers)
        if capturing:
            windows.barrier()
        return result

    def _windows_for(self, size: int, capturing: bool) -> _Windows:
        known = _windows.setdefault(self.comm.group, [])
        if not known or known[-1].size < size:
            if capturing:
                raise RuntimeError("the peer transport cannot allocate during graph capture; run the call once before")
            known.append(_Windows(max(next_power_of_2(size), _SMALLEST_WINDOW), self.like, self.comm))
        return known[-1]

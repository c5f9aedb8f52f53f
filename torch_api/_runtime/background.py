"""Runs a whole quantized collective, its kernels included, behind the caller's work."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Pending(Generic[Result]):
    """What `async_op=True` returns."""

    def __init__(self, result: Result, done: torch.cuda.Event | None = None) -> None:
        self._result, self._done = result, done

    def wait(self) -> Result:
        """The result, ready for the current stream. The host does not wait."""
        if self._done is not None:
            results: Any = self._result if isinstance(self._result, tuple) else (self._result,)
            stream = torch.cuda.current_stream(results[0].device)
            stream.wait_event(self._done)
            for x in results:
                x.record_stream(stream)
        return self._result


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start(work: Callable[[], Result], inputs: Sequence[Tensor]) -> Pending[Result]:
    """On a CPU, and in a compiled graph, which orders its own work, this runs at once."""
    if not inputs[0].is_cuda or torch.compiler.is_compiling():
        return Pending(work())
    stream = side_stream(inputs[0].device)
    stream.wait_stream(torch.cuda.current_stream(inputs[0].device))
    with torch.cuda.stream(stream):
        result = work()
    for x in inputs:
        if x.is_sparse:  # it has no memory of its own to mark
            torch.cuda.current_stream(x.device).wait_stream(stream)
        else:
            x.record_stream(stream)
    return Pending(result, stream.record_event())


def start_future(work: Callable[[], Tensor], x: Tensor) -> torch.futures.Future[Tensor]:
    """As `start`, in the form that DDP takes."""
    future: torch.futures.Future[Tensor] = torch.futures.Future(devices=[x.device] if x.is_cuda else None)

    def finish() -> Tensor:
        # The future notes the stream on which it is completed.
        future.set_result(result := work())
        return result

    start(finish, [x])
    return future

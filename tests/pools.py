"""Long-lived rank processes, to which tests hand functions."""

import ctypes
import faulthandler
import multiprocessing.connection
import os
import tempfile
import traceback
from pathlib import Path

from tests.machine import GPU
from xkern.check import processes

SIZES = {"torch": 4, "jax": 2}
ANSWER_SECONDS = 150 if GPU else 400
GROUPS = {}  # inside a PyTorch rank: size -> the group of that many first ranks
_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC
_shared = {}


def _serve(kind, rank, size, port, folder, timeout, pipe):
    os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")
    if kind == "torch":
        import torch.distributed as dist

        from torch_api._check import join

        if GPU:  # a rank that waits for another sleeps, and so leaves its core to the compilers
            ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxSetFlags_v2(0, _BLOCKING_SYNC)
        join(rank, size, port, folder, timeout)
        GROUPS.update({count: dist.new_group(range(count)) for count in range(1, size)})
        GROUPS[size] = dist.group.WORLD
    else:
        from jax_api._check import join

        join(rank, size, port, folder)
    from tests import fronts

    fronts.poison_outputs()
    while True:
        function, arguments = pipe.recv()
        faulthandler.dump_traceback_later(ANSWER_SECONDS - 5)  # shows where a rank hangs
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


class Pool:
    def __init__(self, kind, size, timeout=ANSWER_SECONDS):
        self.folder = tempfile.TemporaryDirectory()
        meeting = processes.free_port(), Path(self.folder.name)
        context = multiprocessing.get_context("spawn")
        self.pipes, self.workers = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.workers.append(context.Process(target=_serve, args=(kind, rank, size, *meeting, timeout, theirs)))
            self.workers[-1].start()
            theirs.close()

    def map(self, function, arguments):
        """Runs `function(*arguments[r])` on rank r, and returns the results."""
        pipes, results = self.pipes[: len(arguments)], {}
        for pipe, mine in zip(pipes, arguments, strict=True):
            pipe.send((function, mine))
        try:
            while len(results) < len(pipes):
                ready = multiprocessing.connection.wait([p for p in pipes if p not in results], ANSWER_SECONDS)
                assert ready, "a rank did not answer"
                for pipe in ready:
                    succeeded, results[pipe] = pipe.recv()
                    assert succeeded, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in pipes]

    def run(self, size, function, *arguments):
        """Runs `function(rank, size, *arguments)` on the first `size` ranks."""
        return self.map(function, [(rank, size, *arguments) for rank in range(size)])

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        self.workers = []
        self.folder.cleanup()


def shared(kind, size=None):
    if kind not in _shared or not _shared[kind].workers:
        _shared[kind] = Pool(kind, size or SIZES[kind])
    return _shared[kind]


def close_all():
    for pool in _shared.values():
        pool.close()

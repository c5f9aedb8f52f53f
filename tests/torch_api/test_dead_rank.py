"""When a PyTorch rank dies, the others neither hang nor return a result."""

import os
import signal
import time
from unittest import mock

import pytest
import torch

import xkern.torch as xk
from tests import pools
from tests.machine import DEVICE, GPU

TIMEOUT = 40 if GPU else 20


def _ring(_rank, _size, backend):
    x = torch.ones(1, 4, 1, 8, device=DEVICE)
    # As an argument, another backend would make this a new call, which the ranks compare before they send anything.
    with mock.patch.dict(os.environ, XKERN_BACKEND=backend):
        return xk.ring_attention(x, x, x).sum().item()


def _seconds_until_an_error(rank, size):
    started = time.monotonic()
    with pytest.raises(RuntimeError):
        _ring(rank, size, "auto")  # on a GPU this loads a new kernel, which waits for any transfer in flight
    return time.monotonic() - started


@pytest.fixture
def survivors(request, monkeypatch):
    monkeypatch.setenv(*request.param)
    pool = pools.Pool("torch", 3, TIMEOUT)
    assert pool.run(3, _ring, "portable") == pytest.approx([32] * 3)
    pool.workers[2].kill()
    yield pool
    pool.close()


@pytest.mark.parametrize("survivors", [("TORCH_NCCL_BLOCKING_WAIT", "1")], ids=["blocking"], indirect=True)
def test_a_dead_rank_gives_the_others_an_error(survivors):
    assert max(survivors.run(2, _seconds_until_an_error)) < TIMEOUT + 15


# The watchdog otherwise spends a minute on its debug dump.
@pytest.mark.gpu
@pytest.mark.parametrize("survivors", [("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500")], ids=["default"], indirect=True)
def test_the_nccl_watchdog_ends_the_others(survivors):
    for rank in range(2):
        survivors.pipes[rank].send((_seconds_until_an_error, (rank, 2)))
    deadline = time.monotonic() + TIMEOUT + 45
    for pipe, worker in zip(survivors.pipes[:2], survivors.workers, strict=False):
        assert pipe.poll(deadline - time.monotonic()), "a rank hangs"
        try:
            raised, detail = pipe.recv()
            assert raised, detail
        except EOFError:
            worker.join()
            assert worker.exitcode == -signal.SIGABRT

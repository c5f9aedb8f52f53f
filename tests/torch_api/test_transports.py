import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import torch_api._runtime.framework
import xkern.torch as xk
from tests import pools
from tests.fronts import to_numpy, to_torch
from tests.launches import noting
from tests.machine import DEVICE
from tests.oracles import normal
from torch_api._runtime import collective_ops
from xkern.ops import quantize
from xkern.parallel import collectives


class Work(TorchDispatchMode):
    """Notes each PyTorch op that moves data."""

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.name():
            self.steps.append((func.name(), args[1].nbytes if "alltoall" in func.name() else None))
        return func(*args, **(kwargs or {}))


def _steps_of_a_call(_rank, size, name):
    x, steps = torch.ones(size, 4096, dtype=torch.bfloat16, device=DEVICE), []
    call = (pools.GROUPS[size].group_name, size, "collective", name, "sum", "triton")
    with (
        mock.patch("torch_api._runtime.framework.launcher", noting(lambda plan: steps.append((plan.kernel, None)))),
        Work(steps),
    ):
        collective_ops._compute("reduce_scatter", x, *call)
    return steps


@pytest.mark.parametrize("name", ["int8", "e4m3", "e5m2", "hif8", "mxfp8_e4m3", "mxfp8_e5m2"])
def test_a_call_is_two_kernels_and_one_collective(torch_ranks, name):
    names, sizes = zip(*torch_ranks.run(2, _steps_of_a_call, name)[0], strict=True)
    assert names == ("quantize.quantize", "c10d::alltoall_base_", "quantize.dequantize_sum")
    assert sizes[1] / (2 * 4096) == 1.03125


def _in_the_background(rank, size):
    x, group = to_torch(normal(np.random.default_rng(rank), (2 * size, 256), "bfloat16")), pools.GROUPS[size]
    calls = [(xk.reduce_scatter, x), (xk.all_reduce, x), (xk.quant_reduce_scatter, *xk.quantize(x), "int8")]
    handles = [function(*arguments, group=group, async_op=True) for function, *arguments in calls]
    results = [handle.wait() for handle in handles]
    return [torch.equal(ours, f(*arguments, group=group)) for ours, (f, *arguments) in zip(results, calls, strict=True)]


def test_async_op(torch_ranks):
    assert torch_ranks.run(3, _in_the_background) == [[True] * 3] * 3


def _peer_on_a_cpu(_rank, size):
    with pytest.raises(ValueError, match="'peer' cannot serve this call") as caught:
        xk.reduce_scatter(torch.ones(size), transport="peer")
    return str(caught.value)


@pytest.mark.cpu
def test_the_peer_transport_needs_gpus(torch_ranks):
    assert len(set(torch_ranks.run(4, _peer_on_a_cpu))) == 1


def test_the_sum_reads_each_peer_where_it_lies(rng):
    """The peers' windows are parts of one buffer here, so that this runs without a GPU too."""
    fw, fmt, pieces = (
        torch_api._runtime.framework.TORCH,
        collectives.Options("int8", "sum", None).fmt,
        quantize.Pieces(900, 3, 300),
    )
    arch = fw.target(x := to_torch(normal(rng, (900,)))).arch
    messages = quantize.encoder(fw, pieces, fmt, arch)(x)
    memory, places = messages.new_zeros(9, messages.shape[1]), [7, 4, 0]
    memory[places] = messages
    peers = torch.tensor([(place - 4) * messages.shape[1] // 16 for place in places], device=DEVICE)
    decode = quantize.decoder(fw, pieces, fmt, quantize.Output((300,), "float32"), arch, quantize.Reduction(1, False))
    remote, local = decode(memory[4], peers), decode(messages)
    np.testing.assert_array_equal(to_numpy(remote), to_numpy(local))


def _many_peer_calls(rank, size):
    """On one GPU, symmetric memory needs a gloo group; the expected values come over NCCL."""
    peers, nccl = dist.new_group(range(size), backend="gloo"), pools.GROUPS[size]
    torch.manual_seed(rank)
    inputs = [torch.randn(size * rows, 128, device=DEVICE).bfloat16() for rows in (1, 3000, 17, 9000, 500)]
    calls = [(xk.reduce_scatter, x) for x in inputs] + [(xk.all_reduce, inputs[2])]
    calls.append((xk.quant_reduce_scatter, *xk.quantize(inputs[1], "mxfp4"), "mxfp4"))
    expected = [function(*arguments, group=nccl, transport="collective") for function, *arguments in calls]
    matches = []
    for number in range(1000):
        function, *arguments = calls[number % len(calls)]
        if rank == 1 and number % 50 == 0:
            time.sleep(0.02)
            torch.cuda._sleep(10**7)
        result = function(*arguments, group=peers, transport="peer")
        matches.append((result == expected[number % len(calls)]).all())
    return int(torch.stack(matches).sum())


@pytest.mark.gpu
def test_a_thousand_peer_calls_with_a_slow_rank():
    pool = pools.Pool("torch", 2)
    try:
        assert pool.run(2, _many_peer_calls) == [1000, 1000]
    finally:
        pool.close()

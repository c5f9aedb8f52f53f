"""A transfer starts before the attention that hides it, and is awaited after.

`tests/compile_jax.py` checks that for the ring in JAX.
"""

import contextlib
import functools
import json
import re
import time
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.profiler import ProfilerActivity, profile

import xkern.jax
import xkern.torch
from tests import pools
from tests.commands import torchrun
from torch_api._runtime.binding import forget_all
from torch_api._runtime.communicator import GroupCommunicator
from xkern.parallel import heads

pytestmark = pytest.mark.gpu


def _trace_with_a_late_peer(rank, size, kernel):
    """The transfer cannot end before the peer joins it, so only a block that does not wait for it ends first."""
    q = torch.randn(1, 256, 2, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    group = pools.GROUPS[size]

    def in_turn(name, call):
        """The peer starts once rank 0 has launched all its kernels, however busy the machine is."""
        store, key = group.get_group_store(), f"{kernel}'s {name} is launched"
        if rank:
            store.wait([key])
            time.sleep(1)
        result = call()
        store.set(key, "")
        torch.cuda.synchronize()
        return result

    def step(run):
        out = run("forward", lambda: xkern.torch.ring_attention(q, q, q, group=group, backend=kernel))
        run("backward", lambda: out.backward(out.detach()))

    for _ in range(3):  # until the calls are a pattern, each rank's host waits for the other's
        step(lambda _, call: call())
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        step(in_turn)
    moments = []
    for event in trace.profiler.kineto_results.events():
        if "SendRecv" in event.name():
            moments.append((event.start_ns() + event.duration_ns(), "arrived"))
        elif event.name() in ("forward", "key_grad", "backward"):
            moments.append((event.start_ns() + event.duration_ns(), event.name().replace("key_grad", "backward")))
    return [name for _, name in sorted(moments)]


def test_in_a_pytorch_trace(torch_ranks, kernel):
    order, _ = torch_ranks.run(2, _trace_with_a_late_peer, kernel)
    assert order[:5] == ["forward", "arrived", "forward", "backward", "arrived"], order


def _after_a_dropped_transfer(rank, size):
    """Rank 0 drops a transfer, as after an error, and makes new tensors while its peer is still late."""
    comm, store = GroupCommunicator(group := pools.GROUPS[size]), group.get_group_store()

    def message(value):
        return torch.full((2**22,), value, device="cuda")

    comm.shift([message(0)], 1)(None)
    torch.cuda.synchronize()
    if rank:
        store.wait(["dropped"])
        time.sleep(1)
        kept = comm.shift([message(1)], 1)(None)
    else:
        comm.shift([message(2)], 1)
        kept = [message(3) for _ in range(8)]
        store.set("dropped", "")
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    comm.shift([message(0)], 1)(None)
    return torch.cat(kept).unique().tolist(), (before - torch.cuda.memory_allocated()) // (8 * 2**22)


def test_a_dropped_transfer_keeps_its_memory_until_it_is_over(torch_ranks):
    assert torch_ranks.run(2, _after_a_dropped_transfer) == [([3], 2), ([2], 0)]


def _ring_under_another_allocator(rank, size):
    """Zigzag's second chunk is sent from the middle of an allocation, unless it is packed."""
    torch.manual_seed(0)
    whole = torch.randn(1, 256, 2, 32, device="cuda")
    q = xkern.torch.to_ring_order(whole, size, "zigzag").chunk(size, 1)[rank].clone()
    with mock.patch("torch_api._runtime.communicator._LARGEST_PACKED", 0):
        out = xkern.torch.ring_attention(q, q, q, layout="zigzag", causal=True)
    exact = torch.nn.functional.scaled_dot_product_attention(*[whole.double().transpose(1, 2)] * 3, is_causal=True)
    mine = xkern.torch.to_ring_order(exact.transpose(1, 2), size, "zigzag").chunk(size, 1)[rank]
    return torch.cuda.get_allocator_backend(), float((out - mine).abs().max()) < 1e-4


def test_a_ring_under_cuda_malloc_async(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    with contextlib.closing(pools.Pool("torch", 2)) as pool:
        assert pool.run(2, _ring_under_another_allocator) == [("cudaMallocAsync", True)] * 2


TWO_STAGES = [(1, 32768, heads, 64) for heads in (8, 4, 4)]  # q, k and v of each of two ranks


def _trace_of_stages(_rank, size, strategy):
    qkv = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in TWO_STAGES]
    attend = functools.partial(xkern.torch.parallel_attention, *qkv, group=pools.GROUPS[size], strategy=strategy)
    attend()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        attend()
        torch.cuda.synchronize()
    events = [x for x in trace.profiler.kineto_results.events() if "ncclDev" in x.name() or x.name() == "forward"]
    streams = {x.name() == "forward": x.device_resource_id() for x in events}
    in_launch_order = sorted(events, key=lambda x: x.correlation_id())
    return " ".join("kernel" if x.name() == "forward" else "send" for x in in_launch_order), len(set(streams.values()))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("ulysses", "send send kernel send kernel send"), ("all_gather", "send send kernel kernel")],
)
def test_stages_in_a_pytorch_trace(torch_ranks, strategy, expected):
    """The next stage's transfer is launched first, on a stream of its own."""
    assert torch_ranks.run(2, _trace_of_stages, strategy)[0] == (expected, 2)


def _trace_of_a_step(_rank, size, strategy):
    """With ids and a bias, each transfer has several arrays. The thresholds make three stages."""
    q = torch.randn(1, 256, 8, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    options = {"segment_ids": q.new_zeros(1, 256).int(), "key_bias": q[..., 0].float(), "backend": "triton"}

    def step():
        out = xkern.torch.parallel_attention(q, q, q, group=pools.GROUPS[size], strategy=strategy, **options)
        torch.autograd.grad(out, q, out.detach())
        torch.cuda.synchronize()

    forget_all()
    with mock.patch.multiple(heads, PIPELINED_BYTES=0, STAGE_ROWS=1):
        step()
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            step()
    forget_all()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda x: x.correlation_id())
    letters = {"forward": "F", "key_grad": "B"}
    return "".join("s" if "ncclDev" in x.name() else letters.get(x.name(), "") for x in events)


@pytest.mark.parametrize(
    ("size", "strategy", "expected"), [(2, "ulysses", "ssFsFsFs ssBsBsBs"), (3, "ring", "sFsFF sBsBsBs")]
)
def test_what_hides_behind_one_kernel_is_one_transfer(torch_ranks, size, strategy, expected):
    """A second one would start after the kernel, find no room for its clusters of blocks, and wait for its end."""
    assert torch_ranks.run(size, _trace_of_a_step, strategy)[0] == expected.replace(" ", "")


def _compiled_stages(_rank, _size, strategy):
    mesh, rows = Mesh(jax.devices(), ("ring",)), P(None, "ring")
    attend = functools.partial(xkern.jax.parallel_attention, axis_name="ring", strategy=strategy, backend="triton")
    qkv = [
        jax.ShapeDtypeStruct((1, 2 * length, *rest), np.dtype("bfloat16"), sharding=NamedSharding(mesh, rows))
        for _, length, *rest in TWO_STAGES
    ]
    text = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=rows, out_specs=rows)).lower(*qkv).compile().as_text()
    marks = {
        "start": r" (all-to-all|all-gather|async)-start\(",
        "done": r" (all-to-all|all-gather|async)-done\(",
        "kernel": r"f32\[1,\d+,\d+\]\S*\) custom-call\(",  # only attention gives an LSE
    }
    lines = text[text.index("ENTRY") :].splitlines()
    return " ".join(name for line in lines for name, mark in marks.items() if re.search(mark, line))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [("ulysses", "start kernel done start kernel done"), ("all_gather", "start kernel done kernel")],
)
def test_stages_in_the_compiled_hlo(jax_ranks, strategy, expected):
    order, _ = jax_ranks.run(2, _compiled_stages, strategy)
    assert expected in order, order


def test_the_benchmark_of_real_collectives_runs(tmp_path):
    torchrun("-m", "benchmarks", "--out", tmp_path / "collectives.json")
    report = json.loads((tmp_path / "collectives.json").read_text())
    for times, count in ((report["rows"][0]["median_ms"], 5), (report["attention"][0]["median_ms"], 6)):
        assert len(times) == count and min(times.values()) > 0

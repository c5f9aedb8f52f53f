"""A ring transfer starts before the block that hides it, and is awaited after."""

import json
import re
import time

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

pytestmark = pytest.mark.gpu


def _trace_with_a_late_peer(rank, size, kernel):
    """The transfer cannot end before the peer joins it, so only a block that does not wait for it ends first."""
    q = torch.randn(1, 256, 2, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def step(delay):
        time.sleep(delay)
        out = xkern.torch.ring_attention(q, q, q, group=pools.GROUPS[size], backend=kernel)
        torch.cuda.synchronize()
        time.sleep(delay)
        out.backward(out.detach())
        torch.cuda.synchronize()

    step(0)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        torch.distributed.barrier(pools.GROUPS[size])
        step(rank * 1.0)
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


def _compiled_order(*_):
    mesh, rows = Mesh(jax.devices(), ("ring",)), P(None, "ring")

    def both_ways(q, k, v, grad):
        out, pullback = jax.vjp(lambda *x: xkern.jax.ring_attention(*x, axis_name="ring", backend="triton"), q, k, v)
        return out, pullback(grad)

    x = jax.ShapeDtypeStruct((1, 8192, 2, 32), np.dtype("bfloat16"), sharding=NamedSharding(mesh, rows))
    text = (
        jax.jit(jax.shard_map(both_ways, mesh=mesh, in_specs=rows, out_specs=rows))
        .lower(x, x, x, x)
        .compile()
        .as_text()
    )
    steps = {" collective-permute-start(": "start", " collective-permute-done(": "done", "triton_kernel_call": "kernel"}
    lines = text[text.index("ENTRY") :].splitlines()
    return " ".join(name for line in lines for mark, name in steps.items() if mark in line)


def test_in_the_compiled_hlo(jax_ranks):
    order, _ = jax_ranks.run(2, _compiled_order)
    assert re.match(r"(start )+kernel (done )+kernel", order), order


def test_the_benchmark_of_real_collectives_runs(tmp_path):
    torchrun("-m", "benchmarks", "--out", tmp_path / "collectives.json")
    times = json.loads((tmp_path / "collectives.json").read_text())["rows"][0]["median_ms"]
    assert len(times) == 5 and min(times.values()) > 0

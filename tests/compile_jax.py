"""Has XLA compile for H100s on a machine without one, and checks the programs' memory, size, order and collectives.

python -m tests.compile_jax
"""

import functools
import importlib.metadata
import os
import re

(_PTXAS,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
_FLAGS = f"--xla_gpu_autotune_level=0 --xla_gpu_shard_autotuning=false --xla_gpu_cuda_data_dir={_PTXAS.parents[1]}"
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2", XLA_FLAGS=_FLAGS)

import time  # noqa: E402

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.sharding import Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import jax_api._runtime.framework  # noqa: E402
import xkern.jax as xk  # noqa: E402
from tests.jax_api.programs import collectives  # noqa: E402
from xkern.framework import Target  # noqa: E402

H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {
    cuda_compute_capability { major: 9 minor: 0 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    device_memory_size: 84978434048 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 }"""
PYTORCHS_PEAK = 451 * 2**20  # of the same work, in docs/results.md


def mesh_of(**sizes):
    count = int(np.prod(list(sizes.values())))
    devices = topologies.get_topology_desc(platform="cuda", target_config=H100, topology=f"1x{count}x1").devices
    return Mesh(np.reshape(devices, tuple(sizes.values())), tuple(sizes))


def lowered(function, mesh, spec, *shapes, dtype="bfloat16"):
    return jax.jit(function).lower(
        *(jax.ShapeDtypeStruct(x, dtype, sharding=NamedSharding(mesh, spec)) for x in shapes)
    )


def both_ways(function):
    def run(q, k, v, grad):
        out, pullback = jax.vjp(function, q, k, v)
        return out, pullback(grad)

    return run


def timed_compile(program):
    start = time.perf_counter()
    return program.compile(), time.perf_counter() - start


def computations_with_transfers(compiled):
    return [x for x in re.split(r"\n(?=\S)", compiled.as_text()) if " collective-permute" in x]


def order(compiled):
    """Of the transfers and the kernels, in each computation that has a transfer."""
    marks = {
        "(": " collective-permute-start(",
        ")": " collective-permute-done(",
        "!": " collective-permute(",  # which nothing hides
        "k": ("triton_kernel_call", "calls=%dynamic-slice-fusion", " conditional("),
    }
    for lines in map(str.splitlines, computations_with_transfers(compiled)):
        yield "".join(m for line in lines for m, texts in marks.items() if any(x in line for x in np.ravel(texts)))


def assert_hidden(compiled):
    orders = list(order(compiled))
    assert orders and all(re.fullmatch(r"(k|\(k+\))+", x) for x in orders), orders


def check_rings():
    """Causal zigzag training, with 8,192 tokens a rank, and 32 and 8 heads of 128."""
    ring, memory, size = functools.partial(xk.ring_attention, axis_name="ring", layout="zigzag", causal=True), {}, {}
    for ranks in (2, 4, 8, 16, 32, 64):
        mesh, rows = mesh_of(ring=ranks), P(None, "ring")
        step = jax.shard_map(both_ways(ring), mesh=mesh, in_specs=rows, out_specs=rows)
        program = lowered(step, mesh, rows, *((1, 8192 * ranks, heads, 128) for heads in (32, 8, 8, 32)))
        compiled, seconds = timed_compile(program)
        memory[ranks], size[ranks] = compiled.memory_analysis().temp_size_in_bytes, len(program.as_text())
        print(
            f"ring of {ranks}: {memory[ranks] / 2**20:.0f} MiB, {size[ranks] / 1e6:.2f} MB, compiled in {seconds:.1f} s"
        )
        assert_hidden(compiled)
        assert not re.search(r"f32\[1,4096,32,128\]\S* copy\(", compiled.as_text()), "a step copies the running result"
    flat = [memory[ranks] for ranks in (4, 8, 16, 32)]
    assert max(flat) <= min(1.1 * min(flat), 1.25 * PYTORCHS_PEAK) and size[64] <= 1.5 * size[8]


def check_forward_loops_copy_nothing():
    """XLA joins the sends of small shards, and its kernels read large ones where they lie in the message."""
    mesh, rows = mesh_of(ring=8), P(None, "ring")
    step = jax.shard_map(
        functools.partial(xk.ring_attention, axis_name="ring"), mesh=mesh, in_specs=rows, out_specs=rows
    )
    for length in (1024, 8192):
        compiled = lowered(step, mesh, rows, *[(1, 8 * length, 24, 128)] * 3).compile()
        assert_hidden(compiled)
        (body,) = (x for x in computations_with_transfers(compiled) if not x.startswith("ENTRY"))
        assert not re.search(r"%(copy|\w*_slice|\w*concatenate\w*)[.\d]* = ", body), body


def check_small_messages_are_hidden():
    """These hold ids beside the keys, and in the backward pass fp32 sums too."""
    mesh, rows = mesh_of(ring=5), P(None, "ring")

    def ring(q, k, v):
        return xk.ring_attention(q, k, v, axis_name="ring", segment_ids=q[:, :, 0, 0].astype("int32"))

    step = jax.shard_map(both_ways(ring), mesh=mesh, in_specs=rows, out_specs=rows)
    assert_hidden(lowered(step, mesh, rows, *[(1, 5 * 512, 4, 64)] * 4).compile())


def check_readme():
    mesh = mesh_of(ring=8)
    attend = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="ring", layout="zigzag", causal=True)
    compiled, seconds = timed_compile(lowered(attend, mesh, P(None, "ring"), *[(1, 64, 4, 32)] * 3, dtype="float32"))
    print(
        f"the README's example on 8 devices: {collectives(compiled).total()} collectives, compiled in {seconds:.1f} s"
    )
    assert collectives(compiled).total() <= 50


def check_plain_jit():
    mesh, spec = mesh_of(data=2, tensor=2), P("data", None, "tensor")
    for function in (xk.attention, xk.addcmul):
        compiled = lowered(both_ways(function), mesh, spec, *[(2, 8192, 8, 128)] * 4).compile()
        assert "triton_kernel_call" in compiled.as_text() and not collectives(compiled)
        assert {x.spec for x in jax.tree.leaves(compiled.output_shardings)} == {spec}


def check_inside_a_shard_map():
    mesh, rows = mesh_of(data=2, seq=2), P("data", "seq")
    ring = functools.partial(xk.sharded_attention, mesh=mesh, axis_name="seq", causal=True, backend="portable")
    mapped = jax.shard_map(ring, mesh=mesh, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})
    compiled = lowered(both_ways(mapped), mesh, rows, *[(2, 64, 2, 16)] * 4).compile()
    assert set(collectives(compiled)) == {"collective-permute"}


if __name__ == "__main__":
    hopper = jax_api._runtime.framework.JaxFramework(Target(True, 90, None, None, 132))
    jax_api._runtime.framework.device_framework = lambda _: hopper
    check_rings()
    check_forward_loops_copy_nothing()
    check_small_messages_are_hidden()
    check_readme()
    check_plain_jit()
    check_inside_a_shard_map()

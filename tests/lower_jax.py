"""Lowers every JAX call for a GPU, assembles its PTX as jaxlib would, and prints the kernels. Needs no PyTorch.

python -m tests.lower_jax ARCH
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp

import jax_api._runtime.framework
import jax_api._runtime.gluon
import jax_api._runtime.launch
import xkern.jax
import xkern.launch.compiler
from tests.every_op import calls, swaps, unit_calls
from xkern.framework import Target

os.environ["XKERN_BACKEND"] = "triton"
dumps = tempfile.TemporaryDirectory()
os.environ["JAX_TRITON_DUMP_DIR"] = dumps.name
arch = int(sys.argv[1])
on_gpu = jax_api._runtime.framework.JaxFramework(Target(True, arch, multiprocessors=132))
jax_api._runtime.framework.device_framework = lambda _: on_gpu
arguments_of, kernels = jax_api._runtime.launch.arguments_of, set()
jax_api._runtime.launch.arguments_of = lambda plan: kernels.add(plan.kernel) or arguments_of(plan)

for function, arguments, differentiable in (*calls(xkern.jax, jnp.zeros, ["hif8"]), *unit_calls(xkern.jax, jnp.zeros)):

    def both_ways(*arguments, function=function):
        result, pullback = jax.vjp(function, *arguments)
        return result, pullback(result)

    lowered = jax.jit(both_ways if differentiable else function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "triton_kernel_call" in lowered.as_text()

jax.jit(lambda: swaps(on_gpu, jnp.zeros)).trace().lower(lowering_platforms=("cuda",))

if arch == 90 and jax_api._runtime.gluon.obstacle(arch) is None:
    compile_plan, q = xkern.launch.compiler.compile_plan, jnp.zeros((1, 2048, 8, 128), "bfloat16")

    def compile_and_dump(plan, *rest):
        kernel = compile_plan(plan, *rest)
        Path(dumps.name, f"{plan.kernel}.ptx").write_text(kernel.asm["ptx"])
        return kernel

    xkern.launch.compiler.compile_plan = compile_and_dump
    gradient = jax.grad(lambda q: xkern.jax.attention(q, q, q, backend="gluon").sum())
    assert "output_operand_alias" in jax.jit(gradient).trace(q).lower(lowering_platforms=("cuda",)).as_text()
    latent, gates = jnp.zeros((1, 256, 1, 576), "bfloat16"), q[..., 0]
    others = jax.grad(
        lambda q, x: (
            xkern.jax.gated_delta_rule(q, q, q, gates, gates, backend="gluon").sum()
            + xkern.jax.topk_attention(x, x, None, jnp.zeros((1, 256, 64), int), value_size=512, backend="gluon").sum()
        ),
        (0, 1),
    )
    jax.jit(others).trace(q, latent).lower(lowering_platforms=("cuda",))

# The Makefile installs the oldest one that JAX's CUDA 13 plugin accepts.
(ptxas,) = (file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
sources = list(Path(dumps.name).rglob("*.ptx"))
assert len(sources) >= len(kernels)
for source in sources:
    subprocess.run(
        [ptxas, f"-arch=sm_{arch}{'a' * (arch >= 90)}", source, "-o", source.with_suffix(".cubin")], check=True
    )
print(json.dumps(sorted(kernels)))

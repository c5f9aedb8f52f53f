"""Lowers every JAX call for an H100, and prints the kernels that jax-triton compiled. Needs no PyTorch."""

import json
import os

import jax
import jax.numpy as jnp

import jax_api._framework
import jax_api._launch
import xkern.jax
from tests.every_op import calls, unit_calls
from xkern.framework import Target

os.environ["XKERN_BACKEND"] = "triton"
hopper = jax_api._framework.JaxFramework(Target(True, 90))
jax_api._framework.device_framework = lambda _: hopper
bind, kernels = jax_api._launch.bind, set()
jax_api._launch.bind = lambda plan: kernels.add(plan.kernel) or bind(plan)

for function, arguments, differentiable in (*calls(xkern.jax, jnp.zeros, ["hif8"]), *unit_calls(xkern.jax, jnp.zeros)):

    def both_ways(*arguments, function=function):
        result, pullback = jax.vjp(function, *arguments)
        return result, pullback(result)

    lowered = jax.jit(both_ways if differentiable else function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert "triton_kernel_call" in lowered.as_text()
print(json.dumps(sorted(kernels)))

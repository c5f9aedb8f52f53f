"""Every private name of JAX or jax-triton that xkern uses. `test_private_calls.py` says which one has changed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_UNUSED_OPERANDS = 7  # of cuDNN: a bias, lengths, offsets and page tables


def varying(x: Any) -> frozenset[Any]:
    """The `shard_map` axes over which `x` differs."""
    return jax.typeof(x).mat.varying


def axes_of_vmap() -> set[Any]:
    """The mesh axes that an enclosing `vmap` was given as `spmd_axis_name`."""
    from jax._src import core

    return core.get_axis_env().spmd_axis_names


def use_loopback_for_cpu_collectives() -> None:
    """They listen on the address of the host's name, and no public setting changes that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def cpu_client() -> Any:
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname="127.0.0.1"))

    xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


@functools.cache
def has_cudnn() -> bool:
    try:
        from jax._src.cudnn import fused_attention_stablehlo as module

        module.check_cudnn_version()
    except (ImportError, AttributeError, RuntimeError):
        return False
    names = ("_dot_product_attention_fwd_p", "_dot_product_attention_bwd_p", "MaskType", "AttentionLayout")
    return all(hasattr(module, name) for name in names)


def cudnn_attention(qkv: Sequence[jax.Array], saved: Sequence[jax.Array], scale: float, causal: bool) -> Any:
    """The output and LSE, or with `saved` (LSE, output, gradient) dQ, dK and dV. The public call rounds the LSE."""
    from jax._src.cudnn import fused_attention_stablehlo as module

    primitive = module._dot_product_attention_bwd_p if saved else module._dot_product_attention_fwd_p
    return primitive.bind(
        *qkv,
        *[jnp.zeros(0, qkv[0].dtype)] * _UNUSED_OPERANDS,
        *saved,
        scale=scale,
        seed=0,
        dropout_rate=0.0,
        variadic_args=(False, False),
        mask_type=module.MaskType.CAUSAL if causal else module.MaskType.NO_MASK,
        layout=module.AttentionLayout.BTNH.value,
        sliding_window_length=0,
        **({} if saved else {"is_training": True}),
    )


@functools.cache
def pin_ptx_version(version_for: Callable[[int], int]) -> None:
    """For xkern's kernels under jax-triton 0.3, which has no way to pass this option."""
    from jax_triton import triton_lib

    compile_kernel = triton_lib.get_or_create_triton_kernel

    def pinned(make_backend: Any, platform: str, kernel: Any, *arguments: Any, **keywords: Any) -> Any:
        def make_pinned(device: int, arch: int) -> Any:
            backend = make_backend(device, arch)
            parse = backend.parse_options
            backend.parse_options = lambda options: parse({**options, "ptx_version": version_for(arch)})
            return backend

        ours = kernel.__module__.startswith("xkern.")
        return compile_kernel(make_pinned if ours else make_backend, platform, kernel, *arguments, **keywords)

    triton_lib.get_or_create_triton_kernel = pinned

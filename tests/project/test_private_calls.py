"""Fails, and says where, when a release of PyTorch, JAX or jax-triton changes something private that xkern uses."""

import contextlib
import inspect
import re
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest
import torch
import torch.distributed as dist
from jax.sharding import PartitionSpec as P
from torch.utils.flop_counter import FlopCounterMode
from triton import knobs

import jax_api._runtime.compat
import xkern.torch as xk
from tests import pools
from tests.commands import ROOT
from tests.machine import DEVICE, GPU
from torch_api._runtime import compat
from xkern.launch import loaded
from xkern.launch.compiler import shared_layout
from xkern.launch.plan import Descriptor

PRIVATE = re.compile(r"\b(?:torch|dist|jax|aten|forward_ad|jax_triton)(?:\.\w+)*(?:\._[a-zA-Z]| import _[a-z])")
VENDOR_ARGUMENTS = {
    "cudnn_forward": "query key value attn_bias compute_log_sumexp dropout_p is_causal return_debug_mask",
    "cudnn_backward": "grad_out query key value out logsumexp philox_seed philox_offset attn_bias cum_seq_q cum_seq_k "
    "max_q max_k dropout_p is_causal",
    "flash_forward": "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask",
    "flash_backward": "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p is_causal "
    "rng_state unused",
}


def test_private_names_stay_in_the_two_files():
    sources = [path for folder in ("xkern", "torch_api", "jax_api") for path in (ROOT / folder).rglob("*.py")]
    found = {str(path.relative_to(ROOT)) for path in sources if PRIVATE.search(path.read_text())}
    assert found == {"torch_api/_runtime/compat.py", "jax_api/_runtime/compat.py"}


@pytest.mark.parametrize("name", VENDOR_ARGUMENTS)
def test_the_vendor_kernels_take_their_arguments_in_this_order(name):
    arguments = getattr(compat, name)._schema.arguments
    assert " ".join(x.name for x in arguments if not x.kwarg_only) == VENDOR_ARGUMENTS[name]
    keywords = {"scale", "window_size_left", "window_size_right"} if "flash" in name else {"scale"}
    assert keywords <= {x.name for x in arguments}


def test_the_compilers_guards():
    x = torch.ones(2, 3)
    resized, others = (
        [torch.ones(4, 3), torch.ones(3, 2).T],
        [x.half(), x[0], x.to("meta"), x._neg_view(), x.to_sparse()],
    )
    others += x.clone().requires_grad_(), torch.nn.Parameter(x, False)
    exact, any_sizes = compat.tensor_guard(x), compat.tensor_guard(x, any_sizes=True)
    assert exact(x.clone()) and all(map(any_sizes, resized))
    assert not any(map(exact, resized + others)) and not any(map(any_sizes, others))


def test_a_mode_can_step_aside():
    with compat.DispatchMode() as mode:
        with compat.without_mode(mode):
            assert not compat.is_traced()
        with compat.without_mode(compat.DispatchMode()):
            assert compat.is_traced()


def test_the_quick_cuda_calls():
    if GPU:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            assert compat.current_raw_stream(compat.current_device()) == stream.cuda_stream
        assert compat.empty_cuda((2, 3), (1, 2), torch.int8).stride() == (1, 2)
    stubs = (Path(torch.__file__).parent / "_C" / "__init__.pyi").read_text()
    assert "def _cuda_getDevice(" in stubs and "def _cuda_getCurrentRawStream(" in stubs


def test_the_sign_of_a_custom_function_and_the_hook_into_checkpoint():
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(_ctx):
            seen.append(compat.in_custom_function())

    seen = []
    with torch.no_grad():
        seen.append(compat.in_custom_function())
        Function.apply()
    with compat.around_checkpointed(lambda function: seen.append(function) or function):
        for reentrant in (False, True):
            torch.utils.checkpoint.checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert seen == [False, True, torch.sin, torch.sin]


def test_the_hooks_of_a_module():
    module, every, hooks = torch.nn.Identity(), torch.nn.modules.module, [lambda *_: None for _ in range(8)]
    ways = [module.register_forward_pre_hook, module.register_forward_hook]
    ways += [every.register_module_forward_pre_hook, every.register_module_forward_hook]
    ways += [every.register_module_full_backward_pre_hook, every.register_module_full_backward_hook]
    ways += [module.register_full_backward_pre_hook, module.register_full_backward_hook]
    with contextlib.ExitStack() as handles:
        for register, hook in zip(ways, hooks, strict=True):
            handles.enter_context(register(hook))
        assert [*(x for found in compat.forward_hooks(module) for x in found.values())] == hooks[:2]
        assert compat.other_hooks([module]) == hooks[2:]
    module.register_forward_hook(lambda *_: "hooked")
    setattr(module, compat.CALL_WITH_HOOKS, lambda _: "instead")
    assert module(1) == "instead"


def test_the_state_of_autograd():
    def look(x):
        seen.append((compat.in_backward(), *compat.hooks_around_checkpoint()))
        return x.sin()

    seen, x, hooks = [], torch.ones(1, requires_grad=True), (torch.Tensor.detach, lambda x: x)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        out = torch.utils.checkpoint.checkpoint(look, look(x), use_reentrant=False)
    out.backward()
    assert seen[:2] == [(False, False, hooks), (False, True, hooks)] and seen[2][0]
    assert compat.version(torch.ones(1).add_(1)) == 1


def test_an_ops_arguments():
    assert compat.named_arguments(torch.ops.aten.cat.default, [[1]], {}) == {"tensors": [1], "dim": 0}
    assert compat.tree_leaves({"x": (1, [2])}) == [1, 2]
    with pytest.raises(RuntimeError, match="the reason"):
        compat.assert_on_device(torch.tensor(False), "the reason")


def test_the_mesh_axes_of_a_vmap():
    seen = []
    jax.vmap(lambda x: seen.append(jax_api._runtime.compat.axes_of_vmap()) or x, spmd_axis_name="data")(
        jax.numpy.ones(1)
    )
    assert seen == [{"data"}] and not jax_api._runtime.compat.axes_of_vmap()


def test_the_signs_of_tracing():
    def signs(x):
        seen.append((compat.is_traced(), compat.transforms_active(), compat.in_forward_mode()))
        return x.sum()

    seen, x = [], torch.ones(1)
    signs(x), torch.func.grad(signs)(x), torch.func.jvp(signs, (x,), (x,))
    with FlopCounterMode(display=False):
        signs(x)
    assert seen == [(False, False, False), (True, True, False), (True, True, True), (True, False, False)]
    with torch.autocast("cpu"):
        assert compat.any_autocast()


def test_the_compiler_knows_ordered_ops():
    from torch._functorch import partitioners
    from torch._higher_order_ops.effects import has_effects

    assert has_effects(torch.ops.xkern.all_reduce.default) and not has_effects(torch.ops.xkern.attention.default)
    assert "force_save_effectful_ops(joint_module)" in inspect.getsource(
        partitioners.min_cut_rematerialization_partition
    )


def _about_groups(_rank, size):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    group = pools.GROUPS[size]
    assert compat.group_named(group.group_name) is group
    assert compat.group_timeout(group) == timedelta(seconds=pools.ANSWER_SECONDS)
    module = fully_shard(torch.nn.Linear(2, 5), mesh=DeviceMesh.from_group(group, DEVICE))
    return [(tuple(x.shape), size) for x, size in compat.fsdp_bucket(module)], compat.fsdp_shard_count(module)


def test_groups_and_fsdp_buckets(torch_ranks):
    assert torch_ranks.run(4, _about_groups) == [([((5, 2), 8 * 2), ((5,), 8)], 4)] * 4
    assert compat.premultiplier(dist._make_nccl_premul_sum(0.5)) == 0.5


def test_an_untracked_alias():
    x = torch.arange(12, dtype=torch.int16, device=DEVICE).view(3, 4)
    compat.untracked(x[1]).zero_()
    compat.untracked(x[2]).copy_(compat.untracked(x[0]))
    assert x.tolist() == [[0, 1, 2, 3], [0, 0, 0, 0], [0, 1, 2, 3]]
    assert compat.untracked(x[1]).untyped_storage().data_ptr() == x.data_ptr() and not compat.untracked(x[:0]).numel()


def test_symmetric_memory():
    from torch.distributed import _symmetric_memory

    assert all(hasattr(_symmetric_memory, name) for name in ("empty", "rendezvous", "get_backend"))
    assert all(hasattr(_symmetric_memory._SymmetricMemory, name) for name in ("buffer_ptrs", "barrier"))
    assert not GPU or compat.symmetric_backend(torch.device("cuda")) == "CUDA"


def test_jaxs_varying_axes():
    seen, mesh = [], jax.sharding.Mesh(jax.devices()[:1], ("ring",))
    note = jax.shard_map(
        lambda x: seen.append(jax_api._runtime.compat.varying(x)) or x,
        mesh=mesh,
        in_specs=P("ring"),
        out_specs=P("ring"),
    )
    jax.eval_shape(note, jax.numpy.ones(1))
    assert seen == [{"ring"}]


def test_tritons_launcher_reads_our_descriptors_as_its_own(monkeypatch):
    from triton.backends.nvidia import driver
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    x, block, fills = torch.empty(2, 9, 3, 64, dtype=torch.bfloat16), (1, 64, 1, 64), []
    fill = dict.fromkeys(("fill_tma_descriptor", "fill_tma_descriptor_tiled"), lambda *given: fills.append(given))
    monkeypatch.setattr("triton.runtime.driver._active", SimpleNamespace(utils=SimpleNamespace(**fill)))
    facts = {"swizzle": 3, "elem_size": 2, "elem_type": 10, "block_size": block, "fp4_padded": False}
    rest = [None] * (len(inspect.signature(driver.make_tensordesc_arg).parameters) - 2)
    theirs = TensorDescriptor(x, list(x.shape), list(x.stride()), list(block), shared_layout("bfloat16", block))
    ours = loaded.described(x.data_ptr(), Descriptor(x.shape, x.stride(), block))
    assert driver.make_tensordesc_arg(ours, facts, *rest) == driver.make_tensordesc_arg(theirs, facts, *rest)
    assert fills[0] == fills[1]


@pytest.mark.hopper
def test_descriptors_give_the_same_bits_through_tritons_own_wrappers():
    def gradients():
        return torch.autograd.grad(xk.attention(q, q, q, backend="gluon", deterministic=True), q, q)[0]

    q, seen = torch.randn(1, 200, 2, 128, dtype=torch.bfloat16, device=DEVICE, requires_grad=True), []
    direct = gradients()
    knobs.runtime.launch_enter_hook.add(seen.append)  # which takes each launch through them
    wrapped = gradients()
    knobs.runtime.launch_enter_hook.remove(seen.append)
    assert torch.equal(direct, wrapped) and {"forward", "backward"} <= {launch.get()["name"] for launch in seen}


def test_jaxs_cudnn_primitives():
    q = jax.ShapeDtypeStruct((1, 8, 2, 64), "bfloat16")
    out, lse = jax.eval_shape(lambda q: jax_api._runtime.compat.cudnn_attention((q, q, q), (), 1.0, True), q)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (1, 2, 8), "float32")
    grads = jax.eval_shape(
        lambda q, lse: jax_api._runtime.compat.cudnn_attention((q, q, q), (lse, q, q), 1.0, True), q, lse
    )
    assert [x.shape for x in grads] == [q.shape] * 3 and jax_api._runtime.compat.has_cudnn() == GPU


def test_jaxs_cpu_collectives():
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    assert hasattr(distributed.global_state, "client") and "hostname" in _jax.make_gloo_tcp_collectives.__doc__
    assert next(iter(inspect.signature(xla_bridge.make_cpu_client).parameters)) == "collectives"
    assert {"priority", "fail_quietly"} <= set(inspect.signature(xla_bridge.register_backend_factory).parameters)

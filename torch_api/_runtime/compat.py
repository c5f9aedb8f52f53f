"""Every private PyTorch name that xkern uses. `test_private_calls.py` says which one a release has changed."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree, checkpoint

any_autocast = torch._C._is_any_autocast_enabled
transforms_active = torch._C._are_functorch_transforms_active
assert_on_device = torch._assert_async
tree_leaves, tree_map = _pytree.tree_leaves, _pytree.tree_map
CALL_WITH_HOOKS = "_call_impl"  # the method of a module that runs its hooks and `forward`

# These skip the Python around the public calls. A build without CUDA lacks the first two.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_guards: Any = torch._C._dynamo.guards
empty_cuda = _guards._empty_strided_cuda
Guard = Callable[[Any], bool]

# PyTorch 2.13 renamed these, and warns of the old names.
all_gather: Any = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_GROUP: Any = dist.ProcessGroup
all_to_all = getattr(_GROUP, "all_to_all_single", None) or _GROUP.alltoall_base

# The public attention call neither returns nor accepts the LSE.
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default
flash_forward = torch.ops.aten._flash_attention_forward.default
flash_backward = torch.ops.aten._flash_attention_backward.default
FLASH_SDPA_OPS = "_scaled_dot_product_flash_attention", "_scaled_dot_product_flash_attention_backward"


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds


def tensor_guard(x: Tensor, any_sizes: bool = False) -> Guard:
    """The compiler's quick test that a tensor has this one's type, dtype, device, flags, sizes and strides."""
    axes = [[None] * x.ndim] if any_sizes else None
    return _guards.TensorGuards(x, dynamic_dims_sizes=axes, dynamic_dims_strides=axes).check


def without_mode(mode: DispatchMode) -> contextlib.AbstractContextManager[Any]:
    """Meanwhile the mode sees nothing, if it is the innermost."""
    is_innermost = _python_dispatch._get_current_dispatch_mode() is mode
    return _python_dispatch._pop_mode_temporarily() if is_innermost else contextlib.nullcontext()


def is_traced() -> bool:
    """Whether anything compiles, traces or transforms the call, or takes its forward-mode derivative."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def in_custom_function() -> bool:
    """Whether this runs in the `forward` of an `autograd.Function`, which alone switches forward mode off."""
    return not (torch.compiler.is_compiling() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@contextlib.contextmanager
def around_checkpointed(wrapped: Callable[[Any], Any]) -> Iterator[None]:
    """Meanwhile `checkpoint` keeps `wrapped(function)` to recompute with. Only its caller has a hook for that."""
    name = "_checkpoint_without_reentrant_generator"
    name += "_impl" * hasattr(checkpoint, f"{name}_impl")  # from PyTorch 2.14
    generator, reentrant = getattr(checkpoint, name), checkpoint.CheckpointFunction
    patches: Any = {name: lambda function, /, *args, **kwargs: generator(wrapped(function), *args, **kwargs)}
    with mock.patch.multiple(
        checkpoint,
        **patches,
        CheckpointFunction=types.SimpleNamespace(
            apply=lambda function, *args: reentrant.apply(wrapped(function), *args)
        ),
    ):
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def hooks_around_checkpoint() -> tuple[bool, Any]:
    """Whether a non-reentrant `checkpoint` is running, and the pack and unpack hooks that its inputs were saved by."""
    hooks: Any = torch._C._autograd
    own = []
    while (top := hooks._top_saved_tensors_default_hooks(False)) and inspect.getmodule(top[0]) is checkpoint:
        own.append(top)
        hooks._pop_saved_tensors_default_hooks()
    for pair in reversed(own):
        hooks._push_saved_tensors_default_hooks(*pair)
    return bool(own), top


def forward_hooks(module: torch.nn.Module) -> tuple[Any, Any]:
    """The live dicts of the hooks before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def other_hooks(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """Their backward hooks, and the hooks that all modules of the process share."""
    shared = torch.nn.modules.module
    found = [shared._global_forward_pre_hooks, shared._global_forward_hooks]
    found += [shared._global_backward_pre_hooks, shared._global_backward_hooks]
    found += [hooks for x in modules for hooks in (x._backward_pre_hooks, x._backward_hooks)]
    return [hook for hooks in found for hook in hooks.values()]


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """Those of an ATen op, with their defaults."""
    defaults = {x.name: x.default_value for x in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@contextlib.contextmanager
def default_group_for(is_meant: Callable[[str], bool], group: Any) -> Iterator[None]:
    """Meanwhile `torch.distributed` takes `group` for the world, in calls from the modules whose names are meant."""
    world = dist.distributed_c10d._get_default_group

    def default_group() -> Any:
        frame: Any = inspect.currentframe()
        frame = frame.f_back
        while frame.f_globals["__name__"].startswith("torch.distributed."):
            if frame.f_locals.get("group") not in (None, world(), group):
                return world()
            frame = frame.f_back
        return group if is_meant(frame.f_globals["__name__"]) else world()

    with mock.patch.object(dist.distributed_c10d, "_get_default_group", default_group):
        yield


def version(x: torch.Tensor) -> int:
    """How often it was written in place. A tensor made in inference mode has no such count."""
    return x._version


def is_exporting() -> bool:
    """Under PyTorch 2.11's `torch.compile`, the public function always says yes."""
    return torch.compiler._is_exporting_flag


def keep_in_order(op: Any) -> None:
    """Stops compilers from dropping, merging or reordering the calls of a custom op."""
    op.register_effect(EffectType.ORDERED)


@functools.cache
def never_recompute_ordered_ops() -> None:
    """Under `checkpoint`, the compiler would repeat such an op in the backward graph, and then fails on its own token.

    It keeps the results of the ones that are not marked for recomputation, so this removes the mark from xkern's.
    """
    from torch._functorch import partitioners

    keep_results = partitioners.force_save_effectful_ops

    def keep_ours_too(joint_module: torch.fx.GraphModule) -> None:
        for node in joint_module.graph.nodes:
            if partitioners.is_with_effects(node) and getattr(node.args[1], "namespace", None) == "xkern":
                node.meta.pop("recompute", None)
        keep_results(joint_module)

    partitioners.force_save_effectful_ops = keep_ours_too


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def coalesced(group: Any, device: torch.device, calls: Iterable[Callable[[], Any]]) -> Any:
    """Makes the calls on a NCCL group as one, and gives its request, if it runs in the background."""
    group._start_coalescing(device)
    for call in calls:
        call()
    return group._end_coalescing(device)


def backend_of(group: Any, device: torch.device) -> Any:
    """Its calls skip the dispatcher."""
    return group._get_backend(device)


def untracked(x: Tensor) -> Tensor:
    """A dense tensor's bytes, as a tensor that does not own them, and on which `record_stream` does nothing."""
    return _bytes_at(x.device, x.data_ptr(), x.storage_offset() * x.itemsize, x.nbytes)


@functools.lru_cache(256)
def _bytes_at(device: torch.device, address: int, offset: int, size: int) -> Tensor:
    # From the allocation's start, which is the only address that the allocator `cudaMallocAsync` takes.
    storage: Any = torch._C._construct_storage_from_data_pointer(address - offset, device, offset + size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, offset, (size,), (1,))


def group_timeout(group: Any) -> timedelta:
    options = getattr(backend_of(group, group._device_types[0]), "options", None)
    return dist.default_pg_timeout if options is None else options._timeout


def premultiplier(op: Any) -> Any:
    """The factor of a `ReduceOp.PREMUL_SUM`."""
    return op.__getstate__()[1]


def fsdp_bucket(module: Any) -> list[tuple[Any, int]]:
    """An FSDP2 module's sharded parameters, each with the size of its gradient in the reduce-scatter's input."""
    if (group := module._get_fsdp_state()._fsdp_param_group) is None:
        return []
    return [
        (x.sharded_param, x.padded_sharded_param_size.numel() * x.mesh_info.shard_mesh_size) for x in group.fsdp_params
    ]


def fsdp_shard_count(module: Any) -> int:
    return module._get_fsdp_state()._fsdp_param_group.mesh_info.shard_mesh_size


def fsdp_parameters_in_reduction() -> list[Any]:
    """For a custom reduce-scatter: the sharded parameters whose gradients its input holds, in order."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_name != "foreach_reduce":
        frame = frame.f_back
    return [x.sharded_param for x in frame.f_locals["fsdp_params"]]


def symmetric_backend(device: torch.device) -> str | None:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.get_backend(device)


def symmetric_memory(size: int, device: torch.device, group: Any) -> tuple[Tensor, Any]:
    """Allocates `size` bytes on every rank. The handle has `buffer_ptrs` and `barrier`."""
    from torch.distributed import _symmetric_memory

    memory = _symmetric_memory.empty(size, dtype=torch.uint8, device=device)
    return memory, _symmetric_memory.rendezvous(memory, group)

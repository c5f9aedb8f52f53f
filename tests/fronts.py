"""Both front-ends behind one NumPy interface, so that one table of cases serves both."""

from tests.machine import DEVICE, GPU  # isort: skip

import jax
import jax.numpy as jnp
import ml_dtypes  # noqa: F401  (registers its dtypes by name)
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from torch.utils._python_dispatch import _disable_current_modes as without_modes

import jax_api._runtime.launch
import torch_api._runtime.launch
import xkern.jax
import xkern.torch
from jax_api._runtime.transforms import vary_like
from tests import pools

LEARNED = ("sinks", "key_bias", "bias", "initial_state")
FLOATS = ["float16", "bfloat16", "float32"]
ALLOCATOR = torch_api._runtime.launch.allocator


def poison_outputs():
    """Fills each kernel output with NaN bytes first, so that an unwritten element shows."""

    def for_torch(device):
        def allocate(*form):
            tensor = ALLOCATOR(device)(*form)
            with without_modes():
                tensor.view(-1).view(torch.uint8).fill_(0xFF)
            return tensor

        return allocate

    def for_jax(spec):
        return np.full(spec.size * spec.dtype.itemsize, 0xFF, np.uint8).view(spec.dtype).reshape(spec.shape)

    torch_api._runtime.launch.allocator, jax_api._runtime.launch.allocate = for_torch, for_jax


def to_torch(x, device=DEVICE):
    raw = torch.from_numpy(np.array(x, order="C").reshape(-1).view(np.uint8))
    dtype = getattr(torch, x.dtype.name)
    return raw.view(dtype).reshape(x.shape).to(device) if x.size else torch.empty(x.shape, dtype=dtype, device=device)


def to_numpy(x):
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    dtype = np.dtype(str(x.dtype).removeprefix("torch."))
    flat = x.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().view(dtype).reshape(x.shape) if x.numel() else np.empty(x.shape, dtype)


def _convert(convert, tree):
    return jax.tree.map(lambda x: convert(x) if isinstance(x, np.ndarray) else x, tree)


def _is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.name in (*FLOATS, "float64")


class Front:
    """With `grads`, the gradients of the outputs, a call also returns those of its float arguments.

    Those of the keywords in `LEARNED` come last.
    """

    def __repr__(self):
        return self.name

    def array(self, x):
        return self.to_array(np.asarray(x))


class TorchFront(Front):
    name, api, to_array = "torch", xkern.torch, staticmethod(to_torch)

    def dtype(self, name):
        return getattr(torch, name)

    def __call__(self, function, *args, grads=None, **kwargs):
        tensors = _convert(to_torch, args)
        leaves = [t.requires_grad_(grads is not None) for t, x in zip(tensors, args, strict=True) if _is_float(x)]
        kwargs = _convert(to_torch, kwargs)
        leaves += [kwargs[name].requires_grad_(grads is not None) for name in LEARNED if name in kwargs]
        results = getattr(self.api, function)(*tensors, **kwargs)
        if grads is None:
            return jax.tree.map(to_numpy, results)
        return jax.tree.map(to_numpy, (results, torch.autograd.grad(results, leaves, _convert(to_torch, grads))))

    def on_ranks(self, function, calls):
        """`calls` holds each rank's `(args, kwargs)`."""
        return pools.shared("torch").map(_torch_rank, [(function, len(calls), *call) for call in calls])


def _torch_rank(function, size, args, kwargs):
    return TORCH(function, *args, group=pools.GROUPS[size], **kwargs)


class JaxFront(Front):
    name, api, to_array = "jax", xkern.jax, staticmethod(jnp.asarray)

    def dtype(self, name):
        return jnp.dtype(name)

    def __call__(self, function, *args, **kwargs):
        return jax.tree.map(np.asarray, self.traced(function, *_convert(jnp.asarray, (args, kwargs))))

    def traced(self, function, args, kwargs):
        kwargs = dict(kwargs)
        grads, function = kwargs.pop("grads", None), getattr(self.api, function)
        if grads is None:
            return function(*args, **kwargs)
        floats = [n for n, x in enumerate(args) if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)]

        learned = [name for name in LEARNED if name in kwargs]

        def of_floats(*values):
            given = dict(zip((*floats, *learned), values, strict=True))
            found = function(*(given.get(n, x) for n, x in enumerate(args)), **kwargs | {x: given[x] for x in learned})
            return vary_like(found, grads)  # so that each rank can give a gradient for what all of them have

        results, pullback = jax.vjp(of_floats, *(args[n] for n in floats), *(kwargs[name] for name in learned))
        return results, pullback(grads)

    def on_ranks(self, function, calls):
        if not GPU or len(calls) == 1:
            return _jax_ranks(function, calls)
        if len(calls) != pools.SIZES["jax"]:
            pytest.skip("on a GPU, JAX runs as 2 processes")
        return [mine for (mine,) in pools.shared("jax").map(_jax_ranks, [(function, calls)] * 2)]


def _jax_ranks(function, calls):
    """The results of the ranks whose devices this process has."""
    mesh = Mesh(jax.devices()[: len(calls)], ("ring",))
    leaves, structure = jax.tree.flatten(calls[0])
    columns = list(zip(*(jax.tree.leaves(call) for call in calls), strict=True))
    slots = [n for n, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]
    # jaxlib 0.11.2 crashes when it compiles any shard_map for GPUs that is given an empty array.
    empty = [n for n in slots if GPU and len(calls) > 1 and not leaves[n].size]
    slots = [n for n in slots if n not in empty]

    def place(column):
        stacked = np.stack(column)
        return jax.make_array_from_callback(
            stacked.shape, NamedSharding(mesh, P("ring")), stacked.__getitem__, stacked.dtype
        )

    def on_rank(*shards):
        given = dict(zip(slots, (x[0] for x in shards), strict=True))
        given |= {n: vary_like(jnp.zeros_like(leaves[n]), jax.lax.axis_index("ring")) for n in empty}
        args, kwargs = structure.unflatten(given.get(n, leaf) for n, leaf in enumerate(leaves))
        return jax.tree.map(lambda x: x[None], JAX.traced(function, args, {**kwargs, "axis_name": "ring"}))

    results = jax.jit(jax.shard_map(on_rank, mesh=mesh, in_specs=P("ring"), out_specs=P("ring")))(
        *(place(columns[n]) for n in slots)
    )
    local = range(len(mesh.local_devices))
    return [jax.tree.map(lambda x, n=n: np.asarray(x.addressable_shards[n].data)[0], results) for n in local]


TORCH, JAX = TorchFront(), JaxFront()
FRONTS = {"torch": TORCH, "jax": JAX}

"""What users stored with a release still opens. The files in `stored/` never change."""

from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import xkern.jax
import xkern.torch as xk
from tests import pools
from tests.machine import DEVICE

STORED = Path(__file__).parent / "stored"
FORMATS = ("int8", "e4m3", "e5m2", "hif8", "int4", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp4")


@pytest.mark.parametrize("name", FORMATS)
def test_bytes_and_scales(name):
    with np.load(STORED / "formats.npz") as stored:
        x, data, scales, values = (stored[key] for key in ("x", f"{name}.data", f"{name}.scales", f"{name}.values"))
    for api, array, host in ((xk, torch.tensor, torch.Tensor.numpy), (xkern.jax, jnp.asarray, np.asarray)):
        ours, our_scales = api.quantize(array(x), name)
        np.testing.assert_array_equal(host(ours.view(array(data).dtype)), data)
        np.testing.assert_array_equal(host(our_scales), scales)
        np.testing.assert_array_equal(host(api.dequantize(array(data).view(ours.dtype), array(scales), name)), values)


def numbers(*shape, seed=0):
    """The same on every machine and in every version of PyTorch."""
    index = torch.arange(torch.Size(shape).numel()) + 1000 * seed
    return (((index * index * 31 + index * 17) % 257 - 128).view(shape) / 64).to(DEVICE)


def with_feedback(kind, group):
    """The error feedback of the model behind the stored states, and a function that returns its next gradients."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 4))
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = numbers(*parameter.shape, seed=seed)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
        feedback = xk.enable_quantized_ddp(model, "int4", error_feedback=True)
    else:
        for module in (model[0], model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, DEVICE))
        feedback = xk.enable_quantized_fsdp(model, "int4", error_feedback=True)

    def step():
        model.zero_grad()
        model(numbers(3, 8, seed=dist.get_rank())).square().sum().backward()
        return torch.cat([(x.grad if kind == "ddp" else x.grad.full_tensor()).flatten() for x in model.parameters()])

    return feedback, step


@pytest.fixture(scope="module")
def world_of_two():
    yield (pool := pools.Pool("torch", 2))
    pool.close()


def _error_feedback(rank, size, kind):
    saved = torch.load(STORED / f"rank{rank}.pt")[kind]
    feedback, step = with_feedback(kind, pools.GROUPS[size])
    without = step()
    states = {f"{kind}{rank}": feedback.state_dict()}
    dcp.load(states, checkpoint_id=STORED / "checkpoint", process_group=pools.GROUPS[size])
    for state in (saved, *states.values()):
        feedback.load_state_dict(state)
        assert_close(feedback.state_dict()["residuals"], saved["residuals"], rtol=0, atol=0)
    # A large residual arrives a little at a time, in the direction of its sign.
    for sign in (1, -1):
        residuals = {name: torch.full_like(x, sign * 1e4) for name, x in saved["residuals"].items()}
        feedback.load_state_dict(saved | {"residuals": residuals})
        assert sign * (step() - without).sum() > 0
    return True


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_error_feedback(world_of_two, kind):
    assert all(world_of_two.run(2, _error_feedback, kind))


def _bucket_of_some_parameters(rank, size, folder):
    """Release 0.1.0 stored a module's bucket without the parameters that had no gradient."""
    model = fully_shard(torch.nn.Linear(8, 4).to(DEVICE), mesh=DeviceMesh.from_group(pools.GROUPS[size], DEVICE))
    feedback = xk.enable_quantized_fsdp(model, "int4", error_feedback=True)
    state = {"version": 1, "kind": "fsdp", "rank": rank, "world_size": 2, "residuals": {"/32": numbers(32).cpu()}}
    dcp.save({f"feedback{rank}": state}, checkpoint_id=folder / "checkpoint")
    dcp_to_torch_save(folder / "checkpoint", folder / f"{rank}.pt")
    feedback.load_state_dict(torch.load(folder / f"{rank}.pt")[f"feedback{rank}"])
    assert_close(feedback.state_dict()["residuals"]["/32"], state["residuals"]["/32"])

    with mock.patch.object(model, "forward", lambda x: x * model.weight.sum()):
        model(torch.zeros((), device=DEVICE)).backward()
    ((key, whole),) = feedback.state_dict()["residuals"].items()
    weight, bias = whole.view(2, -1).split([16, 2], 1)
    return key == "/36" and torch.equal(weight.flatten(), state["residuals"]["/32"]) and not bias.any()


def test_a_bucket_of_some_parameters_finds_them(world_of_two, tmp_path):
    assert all(world_of_two.run(2, _bucket_of_some_parameters, tmp_path))

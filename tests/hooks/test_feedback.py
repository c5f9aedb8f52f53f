"""Error feedback across skipped steps and checkpoints, and DDP's sparse buckets."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xkern.torch as xk
from tests import pools
from tests.hooks.test_training import ENABLE, batch, distance, either, gradients, local, wrapped
from tests.machine import DEVICE


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4096))

    def forward(self, grad):
        return (self.weight * grad).sum()


class TwoBuckets(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Weights(), Weights()

    def forward(self, grads):
        return self.first(grads[0]) + self.second(grads[1])


def _after_a_skipped_step(rank, size, kind):
    model, group = TwoBuckets().to(DEVICE), pools.GROUPS[size]
    if kind == "ddp":
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01)
    else:
        for module in (*model.children(), model):
            fully_shard(module, mesh=DeviceMesh.from_group(group, DEVICE))
    ENABLE[kind](model, error_feedback=True)
    usual = torch.randn(2, 4096, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    exact = [x.double().cpu() if kind == "ddp" else x.chunk(size)[rank].double().cpu() for x in usual]

    def step(*passes):
        model.zero_grad()
        for spike, overflow in passes:
            grads = usual.clone()
            if spike is not None:
                grads[spike] *= 1e6
            if overflow is not None and rank == 0:
                grads[overflow, 0] = torch.inf  # under FSDP2, only rank 0 sees it
            model(grads).backward()
        return [local(x.grad).double().cpu() for x in model.parameters()]

    errors, clean = [], (None, None)
    for skipped in ([(0, 1)], [(1, 0)], [(0, None), (None, 0)], [(None, 1), (0, None)]):
        step(clean), step(clean), step(*skipped)
        errors.append(distance(step(clean), exact))
    return errors


@either
def test_a_skipped_step_leaves_nothing_behind(torch_ranks, kind):
    assert max(map(max, torch_ranks.run(2, _after_a_skipped_step, kind))) < 0.015


def _resumed(rank, size, kind, folder):
    def start():
        model = wrapped(kind, size)
        return model, {f"feedback{rank}": ENABLE[kind](model, "int4", error_feedback=True)}

    model, state = start()
    for step in range(3):
        gradients(model, batch(rank, step))
    dcp.save(state, checkpoint_id=folder, process_group=pools.GROUPS[size])
    fresh, fresh_state = start()
    dcp.load(fresh_state, checkpoint_id=folder, process_group=pools.GROUPS[size])
    return [distance(gradients(fresh, batch(rank, step)), gradients(model, batch(rank, step))) for step in (3, 4, 5)]


@pytest.mark.cpu  # the model's own backward pass does not repeat on a GPU
@either
def test_a_fresh_hook_resumes_bit_for_bit(torch_ranks, kind, tmp_path):
    assert torch_ranks.run(3, _resumed, kind, tmp_path) == [[0, 0, 0]] * 3


def _resumed_with_given_gradients(rank, size, folder):
    def start():
        model = TwoBuckets().to(DEVICE)
        model = DistributedDataParallel(model, process_group=pools.GROUPS[size], bucket_cap_mb=0.01)
        return model, {f"feedback{rank}": xk.enable_quantized_ddp(model, "int4", error_feedback=True)}

    grads = torch.randn(4, 2, 4096, generator=torch.Generator().manual_seed(rank)).to(DEVICE)
    (model, state), (fresh, fresh_state) = start(), start()
    for given in grads[:2]:
        gradients(model, given)
    dcp.save(state, checkpoint_id=folder, process_group=pools.GROUPS[size])
    dcp.load(fresh_state, checkpoint_id=folder, process_group=pools.GROUPS[size])
    return [distance(gradients(fresh, given), gradients(model, given)) for given in grads[2:]]


def test_resuming_does_not_depend_on_ddps_buckets(torch_ranks, tmp_path):
    assert torch_ranks.run(3, _resumed_with_given_gradients, tmp_path) == [[0, 0]] * 3


def _with_a_sparse_embedding(rank, size, error_feedback):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1, bias=False)).to(DEVICE)
    model[1].weight.data = torch.tensor([[1, 0.001, 3, 4]], device=DEVICE)
    ddp = DistributedDataParallel(model, process_group=pools.GROUPS[size])
    xk.enable_quantized_ddp(ddp, "int4", error_feedback=error_feedback)
    ddp(torch.tensor([[2, 2, 5], [5]][rank], device=DEVICE)).sum().backward()
    expected = torch.tensor([0, 0, 1, 0, 0, 1, 0, 0, 0], device=DEVICE)[:, None] * model[1].weight
    return model[0].weight.grad.is_sparse and torch.equal(model[0].weight.grad.to_dense(), expected)


@pytest.mark.parametrize("error_feedback", [False, True])
def test_sparse_buckets_are_reduced_exactly(torch_ranks, error_feedback):
    assert all(torch_ranks.run(2, _with_a_sparse_embedding, error_feedback))

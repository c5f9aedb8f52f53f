"""Error feedback across skipped steps and checkpoints, and DDP's sparse buckets."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xkern.torch as xk
from tests import pools
from tests.hooks.test_training import ENABLE, batch, distance, either, gradients, local, wrapped
from tests.machine import DEVICE
from xkern.formats import FORMATS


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


class Heads(nn.Module):
    """Those that get no gradient stay out of the graph."""

    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(512) for _ in range(count))

    def forward(self, grads):
        return sum((x * grad).sum() for x, grad in zip(self.weights, grads, strict=True) if grad is not None)


def _applied(rank, size, kind, format, steps, error_feedback=True):
    """Each step's gradients, with zeros for None, and this rank's residuals. A step has a row for each rank, or one."""
    model, group = Heads(len(steps[0])).to(DEVICE), pools.GROUPS[size]
    if kind == "ddp":
        model = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
    else:
        fully_shard(model, mesh=DeviceMesh.from_group(group, DEVICE))
    feedback, found = ENABLE[kind](model, format, error_feedback=error_feedback), []
    for grads in steps:
        model.zero_grad()
        model([x if x is None else torch.tensor(x[rank % len(x)], device=DEVICE).float() for x in grads]).backward()
        whole = (torch.zeros(512) if x.grad is None else x.grad for x in model.parameters())
        found.append([getattr(x, "full_tensor", x.detach)().cpu().numpy() for x in whole])
    if not error_feedback:
        return np.array(found), None
    held = torch.cat(list(feedback.state_dict()["residuals"].values()))
    return np.array(found), (held if kind == "ddp" else held.view(size, -1, 256).transpose(0, 1)).reshape(
        -1, 512
    ).numpy()


def applied_and_held(ranks, *arguments):
    found, held = zip(*ranks.run(2, _applied, *arguments), strict=True)
    return found[0], held[0] is not None and np.mean(held, 0)


def error_ratios(ranks, kind, format, steps):
    """Of each gradient's error with feedback to that without."""
    exact = np.array([[np.zeros(512) if x is None else x.mean(0) for x in step] for step in steps])
    ours, plain = (
        np.linalg.norm(applied_and_held(ranks, kind, format, steps, x)[0] - exact, axis=2) for x in (True, False)
    )
    assert not ours[plain == 0].any()
    return ours[plain > 0] / plain[plain > 0]


def with_a_faint_part(scale=1.0, faint=0.05):
    return np.where(np.arange(512) % 32 == 0, scale, faint)[None]


# For each step, the scale of each head's gradient, or None where it is not used.
SCALES = st.sampled_from([None, 0.01, 1.0, 1.0, 3.0, 100.0, 1000.0])
PATTERNS = st.lists(st.tuples(SCALES, SCALES, SCALES).filter(any), min_size=2, max_size=8)


def random_steps(pattern, rows=2):
    rng = np.random.default_rng(0)
    return [[scale and scale * rng.standard_normal((rows, 512)) for scale in scales] for scales in pattern]


@either
@given(PATTERNS, st.sampled_from(list(FORMATS)))
def test_no_step_is_much_worse_than_without_feedback(torch_ranks, kind, pattern, format):
    """Rounding every element the other way would double the error. The rest is the noise of 512 samples."""
    assert error_ratios(torch_ranks, kind, format, random_steps(pattern)).max() < 2.3


@either
@pytest.mark.parametrize("rows", [1, 2])
def test_after_a_spike(torch_ranks, kind, rows):
    assert error_ratios(torch_ranks, kind, "int8", random_steps([[1.0], [1000.0], *[[1.0]] * 3], rows)).max() < 2


@either
def test_heads_that_take_turns_keep_their_own_residuals(torch_ranks, kind):
    assert error_ratios(torch_ranks, kind, "int8", random_steps([(100.0, None), (None, 1.0)] * 3)).max() < 1.6


@either
@given(PATTERNS, st.sampled_from(["int8", "int4", "mxfp4"]), st.sampled_from([0.003, 0.05]))
def test_a_steady_faint_gradient_is_never_lost(torch_ranks, kind, pattern, format, faint):
    steps = [[scale and with_a_faint_part(scale, faint) for scale in x] for x in pattern * 2 + [(0.4,) * 3] * 30]
    exact = np.array([sum(x[0, 1] for x in head if x is not None) for head in zip(*steps, strict=True)])
    found, held = applied_and_held(torch_ranks, kind, format, steps)
    assert (found.sum(0)[:, 1] + held[:, 1] > 0.999 * exact).all()
    # It arrives too, up to one rounding and to what was sent in advance.
    before = np.minimum(found[:-30].sum(0)[:, 1], exact - 30 * faint)
    assert (found.sum(0)[:, 1] > before + 30 * faint - 0.4 / 6).all()


@either
def test_also_beside_a_parameter_that_is_used_every_other_step(torch_ranks, kind):
    steps = [[with_a_faint_part(), with_a_faint_part() if n % 2 else None] for n in range(20)]
    found, held = applied_and_held(torch_ranks, kind, "int4", steps)
    assert found.sum(0)[:, 1] == pytest.approx([1, 0.5], abs=1 / 14 + 1e-3)
    assert found.sum(0)[:, 1] + held[:, 1] == pytest.approx([1, 0.5], rel=1e-4)


def test_ddp_holds_the_residual_of_an_unused_parameter(torch_ranks):
    found, held = applied_and_held(torch_ranks, "ddp", "int4", [[with_a_faint_part()] * 2, [with_a_faint_part(), None]])
    assert found.sum(0)[1, 1] + held[1, 1] == pytest.approx(0.05)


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
    for step in grads[:2]:
        gradients(model, step)
    dcp.save(state, checkpoint_id=folder, process_group=pools.GROUPS[size])
    dcp.load(fresh_state, checkpoint_id=folder, process_group=pools.GROUPS[size])
    return [distance(gradients(fresh, step), gradients(model, step)) for step in grads[2:]]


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

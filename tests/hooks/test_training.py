import io

import jax
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xkern.torch as xk
from examples.common import PROSE
from tests import pools
from tests.machine import DEVICE

either = pytest.mark.parametrize("kind", ["fsdp", "ddp"])
ENABLE = {"fsdp": xk.enable_quantized_fsdp, "ddp": xk.enable_quantized_ddp}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 32), nn.Linear(32, 128)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(2))

    def forward(self, ids):
        x, mask = (self.embed(ids[:, :-1]), nn.Transformer.generate_square_subsequent_mask(ids.shape[1] - 1, DEVICE))
        for layer in self.layers:
            x = layer(x, mask)
        return nn.functional.cross_entropy(self.head(x).mT, ids[:, 1:])


def wrapped(kind, size):
    torch.manual_seed(0)
    model, group = Transformer().to(DEVICE), pools.GROUPS[size]
    if kind == "ddp":
        return DistributedDataParallel(model, process_group=group)
    for module in (*model.layers, model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, DEVICE))
    return model


def batch(rank, step):
    text = torch.tensor(list(PROSE[:20000].encode("ascii", "replace")))
    return text.unfold(0, 25, 25).roll(-16 * step - 8 * rank, 0)[:8].to(DEVICE)


def local(x):
    return x.to_local() if hasattr(x, "to_local") else x


def gradients(model, ids, factor=1.0):
    model.zero_grad()
    (model(ids) * factor).backward()
    return [local(x.grad).flatten().double().cpu() for x in model.parameters()]


def distance(ours, exact):
    return float((torch.cat(ours) - torch.cat(exact)).norm() / torch.cat(exact).norm())


def _final_losses(rank, size, kind):
    finals = []
    for quantized in (False, True):
        model, losses = wrapped(kind, size), []
        if quantized:
            ENABLE[kind](model)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for step in range(200):
            optimizer.zero_grad()
            (loss := model(batch(rank, step))).backward()
            optimizer.step()
            losses.append(loss.item())
        finals.append(np.mean(losses[-10:]))
    return losses[0], *finals


@pytest.mark.cpu
@pytest.mark.slow
@either
def test_two_hundred_steps_end_within_one_percent(torch_ranks, kind):
    first, exact, quantized = np.mean(torch_ranks.run(2, _final_losses, kind), 0)
    print(f"{kind}: exact {exact:.4f}, int8 {quantized:.4f}")
    assert exact < 0.6 * first and quantized != exact and quantized == pytest.approx(exact, rel=0.01)


@pytest.mark.cpu
@pytest.mark.slow
def test_two_hundred_jax_steps_end_within_one_percent():
    from examples.train_flax import train

    runs = [list(train(200, quantized, jax.devices()[:2])) for quantized in (False, True)]
    exact, quantized = (np.mean(losses[-10:]) for losses in runs)
    print(f"jax: exact {exact:.4f}, int8 {quantized:.4f}")
    assert exact < 0.6 * runs[0][0] and quantized != exact and quantized == pytest.approx(exact, rel=0.01)


def _against_exact(rank, size, kind, setting):
    exact = gradients(wrapped(kind, size), batch(rank, 0))
    model = wrapped(kind, size)
    ENABLE[kind](model)
    for module in model.modules() if setting else ():
        if hasattr(module, "set_gradient_divide_factor"):
            module.set_gradient_divide_factor(8 * size)
            module.set_force_sum_reduction_for_comms(setting == "sum")
    ours = [x * (8 if setting else 1) for x in gradients(model, batch(rank, 0))]
    return distance(ours, exact), min(distance([a], [b]) for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize(("kind", "setting"), [("fsdp", None), ("fsdp", "sum"), ("fsdp", "premul"), ("ddp", None)])
def test_every_gradient_is_quantized_and_close(torch_ranks, kind, setting):
    for overall, closest in torch_ranks.run(3, _against_exact, kind, setting):
        assert overall < 0.015 and closest > 1e-4


def _with_feedback(rank, size, kind):
    ids = batch(rank, 0)
    exact, model = gradients(wrapped(kind, size), ids), wrapped(kind, size)
    state = ENABLE[kind](model, "int4", error_feedback=True)
    steps = [gradients(model, ids) for _ in range(12)]
    torch.save(state.state_dict(), saved := io.BytesIO())
    overflowed = gradients(model, ids, float("inf") if rank == 0 else 1.0)
    following = gradients(model, ids)

    restored = wrapped(kind, size)
    restored_state = ENABLE[kind](restored, "int4", error_feedback=True)
    gradients(restored, ids)  # DDP settles its buckets
    loaded = torch.load(io.BytesIO(saved.getvalue()))
    for wrong in ({"rank": rank + 1}, {"residuals": {"other": torch.zeros(3)}}):
        with pytest.raises(ValueError, match="state"):
            restored_state.load_state_dict(loaded | wrong)
    restored_state.load_state_dict(loaded)
    assert not torch.cat(overflowed).isfinite().all()
    mean = [sum(column) / len(steps) for column in zip(*steps, strict=True)]
    return distance(steps[0], exact), distance(mean, exact), distance(gradients(restored, ids), following)


@either
def test_error_feedback_converges_and_survives_saving_and_overflow(torch_ranks, kind):
    for one_step, twelve_steps, after_restoring in torch_ranks.run(2, _with_feedback, kind):
        assert twelve_steps < one_step / 6 and after_restoring < 1e-3 * one_step


def _scaled_step(rank, size, kind):
    model, scaler = wrapped(kind, size), torch.amp.GradScaler(DEVICE)
    ENABLE[kind](model)
    optimizer, moved = torch.optim.SGD(model.parameters(), 1.0), []
    for factor in (float("inf") if rank == 1 else 1.0, 1.0):
        before = [local(x).clone() for x in model.parameters()]
        optimizer.zero_grad()
        scaler.scale(model(batch(rank, 0)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(any(not torch.equal(local(x), old) for x, old in zip(model.parameters(), before, strict=True)))
    dist.barrier(pools.GROUPS[size])
    return moved


@either
def test_an_inf_on_one_rank_skips_the_step(torch_ranks, kind):
    assert torch_ranks.run(2, _scaled_step, kind) == [[False, True]] * 2


@either
def test_an_unwrapped_model_raises(kind):
    with pytest.raises((TypeError, ValueError), match=r"fully_shard|DistributedDataParallel"):
        ENABLE[kind](nn.Linear(2, 2))

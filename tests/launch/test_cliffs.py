"""A new length, batch size or memory order must not cost a compilation or a plan."""

import jax
import numpy as np
import pytest
import torch

import torch_api._runtime.framework
import xkern.jax
import xkern.torch as xk
from tests.attention.problems import chosen
from tests.commands import python
from tests.fronts import to_numpy, to_torch
from tests.launches import instead
from tests.oracles import assert_rounded_once, assert_same_bits, normal, wide
from torch_api._runtime.vendors import Cudnn
from xkern.attention.block import band_of
from xkern.attention.problem import sizes_of
from xkern.framework import Target
from xkern.launch.signature import signature_of


@pytest.fixture
def variants(monkeypatch):
    """What the calls would compile on an H100."""
    seen = set()

    def note(plan, _inputs):
        seen.add((plan.kernel, signature_of(plan).constants(plan.arguments), plan.warps, plan.stages))
        return [spec and torch.empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in plan.outputs]

    monkeypatch.setenv("XKERN_BACKEND", "triton")
    monkeypatch.setattr(torch_api._runtime.framework, "launcher", instead(note))
    monkeypatch.setattr(torch_api._runtime.framework, "device_target", lambda _: Target(True, 90))
    return seen


def sequence_first(batch):
    return torch.empty(64, batch, 4, 64, dtype=torch.bfloat16, requires_grad=True).transpose(0, 1)


def test_other_batch_sizes_and_memory_orders_share_their_kernels(variants):
    def run(q):
        xk.attention(q, q, q).sum().backward()
        xk.estimate_block_mask(q, q)
        xk.mean_pool(q[0, :, 0], torch.tensor([0, 64]), 64)
        return len(variants)

    heads_first = torch.empty(2, 4, 64, 64, dtype=torch.bfloat16, requires_grad=True).transpose(1, 2)
    fused = torch.empty(2, 64, 3, 4, 64, dtype=torch.bfloat16, requires_grad=True)[:, :, 0]
    first = run(sequence_first(2))
    assert [run(x) for x in (sequence_first(3), sequence_first(7), fused)] == [first] * 3
    assert run(heads_first) == first + 1  # its rows of one head are dense, which pooling has a kernel for


def test_any_number_of_key_blocks_and_any_long_window_share_their_kernels(variants):
    def run(blocks):
        k = torch.empty(1, 128 * blocks, 1, 16, dtype=torch.bfloat16, requires_grad=True)
        xk.estimate_block_mask(k[:, :128], k)
        xk.mean_pool(k[0], torch.tensor([0, k.shape[1]]), k.shape[1], kernel_size=k.shape[1]).sum().backward()
        return len(variants)

    assert len({run(blocks) for blocks in (3, 257, 16385)}) == 1


def test_cudnn_plans_for_a_few_sizes_only():
    def admits(length):
        return cudnn.admits(chosen("cudnn").problem, sizes_of(1, length, length, [band_of(length, length, 0, -1, -1)]))

    cudnn = Cudnn()
    assert [admits(length) for length in (1, 2, 1, 3, 4, 5, 6, 2, 5)] == [True] * 5 + [False, False, True, False]


@pytest.mark.parametrize("options", [{"kernel_size": 700}, {"kernel_size": 300, "stride": 250, "keep_tail": True}])
def test_long_windows(front, rng, backend, options):
    x, bounds = normal(rng, (1000, 130), "bfloat16"), np.array([0, 700, 1000], np.int32)
    tails = [[(0, 300), (250, 550), (500, 700)], [(700, 1000), None, None]]
    windows = tails if "stride" in options else [[(0, 700)], [None]]
    grad, x_grad = normal(rng, (2, len(windows[0]), 130), "bfloat16"), np.zeros(x.shape)
    exact = np.full(grad.shape, 7.0)
    for at in np.ndindex(grad.shape[:2]):
        if rows := windows[at[0]][at[1]]:
            exact[at] = wide(x[slice(*rows)]).mean(0)
            x_grad[slice(*rows)] += wide(grad[at]) / (rows[1] - rows[0])
    means, (ours,) = front("mean_pool", x, bounds, 700, fill=7, grads=grad, backend=backend, **options)
    assert_rounded_once(means, exact, "bfloat16")
    assert_rounded_once(ours, x_grad, "bfloat16")


def test_selecting_among_more_blocks_than_one_load_holds(rng):
    q, k = (to_torch(4 * normal(rng, (1, length, 1, 16))) for length in (64, 64 * 600))
    options = {"method": "mean_pool", "block_size": 64, "threshold": 0.6}
    masks = [to_numpy(xk.estimate_block_mask(q, k, backend=name, **options)) for name in ("triton", "portable")]
    assert_same_bits(*masks)
    assert masks[0][..., 512:].any() and not masks[0].all()


def test_a_fill_of_nan_compiles_once_in_jax():
    x, bounds = jax.numpy.ones((40, 2)), np.array([0, 40], np.int32)
    xkern.jax.mean_pool(x, bounds, 60, fill=float("nan"))
    with jax.no_tracing():
        for fill in (float("nan"), np.float32("nan")):
            assert np.isnan(np.asarray(xkern.jax.mean_pool(x, bounds, 60, fill=fill))[0, 1]).all()


def test_a_kernels_place_in_the_disk_cache_does_not_depend_on_the_order_of_the_calls():
    script = """
import sys
from xkern.launch.plan import Launch
from xkern.launch.signature import signature_of
print(sorted(signature_of(Launch(name, 1, {}, ())).kernel.cache_key for name in sys.argv[1:]))
"""
    names = ["attention.backward.key_grad", "attention.forward.forward", "quantize.quantize", "lse_merge.merge"]
    assert python("-c", script, *names) == python("-c", script, *names[::-1])

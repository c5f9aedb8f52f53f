"""A PyTorch call like an earlier one takes a short path. It must not take the earlier one's answer."""

import os
import weakref
from unittest import mock

import pytest
import torch
import triton

import xkern.torch as xk
from benchmarks.one_rank import EchoCommunicator, as_torch_groups
from tests import pools
from tests.fronts import to_torch
from tests.machine import DEVICE, GPU
from tests.op_table import OPS
from torch_api._runtime.replay import forget_all, replayable
from xkern import validate
from xkern.parallel import attention


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("XKERN_BACKEND", "triton")
    for forget in forget_all:
        forget()


def numbers(*values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)


@pytest.mark.parametrize("name", ["addcmul", "lse_merge", "lse_merge_many", "attention", "quantize", "mean_pool"])
def test_a_replay_gives_the_ordinary_result(rng, name):
    function, make = OPS[name]
    first, second = ([to_torch(x) for x in make(rng, 96)] for _ in range(2))
    earlier, _ = function(xk, *first), function(xk, *first)
    with mock.patch.object(validate, "array", wraps=validate.array) as check:
        replayed = function(xk, *second)
    # On a CPU, pooling checks its bounds on every call.
    assert check.called == (name == "mean_pool" and not GPU)
    for forget in forget_all:
        forget()
    assert torch.equal(replayed, function(xk, *second)) and not torch.equal(replayed, earlier)


def _shards(kind, seed):
    """q, k and v: apart, interleaved in one array, or overlapping so that k starts at q's second half."""
    memory = torch.randn(1, 36, 2, 32, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.bfloat16)
    if kind == "interleaved":
        return memory.view(1, 12, 3, 2, 32).unbind(2)
    views = [memory[:, start : start + 12] for start in (0, 6, 24)]
    return views if kind == "overlapping" else [x.clone() for x in views]


def replay_after(function, earlier, arguments):
    """Checks a call that follows like ones against the ordinary path, and says whether it was a replay."""
    for _ in range(2):  # the second call is recorded
        before = function(*earlier)
    with mock.patch.object(validate, "array", wraps=validate.array) as check:
        result = function(*arguments)
    for forget in forget_all:
        forget()
    assert torch.equal(result, function(*arguments)) and not torch.equal(result, before)
    return not check.called


COLLECTIVES = {
    "ring": lambda q, k, v, **call: xk.ring_attention(q, k, v, **call),
    "causal ring": lambda q, k, v, **call: xk.ring_attention(q, k, v, causal=True, layout="striped", **call),
    "joint ring": lambda q, k, v, **call: xk.ring_attention(q, k, v, joint_len=4, **call),
    "ring in 8 bits": lambda q, k, v, **call: xk.parallel_attention(q, k, v, strategy="ring", wire="int8", **call),
    "ulysses": lambda q, k, v, **call: xk.parallel_attention(q, k, v, strategy="ulysses", wire="int8", **call),
    "reduce_scatter": lambda q, _k, _v, **call: xk.reduce_scatter(q[0], **call),
    "all_reduce": lambda q, _k, _v, **call: xk.all_reduce(q, "int4", **call),
}


def _replay_on_ranks(rank, size, name):
    def call(*qkv):
        return COLLECTIVES[name](*qkv, group=pools.GROUPS[size], backend="triton")

    replayed = replay_after(call, _shards("apart", rank), _shards("apart", size + rank))
    with mock.patch.dict(os.environ, XKERN_CHECK="1"):
        return replayed, replay_after(call, _shards("apart", rank), _shards("apart", size + rank))


@pytest.mark.slow
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_replay_repeats_the_transfers(torch_ranks, name):
    assert torch_ranks.run(3, _replay_on_ranks, name) == [(True, False)] * 3


@pytest.mark.parametrize("earlier", ["interleaved", "overlapping"])
def test_a_part_of_shared_memory_is_not_taken_for_another_argument(earlier):
    def ring(*qkv):
        return xk.ring_attention(*qkv, group=EchoCommunicator(0, 2), joint_len=6)

    shared = _shards(earlier, 0)
    apart = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE).copy_(x) for x in _shards(earlier, 1)
    ]
    with as_torch_groups():
        assert not replay_after(ring, shared, apart)


def test_neither_recording_nor_replay_keeps_old_blocks():
    received, most_alive = [], []

    class Counting(EchoCommunicator):
        def shift(self, arrays, hops):
            transfer = super().shift(arrays, hops)
            received.append(weakref.ref(transfer(None)[0]))
            most_alive.append(sum(x() is not None for x in received))
            return transfer

    with as_torch_groups():
        assert replay_after(
            lambda *x: xk.ring_attention(*x, group=Counting(0, 6)), *(_shards("apart", n) for n in (0, 1))
        )
    assert max(most_alive) <= 3


def test_a_replay_of_several_kernels_reads_the_new_mask():
    qkv, ids = _shards("apart", 0), torch.arange(12, device=DEVICE)[None]
    assert replay_after(lambda ids: xk.attention(*qkv, segment_ids=ids), [ids // 4], [ids // 6])


@pytest.mark.gpu
def test_a_replay_of_cudnn_blocks():
    def ring(*qkv):
        return xk.ring_attention(*qkv, group=EchoCommunicator(0, 6), backend="cudnn")

    with as_torch_groups():
        assert replay_after(ring, _shards("apart", 0), _shards("apart", 1))


def test_operands_that_were_one_tensor_before():
    x, y, z = numbers(1, 2), numbers(3, 4), numbers(5, 6)
    assert [xk.addcmul(*x).tolist() for x in [(x, x, x)] * 2 + [(x, y, z), (y, x, x)]][1:] == [[2, 6], [16, 26], [4, 8]]


def test_options_strides_and_alignment_count():
    x = numbers(*range(40))
    for view, value in ((x[:16], 1), (x[:16], 2), (x[1:17], 2), (x[:32:2], 2)) * 3:
        assert torch.equal(xk.addcmul(view, view, view, value=value), view + value * view * view)


def test_a_destination_is_written_every_time():
    x = numbers(1, 2)
    for out in (numbers(0, 0) for _ in range(3)):
        assert xk.addcmul(x, x, x, out=out) is out and out.tolist() == [2, 6]


def test_a_call_that_copies_its_input_copies_the_new_one():
    for factor in (1, 2, 3):
        x = torch.full((128, 2), 127.0 * factor, device=DEVICE).T
        assert xk.quantize(x)[1].tolist() == [[factor]] * 2


@pytest.mark.gpu
def test_a_profilers_hook_sees_a_replay():
    x, seen = numbers(1, 2), []
    xk.addcmul(x, x, x), xk.addcmul(x, x, x)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    result = xk.addcmul(x, x, x)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [launch.get()["name"] for launch in seen] == ["flat"] and result.tolist() == [2, 6]


def test_checks_and_switches_still_apply(monkeypatch):
    q = torch.ones(1, 4, 1, 32, device=DEVICE)
    xk.attention(q, q, q, causal=True), xk.attention(q, q, q, causal=True)
    with pytest.raises(TypeError, match="causal"):
        xk.attention(q, q, q, causal=1)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert xk.attention(q, q, q, causal=True).dtype == torch.bfloat16
    assert xk.attention(q.requires_grad_(), q, q, causal=True).requires_grad
    monkeypatch.setenv("XKERN_BACKEND", "cudnn")
    with pytest.raises(ValueError, match="cudnn"):
        xk.attention(*[q.detach()] * 3, causal=True)


BETWEEN_KERNELS = {
    "a view": (lambda y: (y.view(2, 1)[:, 0], 1), True),
    "a product in place": (lambda y: (y.mul_(10), 1), False),
    "a product in place, through a view": (lambda y: (y[:1].mul_(10), (y, 1))[1], False),
    "a new tensor": (lambda y: (y * 10, 1), False),
    "a value read on the host": (lambda y: (y, float(y.max())), False),
    "a list read on the host": (lambda y: (y, y.tolist()[0]), False),
}


@pytest.mark.parametrize("name", BETWEEN_KERNELS)
def test_pytorchs_work_between_two_kernels_is_neither_lost_nor_frozen(name):
    between, can_replay = BETWEEN_KERNELS[name]

    def two_kernels(x):
        y, value = between(xk.addcmul(x, x, x))
        return xk.addcmul(y, y, y, value=value)

    assert replay_after(replayable()(two_kernels), [numbers(1, 2)], [numbers(3, 4)]) == can_replay


def test_a_window_is_replayed_and_counts():
    qkv = _shards("apart", 0)
    assert replay_after(lambda *x: xk.attention(*x, window=(3, 0)), qkv, _shards("apart", 1))
    assert not replay_after(lambda left: xk.attention(*qkv, window=(left, 0)), [3], [4])


def _gradients_by_replay(rank, size, strategy):
    def gradients(seed):
        qkv = [x.requires_grad_() for x in _shards("apart", seed * size + rank)]
        options = {"group": pools.GROUPS[size], "causal": True, "layout": "zigzag", "backend": "triton"}
        out = xk.parallel_attention(*(x[:, :4] for x in qkv), strategy=strategy, **options)
        return torch.stack(torch.autograd.grad(out.square().sum(), qkv))

    gradients(0), gradients(0)
    with mock.patch.multiple(attention, forward=None, backward=None):  # a replay calls neither
        replayed = gradients(1)
    for forget in forget_all:
        forget()
    return torch.equal(replayed, gradients(1))


@pytest.mark.parametrize(("size", "strategy"), [(1, "ring"), (2, "ring"), (2, "ulysses"), (2, "all_gather")])
def test_both_passes_are_replayed_under_autograd(torch_ranks, size, strategy):
    assert all(torch_ranks.run(size, _gradients_by_replay, strategy))

"""A PyTorch call like an earlier one takes a short path. It must not take the earlier one's answer."""

from unittest import mock

import pytest
import torch
import triton

import xkern.torch as xk
from tests.fronts import to_torch
from tests.machine import DEVICE, GPU
from tests.op_table import OPS
from torch_api._replay import forget_all
from xkern import validate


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
    earlier = function(xk, *first)
    with mock.patch.object(validate, "array", wraps=validate.array) as check:
        replayed = function(xk, *second)
    # On a CPU, pooling checks its bounds on every call.
    assert check.called == (name == "mean_pool" and not GPU)
    for forget in forget_all:
        forget()
    assert torch.equal(replayed, function(xk, *second)) and not torch.equal(replayed, earlier)


def test_operands_that_were_one_tensor_before():
    x, y, z = numbers(1, 2), numbers(3, 4), numbers(5, 6)
    assert [xk.addcmul(*x).tolist() for x in ((x, x, x), (x, y, z), (y, x, x))] == [[2, 6], [16, 26], [4, 8]]


def test_options_strides_and_alignment_count():
    x = numbers(*range(40))
    for view, value in ((x[:16], 1), (x[:16], 2), (x[1:17], 2), (x[:32:2], 2)) * 2:
        assert torch.equal(xk.addcmul(view, view, view, value=value), view + value * view * view)


def test_a_destination_is_written_every_time():
    x = numbers(1, 2)
    for out in (numbers(0, 0), numbers(0, 0)):
        assert xk.addcmul(x, x, x, out=out) is out and out.tolist() == [2, 6]


def test_a_call_that_copies_its_input_is_not_replayed():
    for factor in (1, 2):
        x = torch.full((128, 2), 127.0 * factor, device=DEVICE).T
        assert xk.quantize(x)[1].tolist() == [[factor]] * 2


@pytest.mark.gpu
def test_a_profilers_hook_sees_a_replay():
    x, seen = numbers(1, 2), []
    xk.addcmul(x, x, x)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    result = xk.addcmul(x, x, x)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [launch.get()["name"] for launch in seen] == ["flat"] and result.tolist() == [2, 6]


def test_checks_and_switches_still_apply(monkeypatch):
    q = torch.ones(1, 4, 1, 32, device=DEVICE)
    xk.attention(q, q, q, causal=True)
    with pytest.raises(TypeError, match="causal"):
        xk.attention(q, q, q, causal=1)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert xk.attention(q, q, q, causal=True).dtype == torch.bfloat16
    assert xk.attention(q.requires_grad_(), q, q, causal=True).requires_grad
    monkeypatch.setenv("XKERN_BACKEND", "cudnn")
    with pytest.raises(ValueError, match="cudnn"):
        xk.attention(*[q.detach()] * 3, causal=True)

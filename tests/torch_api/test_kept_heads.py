"""In eager PyTorch, Ulysses keeps what it has swapped, so that the backward pass swaps only the gradients."""

import contextlib
import os
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import xkern.torch as xk
from benchmarks.one_rank import EchoCommunicator, as_torch_groups
from tests import pools
from tests.machine import DEVICE


class Counting(EchoCommunicator):
    def __init__(self):
        super().__init__(0, 2)
        self.sent = []

    def start(self, route, arrays):
        self.sent.append(sum(x.nbytes for x in arrays))
        return super().start(route, arrays)


def operands(kv_heads=2, seed=0):
    torch.manual_seed(seed)
    return [torch.randn(1, 8, heads, 16, device=DEVICE, requires_grad=True) for heads in (4, kv_heads, kv_heads)]


def test_each_array_travels_once_and_the_shards_are_let_go():
    leaves, group = operands(), Counting()
    q, k, v = (x.clone() for x in leaves)
    with as_torch_groups():
        out = xk.parallel_attention(q, k, v, group=group, strategy="ulysses")
        shards, (q, k, v) = [weakref.ref(x) for x in (q, k, v)], leaves
        assert not any(x() is not None for x in shards)
        out.sum().backward()
    qkv = q.nbytes + k.nbytes + v.nbytes
    assert group.sent == [qkv, out.nbytes, out.nbytes, qkv]


def test_a_key_head_that_ranks_share_is_swapped_again():
    (q, k, v), group = operands(kv_heads=1), Counting()
    with as_torch_groups():
        xk.parallel_attention(q, k, v, group=group, strategy="ulysses").sum().backward()
    assert group.sent[2] > 3 * q.nbytes


def _every_way(rank, size):
    def gradients(forward=None, backward=None, **options):
        qkv = operands(seed=rank)
        with forward or contextlib.nullcontext():
            out = xk.parallel_attention(*qkv, group=pools.GROUPS[size], strategy="ulysses", causal=True)
        with backward or contextlib.nullcontext():
            return torch.autograd.grad(out, qkv, out.detach(), **options)

    mode = FlopCounterMode(display=False)
    swapped_again = gradients(forward=mode)
    for grads in (gradients(), gradients(backward=mode), with_graph := gradients(create_graph=True)):
        torch.testing.assert_close(grads, swapped_again, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        with_graph[0].sum().backward()
    with mock.patch.dict(os.environ, XKERN_CHECK="1"), pytest.raises(ValueError, match="disagree on whether the call"):
        gradients(forward=mode if rank else None)


def test_traced_passes_give_the_same_gradients_and_ranks_must_trace_alike(torch_ranks):
    torch_ranks.run(2, _every_way)

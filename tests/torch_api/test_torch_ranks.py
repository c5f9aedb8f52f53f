"""What only PyTorch's process groups can get wrong."""

import functools
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import xkern.torch as xk
from tests import pools
from tests.attention_cases import make_grads, make_qkv
from tests.fronts import to_numpy, to_torch
from tests.machine import DEVICE
from tests.oracles import assert_attention, assert_same_bits, visibility


def problem(seed, length=32):
    rng = np.random.default_rng(seed)
    qkv = make_qkv(rng, "bfloat16", length, kv_heads=2)
    return qkv, make_grads(rng, qkv[0])[0]


def both_ways(function, qkv, grad):
    out = function(*qkv)
    return [to_numpy(x) for x in (out, *torch.autograd.grad(out, qkv, grad))]


def my_shards(seed, rank, size):
    qkv, grad = problem(seed)
    *qkv, grad = (to_torch(np.split(x, size, 1)[rank]) for x in (*qkv, grad))
    return [x.requires_grad_() for x in qkv], grad


def assert_ring(results, seed):
    out, *gradients = (np.concatenate(column, 1) for column in zip(*results, strict=True))
    qkv, grad = problem(seed)
    assert_attention([out, None, *gradients], *qkv, visibility(out.shape, 32, causal=True), [grad])


def _in_subgroups(rank, _size, strategy):
    group = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
    ring = functools.partial(xk.parallel_attention, group=group, causal=True, strategy=strategy)
    total = xk.reduce_scatter(torch.full((2,), rank + 1.0, device=DEVICE), group=group)
    return both_ways(ring, *my_shards(rank % 2, rank // 2, 2)), total.item()


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_interleaved_subgroups(torch_ranks, strategy):
    results, totals = zip(*torch_ranks.run(4, _in_subgroups, strategy), strict=True)
    for seed in (0, 1):
        assert_ring(results[seed::2], seed)
    assert totals == pytest.approx((4, 6, 4, 6))


def _with_views(rank, size, strategy):
    qkv, grad = my_shards(0, rank, size)
    q, k, v = torch.stack(qkv, 2).unbind(2)
    k = k.transpose(1, 3).contiguous().transpose(1, 3) if rank else k
    options = {"group": pools.GROUPS[size], "causal": True, "strategy": strategy, "backend": "triton"}
    ring = functools.partial(xk.parallel_attention, **options)
    return both_ways(ring, (q, k, v), grad.transpose(1, 2).contiguous().transpose(1, 2))


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
def test_views_that_differ_between_ranks(torch_ranks, strategy):
    assert_ring(torch_ranks.run(2, _with_views, strategy), 0)


def _transformed(rank, size):
    def ring(q, k, v):
        return xk.ring_attention(q, k, v, group=pools.GROUPS[size], causal=True)

    def reduce(x, *_):
        return xk.all_reduce(xk.reduce_scatter(x[0], group=pools.GROUPS[size]), group=pools.GROUPS[size])

    compiler = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    qkv, grad = my_shards(0, rank, size)
    for ours, theirs in zip(*(both_ways(f, qkv[:1], grad[0, :8]) for f in (compiler(reduce), reduce)), strict=True):
        assert_same_bits(ours, theirs)
    recomputed = functools.partial(checkpoint, ring, use_reentrant=False)
    return [both_ways(function, qkv, grad) for function in (compiler(ring), recomputed)]


def test_compiled_and_checkpointed(torch_ranks):
    for results in zip(*torch_ranks.run(2, _transformed), strict=True):
        assert_ring(results, 0)


def _split_and_transformed(rank, size, strategy):
    def attend(q, k, v):
        return xk.parallel_attention(q, k, v, group=pools.GROUPS[size], causal=True, strategy=strategy)

    compiler, shards = functools.partial(torch.compile, fullgraph=True, backend="aot_eager"), my_shards(0, rank, size)
    recomputed = functools.partial(checkpoint, attend, use_reentrant=False)
    torch.compiler.reset()
    return [both_ways(function, *shards) for function in (compiler(attend), recomputed, compiler(recomputed))]


@pytest.mark.parametrize("strategy", ["ulysses", "all_gather", "hybrid"])
def test_every_strategy_compiled_and_checkpointed(torch_ranks, strategy):
    for results in zip(*torch_ranks.run(4, _split_and_transformed, strategy), strict=True):
        assert_ring(results, 0)


def _traced_without_gradients(rank, size):
    class Attend(torch.nn.Module):
        def forward(self, q, k, v):
            return xk.parallel_attention(q, k, v, group=pools.GROUPS[size], causal=True, strategy="ulysses")

    (qkv, grad), model = my_shards(0, rank, size), Attend()
    plain = tuple(x.detach() for x in qkv)
    torch.compiler.reset()
    out = (torch.compile(model, fullgraph=True, backend="aot_eager") if rank else model)(*plain)
    exported = [torch.export.export(model, plain, strict=strict).module() for strict in (False, True)]
    return [[to_numpy(out), *both_ways(program, qkv, grad)[1:]] for program in exported]


def test_only_a_compiled_call_without_gradients_leaves_out_the_lse(torch_ranks):
    """So it sends what an eager rank does. An exported program may still be differentiated."""
    for results in zip(*torch_ranks.run(2, _traced_without_gradients), strict=True):
        assert_ring(results, 0)


def _saved_bytes(rank, size):
    qkv, saved = my_shards(0, rank, size)[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        out, lse = xk.ring_attention(*qkv, return_lse=True)
    return sum(saved), sum(x.nbytes for x in (*qkv, out, lse))


def test_only_the_inputs_and_results_are_saved(torch_ranks):
    assert all(saved == needed for saved, needed in torch_ranks.run(4, _saved_bytes))


def _disagreeing(rank, size):
    group, errors = dist.new_group(range(size)), []

    def attempt(function, length, **options):
        try:
            function(*[torch.ones(4, length, 1, 8, device=DEVICE)] * (3 if options else 1), group=group, **options)
        except ValueError as error:
            errors.append(str(error))

    attempt(xk.ring_attention, 4 + (rank == 2), causal=True)
    attempt(xk.reduce_scatter, 4 + (rank == 1))
    attempt(xk.ring_attention, 4, causal=True)
    os.environ["XKERN_CHECK"] = "1"
    attempt(xk.ring_attention, 4, causal=rank != 3)
    del os.environ["XKERN_CHECK"]
    return errors


def test_ranks_that_disagree_all_get_one_error(torch_ranks):
    first, *others = torch_ranks.run(4, _disagreeing)
    assert others == [first] * 3 and len(first) == 3
    assert "on q: rank 0 has shape (4, 4, 1, 8)" in first[0] and "rank 2 has shape (4, 5, 1, 8)" in first[0]
    assert "rank 1 has shape (4, 5, 1, 8)" in first[1]
    assert first[2] == "ranks disagree on causal: rank 0 has True, rank 3 has False"

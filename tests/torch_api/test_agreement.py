"""Ranks that do not make the same call get an error, and never a result."""

import contextlib
import functools
import itertools
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import xkern.torch as xk
from tests import pools
from tests.commands import torchrun
from tests.machine import DEVICE, GPU
from torch_api._runtime import agreement
from torch_api._runtime.communicator import GroupCommunicator

TIMEOUT = 10 if GPU else 3


def ones(*shape, dtype=torch.float32, grad=False):
    return torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def ring(group, length=4, grad=False, **options):
    x = ones(1, length, 1, 8, grad=grad)
    return xk.ring_attention(x, x, x, group=group, backend="portable", **options)


def split(group, **options):
    return xk.parallel_attention(*[ones(1, 4, 2, 8)] * 3, group=group, **options)


def _under_autocast(odd, group):
    with torch.autocast(DEVICE, torch.float16 if odd else torch.bfloat16):
        return ring(group)


def _varlen(odd, group):
    bounds = torch.tensor([0, 2 + odd, 6], device=DEVICE)
    return xk.ring_flash_attn_varlen_func(*[ones(6, 1, 8)] * 3, bounds, 4, group=group)


def _over_a_cache(odd, group, position=None):
    q, k, positions = ones(1, 1, 1, 8), ones(1, 4, 1, 8), ones(1, 4, dtype=torch.int64)
    given = (q + odd, k, k, positions[:, :1]) if position is None else (q, k, k, positions[:, :1] * position + odd)
    return xk.parallel_cached_attention(*given, positions, group=group)


# Each takes whether this rank is the odd one. The text is what every rank's error says.
NEW_CALLS = {
    "autocast": (_under_autocast, "on q: rank 0 has shape (1, 4, 1, 8), torch.bfloat16"),
    "ring gradient": (lambda odd, group: ring(group, grad=odd), "on requires_grad"),
    "sum gradient": (lambda odd, group: xk.all_reduce(ones(4, grad=odd), group=group), "on requires_grad"),
    "cu_seqlens": (_varlen, "on cu_seqlens: rank 0 has [0, 2, 6], rank 1 has [0, 3, 6]"),
    "sinks": (lambda odd, group: split(group, sinks=ones(2) + odd), "on the values of sinks"),
    "scale": (lambda odd, group: split(group, scale=ones() + odd), "on the values of scale"),
    "block_mask": (
        lambda odd, group: ring(group, 64, block_mask=ones(1, 1, 2, 2).tril(int(odd)).bool(), block_size=64),
        "on the values of block_mask",
    ),
    "queries": (_over_a_cache, "on the values of q"),
    "window": (lambda odd, group: ring(group, window=(2 + odd, 0)), "on window[0]"),
    "strategy": (lambda odd, group: split(group, strategy="ring" if odd else "ulysses"), "on strategy: rank 0 has 'ul"),
    "wire": (lambda odd, group: split(group, wire="e4m3" if odd else "int8"), "on wire: rank 0 has 'int8', rank 1"),
    "lse": (lambda odd, group: split(group, return_lse=odd), "on return_lse"),
    "unknown strategy": (lambda odd, group: split(group, strategy="ulises" if odd else "ring"), "is 'ulises'"),
    "ulysses_size": (lambda _, group: split(group, strategy="hybrid", ulysses_size=3), "a divisor of 2"),
    "function": (lambda odd, group: (xk.all_reduce, xk.reduce_scatter)[odd](ones(4), group=group), "on the function"),
    "rows": (
        lambda odd, group: xk.RingAttnWeight().apply(*[ones(6 + odd, 1, 8)] * 3, 4, [0, 6], None, group),
        "cu_seqlens_qkv is [0, 6]",
    ),
    "packing": (
        lambda odd, group: xk.ring_flash_attn_qkvpacked_func(ones(1, 4, 3 - odd, 1, 8), group=group),
        "qkv has shape (1, 4, 2, 1, 8)",
    ),
    "bad format": (lambda odd, group: xk.all_reduce(ones(5), "int3" if odd else "int8", group=group), "is 'int3'"),
    "compiled": (
        lambda odd, group: torch.compile(ring, backend="aot_eager", fullgraph=True)(group, 6, causal=odd),
        "on causal",
    ),
}


def _new_call(rank, size, name):
    with pytest.raises(ValueError) as caught:
        NEW_CALLS[name][0](rank == 1, pools.GROUPS[size])
    return str(caught.value), round(xk.all_reduce(ones(1), group=pools.GROUPS[size]).item())


@pytest.mark.parametrize("name", NEW_CALLS)
def test_every_rank_learns_the_cause_and_the_group_lives_on(torch_ranks, name):
    for message, total in torch_ranks.run(2, _new_call, name):
        assert NEW_CALLS[name][1] in message and total == 2


def _values_of_a_repeated_call(rank, size):
    group, sinks = pools.GROUPS[size], ones(2)
    for _ in range(4):
        split(group, sinks=sinks)
    for length in range(3, 6):  # after these, the next call is a new one
        xk.all_reduce(ones(length), group=group)
    with pytest.raises(ValueError, match="on the values of sinks"):
        split(group, sinks=sinks + rank)
    return split(group, sinks=sinks + 1e-6 * rank).isfinite().all().item()


def test_values_are_compared_whenever_the_call_is_but_not_to_the_last_bit(torch_ranks):
    assert all(torch_ranks.run(2, _values_of_a_repeated_call))


def _at_other_positions(rank, size, position):
    return _over_a_cache(rank, pools.GROUPS[size], position).isnan().all().item()


@pytest.mark.parametrize("position", [1, 2**24, 2**40])
def test_queries_at_neighbouring_positions_give_nan(torch_ranks, position):
    assert all(torch_ranks.run(2, _at_other_positions, position))


def _departs(rank, size):
    group = dist.new_group(range(size), timedelta(minutes=30), backend="gloo")
    comm, usual, other = GroupCommunicator(group), *(agreement.describe("f", {"x": n}) for n in (1, 2))
    for call in (usual, usual, usual, usual, other):
        time.sleep(5 * (rank == 0 and call is other))  # merely slow
        comm.agree(call)
    for _ in range(4):
        comm.agree(usual)
    started = time.monotonic()
    if rank == 1:
        with pytest.raises(ValueError, match="has changed x from 1 to 2, but another rank has gone on"):
            comm.agree(other)
    else:
        comm.agree(usual)
    dist.barrier(group)  # stands for the transfer in which the others wait
    return time.monotonic() - started


def test_a_rank_that_departs_raises_within_10_s_and_a_slow_one_is_waited_for(torch_ranks):
    assert max(torch_ranks.run(4, _departs)) < 10


def _restarted(rank, size, folder, waited_in_vain):
    """One rank of an earlier attempt has made its first call, and the other died before that."""
    group, call = mock.Mock(), agreement.describe("f", {})
    group.configure_mock(**{"rank.return_value": rank, "size.return_value": size})
    group.get_group_store.return_value = dist.FileStore(str(folder / "store"), -1)
    for seconds in (0.3, 60):
        if seconds == 60 or rank == waited_in_vain:
            with mock.patch("torch_api._runtime.compat.group_timeout", return_value=timedelta(seconds=seconds)):
                attempt = agreement.Agreement(group)
            with pytest.raises(ValueError, match="out of step") if seconds < 1 else contextlib.nullcontext():
                attempt.check(call)
        dist.barrier(pools.GROUPS[size])
    return attempt.functions == {"f"}


@pytest.mark.parametrize("waited_in_vain", [0, 1])
def test_a_store_that_outlives_an_attempt_serves_the_next(torch_ranks, tmp_path, waited_in_vain):
    assert all(torch_ranks.run(2, _restarted, tmp_path, waited_in_vain))


@pytest.mark.slow
@pytest.mark.cpu
def test_an_elastic_restart():
    assert torchrun("--max-restarts=1", "-m", "tests.torch_api.dies_once").count("sum 2") == 2


CHANGES = {
    "format": (lambda odd, group: xk.all_reduce(ones(256), "e4m3" if odd else "int8", group=group), "format from"),
    "size": (lambda odd, group: xk.reduce_scatter(ones(256 << odd), group=group), "x from shape (256,)"),
    "length": (lambda odd, group: ring(group, 4 << odd), "q from shape (1, 4, 1, 8)"),
    "causal": (lambda odd, group: ring(group, causal=odd), "causal from False to True"),
}


def _change_after_good_calls(rank, size, name):
    call = CHANGES[name][0]
    for odd in (True, False):
        call(odd, None).sum().item()  # loads the kernels, so that the short timeout is enough
    group = dist.new_group(range(size), timedelta(seconds=TIMEOUT))
    for odd in (False, True, False, False, False) if name == "causal" else (False,):  # a known call counts too
        call(odd, group).sum().item()
    started = time.monotonic()
    with pytest.raises(RuntimeError) as caught:
        call(rank == 1, group).sum().item()
    seconds = time.monotonic() - started
    if rank == 1:
        with pytest.raises(ValueError, match="out of step"):  # it would complete the transfer in which the others wait
            call(False, group)
    return str(caught.value), seconds


@pytest.fixture(scope="module")
def nccl_pair():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")  # else PyTorch's watchdog ends the waiting rank's process
        pool = pools.Pool("torch", 2)
    yield pool
    pool.close()


@pytest.mark.slow
@pytest.mark.xdist_group("changes")
@pytest.mark.parametrize("name", CHANGES)
def test_a_rank_that_changes_its_call_names_the_change(request, name):
    pool = request.getfixturevalue("nccl_pair" if GPU else "torch_ranks")
    messages, seconds = zip(*pool.run(len(pool.workers), _change_after_good_calls, name), strict=True)
    assert f"has changed {CHANGES[name][1]}" in messages[1] and max(seconds) < 2 * TIMEOUT


def _comparisons_of_each_step(_rank, size):
    group, counts = pools.GROUPS[size], []
    with mock.patch.object(agreement.Agreement, "_post", autospec=True, side_effect=agreement.Agreement._post) as post:
        for _ in range(8):
            post.reset_mock()
            sum(ring(group, grad=True, window=(3, 0) if layer % 3 else None).sum() for layer in range(6)).backward()
            for length in (8, 8, 8, 16):
                xk.all_reduce(ones(length), group=group)
            counts.append(post.call_count)
    return counts


def test_a_repeated_step_is_not_compared(torch_ranks):
    for counts in torch_ranks.run(2, _comparisons_of_each_step):
        assert counts[0] >= 6 and counts[4:] == [0] * 4


def test_every_short_cycle_of_calls_comes_to_be_expected():
    calls = [agreement.describe(name, {}) for name in "abc"]
    for cycle in itertools.chain(*(itertools.product(calls, repeat=length) for length in range(1, 7))):
        with mock.patch("torch_api._runtime.compat.group_timeout", return_value=timedelta(1)):
            subject = agreement.Agreement(mock.Mock())
        subject._compare = compare = mock.Mock()
        for lap in range(6):
            if lap == 4:
                compare.reset_mock()
            for call in cycle:
                subject.check(call)
        assert not compare.called


def _compiled_differently(rank, size, backend):
    group = pools.GROUPS[size]

    def unused_on_one_rank(x, q):
        total, out = xk.all_reduce(x, group=group), xk.ring_attention(q, q, q, group=group)
        return total + out.sum() if rank == 0 else x

    def alike_on_one_rank(x):
        first, second = (xk.all_reduce(y, group=group) for y in (x, x if rank else 3 * x))
        return second + 10 * first if rank else first + 10 * second

    def recomputed(q):
        return checkpoint(lambda q: xk.ring_attention(q, q, 2 * q, group=group).square(), q, use_reentrant=False)

    compiled = functools.partial(torch.compile, backend=backend, fullgraph=True)
    used = compiled(unused_on_one_rank)(ones(4), ones(1, 2, 1, 8))
    following = xk.all_reduce(100 * ones(4), group=group)
    merged = compiled(alike_on_one_rank)(ones(4, grad=True))
    (q_grad,) = torch.autograd.grad(compiled(recomputed)(q := ones(1, 2, 1, 8, grad=True)).sum(), q)
    return [x.flatten()[0].item() for x in (used, following, merged, q_grad)]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiler_neither_drops_nor_merges_a_collective(torch_ranks, backend):
    first, second = torch_ranks.run(2, _compiled_differently, backend)
    assert first == pytest.approx([18, 200, 42, 8], 1e-5) and second == pytest.approx([1, 200, 24, 8], 1e-5)


def _peer_under_nvshmem(_rank, size):
    with (
        mock.patch("torch_api._runtime.compat.symmetric_backend", lambda _: "NVSHMEM"),
        pytest.raises(ValueError, match="'peer' cannot serve this call") as caught,
    ):
        xk.reduce_scatter(ones(size), transport="peer", group=pools.GROUPS[size])
    return str(caught.value)


@pytest.mark.gpu
def test_the_peer_transport_needs_a_real_barrier(torch_ranks):
    assert all("that backend is NVSHMEM" in message for message in torch_ranks.run(2, _peer_under_nvshmem))

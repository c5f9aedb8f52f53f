"""Sizes that only a GPU can run."""

import pytest
import torch

import xkern.torch as xk
from benchmarks.memory import extra_bytes
from benchmarks.one_rank import as_torch_groups
from tests.commands import python
from tests.machine import HOPPER
from xkern.parallel.communicator import Communicator

pytestmark = [pytest.mark.gpu, pytest.mark.alone]


@pytest.fixture(autouse=True)
def released_memory():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def assert_near(ours, exact):
    assert (ours - exact).norm() <= 2.0**-8 * exact.norm()


class OneOfMany(Communicator):
    """`keys[n]` is K and V of each chunk of the rank n before. The other ranks add nothing to dK and dV."""

    def __init__(self, rank, keys):
        self.rank, self.size, self.keys, self.sent_sums = rank, len(keys), keys, []

    def shift(self, arrays, hops):
        if arrays[0].dtype == torch.float32:
            self.sent_sums.append(arrays)
            return lambda _: [torch.zeros_like(x) for x in arrays]
        shift = next((n for n, held in enumerate(self.keys) if held[0] is arrays[0]), 0)
        return lambda _: list(self.keys[shift + hops])


@pytest.mark.parametrize("name", ["triton", "auto"])
def test_one_ranks_share_of_a_million_tokens(name):
    size, rank, chunk = 8, 3, 2**16
    k, v = (random(1, 2 * size * chunk, 1, 128) for _ in range(2))
    q, grad = (random(1, 2 * chunk, 2, 128) for _ in range(2))
    starts = [(r * chunk, (2 * size - 1 - r) * chunk) for r in range(size)]
    keys = [[x[:, start : start + chunk] for start in pair for x in (k, v)] for pair in starts]
    keys = [keys[rank - shift] for shift in range(size)]
    ranks = OneOfMany(rank, keys)
    own_k, own_v = (torch.cat(keys[0][side::2], 1) for side in (0, 1))
    with as_torch_groups():
        options = {"layout": "zigzag", "causal": True, "return_lse": True, "backend": name}
        out, lse = xk.ring_attention(q.requires_grad_(), own_k, own_v, group=ranks, **options)
        out.backward(grad)
    positions = torch.cat([torch.arange(start, start + chunk, device="cuda") for start in starts[rank]])
    q_grad, q, k, v, grad, out, lse = (
        x.detach()[0].double() for x in (q.grad, q, k[:, :, 0], v[:, :, 0], grad, out, lse)
    )

    rows = torch.randint(2 * chunk, (16,), device="cuda")
    sampled = q[rows].requires_grad_()
    logits = (sampled @ k.T / 128**0.5).masked_fill(
        torch.arange(len(k), device="cuda") > positions[rows, None, None], -torch.inf
    )
    (exact := logits.softmax(-1) @ v).backward(grad[rows])
    assert_near(out[rows], exact)
    assert_near(q_grad[rows], sampled.grad)
    torch.testing.assert_close(lse[:, rows].T, logits.logsumexp(-1), atol=1e-3, rtol=0)

    # What this rank adds to dK and dV of the first chunk of the rank before it.
    columns = torch.randint(chunk, (32,), device="cuda")
    at = starts[rank - 1][0] + columns
    weights = (q @ k[at].T / 128**0.5 - lse.T[..., None]).exp()
    score_grads = weights * (grad @ v[at].T - (grad * out).sum(-1, keepdim=True)) / 128**0.5
    assert_near(ranks.sent_sums[1][0][0, columns, 0], torch.einsum("qhk,qhd->kd", score_grads, q))
    assert_near(ranks.sent_sums[1][1][0, columns, 0], torch.einsum("qhk,qhd->kd", weights, grad))


def test_a_ranks_memory_does_not_grow_with_the_ring():
    """In a process of its own, since it joins a NCCL group."""
    printed = python("-c", "from benchmarks.memory import ring_peaks; print(*ring_peaks().values())")
    peaks = [int(x) for x in printed.splitlines()[-1].split()]
    assert max(peaks) <= 1.05 * min(peaks)


@pytest.mark.parametrize("method", ["antidiagonal", "mean_pool"])
def test_estimating_131072_tokens_takes_under_a_gibibyte(method):
    q, k = random(1, 131072, 32, 128), random(1, 131072, 8, 128)
    assert extra_bytes(lambda: xk.estimate_block_mask(q, k, method=method)) < 2**30


def test_more_strips_than_scoring_programs():
    q, k = random(5, 2048, 32, 64) * 3, random(5, 2048, 8, 64) * 3
    whole = xk.estimate_block_mask(q, k, threshold=0.5)
    assert torch.equal(whole, torch.cat([xk.estimate_block_mask(q[[n]], k[[n]], threshold=0.5) for n in range(5)]))


def test_offsets_past_two_to_the_thirty_one():
    x = random(2**21 + 64, 1024)
    tail, bounds = x[-64:].clone(), torch.tensor([0, len(x) - 64, len(x)], device="cuda")
    assert torch.equal(xk.addcmul(x[:1], x, x)[-64:], xk.addcmul(x[:1], tail, tail))
    assert torch.equal(xk.mean_pool(x, bounds, 64)[1], xk.mean_pool(tail, bounds[1:] - bounds[1], 64)[0])
    assert torch.equal(xk.reduce_scatter(x)[-64:], xk.reduce_scatter(tail))
    q, last = x.view(-1, 64, 8, 128), tail.view(1, 64, 8, 128)
    for name in ("triton", "gluon")[: 1 + HOPPER]:
        assert torch.equal(xk.attention(q, q, q, backend=name)[-1:], xk.attention(last, last, last, backend=name))

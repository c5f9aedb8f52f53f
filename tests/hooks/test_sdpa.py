"""`SequenceParallel` for a model of one's own."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import xkern.torch as xk
from tests import pools
from tests.machine import DEVICE
from tests.sweep_models import errors

LENGTH = 21


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project = torch.nn.Linear(64, 128)

    def forward(self, x, **options):
        q, k, v = self.project(x).unflatten(-1, (8, 16)).transpose(1, 2).split([4, 2, 2], 1)
        return x + scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).transpose(1, 2).flatten(2)


def start():
    torch.manual_seed(0)
    return Block().to(DEVICE), torch.randn(2, LENGTH, 64).to(DEVICE).requires_grad_()


def plain(block, x, **options):
    return block(block(x, **options), **options)


def recomputed(block, x, reentrant=False, **options):
    """One checkpoint lies inside another."""
    inner = functools.partial(checkpoint, functools.partial(block, **options), use_reentrant=reentrant)
    return checkpoint(lambda x: inner(inner(x)), x, use_reentrant=reentrant)


def reentrant(block, x, **options):
    return recomputed(block, x, reentrant=True, **options)


def compiled(block, x, **options):
    return torch.compile(plain, backend="aot_eager", fullgraph=True)(block, x, **options)


def _against_one_rank(_rank, size, layout, mask, run):
    (block, x), group = start(), pools.GROUPS[size]
    sp, weights = xk.SequenceParallel(group, layout=layout), torch.randn(2, LENGTH, 64).to(DEVICE)
    keys = {"keys": torch.rand(2, 1, 1, LENGTH) < 0.7, "bias": torch.randn(2, 1, 1, LENGTH)}.get(mask)
    options = {"is_causal": mask == "causal", "scale": 0.3, "attn_mask": None if keys is None else keys.to(DEVICE)}

    def finish(out):
        block.zero_grad()
        x.grad = None
        (out * weights).sum().backward()
        return out.detach(), torch.cat([leaf.grad.flatten() for leaf in (x, *block.parameters())])

    stock = finish(plain(block, x, **options))
    if keys is not None:
        options["attn_mask"] = sp.shard(options["attn_mask"], axis=-1)
    with sp.sdpa(seq_len=LENGTH if mask in (None, "bias") else None):
        mine = run(block, sp.shard(x), **options)
    out, gradients = finish(sp.gather(mine, seq_len=np.int64(LENGTH)))
    dist.all_reduce(gradients, group=group)
    return max(errors((out, gradients / size), stock))


@pytest.mark.parametrize(
    ("size", "layout", "mask", "run"),
    [
        (2, None, None, plain),
        (4, "zigzag", "causal", recomputed),
        (2, "striped", "keys", reentrant),
        (4, None, "bias", recomputed),
        (1, "zigzag", "keys", plain),
        pytest.param(2, "zigzag", "causal", compiled, marks=pytest.mark.slow),
        pytest.param(2, None, "keys", compiled, marks=pytest.mark.slow),
    ],
)
def test_sdpa_takes_and_returns_the_shard(torch_ranks, size, layout, mask, run):
    assert max(torch_ranks.run(size, _against_one_rank, layout, mask, run)) < 1e-5


def _attention(_rank, size):
    torch.manual_seed(0)
    sp, (q, k, v) = (
        xk.SequenceParallel(pools.GROUPS[size], layout="zigzag"),
        torch.randn(3, 1, LENGTH, 2, 16).to(DEVICE),
    )
    shards = [sp.shard(x) for x in (q, k, v)]
    with pytest.raises(ValueError, match=f"pass seq_len={LENGTH}"):
        sp.attention(*shards)
    with pytest.raises(TypeError, match="layout"):
        sp.attention(*shards, causal=True, layout="contiguous")
    out, lse = sp.attention(*shards, seq_len=LENGTH, return_lse=True)
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4
    torch.testing.assert_close(sp.gather(lse, axis=-1, seq_len=LENGTH), logits.logsumexp(-1))
    torch.testing.assert_close(sp.gather(out)[:, :LENGTH], torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v))
    return True


def test_attention_follows_the_layout_and_never_sees_padding(torch_ranks):
    assert all(torch_ranks.run(2, _attention))


def _padding(_rank, size):
    torch.manual_seed(0)
    sp, x = xk.SequenceParallel(pools.GROUPS[size]), torch.randn(1, LENGTH, 2, 16).to(DEVICE)
    documents, refused = torch.arange(LENGTH, device=DEVICE)[None] // 8, f"pass seq_len={LENGTH}"
    mine, heads_first = sp.shard(x), x.transpose(1, 2)
    with pytest.raises(ValueError, match=refused):
        sp.attention(mine, mine, mine, segment_ids=sp.shard(documents))
    with pytest.raises(ValueError, match=refused), sp.sdpa():
        scaled_dot_product_attention(*[mine.transpose(1, 2)] * 3, attn_mask=sp.shard(documents) != 2)
    with pytest.raises(ValueError, match=refused):
        xk.SequenceParallel(pools.GROUPS[size]).attention(mine, mine, mine)
    for length in (LENGTH + 1, *range(2, 9)):
        sp.shard(torch.zeros(1, length))
        for keys in (mine, mine * 2):
            with pytest.raises(ValueError, match=refused):
                sp.attention(mine, keys, mine)
    even = torch.randn(1, 2, LENGTH + 1, 16).to(DEVICE)
    with sp.sdpa():  # its shards have the same shape, and no padding
        out = scaled_dot_product_attention(*[sp.shard(even, 2) * 2] * 3)
    torch.testing.assert_close(sp.gather(out, 2), scaled_dot_product_attention(*[even * 2] * 3), atol=1e-4, rtol=1e-4)

    stock = scaled_dot_product_attention(*[heads_first] * 3, attn_mask=documents == documents.T).transpose(1, 2)
    for pad_value, seq_len in ((-1, None), (0, LENGTH)):
        out = sp.attention(mine, mine, mine, segment_ids=sp.shard(documents, pad_value=pad_value), seq_len=seq_len)
        torch.testing.assert_close(sp.gather(out, seq_len=LENGTH), stock)
    return True


def test_padding_that_ids_or_a_mask_leave_visible_is_refused(torch_ranks):
    assert all(torch_ranks.run(2, _padding))


def _cross_attention(_rank, size, sharded):
    torch.manual_seed(0)
    sp, x, text = xk.SequenceParallel(pools.GROUPS[size]), torch.randn(1, 2, LENGTH, 16), torch.randn(1, 2, 7, 16)
    x, text, real = x.to(DEVICE), text.to(DEVICE), torch.ones(1, 7, dtype=torch.bool, device=DEVICE)

    def model(x, text, real):
        return scaled_dot_product_attention(scaled_dot_product_attention(x, x, x), text, text, attn_mask=real)

    with sp.sdpa(seq_len=LENGTH):
        mine = model(sp.shard(x, 2), *((sp.shard(text, 2), sp.shard(real)) if sharded else (text, real)))
    return errors([sp.gather(mine, 2, LENGTH)], [model(x, text, real)])[0]


@pytest.mark.parametrize("sharded", [False, True])
def test_seq_len_leaves_the_keys_of_cross_attention_alone(torch_ranks, sharded):
    assert max(torch_ranks.run(2, _cross_attention, sharded)) < 1e-5


def _equal_shards(_rank, size, run):
    """77 queries, and 80 or 79 keys, all give shards of 40."""
    torch.manual_seed(0)
    sp = xk.SequenceParallel(pools.GROUPS[size], layout="zigzag")
    x, text = (torch.randn(1, 2, n, 16).to(DEVICE).requires_grad_() for n in (77, 80))

    def model(x, text, real=None):
        for _ in range(2):
            x = x + scaled_dot_product_attention(x, x * 2, x)
            x = x + scaled_dot_product_attention(x, text.type_as(x) * 2, text, attn_mask=real)
        return x

    def split(*inputs):
        with sp.sdpa(seq_len=77):
            return sp.gather(run(model, *inputs), 2, 77)

    ours, stock = split(sp.shard(x, 2), sp.shard(text, 2)), model(x, text)
    gradients = [torch.autograd.grad(out.square().sum(), text)[0] for out in (ours, stock)]
    dist.all_reduce(gradients[0], group=pools.GROUPS[size])
    shorter, real = text[:, :, :79], torch.ones(1, 79, dtype=torch.bool, device=DEVICE)
    masked = split(sp.shard(x, 2), sp.shard(shorter, 2), sp.shard(real))
    with pytest.raises(ValueError, match="would see the padding"):
        split(sp.shard(x, 2), sp.shard(shorter, 2))
    for unknown in (sp.shard(text, 2) * 2, text[:, :, :40]):  # computed out of sight, and not a shard at all
        with pytest.raises(ValueError, match="cannot tell"):
            split(sp.shard(x, 2), unknown)
    with pytest.raises(ValueError, match="cannot tell"), sp.sdpa(seq_len=77):
        torch.compile(model, backend="aot_eager", fullgraph=True)(sp.shard(x, 2), sp.shard(text, 2))
    with torch.no_grad():
        return max(errors((ours, gradients[0] / size, masked), (stock, gradients[1], model(x, shorter))))


def _directly(model, *inputs):
    return model(*inputs)


@pytest.mark.parametrize("run", [_directly, functools.partial(checkpoint, use_reentrant=False)], ids=["plain", "again"])
def test_two_sequences_with_shards_of_one_shape(torch_ranks, run):
    assert max(torch_ranks.run(2, _equal_shards, run)) < 1e-4


def _whole_keys_compiled(_rank, size, layout):
    """77 queries give shards as long as the text, which every rank holds whole."""
    torch.manual_seed(0)
    sp = xk.SequenceParallel(pools.GROUPS[size], layout=layout)
    x = torch.randn(1, 2, 77, 16).to(DEVICE)
    mine = sp.shard(x, 2)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x, keys):
        return scaled_dot_product_attention(scaled_dot_product_attention(x, x, x), keys, keys)

    def split(x, keys):
        with sp.sdpa(seq_len=77):
            return sp.gather(model(x, keys), 2, 77)

    with pytest.raises(ValueError, match="every rank holds the same keys"):
        split(mine, torch.randn_like(mine))
    assert not split(mine * 0, mine * 0).any()  # a warm-up on zeros has the same keys everywhere too
    return errors([split(mine, mine * 2)], [model.__wrapped__(x, x * 2)])[0]


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_compiled_code_does_not_take_whole_keys_for_a_shard(torch_ranks, layout):
    assert max(torch_ranks.run(2, _whole_keys_compiled, layout)) < 1e-5


def _out_of_reach(_rank, size):
    (block, x), sp = start(), xk.SequenceParallel(pools.GROUPS[size])
    x = x[:, :20].detach()
    mine = sp.shard(x)
    traced = [torch.jit.trace(block, mine)] if hasattr(torch.jit, "trace") else []  # PyTorch 2.16 has none

    def by_hand(x):
        return (x @ x.mT).softmax(-1) @ x

    def as_one_graph(x):
        with sp.sdpa():
            return by_hand(x)

    for model in (*traced, by_hand, lambda x: ThreadPoolExecutor(1).submit(block, x).result()):
        with pytest.raises(NotImplementedError, match="no attention crossed the ranks"), sp.sdpa():
            model(mine)
    with pytest.raises(NotImplementedError, match="no attention crossed the ranks"):
        torch.compile(as_one_graph, backend="aot_eager", fullgraph=True)(mine)
    exported = torch.export.export(block, (mine,)).module()
    with sp.sdpa():
        out = exported(mine)
    return errors([sp.gather(out).detach()], [block(x).detach()])[0]


def test_attention_that_it_cannot_reach_is_refused(torch_ranks):
    assert max(torch_ranks.run(2, _out_of_reach)) < 1e-5


def _with_dropout(_rank, size):
    (block, x), sp = start(), xk.SequenceParallel(pools.GROUPS[size])
    with sp.sdpa():
        torch.manual_seed(0)
        out = sp.gather(block(sp.shard(x), is_causal=True, dropout_p=0.3), seq_len=LENGTH)
    return out.detach().cpu(), block(x, is_causal=True).detach().cpu()


def test_dropout_is_the_same_on_any_number_of_ranks(torch_ranks):
    (alone, plain), (split, _) = (torch_ranks.run(size, _with_dropout)[0] for size in (1, 3))
    assert torch.allclose(alone, split, atol=1e-5) and not torch.allclose(alone, plain, atol=1e-2)


def _refusals(_rank, size):
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x):
            return block(x, is_causal=True)

    (block, x), sp = start(), xk.SequenceParallel(pools.GROUPS[size])
    stock, mine = block(x), sp.shard(x)
    calls = {
        "would see the padding": lambda: block(mine),
        "a mask of this rank's keys": lambda: block(mine, attn_mask=mine.new_ones(11, 11, dtype=torch.bool).tril()),
        r"\[B, 1, 1, 11\]": lambda: block(mine, attn_mask=mine.new_ones(2, 1, 1, LENGTH, dtype=torch.bool)),
        "autograd.Function": lambda: Recompute.apply(mine),
        "MultiheadAttention": lambda: torch.nn.TransformerEncoderLayer(64, 2, device=DEVICE).eval()(mine),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, NotImplementedError), match=message), sp.sdpa():
            call()
    return torch.equal(checkpoint(block, x, use_reentrant=True), stock)


def test_what_it_cannot_honour_raises_and_it_leaves_nothing_behind(torch_ranks):
    assert all(torch_ranks.run(2, _refusals))

"""Ragged shapes and wrong index values, for compute-sanitizer to watch."""

import functools

import torch

import xkern.torch as xk
from benchmarks.one_rank import EchoCommunicator, as_torch_groups


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def both_ways(out):
    out.backward(torch.ones_like(out))


q, k, v = random(1, 203, 2, 40), random(1, 331, 1, 40), random(1, 331, 1, 40)
ids = tuple(torch.arange(length, device="cuda")[None] // 150 - 1 for length in (203, 331))
mask = xk.estimate_block_mask(q, k, block_size=64)
xk.block_density(mask)
both_ways(xk.attention(q, k, v, causal=True, backend="triton"))
both_ways(xk.attention(q, k, v, segment_ids=ids, block_mask=mask, block_size=64))
learned = {"sinks": random(2), "key_bias": random(1, 331, 1), "scale": torch.tensor(0.1, device="cuda")}
both_ways(xk.attention(q, k, random(1, 331, 1, 24), segment_ids=ids, **learned))
both_ways(xk.ring_attention(q, q, q, seq_len=200, sinks=learned["sinks"]))
with as_torch_groups():
    many_heads, keys = random(1, 203, 256, 72).detach(), random(1, 203, 1, 72).detach()
    xk.ring_attention(many_heads, keys, keys, group=EchoCommunicator(1, 2), causal=True, backend="triton")
    for strategy in ("ulysses", "all_gather"):
        options = {"layout": "zigzag", "seq_len": 570, "joint_len": 5, "wire": "int8", "key_bias": random(1, 203, 1)}
        one = random(1, 203, 1, 40)
        both_ways(xk.parallel_attention(q, one, one, group=EchoCommunicator(1, 3), strategy=strategy, **options))
    if torch.cuda.get_device_capability() == (9, 0):
        gluon = functools.partial(xk.ring_attention, causal=True, backend="gluon")
        both_ways(gluon(many_heads.requires_grad_(), keys, keys, group=EchoCommunicator(1, 2), deterministic=True))
        both_ways(gluon(q, k, v, segment_ids=ids, block_mask=mask, block_size=64, **learned))
        both_ways(gluon(random(1, 203, 2, 136), random(1, 331, 1, 136), v))
        large = [random(1, length, heads, 40).detach() for length, heads in ((1031, 256), (4099, 1), (4099, 1))]
        gluon(*large, causal=False, group=EchoCommunicator(1, 3))  # four warpgroups, and a result in place
        places = torch.randperm(331, device="cuda")[None] - 9
        xk.cached_attention(q.detach(), k.detach(), v.detach(), places[:, :203], places, backend="gluon")
long_keys = random(1, 4099, 1, 72).detach()
xk.attention(many_heads[:, :101], long_keys, long_keys, backend="triton")
slots = torch.randperm(4099, device="cuda")[None] - 99
for queries in (3, 203):
    xk.cached_attention(many_heads[:, :queries, :5].detach(), long_keys, long_keys, slots[:, :queries], slots)
    few_heads = many_heads[:, :queries, :6]
    indices = xk.nosa_select_blocks(few_heads, long_keys, long_keys[..., 0], top_k=21, query_top_k=19)
    indices[..., :3] = torch.tensor([2**31 - 1, -(2**31), 64])
    both_ways(xk.attention(few_heads, long_keys, long_keys, block_indices=indices))
both_ways(xk.attention(*(random(1, 131, 1, 128) for _ in range(3)), backend="triton"))
both_ways(xk.lse_merge(q, random(1, 2, 203).float(), q, random(1, 2, 203).float())[0])
both_ways(xk.addcmul(random(1, 77), random(77, 33).T, random(33, 1)))
both_ways(xk.addcmul(random(1001), random(1001), random(1001)))
for bounds in ([0, 67, 333], [0, 2**30, 5], [-(2**30), 90, 400], [300, 200, 100]):
    for pool in (xk.mean_pool, xk.nosa_mean_pooling, functools.partial(xk.mean_pool, kernel_size=257, keep_tail=True)):
        both_ways(pool(random(333, 3), torch.tensor(bounds, device="cuda"), 100))
for name in ("int8", "mxfp4"):
    xk.all_reduce(random(5001).detach(), name)
torch.cuda.synchronize()
print("finished")

"""Attention for Hopper in Gluon. `cfg` is a `HopperConfig`.

It shares the traversal, the masks, the scores and the softmax with the Triton kernels, so the interpreter tests
those. Gluon itself has no interpreter.

One program stays on each multiprocessor. Its producer warp takes a job, which is one outer tile, and copies that job's
tiles to shared memory. Two consumer warpgroups of 64 rows take turns at the tensor cores, so that one's softmax runs
under the other's products. With heads of 64, the forward pass has four: for four heads that share their keys, or else
for a large block's 256 queries. Jobs come from a counter, so a multiprocessor that NCCL holds delays none of them.
Programs never leave their multiprocessor, so a ring starts each transfer before the kernel that hides it. It also
starts four programs fewer, for a transfer that comes late.

Forward. A row's reference is the maximum of its first tile. The sums of a later tile show whether a weight passed
2^40, or 2^15 in fp16. That warp then takes the tile again against a new maximum, from scores that it still holds. A
ring's blocks update its fp32 result in place.

Backward. A job keeps 128 keys and does five products for each 64 queries. It adds its terms of dQ to fp32 sums in
global memory. With `deterministic=True`, each part of those sums takes its terms in the order of the keys. Jobs start
in that order, so a job only ever waits for one that is running. Where there are too few jobs to fill the GPU, several
share a group of heads, so the last bits of dK and dV can depend on the batch size.

The Triton kernel computes dQ in two cases. Heads over 128 leave no registers for it; at 256, one warpgroup makes dV
and the other dK, of 64 keys. And under `deterministic=True`, tile lists give the terms no order.
"""

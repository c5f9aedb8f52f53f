"""Work that is spread over ranks. This follows the ring, and then the other strategies.

Take 8 tokens, a causal mask and the zigzag layout. Rank 0 holds the chunks 0-1 and 6-7, and rank 1 holds 2-3 and 4-5.
The `Schedule` lists the blocks that have a visible pair, as queries x keys:

| step | keys at hand | rank 0 | rank 1 |
| --- | --- | --- | --- |
| 0 | its own | 0-1 x 0-1, causal | 2-3 x 2-3, causal |
| | | 6-7 x 0-1 | 4-5 x 2-3 |
| | | 6-7 x 6-7, causal | 4-5 x 4-5, causal |
| 1 | the other rank's | 6-7 x 4-5 | 2-3 x 0-1 |
| | | 6-7 x 2-3 | 4-5 x 0-1 |

Both ranks do the same amount of work. At each step the `Exchange` starts the transfer of the next keys, the pass
computes its blocks, and the exchange awaits the transfer. Each query chunk has an `Accumulator`. xkern's own kernels
merge their block into that by the LSE; other backends' blocks are merged up to four at a time. Sinks come in last.

In the backward pass, those kernels add into fp32 sums: one for dQ over all steps, and one for dK and dV in each step.
dK and dV follow their keys one step behind, and take one more hop home. What arrives is added after the step, since a
kernel that read it would have to wait for the transfer. `tests/parallel/test_overlap.py` checks that order on a GPU,
in a PyTorch profiler trace with a late peer, and `tests/compile_jax.py` in JAX's compiled HLO.

PyTorch indexes the schedule by rank. In JAX the rank is traced, so `lax.switch` picks the band, with `ppermute`
outside the branches. A branch makes the host wait for the GPU. So where the ranks compute different blocks of one
shape, as in the fourth row, JAX selects the operands instead, unless they are over 32 MiB and the copies would cost
more.

For JAX, the schedule also joins steps that differ only in their bands into one `lax.scan`, whose tables have an entry
for each turn and rank. XLA hides one `ppermute` at a time, and joins those of up to 30 MiB by itself. Larger arrays
are packed into one message. The forward pass packs once, and XLA points the kernels into the message.

Each strategy is a file with a `forward` and a `backward`, and both end in the ring's passes. `cost.py` chooses among
them.

- `ulysses.py` swaps tokens for heads within a run of ranks, and calls the ring across the runs. With one run, that is a
  single block; with several, it is the hybrid. Adjacent ranks of a zigzag together hold a coarser zigzag, so the layout
  stays. `heads.py` deals out the heads and cuts them into stages. In eager PyTorch the forward pass keeps what it has
  swapped. An op cannot, since the shapes of its results would depend on the strategy.
- `all_gather.py` gathers a few key heads, and gives the ring's passes a schedule of one step.
- `swap.py` serves both. One kernel, `xkern/kernels/repack.py`, packs all arrays of a dtype into one message, and
  unpacks it into natural order. For one contiguous sequence, the message that arrives is used as it is. In PyTorch,
  all messages that hide behind one kernel are one NCCL launch.
- `wire.py` turns k and v into bytes and scales before any strategy starts. They are decoded just before attention.

`cached.py` is no strategy: each rank attends to its own part of a cache, and one all-gather brings the parts to
merge.
"""

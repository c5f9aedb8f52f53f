"""The Triton attention kernels, and the parts that they share.

A program owns a tile of one side and walks over tiles of the other: first the edge tiles, which need a mask, then the
full ones. With segment ids or a block mask, a small kernel lists those tiles beforehand.

The forward pass fixes each row's softmax reference after its edge tiles and one full tile, and so saves the running
maximum and the rescaling. A program in which a later weight overflows starts again with the running maximum. That
takes a logit about 11 above the reference in fp16, or 69 in bf16. It costs that program about twice the time, and no
accuracy.

Triton waits for a matrix product before the softmax that uses it, so only other programs can keep the tensor cores
busy. Up to head size 128, Hopper's forward tiles therefore fit two or three programs on a multiprocessor. At 128, the
usual tile has 128 queries, which halves the traffic from the L2 cache. Inputs too short to fill the GPU take 64, and
so do long dense walks, which keep them in registers. Tiles depend on a sequence's length and heads, and never on the
batch, so a sequence gets the same bits in any batch.

The backward pass has one kernel for dQ and one for dK and dV. That takes seven matrix products where atomics would
take five, and is why it repeats bit for bit. On Hopper, fp32 heads of up to 128 use the tensor cores, with six bf16
products for each.

A dense mask is first reduced to one state for each tile, from which the lists are made; only edge tiles read it
again. A dense bias keeps the running maximum throughout, and its gradient has a kernel of its own. Dropout multiplies
two hashes, one of the query and one of the key. Those are operands like the ids, so no strategy knows of dropout.

A cache's positions take the place of segment ids, with another comparison, so a long chunk of queries uses the same
tile lists and kernels. For a few queries, `decode.py` cuts the keys into parts of up to 1,024, and a second kernel
merges the parts. A tile's rows are then the heads of a group, so that each key is read once. Under `block_indices`
the rows are also a group's heads, for a few queries, and each entry of a tile list has a bit for each query that
chose it.
"""

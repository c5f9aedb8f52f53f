"""The scans and the gradients in Gluon, for bf16. They read and write the same arrays as the Triton kernels.

One producer warp copies each chunk to shared memory by TMA. A scan holds its state transposed, as a product's result,
so that the next product takes it straight from the registers. The gradients have three consumer warpgroups: one for the
pairs of tokens, one for dQ and one for dK.
"""

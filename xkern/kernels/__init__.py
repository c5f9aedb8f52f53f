"""Triton source only. The plans that launch these kernels are in the packages beside this one.

Traps, and their answers:

- The interpreter miscomputes bf16 and fp8, and skips NaN in `tl.max`: go through `kernels/numerics.py`.
- jax-triton gives integers no alignment hint, so loads stay narrow: pass `value // unit` and multiply back
  (`stride_unit`).
- jax-triton turns a scalar of 1 into a constant, which has no `.to`: use `tl.cast`; `unit_calls` in
  `tests/every_op.py` finds these. A stride of 1 may also change a layout, and so a sum's order.
- A mask that may end anywhere prevents wide loads: branch, and load whole tiles without one.
- Offsets pass 2^31: `needs_int64` and `as_index`.
- Two compilers fuse multiply and add differently: fusion is off; ask for `tl.fma` by name.
- Short of registers, the assembler waits after every tensor-core instruction: count `WARPGROUP.DEPBAR` in the SASS;
  give that case its own tile.
- Loads that reuse one address register wait for each other: look at `LDGSTS` in the SASS; make the offsets constants,
  as `attention/rows.py` does.
- The order of unrelated lines moves a load behind a wait: compare the inner loop's SASS before and after any change.
- Triton 3.6 miscompiles a product of rows under 64 wide beside wider ones, on Hopper: pad both (`narrowest`), and
  test each pair of widths on a GPU.
- Tensor cores truncate fp32 operands to TF32: round them first, as `linear/chunks.py` does.
- Tensor cores truncate their sums: over a long walk, add each product outside them.
- Tensor descriptors crash under jax-triton 0.3.1: do not use them while that line is supported.
"""

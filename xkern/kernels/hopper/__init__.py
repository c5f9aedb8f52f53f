"""What the kernels in Gluon, Triton's lower-level language, share. They run on Hopper alone.

`python -m tests.compile_gluon 128` reports spills and serialized products without a GPU. Traps, and their answers:

- With Triton's atomics in any partition, ptxas stops using uniform registers in all but the first: use those in
  `instructions.py`; count `R2UR` in the SASS.
- LLVM hoists addresses and mask offsets out of a loop, and they spill: derive them from `opaque`.
- ptxas moves a wait for a product above the work that should hide it: put a barrier's wait between them.
- A partial wait just before accumulators change hands serializes every product: wait for all products there.
- Joining tuples drops the field names of those inside them: unpack those by position.
- With several consumer warpgroups, the products of all must fit the fewest registers that any of them has.
- A tuple's field named `values`, `type` or `index` is shadowed: choose another name.
- Triton puts barriers before reads of shared memory, which hang in a branch that only some warps take: read before
  the branch; the compile test looks for them.
"""

"""Triton source only. The plans that launch these kernels are in `xkern.ops`."""

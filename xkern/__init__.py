"""Triton kernels shared by PyTorch (`xkern.torch`) and JAX (`xkern.jax`)."""

from xkern.density import DensityObserver

__all__ = ["DensityObserver"]
__version__ = "0.1.0"

"""The kernels of linear attention. `xkern/linear/portable.py` has their formulas."""

"""Attention for Hopper in Gluon, Triton's lower-level language. It has no interpreter.

One program stays on each multiprocessor. Its producer warp takes jobs from a queue, walks their tiles, and copies them
to shared memory. Two or four warpgroups of 64 rows each do the arithmetic. `cfg` is a `HopperConfig`.
"""

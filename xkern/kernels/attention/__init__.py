"""The Triton attention kernels, and the parts that they share."""

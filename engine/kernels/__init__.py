"""The reference kernels in plain torch, the optimized kernels for each device, and their validation."""

"""Batched eigendecomposition of small general matrices. `solve.h` is the algorithm for both the CPU and the GPU."""

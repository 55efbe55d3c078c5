"""Kernels that find their keys through tensors: a cache's lengths and pages, and each query's own selection."""

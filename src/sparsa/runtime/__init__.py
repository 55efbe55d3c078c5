"""Choosing, compiling, caching and launching kernels."""

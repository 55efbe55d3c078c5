"""Attention on the CPU, in C++."""

from sparsa.kernels.attention.cpu.plan import backward, cached_forward, forward

__all__ = ["backward", "cached_forward", "forward"]

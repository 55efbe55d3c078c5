"""Attention on the CPU, in C++."""

from sparsa.kernels.attention.cpu.plan import backward, forward

__all__ = ["backward", "forward"]

"""Sparse @ dense in C++."""

from sparsa.kernels.matmul.cpu.launches import maximum, multiply

__all__ = ["maximum", "multiply"]

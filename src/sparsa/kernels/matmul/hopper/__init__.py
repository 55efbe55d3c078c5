"""Sparse @ dense on Hopper."""

from sparsa.kernels.matmul.hopper.launches import maximum, multiply

__all__ = ["maximum", "multiply"]

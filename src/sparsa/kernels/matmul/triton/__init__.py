"""Sparse @ dense on any GPU that Triton serves."""

from sparsa.kernels.matmul.triton.launches import maximum, multiply

__all__ = ["maximum", "multiply"]

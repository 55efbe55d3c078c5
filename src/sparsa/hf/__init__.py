"""Sparse attention in models of the `transformers` library."""

from sparsa.hf.registration import enable

__all__ = ["enable"]

"""Sparse attention and sparse layers in models of the `transformers` library."""

from sparsa.hf.loading import from_pretrained
from sparsa.hf.registration import enable, register

__all__ = ["enable", "from_pretrained", "register"]

"""Layers."""

from sparsa.nn.attention import MultiheadAttention

__all__ = ["MultiheadAttention"]

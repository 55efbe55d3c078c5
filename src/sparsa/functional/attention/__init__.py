"""Attention as users call it: the checks, and the translation of masks, biases and jagged batches."""

from sparsa.functional.attention import sdpa  # noqa: F401
from sparsa.functional.attention.api import attention
from sparsa.functional.attention.relative import Relative

__all__ = ["Relative", "attention"]

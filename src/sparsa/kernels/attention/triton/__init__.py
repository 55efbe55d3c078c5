"""Attention on any GPU that Triton serves. The Hopper back end shares its schedules, masking and scoring."""

from sparsa.kernels.attention.triton.indexed.plan import cached_forward
from sparsa.kernels.attention.triton.plan import backward, forward

__all__ = ["backward", "cached_forward", "forward"]

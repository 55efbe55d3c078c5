"""Attention on any GPU that Triton serves. The Hopper back end shares its schedules, masking and scoring."""

from sparsa.kernels.attention.triton.plan import backward, forward

__all__ = ["backward", "forward"]

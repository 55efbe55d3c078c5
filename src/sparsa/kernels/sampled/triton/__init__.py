"""The sampled product on any GPU that Triton serves."""

from sparsa.kernels.sampled.triton.launches import sampled_product

__all__ = ["sampled_product"]

"""Attention on Hopper: Gluon kernels for wide tiles, and the portable kernels where those are quicker."""

from sparsa.kernels.attention.hopper.plan import backward, forward

__all__ = ["backward", "forward"]

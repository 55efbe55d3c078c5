"""The operators over lines in Triton."""

from sparsa.kernels.lines.triton.reduce import reduce, spread
from sparsa.kernels.lines.triton.softmax import softmax, softmax_backward

__all__ = ["reduce", "softmax", "softmax_backward", "spread"]

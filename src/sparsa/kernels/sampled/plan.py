"""The planner of the sampled product: the entries of ``a @ b`` that a pattern holds. Its operator is in matmul/op.py.

A back end is a module with ``sampled_product(left, right, pattern, out)``, which writes every element of `out`, a
contiguous ``(batch, nnz, b, b)``. `left` is ``(major, minor, M, K)`` and `right` is ``(major, minor, N, K)``, with any
strides; ``major * minor`` counts the batch and lead entries together. No size is zero.
"""

import math
from typing import NamedTuple

from torch import Tensor

from sparsa.kernels.common.routing import entry_obstacles, plan_kernel
from sparsa.pattern import Pattern


class Sampled(NamedTuple):
    a: Tensor
    b: Tensor
    pattern: Pattern
    backend: str | None


def allocate_values(call: Sampled) -> Tensor:
    a, pattern = call.a, call.pattern
    return a.new_empty((*a.shape[: a.ndim - len(pattern.shape)], pattern.nnz, pattern.block_size, pattern.block_size))


def plan_sampled(call: Sampled) -> Tensor:
    a, b, pattern, backend = call
    # Kernels trust these sizes, and an op can be called without the functional layer's checks.
    shape = pattern.shape
    if a.shape[-len(shape) : -1] != shape[:-1] or b.shape != (*a.shape[:-2], a.shape[-1], shape[-1]):
        raise ValueError(f"operands {tuple(a.shape)} and {tuple(b.shape)} do not fit a pattern of shape {tuple(shape)}")
    if a.dtype != b.dtype:
        raise TypeError(f"the operands of a product must have one dtype, got {a.dtype} and {b.dtype}")
    if not a.device == b.device == pattern.device:
        raise ValueError(f"the operands are on {a.device} and {b.device}, and their pattern is on {pattern.device}")
    out = allocate_values(call)
    flat = out if out.ndim == 4 else out.view(math.prod(out.shape[:-3]), *out.shape[-3:])
    plan_entries(_four_dimensions(a), _four_dimensions(b.mT), pattern, flat, backend)
    return out


def plan_entries(left: Tensor, right: Tensor, pattern: Pattern, out: Tensor, backend: str | None) -> None:
    """Unlike a back end, it takes sizes of zero."""
    if out.numel() and left.shape[-1]:
        obstacles = entry_obstacles(out.dtype, pattern.block_size)
        plan_kernel("the sampled product", "sampled.sampled_product", backend, obstacles, left, right, pattern, out)
    else:
        out.zero_()


def _four_dimensions(operand: Tensor) -> Tensor:
    """Two leading dimensions are kept apart, so that attention's (batch, heads) views need no copy."""
    if operand.ndim > 4:
        return operand.flatten(0, -4)
    return operand if operand.ndim == 4 else operand[(None,) * (4 - operand.ndim)]

"""The ``sparsa::sampled_product`` op: the entries of ``a @ b`` that a pattern holds, and its gradients.

A back end is a module with ``sampled_product(left, right, pattern, out)``, which writes every element of `out`, a
contiguous ``(batch, nnz, b, b)``. `left` is ``(major, minor, M, K)`` and `right` is ``(major, minor, N, K)``, with any
strides; ``major * minor`` counts the batch and lead entries together. No size is zero.
"""

from typing import Any

from torch import Tensor

from sparsa.kernels.matmul.op import sparse_matmul
from sparsa.kernels.pattern_ops import PATTERN_SCHEMA, backend_module, define, on_pattern, pattern_arguments
from sparsa.pattern import Pattern


def sampled_product(a: Tensor, b: Tensor, pattern: Pattern, backend: str | None = None) -> Tensor:
    """Values ``(*batch, nnz, b, b)`` of ``a @ b`` on `pattern`, differentiable any number of times.

    `a` is ``(*batch, *lead, M, K)`` and `b` is ``(*batch, *lead, K, N)``, with any strides. Absent positions of stored
    blocks are 0, and must be 0 in the incoming gradient, as they are in the values of any sparse tensor.
    """
    return _op(a, b, *pattern_arguments(pattern), backend)


def _allocate(a: Tensor, b: Tensor, *arguments: Any) -> Tensor:
    _, column_indices, _, _, shape, size, _ = arguments
    return a.new_empty((*a.shape[: a.ndim - len(shape)], column_indices.shape[0], size, size))


def _check(a: Tensor, b: Tensor, pattern: Pattern) -> None:
    """Kernels trust these sizes, and an op can be called without the functional layer's checks."""
    shape = pattern.shape
    if a.shape[-len(shape) : -1] != shape[:-1] or b.shape != (*a.shape[:-2], a.shape[-1], shape[-1]):
        raise ValueError(f"operands {tuple(a.shape)} and {tuple(b.shape)} do not fit a pattern of shape {tuple(shape)}")
    if a.dtype != b.dtype:
        raise TypeError(f"the operands of a product must have one dtype, got {a.dtype} and {b.dtype}")
    if not a.device == b.device == pattern.device:
        raise ValueError(f"the operands are on {a.device} and {b.device}, and their pattern is on {pattern.device}")


def _four_dimensions(operand: Tensor) -> Tensor:
    """Two leading dimensions are kept apart, so that attention's (batch, heads) views need no copy."""
    if operand.ndim > 4:
        return operand.flatten(0, -4)
    return operand if operand.ndim == 4 else operand[(None,) * (4 - operand.ndim)]


@on_pattern
def _run(a: Tensor, b: Tensor, pattern: Pattern, backend: str | None) -> Tensor:
    _check(a, b, pattern)
    module = backend_module("sampled", "the sampled product", a, backend)
    out = _allocate(a, b, *pattern_arguments(pattern), backend)
    if out.numel() == 0 or a.shape[-1] == 0:
        return out.zero_()
    flat = out if out.ndim == 4 else out.view(-1, *out.shape[-3:])
    module.sampled_product(_four_dimensions(a), _four_dimensions(b.mT), pattern, flat)
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, *indices, ctx.shape, ctx.block_size, ctx.backend = inputs
    # Each operand serves only the other's gradient.
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None, *indices)
    ctx.column_major = [bool(x.stride(-2) == 1 and x.stride(-1) != 1) for x in (a, b.mT)]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *indices = ctx.saved_tensors
    pattern = Pattern._wrap(indices, ctx.shape, ctx.block_size)
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = sparse_matmul(grad, pattern, b.mH, False, ctx.backend, column_major=ctx.column_major[0])
    if ctx.needs_input_grad[1]:
        grad_b = sparse_matmul(grad, pattern, a.conj(), True, ctx.backend, column_major=ctx.column_major[1]).mT
    return grad_a, grad_b, *[None] * 7


_op = define(
    f"sampled_product(Tensor a, Tensor b, {PATTERN_SCHEMA}, str? backend) -> Tensor", _run, _allocate, _save, _backward
)

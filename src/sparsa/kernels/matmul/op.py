"""The ``sparsa::sparse_matmul`` op: sparse @ dense with an optional epilogue, and its gradients."""

import functools
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from sparsa.kernels.matmul.problem import Epilogue, Product, Structure, check_activation, structure_of
from sparsa.kernels.pattern_ops import (
    KERNEL_DTYPES,
    OUTSIDE_GRAPHS,
    PATTERN_SCHEMA,
    check_values,
    define,
    on_pattern,
    pattern_arguments,
    pattern_from,
)
from sparsa.pattern import Pattern
from sparsa.runtime.backend import choose_backend, kernel_module
from sparsa.runtime.torch_private.interception import forward_mode_is_active
from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher, needs_gradient


def sparse_matmul(
    values: Tensor,
    pattern: Pattern,
    dense: Tensor,
    transpose: bool = False,
    backend: str | None = None,
    *,
    column_major: bool = False,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """``activation(sparse @ dense + bias[:, None]) + residual``, differentiable any number of times.

    `values` is ``(*batch, nnz, b, b)`` and `dense` is ``(*batch, *lead, N, K)``, both with any strides. With
    `transpose` the sparse operand is transposed, and `dense` has M rows. `residual` has the result's shape. The result
    is contiguous; with `column_major` its transpose is. `out` is for one matrix with no residual, may have any pitch,
    and records no gradient.
    """
    tensors = [tensor for tensor in (values, dense, bias, residual) if tensor is not None]
    refuse_tangents(tensors)
    operands: tuple[Any, ...] = (values, *pattern_arguments(pattern), dense, transpose, column_major, bias)
    if out is not None:
        (_run_into if may_skip_dispatcher(tensors) else torch.ops.sparsa.sparse_matmul_into)(
            out, *operands, activation, residual, backend
        )
        return out
    if activation is None or not needs_gradient(tensors):
        return _op(*operands, activation, residual, backend)
    # The activation's gradient needs its input, which a fused epilogue never writes.
    return Epilogue(None, activation, residual).apply(_op(*operands, None, None, backend))


def refuse_tangents(tensors: list[Tensor]) -> None:
    """A library op would drop them without a word."""
    if forward_mode_is_active() and any(unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError("forward-mode differentiation is not supported for sparsa's products")


def backend_module(dense: Tensor, forced: str | None) -> ModuleType:
    """The back end that serves operands like `dense`."""
    return kernel_module("matmul", choose_backend("matmul", dense.device, forced, _obstacles(dense.dtype)))


@functools.cache
def _obstacles(dtype: torch.dtype) -> dict[str, str | None]:
    obstacle = None if dtype in KERNEL_DTYPES else f"it has no {dtype} kernel"
    return {
        "hopper": obstacle,
        "triton": obstacle,
        "cpu": None if dtype == torch.float64 else obstacle,
        "reference": None,
    }


def check_operands(values: Tensor, pattern: Pattern, dense: Tensor, transpose: bool) -> None:
    """Kernels trust these sizes, and an op can be called without the functional layer's checks."""
    check_values(values, pattern)
    if dense.shape[:-1] != (*values.shape[:-3], *pattern.shape[:-2], pattern.shape[-2 if transpose else -1]):
        raise ValueError(
            f"values {tuple(values.shape)} and a dense operand {tuple(dense.shape)} do not fit a pattern of shape "
            f"{tuple(pattern.shape)}"
        )
    if values.dtype != dense.dtype:
        raise TypeError(f"the operands of a product must have one dtype, got {values.dtype} and {dense.dtype}")
    if values.device != dense.device:
        raise ValueError(f"the operands of a product must be on one device, got {values.device} and {dense.device}")


def flatten_operands(values: Tensor, structure: Structure, dense: Tensor) -> tuple[Tensor, Structure, Tensor]:
    """The first fields of a `Product`: the operands with one batch dimension and one lead dimension."""
    batch = math.prod(values.shape[:-3])
    values = values.reshape(batch, *values.shape[-3:])
    if not values.is_contiguous() and not values[0].is_contiguous():
        values = values[:1].contiguous().expand_as(values) if values.stride(0) == 0 else values.contiguous()
    return values, structure, dense.reshape(batch, -1, *dense.shape[-2:])


def allocate(dense: Tensor, height: int, column_major: bool) -> Tensor:
    shape = (*dense.shape[:-2], height, dense.shape[-1])
    if not column_major:
        return dense.new_empty(shape)
    # Not a transposed view, which autograd would refuse to let the caller change in place.
    strides = [1, height]
    for dim in range(len(shape) - 2, 0, -1):
        strides.insert(0, math.prod(shape[dim:]))
    return dense.new_empty_strided(shape, strides)


def check_addend(name: str, addend: Tensor, shape: torch.Size, out: Tensor) -> None:
    if (addend.shape, addend.dtype, addend.device) != (shape, out.dtype, out.device):
        raise ValueError(
            f"{name} must be {tuple(shape)}, {out.dtype}, on {out.device}; "
            f"got {tuple(addend.shape)}, {addend.dtype}, on {addend.device}"
        )


def _multiply(values: Tensor, pattern: Pattern, *arguments: Any, out: Tensor | None = None) -> Tensor:
    dense, transpose, column_major, bias, activation, residual, backend = arguments
    check_operands(values, pattern, dense, transpose)
    check_activation(activation)
    module = backend_module(dense, backend)
    height = pattern.shape[-1 if transpose else -2]
    if out is None:
        out = allocate(dense, height, column_major)
    else:
        check_addend("out", out, torch.Size((height, dense.shape[-1])), dense)
        if dense.ndim != 2 or residual is not None or (out.numel() and out.stride(0 if column_major else 1) != 1):
            raise ValueError(f"out needs one matrix, no residual and contiguous lines, got strides {out.stride()}")
    if bias is not None:
        check_addend("bias", bias, out.shape[-2:-1], out)
        bias = bias.contiguous()
    if residual is not None:
        check_addend("residual", residual, out.shape, out)
    if out.numel() == 0 or values.numel() == 0:
        return out.copy_(Epilogue(bias, activation, residual).apply(out.zero_()))

    values, structure, dense = flatten_operands(values, structure_of(pattern, transpose), dense)
    flat = out.view(*dense.shape[:2], *out.shape[-2:])
    if residual is not None:
        if not (residual.mT if column_major else residual).is_contiguous():
            residual = torch.empty_like(out).copy_(residual)
        residual = residual.as_strided(flat.shape, flat.stride())
    module.multiply(Product(values, structure, dense, Epilogue(bias, activation, residual)), flat)
    return out


def _run_into(out: Tensor, values: Tensor, *arguments: Any) -> None:
    _multiply(values, pattern_from(*arguments[:6]), *arguments[6:], out=out)


def _fake(*operands: Any) -> Tensor:
    shape, _, dense, transpose, column_major = operands[5:10]
    return allocate(dense, shape[-1 if transpose else -2], column_major)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, *indices, ctx.shape, ctx.block_size, dense, ctx.transpose, _, _, ctx.activation, _, ctx.backend = inputs
    # Each operand serves only the other's gradient.
    ctx.save_for_backward(values if dense.requires_grad else None, dense if values.requires_grad else None, *indices)
    ctx.column_major = bool(dense.stride(-2) == 1 and dense.stride(-1) != 1)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Each of the two products is the other's gradient, so one of them must be imported late.
    from sparsa.kernels.sampled.op import sampled_product

    values, dense, *indices = ctx.saved_tensors
    of_values, *_, of_dense, _, _, of_bias, _, of_residual, _ = ctx.needs_input_grad
    if ctx.activation is not None and (of_values or of_dense or of_bias):
        raise NotImplementedError("a fused activation has no gradient; call sparsa.linear instead of the op")
    pattern = Pattern._wrap(indices, ctx.shape, ctx.block_size)
    grad_values = grad_dense = grad_bias = None
    if of_values:
        left, right = (dense.conj(), grad) if ctx.transpose else (grad, dense.conj())
        grad_values = sampled_product(left, right.mT, pattern, ctx.backend)
    if of_dense:
        grad_dense = sparse_matmul(
            values.conj(), pattern, grad, not ctx.transpose, ctx.backend, column_major=ctx.column_major
        )
    if of_bias:
        grad_bias = grad.sum((*range(grad.ndim - 2), -1))
    return grad_values, *[None] * 6, grad_dense, None, None, grad_bias, None, grad if of_residual else None, None


_ARGUMENTS = (
    f"Tensor values, {PATTERN_SCHEMA}, Tensor dense, bool transpose, bool column_major, "
    "Tensor? bias, str? activation, Tensor? residual, str? backend"
)
_op = define(f"sparse_matmul({_ARGUMENTS}) -> Tensor", on_pattern(_multiply), _fake, _save, _backward)
torch.library.define(
    "sparsa::sparse_matmul_into",
    f"(Tensor(a!) out, {_ARGUMENTS}) -> ()",
    tags=(torch.Tag.needs_exact_strides, *OUTSIDE_GRAPHS),
)
torch.library.impl("sparsa::sparse_matmul_into", "default", _run_into)

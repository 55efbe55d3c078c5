"""An eager linear layer as one plan for each pass, and one autograd node.

`sparse_matmul` takes tokens as columns. The views that turn them, and their autograd nodes, would take the host longer
than a dense layer's whole call. In a plan they are free.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.common.structure import Structure, structure_of
from sparsa.kernels.matmul.op import sampled_product, sparse_matmul
from sparsa.kernels.matmul.plan import plan_product
from sparsa.kernels.matmul.problem import Epilogue, Product, check_activation
from sparsa.kernels.sampled.plan import plan_entries
from sparsa.pattern import Pattern
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.plan import Planned, step
from sparsa.runtime.symbols import fixed
from sparsa.runtime.torch_private.shortcuts import direct_apply, may_skip_dispatcher, needs_gradient


def try_linear(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    transposed: bool,
) -> Tensor | None:
    """None for a call that is traced or wrong, is not of real floats, or needs a cast or a broadcast."""
    operands = x, values, bias, residual
    if not may_skip_dispatcher(operands):
        return None
    if not needs_gradient(operands):
        return _forward(x, values, bias, residual, pattern, transposed, activation, forced_backend())
    if activation is not None:  # Its gradient needs its input, which a fused epilogue never writes.
        return None
    return _apply(x, values, bias, residual, (pattern, transposed, forced_backend()))


def _as_columns(x: Tensor) -> Tensor:
    """Tokens `(..., features)` as `(1, 1, features, tokens)`."""
    rows = x.view(math.prod(x.shape[:-1]), x.shape[-1]) if x.is_contiguous() else x[None].flatten(0, -2)
    return rows.mT[None, None]


def _values_shape(structure: Structure) -> tuple[int, ...]:
    size = fixed(structure.block_size)
    return (structure.nnz,) if size == 1 else (structure.nnz, size, size)


def _as_blocks(values: Tensor, structure: Structure) -> Tensor:
    return values.contiguous().view(structure.nnz, *[fixed(structure.block_size)] * 2)[None]


def _plan_forward(
    x: Tensor,
    values: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    pattern: Pattern,
    transposed: bool,
    activation: str | None,
    backend: str | None,
) -> Tensor | None:
    structure, lead = structure_of(pattern, transposed), x.shape[:-1]
    shape = (*lead, structure.height)
    expected = (x, (*lead, structure.depth)), (values, _values_shape(structure)), (bias, shape[-1:]), (residual, shape)
    if structure.lead or not x.is_floating_point():
        return None
    for tensor, sizes in expected:
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != (sizes, x.dtype, structure.device):
            return None
    check_activation(activation)
    out = x.new_empty(shape)
    epilogue = Epilogue(bias and bias.contiguous(), activation, residual and _as_columns(residual.contiguous()))
    plan_product(Product(_as_blocks(values, structure), structure, _as_columns(x), epilogue), _as_columns(out), backend)
    return out


def _plan_backward(
    grad: Tensor, x: Tensor | None, values: Tensor | None, of_bias: bool, options: tuple[Pattern, bool, str | None]
) -> tuple[Tensor | None, ...]:
    """`x` is given for the gradient of the values, and `values` for that of `x`."""
    (pattern, transposed, backend), columns = options, _as_columns(grad)
    grad_x = grad_values = grad_bias = None
    if x is not None:
        structure = structure_of(pattern, False)
        grad_values = grad.new_empty(_values_shape(structure))
        left, right = (_as_columns(x), columns) if transposed else (columns, _as_columns(x))
        plan_entries(left, right, pattern, _as_blocks(grad_values, structure), backend)
    if values is not None:
        structure = structure_of(pattern, not transposed)
        grad_x = grad.new_empty((*grad.shape[:-1], structure.height))
        plan_product(Product(_as_blocks(values, structure), structure, columns), _as_columns(grad_x), backend)
    if of_bias:
        grad_bias = grad.new_empty(grad.shape[-1:])
        step(_sum_tokens, grad if grad.ndim > 1 else grad[None], tuple(range(max(1, grad.ndim - 1))), grad_bias)
    return grad_x, grad_values, grad_bias


def _sum_tokens(grad: Tensor, dims: tuple[int, ...], out: Tensor) -> None:
    torch.sum(grad, dims, out=out)


def _backward_by_operators(
    grad: Tensor, x: Tensor | None, values: Tensor | None, of_bias: bool, options: tuple[Pattern, bool, str | None]
) -> tuple[Tensor | None, ...]:
    """For a backward pass that is itself differentiated, batched or traced."""
    (pattern, transposed, backend), size = options, options[0].block_size
    rows, grad_x, grad_values = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1]), None, None
    if x is not None:
        x = x.reshape(rows.shape[0], x.shape[-1])
        blocks = sampled_product(*((x.t(), rows) if transposed else (rows.t(), x)), pattern, backend)
        grad_values = blocks.view(pattern.nnz) if size == 1 else blocks
    if values is not None:
        blocks = values[:, None, None] if size == 1 else values
        grad_x = sparse_matmul(blocks, pattern, rows.t(), not transposed, backend, column_major=True).t()
        grad_x = grad_x.reshape(*grad.shape[:-1], grad_x.shape[-1])
    return grad_x, grad_values, rows.sum(0) if of_bias else None


_forward = Planned(_plan_forward, lambda x, _, __, ___, pattern, *____: (id(pattern), x.numel()))
_backward = Planned(_plan_backward, lambda grad, _, __, ___, options: (id(options[0]), grad.numel()))


class SparseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, bias: Any, residual: Any, options: Any) -> Tensor | None:
        pattern, transposed, backend = ctx.options = options
        ctx.save_for_backward(x if values.requires_grad else None, values if x.requires_grad else None)
        return _forward(x, values, bias, residual, pattern, transposed, None, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, values), (_, _, of_bias, of_residual, _) = ctx.saved_tensors, ctx.needs_input_grad
        is_plain = not torch.is_grad_enabled() and may_skip_dispatcher((grad, x, values))
        grads = (_backward if is_plain else _backward_by_operators)(grad, x, values, of_bias, ctx.options)
        return *grads, grad if of_residual else None, None


_apply = direct_apply(SparseLinear)

"""The ``sparsa::sparse_matmul`` op: sparse @ dense with an optional epilogue, and its gradients."""

import functools
import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.matmul.problem import ACTIVATIONS, Epilogue, Product, Structure, structure_of
from sparsa.pattern import Pattern
from sparsa.runtime.backend import choose_backend

_GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CPU_DTYPES = (*_GPU_DTYPES, torch.float64)
_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "gpu", "hopper": "hopper"}

_library = torch.library.Library("sparsa", "FRAGMENT")
_library.define(
    "sparse_matmul(Tensor values, Tensor row_offsets, Tensor column_indices, Tensor bitmap_ids, Tensor bitmaps, "
    "SymInt[] shape, int block_size, Tensor dense, bool transpose, bool column_major, "
    "Tensor? bias, str? activation, Tensor? residual, str? backend) -> Tensor"
)
_op = torch.ops.sparsa.sparse_matmul.default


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
) -> Tensor:
    """``activation(sparse @ dense + bias[:, None]) + residual``, differentiable any number of times.

    `values` is ``(*batch, nnz, b, b)`` and `dense` is ``(*batch, *lead, N, K)``, both with any strides. With
    `transpose` the sparse operand is transposed, and `dense` has M rows. `residual` has the result's shape. The result
    is contiguous; with `column_major` its transpose is.
    """
    operands = (values, *pattern._tensors, pattern.shape, pattern.block_size, dense, transpose, column_major, bias)
    if activation is None or not _needs_gradient(values, dense, bias):
        return _op(*operands, activation, residual, backend)
    # The activation's gradient needs its input, which a fused epilogue never writes.
    return Epilogue(None, activation, residual).apply(_op(*operands, None, None, backend))


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def backend_module(name: str, dense: Tensor, forced: str | None) -> ModuleType:
    """The back end that serves operands like `dense`."""
    return _import(choose_backend(name, dense.device, forced, _obstacles(dense.dtype)))


@functools.cache
def _obstacles(dtype: torch.dtype) -> dict[str, str | None]:
    on_gpu, on_cpu = (None if dtype in known else f"it has no {dtype} kernel" for known in (_GPU_DTYPES, _CPU_DTYPES))
    return {"hopper": on_gpu, "triton": on_gpu, "cpu": on_cpu, "reference": None}


@functools.cache
def _import(backend: str) -> ModuleType:
    return importlib.import_module(f"sparsa.kernels.matmul.{_MODULES[backend]}")


def check_operands(values: Tensor, indices: Tensor, shape: Sequence[int], size: int, dense: Tensor, depth: int) -> None:
    """Kernels trust these sizes, and an op can be called without the functional layer's checks."""
    batch = values.shape[:-3]
    if values.shape[-3:] != (indices.shape[0], size, size) or dense.shape[:-1] != (*batch, *shape[:-2], depth):
        raise ValueError(
            f"values {tuple(values.shape)} and a dense operand {tuple(dense.shape)} do not fit a pattern of shape "
            f"{tuple(shape)} with {indices.shape[0]} blocks of size {size}"
        )
    if values.dtype != dense.dtype:
        raise TypeError(f"the operands of a product must have one dtype, got {values.dtype} and {dense.dtype}")
    if not values.device == dense.device == indices.device:
        raise ValueError(
            f"the operands must be on one device, got values on {values.device}, their pattern on {indices.device} "
            f"and a dense operand on {dense.device}"
        )


def flatten_product(values: Tensor, structure: Structure, dense: Tensor) -> Product:
    """The operands with one batch dimension and one lead dimension."""
    batch = math.prod(values.shape[:-3])
    values = values.reshape(batch, *values.shape[-3:])
    if not values.is_contiguous() and not values[0].is_contiguous():
        values = values[:1].contiguous().expand_as(values) if values.stride(0) == 0 else values.contiguous()
    return Product(values, structure, dense.reshape(batch, -1, *dense.shape[-2:]))


def _allocate(dense: Tensor, height: int, column_major: bool) -> Tensor:
    *leading, _, features = dense.shape
    if column_major:
        return dense.new_empty((*leading, features, height)).mT
    return dense.new_empty((*leading, height, features))


def _check_epilogue(out: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    for name, addend, shape in (("bias", bias, out.shape[-2:-1]), ("residual", residual, out.shape)):
        if addend is not None and (addend.shape, addend.dtype, addend.device) != (shape, out.dtype, out.device):
            raise ValueError(
                f"{name} must be {tuple(shape)}, {out.dtype}, on {out.device}; "
                f"got {tuple(addend.shape)}, {addend.dtype}, on {addend.device}"
            )


def _run(
    values: Tensor,
    row_offsets: Tensor,
    column_indices: Tensor,
    bitmap_ids: Tensor,
    bitmaps: Tensor,
    shape: list[int],
    block_size: int,
    dense: Tensor,
    transpose: bool,
    column_major: bool,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    backend: str | None,
) -> Tensor:
    height, depth = (shape[-1], shape[-2]) if transpose else shape[-2:]
    check_operands(values, column_indices, shape, block_size, dense, depth)
    out = _allocate(dense, height, column_major)
    _check_epilogue(out, bias, activation, residual)
    module = backend_module("matmul", dense, backend)
    if out.numel() == 0 or values.numel() == 0:
        return out.copy_(Epilogue(bias, activation, residual).apply(out.zero_()))

    pattern = Pattern._from_tensors((row_offsets, column_indices, bitmap_ids, bitmaps), tuple(shape), block_size)
    product = flatten_product(values, structure_of(pattern, transpose), dense)
    flat = out.view(*product.dense.shape[:2], *out.shape[-2:])
    if residual is not None:
        if not (residual.mT if column_major else residual).is_contiguous():
            residual = torch.empty_like(out).copy_(residual)
        residual = residual.view(flat.shape)
    epilogue = Epilogue(None if bias is None else bias.contiguous(), activation, residual)
    module.multiply(product._replace(epilogue=epilogue), flat)
    return out


def _fake(*operands: Any) -> Tensor:
    shape, _, dense, transpose, column_major = operands[5:10]
    return _allocate(dense, shape[-1 if transpose else -2], column_major)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, *indices, ctx.shape, ctx.block_size, dense, ctx.transpose, _, _, ctx.activation, _, ctx.backend = inputs
    # Each operand serves only the other's gradient.
    ctx.save_for_backward(values if dense.requires_grad else None, dense if values.requires_grad else None, *indices)
    ctx.dense_is_column_major = bool(dense.stride(-2) == 1 and dense.stride(-1) != 1)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Each of the two products is the other's gradient, so one of them must be imported late.
    from sparsa.kernels.sampled.op import sampled_product

    values, dense, *indices = ctx.saved_tensors
    of_values, *_, of_dense, _, _, of_bias, _, of_residual, _ = ctx.needs_input_grad
    if ctx.activation is not None and (of_values or of_dense or of_bias):
        raise NotImplementedError("a fused activation has no gradient; call sparsa.linear instead of the op")
    grad_values = grad_dense = grad_bias = None
    if of_values:
        pattern = Pattern._from_tensors(tuple(indices), tuple(ctx.shape), ctx.block_size)
        left, right = (dense.conj(), grad) if ctx.transpose else (grad, dense.conj())
        grad_values = sampled_product(left, right.mT, pattern, ctx.backend)
    if of_dense:
        sparse = (values.conj(), *indices, ctx.shape, ctx.block_size)
        grad_dense = _op(*sparse, grad, not ctx.transpose, ctx.dense_is_column_major, None, None, None, ctx.backend)
    if of_bias:
        grad_bias = grad.sum((*range(grad.ndim - 2), -1))
    return grad_values, *[None] * 6, grad_dense, None, None, grad_bias, None, grad if of_residual else None, None


_library.impl("sparse_matmul", _run, "CompositeExplicitAutograd")
torch.library.register_fake(_op, _fake, lib=_library)
torch.library.register_autograd(_op, _backward, setup_context=_save, lib=_library)

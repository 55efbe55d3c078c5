"""The planner of sparse @ dense: its checks, its result, and the views that back ends take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.patterns import check_values
from sparsa.kernels.common.routing import Obstacles, dtype_obstacles, entry_obstacles, plan_kernel
from sparsa.kernels.common.structure import structure_of
from sparsa.kernels.matmul.problem import Epilogue, Product, check_activation
from sparsa.pattern import Pattern
from sparsa.runtime.plan import step
from sparsa.runtime.symbols import fixed


class Matmul(NamedTuple):
    values: Tensor
    pattern: Pattern
    dense: Tensor
    transpose: bool
    column_major: bool
    bias: Tensor | None
    activation: str | None
    residual: Tensor | None
    backend: str | None


def obstacles_for(dtype: torch.dtype) -> Obstacles:
    return dtype_obstacles(dtype, "hopper", "triton", "cpu") | ({"cpu": None} if dtype is torch.float64 else {})


def allocate(pattern: Pattern, dense: Tensor, transpose: bool = False, column_major: bool = False) -> Tensor:
    shape = (*dense.shape[:-2], height := pattern.shape[-1 if transpose else -2], dense.shape[-1])
    if not column_major:
        return dense.new_empty(shape)
    # Not a transposed view, which autograd would refuse to let the caller change in place.
    return dense.new_empty_strided(shape, [*(math.prod(shape[dim:]) for dim in range(1, len(shape) - 1)), 1, height])


def checked_product(values: Tensor, pattern: Pattern, dense: Tensor, transpose: bool) -> Product:
    """With no epilogue. Kernels trust these sizes, and an op can be called without the functional layer's checks."""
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
    structure, dense = structure_of(pattern, transpose), dense[None].flatten(0, values.ndim - 3)[:, None].flatten(1, -3)
    if values.is_contiguous():
        values = values.view(dense.shape[0], structure.nnz, *[fixed(structure.block_size)] * 2)
    elif not (values := values[None].flatten(0, -4))[0].is_contiguous():
        values = values[:1].contiguous().expand(values.shape) if values.stride(0) == 0 else values.contiguous()
    return Product(values, structure, dense)


def check_addend(name: str, addend: Tensor, shape: Sequence[int], out: Tensor) -> None:
    if (addend.shape, addend.dtype, addend.device) != (shape, out.dtype, out.device):
        raise ValueError(
            f"{name} must be {tuple(shape)}, {out.dtype}, on {out.device}; "
            f"got {tuple(addend.shape)}, {addend.dtype}, on {addend.device}"
        )


def checked_bias(bias: Tensor | None, out: Tensor) -> Tensor | None:
    if bias is None:
        return None
    check_addend("bias", bias, out.shape[-2:-1], out)
    return bias.contiguous()


def as_matrices(out: Tensor, product: Product) -> Tensor:
    """The `(batch, lead, height, features)` view of a result."""
    (batch, leads), (height, features) = product.dense.shape[:2], out.shape[-2:]
    strides = (leads * height * features, height * features, *out.stride()[-2:])
    return out.as_strided((batch, leads, height, features), strides)


def laid_out_like(out: Tensor, name: str, addend: Tensor, column_major: bool) -> Tensor:
    """An addend with the strides of `out`, which is dense in memory."""
    check_addend(name, addend, out.shape, out)
    if not (addend.mT if column_major else addend).is_contiguous():
        addend = out.new_empty_strided(out.shape, out.stride()).copy_(addend)
    return addend.as_strided(out.shape, out.stride())


def plan_product(product: Product, out: Tensor, backend: str | None) -> None:
    """Unlike a back end, it takes sizes of zero."""
    if out.numel() and product.structure.nnz:
        obstacles = obstacles_for(out.dtype)
        if out.dtype.is_complex or out.dtype is torch.float64:
            obstacles = entry_obstacles(out.dtype, product.structure.block_size)
            obstacles |= {} if out.dtype.is_complex else {"cpu": None}
        plan_kernel("matmul", "matmul.multiply", backend, obstacles, product, out)
    else:
        step(Epilogue.apply_in_place, product.epilogue, out.zero_())


def plan_matmul(call: Matmul, out: Tensor | None = None) -> Tensor:
    product, residual = checked_product(call.values, call.pattern, call.dense, call.transpose), call.residual
    check_activation(call.activation)
    if out is None:
        out = allocate(call.pattern, call.dense, call.transpose, call.column_major)
    else:
        check_addend("out", out, (product.structure.height, call.dense.shape[-1]), call.dense)
        has_lines = not out.numel() or out.stride(0 if call.column_major else 1) == 1
        if call.dense.ndim != 2 or residual is not None or not has_lines:
            raise ValueError(f"out needs one matrix, no residual and contiguous lines, got strides {out.stride()}")
    if residual is not None:
        residual = as_matrices(laid_out_like(out, "residual", residual, call.column_major), product)
    epilogue = Epilogue(checked_bias(call.bias, out), call.activation, residual)
    plan_product(product._replace(epilogue=epilogue), as_matrices(out, product), call.backend)
    return out

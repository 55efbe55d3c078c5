"""`sparsa.linear` and `F.linear` with a sparse weight."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.matmul import cast_operands, matmul
from sparsa.kernels.matmul.linear import try_linear
from sparsa.kernels.matmul.op import sparse_matmul
from sparsa.kernels.matmul.problem import Epilogue, check_activation
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import autocast
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements
from sparsa.runtime.torch_private.shortcuts import any_autocast
from sparsa.tensor import SparseTensor, entries, traced, unwrap_stored
from sparsa.tensor.checks import check_dense

__all__ = ["linear"]


@traced
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, in one kernel where `weight` is sparse.

    `x` is `(..., in_features)` and `weight` is `(out_features, in_features)`. `activation` is None, "relu", "gelu",
    "gelu_tanh" or "silu". While gradients are recorded, an activation runs as a step of its own.
    """
    if isinstance(weight, SparseTensor) and not isinstance(x, SparseTensor):
        values, pattern, transposed = unwrap_stored(weight)
        return linear_from_values(x, values, pattern, bias, activation, residual, transposed)
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a tensor, got {type(weight).__name__}")
    if weight.ndim not in (1, 2):
        raise ValueError(f"weight must be a matrix or a vector, got shape {tuple(weight.shape)}")
    check_activation(activation)
    out = matmul(x, weight.t())
    if bias is not None:
        out = out + autocast(bias)[0]
    return Epilogue(None, activation, residual).apply(out)


@traced
def linear_from_values(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    transposed: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`linear` for a weight given as its values, `(nnz, b, b)` or `(nnz,)`, which hold 0 at absent entries."""
    may_be_quick = out is None and not any_autocast()
    if may_be_quick and (result := try_linear(x, values, pattern, bias, activation, residual, transposed)) is not None:
        return result
    check_dense("x", x)
    check_activation(activation)
    if len(pattern.shape) != 2 or values.ndim != (1 if pattern.block_size == 1 else 3):
        raise ValueError(
            f"weight must be one matrix, got values {tuple(values.shape)} on a pattern {tuple(pattern.shape)}"
        )
    height, depth = pattern.shape[::-1] if transposed else pattern.shape
    if x.ndim == 0 or x.shape[-1] != depth:
        raise ValueError(f"a weight of shape {(height, depth)} needs x of shape (..., {depth}), got {tuple(x.shape)}")
    values, x = cast_operands(values, x)
    shape, tokens = (*x.shape[:-1], height), math.prod(x.shape[:-1])
    if bias is not None:
        bias = _checked_bias(bias, height, x)
    fused = None
    if residual is not None:
        _check_addend("residual", residual, shape, x)
        if residual.dtype == x.dtype:  # Otherwise the sum is promoted, which keeps a float32 stream under autocast.
            fused, residual = residual.expand(shape), None
    if out is not None or (result := try_linear(x, values, pattern, bias, activation, fused, transposed)) is None:
        result = sparse_matmul(
            entries.to_blocks(values, pattern),
            pattern,
            (x if x.ndim == 2 else x.reshape(tokens, depth)).t(),
            transposed,
            forced_backend(),
            column_major=True,
            bias=bias,
            activation=activation,
            residual=None if fused is None else fused.reshape(tokens, height).t(),
            out=None if out is None else out.view(tokens, height).t(),
        ).t()
        result = result if x.ndim == 2 else result.view(shape)
    return result if residual is None else result + residual


def _checked_bias(bias: Tensor, height: int, x: Tensor) -> Tensor:
    _check_addend("bias", bias, (height,), x)
    (bias,) = autocast(bias)
    if bias.dtype != x.dtype:
        raise TypeError(f"bias must have the dtype of x, {x.dtype}, got {bias.dtype}")
    return bias if bias.shape == (height,) else bias.expand(height)


def _check_addend(name: str, addend: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    check_dense(name, addend)
    sizes = zip(reversed(addend.shape), reversed(shape), strict=False)
    if addend.shape != shape and (addend.ndim > len(shape) or any(own != size and own != 1 for own, size in sizes)):
        raise ValueError(f"{name} must broadcast to shape {shape}, got {tuple(addend.shape)}")
    if addend.device != x.device:
        raise ValueError(f"{name} is on {addend.device}, and x is on {x.device}")


@implements(F.linear)
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if isinstance(input, SparseTensor) or isinstance(weight, SparseTensor):
        return linear(input, weight, bias)
    return NotImplemented

"""The two products around an activation, for compiled training. They have no gradients of their own.

``sparsa::activated_matmul`` gives a product before and after the activation, and ``sparsa::gated_matmul`` gives a
product times the activation's slope. On Hopper each is one kernel. Operands are matrices, and results column-major.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.kernels.matmul.op import allocate, backend_module, check_addend, check_operands, sparse_matmul
from sparsa.kernels.matmul.problem import ACTIVATIONS, Epilogue, Product, check_activation, structure_of
from sparsa.kernels.pattern_ops import OUTSIDE_GRAPHS, PATTERN_SCHEMA, on_pattern, pattern_arguments
from sparsa.pattern import Pattern
from sparsa.runtime.torch_private.shortcuts import shorten

_aten = torch.ops.aten
_GRADIENTS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": functools.partial(_aten.threshold_backward, threshold=0),
    "gelu": _aten.gelu_backward,
    "gelu_tanh": functools.partial(_aten.gelu_backward, approximate="tanh"),
    "silu": _aten.silu_backward,
}


def activated_matmul(values: Tensor, pattern: Pattern, dense: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """`sparse @ dense + bias[:, None]`, and its activation. `options` are transpose, bias, activation and back end."""
    return torch.ops.sparsa.activated_matmul(values, *pattern_arguments(pattern), dense, *options)


def gated_matmul(values: Tensor, pattern: Pattern, dense: Tensor, *options: Any) -> Tensor:
    """`(sparse @ dense) * activation'(inputs)`. `options` are transpose, inputs, activation and back end."""
    return torch.ops.sparsa.gated_matmul(values, *pattern_arguments(pattern), dense, *options)


def _allocate(values: Tensor, *arguments: Any) -> Tensor:
    shape, _, dense, transpose = arguments[4:8]
    return allocate(dense, shape[-1 if transpose else -2], column_major=True)


def _checked_result(values: Tensor, pattern: Pattern, dense: Tensor, transpose: bool, activation: str) -> Tensor:
    check_operands(values, pattern, dense, transpose)
    check_activation(activation)
    if dense.ndim != 2:
        raise ValueError(f"the dense operand must be a matrix, got shape {tuple(dense.shape)}")
    return allocate(dense, pattern.shape[-1 if transpose else -2], column_major=True)


def _ran_fused(operands: tuple[Any, ...], epilogue: Epilogue, out: Tensor, **extra: Any) -> bool:
    values, pattern, dense, transpose, backend = operands
    fused = getattr(backend_module(dense, backend), "try_multiply", None)
    if fused is None or not (out.numel() and values.numel() and values.is_contiguous()):
        return False
    product = Product(values[None], structure_of(pattern, transpose), dense[None, None], epilogue)
    return bool(fused(product, out[None, None], **extra))


@on_pattern
def _activated(values: Tensor, pattern: Pattern, *arguments: Any) -> tuple[Tensor, Tensor]:
    dense, transpose, bias, activation, backend = arguments
    out = _checked_result(values, pattern, dense, transpose, activation)
    sums, operands = torch.empty_like(out), (values, pattern, dense, transpose, backend)
    if bias is not None:
        check_addend("bias", bias, out.shape[:1], out)
        bias = bias.contiguous()
    if not _ran_fused(operands, Epilogue(bias, activation), out, kept=sums):
        sparse_matmul(*operands, column_major=True, bias=bias, out=sums)
        out = ACTIVATIONS[activation](sums).as_strided(out.shape, out.stride())
    return sums, out


@on_pattern
def _gated(values: Tensor, pattern: Pattern, *arguments: Any) -> Tensor:
    dense, transpose, inputs, activation, backend = arguments
    out = _checked_result(values, pattern, dense, transpose, activation)
    check_addend("inputs", inputs, out.shape, out)
    if inputs.stride() != out.stride():
        inputs = torch.empty_like(out).copy_(inputs)
    operands = values, pattern, dense, transpose, backend
    if not _ran_fused(operands, Epilogue(None, activation, inputs[None, None]), out, gates=True):
        sparse_matmul(*operands, column_major=True, out=out)
        out = _GRADIENTS[activation](out, inputs).as_strided(out.shape, out.stride())
    return out


def _define(name: str, operand: str, results: str, body: Callable[..., Any], fake: Callable[..., Any]) -> None:
    operands = f"Tensor values, {PATTERN_SCHEMA}, Tensor dense, bool transpose, {operand}"
    torch.library.define(
        f"sparsa::{name}", f"({operands}, str activation, str? backend) -> {results}", tags=OUTSIDE_GRAPHS
    )
    torch.library.impl(f"sparsa::{name}", "default", body)
    torch.library.register_fake(f"sparsa::{name}", fake)
    shorten(getattr(torch.ops.sparsa, name).default, body)


_define("activated_matmul", "Tensor? bias", "(Tensor, Tensor)", _activated, lambda *x: (_allocate(*x), _allocate(*x)))
_define("gated_matmul", "Tensor inputs", "Tensor", _gated, _allocate)

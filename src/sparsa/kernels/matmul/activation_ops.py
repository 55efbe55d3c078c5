"""The two products around an activation, for compiled training. They have no gradients of their own.

``sparsa::activated_matmul`` gives a product before and after the activation, and ``sparsa::gated_matmul`` gives a
product times the activation's slope. On Hopper each is one kernel. Operands are matrices, and results column-major.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.patterns import PATTERN, PATTERN_SCHEMA
from sparsa.kernels.matmul.op import product_hint
from sparsa.kernels.matmul.plan import (
    allocate,
    checked_bias,
    checked_product,
    laid_out_like,
    obstacles_for,
    plan_product,
)
from sparsa.kernels.matmul.problem import Epilogue, Product, check_activation
from sparsa.pattern import Pattern
from sparsa.runtime.backend import choose_backend
from sparsa.runtime.ops import Operator
from sparsa.runtime.plan import Planned, step

_aten = torch.ops.aten
# Each activation and its gradient, in the forms that write into a given tensor.
_UNFUSED: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (functools.partial(torch.clamp, min=0), functools.partial(_aten.threshold_backward, threshold=0)),
    "gelu": (_aten.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(_aten.gelu, approximate="tanh"),
        functools.partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (_aten.silu, _aten.silu_backward),
}


class _Activated(NamedTuple):
    values: Tensor
    pattern: Pattern
    dense: Tensor
    transpose: bool
    bias: Tensor | None
    activation: str
    backend: str | None


class _Gated(NamedTuple):
    values: Tensor
    pattern: Pattern
    dense: Tensor
    transpose: bool
    inputs: Tensor
    activation: str
    backend: str | None


def activated_matmul(*fields: Any) -> tuple[Tensor, Tensor]:
    """`sparse @ dense + bias[:, None]`, and its activation. It takes the fields of `_Activated`."""
    return _activated(_Activated(*fields))


def gated_matmul(*fields: Any) -> Tensor:
    """`(sparse @ dense) * activation'(inputs)`. It takes the fields of `_Gated`."""
    return _gated(_Gated(*fields))


def _allocate(call: _Activated | _Gated) -> Tensor:
    return allocate(call.pattern, call.dense, call.transpose, column_major=True)


def _checked_product(call: _Activated | _Gated) -> Product:
    check_activation(call.activation)
    if call.dense.ndim != 2:
        raise ValueError(f"the dense operand must be a matrix, got shape {tuple(call.dense.shape)}")
    return checked_product(call.values, call.pattern, call.dense, call.transpose)


def _fuse_or(unfused: Callable[[], None], product: Product, out: Tensor, backend: str | None, **extra: Any) -> None:
    is_hopper = choose_backend("matmul", out.device, backend, obstacles_for(out.dtype)) == "hopper"
    if not (is_hopper and out.numel() and product.structure.nnz):
        return unfused()
    from sparsa.kernels.matmul.hopper.launches import multiply_or  # It imports Triton.

    multiply_or(unfused, product, out[None, None], **extra)


def _plan_activated(call: _Activated) -> tuple[Tensor, Tensor]:
    product, sums, out = _checked_product(call), _allocate(call), _allocate(call)
    bias = checked_bias(call.bias, out)

    def unfused() -> None:
        plan_product(product._replace(epilogue=Epilogue(bias)), sums[None, None], call.backend)
        step(_activate, call.activation, sums, out)

    _fuse_or(unfused, product._replace(epilogue=Epilogue(bias, call.activation)), out, call.backend, kept=sums)
    return sums, out


def _plan_gated(call: _Gated) -> Tensor:
    product, out = _checked_product(call), _allocate(call)
    inputs = laid_out_like(out, "inputs", call.inputs, column_major=True)

    def unfused() -> None:
        plan_product(product, out[None, None], call.backend)
        step(_gate, call.activation, inputs, out)

    epilogue = Epilogue(None, call.activation, inputs[None, None])
    _fuse_or(unfused, product._replace(epilogue=epilogue), out, call.backend, gates=True)
    return out


def _activate(activation: str, sums: Tensor, out: Tensor) -> None:
    _UNFUSED[activation][0](sums, out=out)


def _gate(activation: str, inputs: Tensor, out: Tensor) -> None:
    _UNFUSED[activation][1](out, inputs.detach(), grad_input=out)


_OPERANDS = f"Tensor values, {PATTERN_SCHEMA}, Tensor dense, bool transpose"
_activated = Operator(
    f"activated_matmul({_OPERANDS}, Tensor? bias, str activation, str? backend) -> (Tensor, Tensor)",
    _Activated,
    Planned(_plan_activated, product_hint),
    lambda call: (_allocate(call), _allocate(call)),
    wires={"pattern": PATTERN},
)
_gated = Operator(
    f"gated_matmul({_OPERANDS}, Tensor inputs, str activation, str? backend) -> Tensor",
    _Gated,
    Planned(_plan_gated, product_hint),
    _allocate,
    wires={"pattern": PATTERN},
)

"""The operators of sparse @ dense and of the sampled product. Each is the other's gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.common.patterns import PATTERN, PATTERN_SCHEMA
from sparsa.kernels.matmul.plan import Matmul, allocate, plan_matmul
from sparsa.kernels.matmul.problem import Epilogue
from sparsa.kernels.sampled.plan import Sampled, allocate_values, plan_sampled
from sparsa.pattern import Pattern
from sparsa.runtime.ops import Operator
from sparsa.runtime.plan import Planned
from sparsa.runtime.torch_private.interception import is_transformed
from sparsa.runtime.torch_private.shortcuts import needs_gradient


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
    call = Matmul(values, pattern, dense, transpose, column_major, bias, activation, residual, backend)
    if out is not None:
        _matmul_into(_MatmulInto._make((out, *call)))
        return out
    if activation is None or not (needs_gradient((values, dense, bias, residual)) or is_transformed()):
        return _matmul(call)
    # The activation's gradient needs its input, which a fused epilogue never writes.
    return Epilogue(None, activation, residual).apply(_matmul(call._replace(activation=None, residual=None)))


def sampled_product(a: Tensor, b: Tensor, pattern: Pattern, backend: str | None = None) -> Tensor:
    """Values ``(*batch, nnz, b, b)`` of ``a @ b`` on `pattern`, differentiable any number of times.

    `a` is ``(*batch, *lead, M, K)`` and `b` is ``(*batch, *lead, K, N)``, with any strides. Absent positions of stored
    blocks are 0, and must be 0 in the incoming gradient, as they are in the values of any sparse tensor.
    """
    return _sampled(Sampled(a, b, pattern, backend))


def product_hint(call: Any) -> tuple[Any, ...]:
    return id(call.pattern), call.dense.shape, call.transpose


def _is_column_major(x: Tensor) -> bool:
    return bool(x.stride(-2) == 1 and x.stride(-1) != 1)


def _save_matmul(ctx: Any, call: Matmul, _: Tensor) -> None:
    values, dense = call.values, call.dense
    # Each operand serves only the other's gradient.
    ctx.save_for_backward(values if dense.requires_grad else None, dense if values.requires_grad else None)
    ctx.options = call.pattern, call.transpose, _is_column_major(dense), call.activation, call.backend


def _matmul_gradient(ctx: Any, needed: Any, grad: Tensor) -> dict[str, Tensor]:
    (values, dense), (pattern, transpose, column_major, activation, backend) = ctx.saved_tensors, ctx.options
    if activation is not None and (needed.values or needed.dense or needed.bias):
        raise NotImplementedError("a fused activation has no gradient; call sparsa.linear instead of the op")
    grads = {"residual": grad} if needed.residual else {}
    if needed.values:
        left, right = (dense.conj(), grad) if transpose else (grad, dense.conj())
        grads["values"] = sampled_product(left, right.mT, pattern, backend)
    if needed.dense:
        grads["dense"] = sparse_matmul(values.conj(), pattern, grad, not transpose, backend, column_major=column_major)
    if needed.bias:
        grads["bias"] = grad.sum((*range(grad.ndim - 2), -1))
    return grads


def _save_sampled(ctx: Any, call: Sampled, _: Tensor) -> None:
    a, b = call.a, call.b
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.options = call.pattern, _is_column_major(a), _is_column_major(b.mT), call.backend


def _sampled_gradient(ctx: Any, needed: Any, grad: Tensor) -> dict[str, Tensor]:
    (a, b), (pattern, a_by_columns, b_by_rows, backend), grads = ctx.saved_tensors, ctx.options, {}
    if needed.a:
        grads["a"] = sparse_matmul(grad, pattern, b.mH, False, backend, column_major=a_by_columns)
    if needed.b:
        grads["b"] = sparse_matmul(grad, pattern, a.conj(), True, backend, column_major=b_by_rows).mT
    return grads


_MatmulInto = NamedTuple("_MatmulInto", [("out", Tensor), *Matmul.__annotations__.items()])  # type: ignore[misc]


def _plan_into(call: Any) -> None:
    plan_matmul(Matmul(*call[1:]), call.out)


_ARGUMENTS = (
    f"Tensor values, {PATTERN_SCHEMA}, Tensor dense, bool transpose, bool column_major, "
    "Tensor? bias, str? activation, Tensor? residual, str? backend"
)
_matmul = Operator(
    f"sparse_matmul({_ARGUMENTS}) -> Tensor",
    Matmul,
    Planned(plan_matmul, product_hint),
    lambda call: allocate(call.pattern, call.dense, call.transpose, call.column_major),
    wires={"pattern": PATTERN},
    save=_save_matmul,
    gradient=_matmul_gradient,
    broadcasts=("values", "dense", "residual"),
)
_matmul_into = Operator(
    f"sparse_matmul_into(Tensor(a!) out, {_ARGUMENTS}) -> ()",
    _MatmulInto,
    Planned(_plan_into, product_hint),
    lambda call: None,
    wires={"pattern": PATTERN},
    tags=(torch.Tag.needs_exact_strides,),
)
_sampled = Operator(
    f"sampled_product(Tensor a, Tensor b, {PATTERN_SCHEMA}, str? backend) -> Tensor",
    Sampled,
    Planned(plan_sampled, lambda call: (id(call.pattern), call.a.shape)),
    allocate_values,
    wires={"pattern": PATTERN},
    save=_save_sampled,
    gradient=_sampled_gradient,
    broadcasts=("a", "b"),
)

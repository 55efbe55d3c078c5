"""The ``sparsa::softmax_lines`` op, over the stored entries of each row or column, and its gradient's op.

A back end is a module with ``forward(values, pattern, log, columns, out)`` and ``backward(grad, result, pattern, log,
columns, out)``. Every tensor is a contiguous ``(batch, nnz, b, b)``, and none is empty.
"""

from typing import Any

from torch import Tensor

from sparsa.kernels.pattern_ops import (
    PATTERN_SCHEMA,
    backend_module,
    check_values,
    define,
    on_pattern,
    pattern_arguments,
)
from sparsa.kernels.reduce.op import reduce_lines, spread_lines
from sparsa.pattern import Pattern


def softmax_lines(values: Tensor, pattern: Pattern, log: bool, columns: bool, backend: str | None = None) -> Tensor:
    """The softmax of each row of values ``(*batch, nnz, b, b)``, or of each column; with `log`, its logarithm."""
    return _softmax(values, *pattern_arguments(pattern), log, columns, backend)


def _allocate(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


def _flat(values: Tensor) -> Tensor:
    values = values.contiguous()
    return values if values.ndim == 4 else values.view(-1, *values.shape[-3:])


@on_pattern
def _run(values: Tensor, pattern: Pattern, log: bool, columns: bool, backend: str | None) -> Tensor:
    check_values(values, pattern)
    if not values.is_floating_point():
        raise TypeError(f"softmax needs floating-point values, got {values.dtype}")
    module, out = backend_module("softmax", "softmax", values, backend), _allocate(values)
    if out.numel():
        module.forward(_flat(values), pattern, log, columns, _flat(out))
    return out


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[1:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(grad, *ctx.saved_tensors, *ctx.options), *[None] * 9


@on_pattern
def _run_gradient(
    grad: Tensor, result: Tensor, pattern: Pattern, log: bool, columns: bool, backend: str | None
) -> Tensor:
    check_values(result, pattern)
    if (grad.shape, grad.dtype, grad.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"the gradient must be {tuple(result.shape)}, {result.dtype}, on {result.device}; "
            f"got {tuple(grad.shape)}, {grad.dtype}, on {grad.device}"
        )
    module, out = backend_module("softmax", "softmax", result, backend), _allocate(result)
    if out.numel():
        module.backward(_flat(grad), _flat(result), pattern, log, columns, _flat(out))
    return out


def _save_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _second_derivative(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
    grad, result, *indices = ctx.saved_tensors
    shape, size, log, columns, backend = ctx.options
    pattern = Pattern._wrap(indices, shape, size)

    def line_sums(values: Tensor) -> Tensor:
        sums = reduce_lines(values, pattern, "sum", columns, backend)
        return spread_lines(sums.to(values.dtype), pattern, columns, backend)

    if log:
        weighted = outer * result.exp()
        of_grad, of_result = outer - line_sums(weighted), -weighted * line_sums(grad)
    else:
        totals = line_sums(outer * result)
        of_grad, of_result = result * (outer - totals), outer * (grad - line_sums(grad * result)) - grad * totals
    return of_grad, of_result, *[None] * 9


_OPTIONS = f"{PATTERN_SCHEMA}, bool log, bool columns, str? backend"
_softmax = define(f"softmax_lines(Tensor values, {_OPTIONS}) -> Tensor", _run, _allocate, _save, _backward)
_gradient = define(
    f"softmax_lines_backward(Tensor grad, Tensor result, {_OPTIONS}) -> Tensor",
    _run_gradient,
    _allocate,
    _save_gradient,
    _second_derivative,
)

"""The ``sparsa::reduce_lines`` op, over the stored entries of each row or column, and ``sparsa::spread_lines``.

A back end is a module with ``reduce(values, pattern, kind, columns, out)`` and ``spread(numbers, pattern, columns,
out)``. Values are ``(batch, nnz, b, b)`` and numbers ``(batch, leads, lines)``, all contiguous and none empty.
"""

import math
from typing import Any

from torch import Tensor

from sparsa.kernels.pattern_ops import (
    PATTERN_SCHEMA,
    backend_module,
    check_values,
    define,
    on_pattern,
    pattern_arguments,
    wide_dtype,
)
from sparsa.kernels.reduce.reference import KINDS, neutral_of
from sparsa.pattern import Pattern


def reduce_lines(values: Tensor, pattern: Pattern, kind: str, columns: bool, backend: str | None = None) -> Tensor:
    """One number for each row, ``(*batch, *lead, M)``, or for each column. Half types give float32.

    `kind` is "sum", "amax" or "logsumexp", and `values` is ``(*batch, nnz, b, b)``.
    """
    return _reduce(values, *pattern_arguments(pattern), kind, columns, backend)


def spread_lines(numbers: Tensor, pattern: Pattern, columns: bool, backend: str | None = None) -> Tensor:
    """Values in which each stored entry holds its row's number, or its column's: the adjoint of a sum."""
    return _spread(numbers, *pattern_arguments(pattern), columns, backend)


def _allocate_numbers(values: Tensor, *arguments: Any) -> Tensor:
    shape, _, _, columns, _ = arguments[4:]
    extent = shape[-1 if columns else -2]
    return values.new_empty((*values.shape[:-3], *shape[:-2], extent), dtype=wide_dtype(values.dtype))


@on_pattern
def _run_reduce(values: Tensor, pattern: Pattern, kind: str, columns: bool, backend: str | None) -> Tensor:
    check_values(values, pattern)
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, got {kind!r}")
    module = backend_module("reduce", kind, values, backend)
    out = _allocate_numbers(values, *pattern_arguments(pattern), kind, columns, backend)
    if values.numel() == 0:
        return out.fill_(neutral_of(kind, out.dtype))
    flat = values.contiguous().view(-1, *values.shape[-3:])
    module.reduce(flat, pattern, kind, columns, out.view(len(flat), -1, out.shape[-1]))
    return out


def _save_reduce(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, *indices, ctx.shape, ctx.block_size, ctx.kind, ctx.columns, ctx.backend = inputs
    ctx.dtype = values.dtype
    ctx.save_for_backward(None if ctx.kind == "sum" else values, output if ctx.kind == "amax" else None, *indices)


def _reduce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    # Softmax's second derivative is made of sums, so one of the two must be imported late.
    from sparsa.kernels.softmax.op import softmax_lines

    values, result, *indices = ctx.saved_tensors
    pattern = Pattern._wrap(indices, ctx.shape, ctx.block_size)

    def spread(numbers: Tensor) -> Tensor:
        return spread_lines(numbers.to(ctx.dtype), pattern, ctx.columns, ctx.backend)

    if ctx.kind == "sum":
        gradient = spread(grad)
    elif ctx.kind == "logsumexp":
        gradient = spread(grad) * softmax_lines(values, pattern, False, ctx.columns, ctx.backend)
    else:  # Ties share the gradient equally, as in torch.amax.
        winners = (values == spread(result.detach())).to(ctx.dtype)
        ties = reduce_lines(winners, pattern, "sum", ctx.columns, ctx.backend)
        gradient = spread(grad / ties.clamp(min=1)) * winners
    return gradient, *[None] * 9


def _allocate_values(numbers: Tensor, *arguments: Any) -> Tensor:
    _, column_indices, _, _, shape, size, _, _ = arguments
    return numbers.new_empty((*numbers.shape[: numbers.ndim + 1 - len(shape)], column_indices.shape[0], size, size))


@on_pattern
def _run_spread(numbers: Tensor, pattern: Pattern, columns: bool, backend: str | None) -> Tensor:
    wanted = (*pattern.shape[:-2], pattern.shape[-1 if columns else -2])
    if numbers.shape[-len(wanted) :] != wanted or numbers.device != pattern.device:
        raise ValueError(
            f"numbers must end in {wanted} and be on {pattern.device}, got {tuple(numbers.shape)} on {numbers.device}"
        )
    module = backend_module("reduce", "sum", numbers, backend)
    out = _allocate_values(numbers, *pattern_arguments(pattern), columns, backend)
    if out.numel():
        flat = numbers.contiguous().view(-1, math.prod(wanted[:-1]), wanted[-1])
        module.spread(flat, pattern, columns, out.view(-1, *out.shape[-3:]))
    return out


def _save_spread(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *indices, ctx.shape, ctx.block_size, ctx.columns, ctx.backend = inputs
    ctx.save_for_backward(*indices)


def _spread_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sums = _reduce(grad, *ctx.saved_tensors, ctx.shape, ctx.block_size, "sum", ctx.columns, ctx.backend)
    return sums.to(grad.dtype), *[None] * 8


_reduce = define(
    f"reduce_lines(Tensor values, {PATTERN_SCHEMA}, str kind, bool columns, str? backend) -> Tensor",
    _run_reduce,
    _allocate_numbers,
    _save_reduce,
    _reduce_backward,
)
_spread = define(
    f"spread_lines(Tensor numbers, {PATTERN_SCHEMA}, bool columns, str? backend) -> Tensor",
    _run_spread,
    _allocate_values,
    _save_spread,
    _spread_backward,
)

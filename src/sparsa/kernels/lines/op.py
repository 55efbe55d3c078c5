"""The operators over the stored entries of each row or column. Their gradients are made of one another.

`reference.py` has the four functions of a back end. Values are ``(batch, nnz, b, b)`` and numbers ``(batch, leads,
lines)``, all contiguous and none empty.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.common.patterns import PATTERN, PATTERN_SCHEMA, check_values
from sparsa.kernels.common.routing import entry_obstacles, plan_kernel
from sparsa.kernels.lines.reference import KINDS, neutral_of
from sparsa.pattern import Pattern
from sparsa.runtime.ops import Operator
from sparsa.runtime.plan import Planned


def reduce_lines(values: Tensor, pattern: Pattern, kind: str, columns: bool, backend: str | None = None) -> Tensor:
    """One number for each row, ``(*batch, *lead, M)``, or for each column. Half types give float32.

    `kind` is "sum", "amax" or "logsumexp", and `values` is ``(*batch, nnz, b, b)``.
    """
    return _reduce(Reduce(values, pattern, kind, columns, backend))


def spread_lines(numbers: Tensor, pattern: Pattern, columns: bool, backend: str | None = None) -> Tensor:
    """Values in which each stored entry holds its row's number, or its column's: the adjoint of a sum."""
    return _spread(Spread(numbers, pattern, columns, backend))


def softmax_lines(values: Tensor, pattern: Pattern, log: bool, columns: bool, backend: str | None = None) -> Tensor:
    """The softmax of each row of values ``(*batch, nnz, b, b)``, or of each column; with `log`, its logarithm."""
    return _softmax(Softmax(values, pattern, log, columns, backend))


class Reduce(NamedTuple):
    values: Tensor
    pattern: Pattern
    kind: str
    columns: bool
    backend: str | None


class Spread(NamedTuple):
    numbers: Tensor
    pattern: Pattern
    columns: bool
    backend: str | None


class Softmax(NamedTuple):
    values: Tensor
    pattern: Pattern
    log: bool
    columns: bool
    backend: str | None


class SoftmaxBackward(NamedTuple):
    grad: Tensor
    result: Tensor
    pattern: Pattern
    log: bool
    columns: bool
    backend: str | None


def _numbers_shape(call: Reduce | Spread) -> tuple[int, ...]:
    return *call.pattern.shape[:-2], call.pattern.shape[-1 if call.columns else -2]


def _flat(values: Tensor) -> Tensor:
    return values.contiguous().view(math.prod(values.shape[:-3]), *values.shape[-3:])


def _flat_numbers(numbers: Tensor, call: Reduce | Spread) -> Tensor:
    return numbers.contiguous().view(-1, math.prod(call.pattern.shape[:-2]), numbers.shape[-1])


def _allocate_numbers(call: Reduce) -> Tensor:
    return call.values.new_empty((*call.values.shape[:-3], *_numbers_shape(call)), dtype=wide_dtype(call.values.dtype))


def _allocate_values(call: Spread) -> Tensor:
    batch, size = call.numbers.shape[: 1 - len(call.pattern.shape)], call.pattern.block_size
    return call.numbers.new_empty((*batch, call.pattern.nnz, size, size))


def _plan_reduce(call: Reduce) -> Tensor:
    values, pattern, kind, columns, backend = call
    check_values(values, pattern)
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, got {kind!r}")
    if kind != "sum" and values.dtype.is_complex:
        raise TypeError(f"{kind} needs real values, got {values.dtype}")
    out = _allocate_numbers(call)
    if values.numel() == 0:
        return out.fill_(neutral_of(kind, out.dtype))
    arguments = _flat(values), pattern, kind, columns, _flat_numbers(out, call)
    plan_kernel(kind, "lines.reduce", backend, entry_obstacles(values.dtype, pattern.block_size), *arguments)
    return out


def _plan_spread(call: Spread) -> Tensor:
    (numbers, pattern, columns, backend), wanted = call, _numbers_shape(call)
    if numbers.shape[-len(wanted) :] != wanted or numbers.device != pattern.device:
        raise ValueError(
            f"numbers must end in {wanted} and be on {pattern.device}, got {tuple(numbers.shape)} on {numbers.device}"
        )
    out = _allocate_values(call)
    if out.numel():
        arguments = _flat_numbers(numbers, call), pattern, columns, _flat(out)
        plan_kernel("sum", "lines.spread", backend, entry_obstacles(out.dtype, pattern.block_size), *arguments)
    return out


def _plan_softmax(call: Softmax) -> Tensor:
    return _plan_like_values("lines.softmax", call, call.values)


def _plan_softmax_backward(call: SoftmaxBackward) -> Tensor:
    grad, result = call.grad, call.result
    if (grad.shape, grad.dtype, grad.device) != (result.shape, result.dtype, result.device):
        raise ValueError(
            f"the gradient must be {tuple(result.shape)}, {result.dtype}, on {result.device}; "
            f"got {tuple(grad.shape)}, {grad.dtype}, on {grad.device}"
        )
    return _plan_like_values("lines.softmax_backward", call, grad, result)


def _plan_like_values(function: str, call: Softmax | SoftmaxBackward, *inputs: Tensor) -> Tensor:
    if not inputs[0].is_floating_point():
        raise TypeError(f"softmax needs floating-point values, got {inputs[0].dtype}")
    check_values(inputs[0], call.pattern)
    out = inputs[0].new_empty(inputs[0].shape)
    if out.numel():
        arguments = *map(_flat, inputs), call.pattern, call.log, call.columns, _flat(out)
        plan_kernel("softmax", function, call.backend, entry_obstacles(out.dtype, call.pattern.block_size), *arguments)
    return out


def _save_lines(ctx: Any, call: Reduce | Spread | Softmax | SoftmaxBackward, _: Tensor) -> None:
    ctx.pattern, ctx.columns, ctx.backend = call.pattern, call.columns, call.backend


def _sums(ctx: Any, values: Tensor) -> Tensor:
    return reduce_lines(values, ctx.pattern, "sum", ctx.columns, ctx.backend)


def _spread_as(ctx: Any, numbers: Tensor) -> Tensor:
    return spread_lines(numbers.to(ctx.dtype), ctx.pattern, ctx.columns, ctx.backend)


def _save_reduce(ctx: Any, call: Reduce, result: Tensor) -> None:
    _save_lines(ctx, call, result)
    ctx.kind, ctx.dtype = call.kind, call.values.dtype
    ctx.save_for_backward(None if call.kind == "sum" else call.values, result if call.kind == "amax" else None)


def _reduce_gradient(ctx: Any, _: Reduce, grad: Tensor) -> dict[str, Tensor]:
    values, result = ctx.saved_tensors
    if ctx.kind == "sum":
        return {"values": _spread_as(ctx, grad)}
    if ctx.kind == "logsumexp":
        return {"values": _spread_as(ctx, grad) * softmax_lines(values, ctx.pattern, False, ctx.columns, ctx.backend)}
    winners = (values == _spread_as(ctx, result.detach())).to(ctx.dtype)  # Ties share equally, as in torch.amax.
    return {"values": _spread_as(ctx, grad / _sums(ctx, winners).clamp(min=1)) * winners}


def _save_softmax(ctx: Any, call: Softmax | SoftmaxBackward, result: Tensor) -> None:
    _save_lines(ctx, call, result)
    ctx.log, ctx.dtype = call.log, result.dtype
    ctx.save_for_backward(*([result] if isinstance(call, Softmax) else [call.grad, call.result]))


def _softmax_gradient(ctx: Any, _: Softmax, grad: Tensor) -> dict[str, Tensor]:
    (result,) = ctx.saved_tensors
    return {"values": _softmax_backward(SoftmaxBackward(grad, result, ctx.pattern, ctx.log, ctx.columns, ctx.backend))}


def _second_derivative(ctx: Any, _: SoftmaxBackward, outer: Tensor) -> dict[str, Tensor]:
    grad, result = ctx.saved_tensors

    def line_sums(values: Tensor) -> Tensor:
        return _spread_as(ctx, _sums(ctx, values))

    if ctx.log:
        weighted = outer * result.exp()
        return {"grad": outer - line_sums(weighted), "result": -weighted * line_sums(grad)}
    totals = line_sums(outer * result)
    return {"grad": result * (outer - totals), "result": outer * (grad - line_sums(grad * result)) - grad * totals}


_LINES = "bool columns, str? backend"
_reduce: Operator[Reduce] = Operator(
    f"reduce_lines(Tensor values, {PATTERN_SCHEMA}, str kind, {_LINES}) -> Tensor",
    Reduce,
    Planned(_plan_reduce, lambda call: (call.values.dtype, call.pattern.block_size, call.kind, call.columns)),
    _allocate_numbers,
    wires={"pattern": PATTERN},
    save=_save_reduce,
    gradient=_reduce_gradient,
    broadcasts=["values"],
)
_spread: Operator[Spread] = Operator(
    f"spread_lines(Tensor numbers, {PATTERN_SCHEMA}, {_LINES}) -> Tensor",
    Spread,
    Planned(_plan_spread, lambda call: (call.numbers.dtype, call.pattern.block_size, call.columns)),
    _allocate_values,
    wires={"pattern": PATTERN},
    save=_save_lines,
    gradient=lambda ctx, _, grad: {"numbers": _sums(ctx, grad).to(grad.dtype)},
    broadcasts=["numbers"],
)
_softmax: Operator[Softmax] = Operator(
    f"softmax_lines(Tensor values, {PATTERN_SCHEMA}, bool log, {_LINES}) -> Tensor",
    Softmax,
    Planned(_plan_softmax, lambda call: (call.values.dtype, call.pattern.block_size, call.log, call.columns)),
    lambda call: call.values.new_empty(call.values.shape),
    wires={"pattern": PATTERN},
    save=_save_softmax,
    gradient=_softmax_gradient,
    broadcasts=["values"],
)
_softmax_backward: Operator[SoftmaxBackward] = Operator(
    f"softmax_lines_backward(Tensor grad, Tensor result, {PATTERN_SCHEMA}, bool log, {_LINES}) -> Tensor",
    SoftmaxBackward,
    Planned(_plan_softmax_backward, lambda call: (call.grad.dtype, call.pattern.block_size, call.log, call.columns)),
    lambda call: call.grad.new_empty(call.grad.shape),
    wires={"pattern": PATTERN},
    save=_save_softmax,
    gradient=_second_derivative,
    broadcasts=["grad", "result"],
)

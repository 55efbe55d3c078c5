"""The operations of the expression language, each with its meaning in PyTorch and in Triton.

The operands of an operation share one dtype. Narrow integers and half precision occur only in leaves and in casts.
Integers wrap around, and a divisor of 0 counts as 1.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

INTEGERS = (torch.int32, torch.int64)
FLOATS = (torch.float32, torch.float64)
NUMBERS = (*INTEGERS, *FLOATS)
BITS = (torch.bool, *INTEGERS)
# Saved masks hold positions in this tuple.
DTYPES = (torch.bool, *NUMBERS, torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16)


class Operation(NamedTuple):
    code: int  # Saved masks hold it.
    arity: int
    dtypes: tuple[torch.dtype, ...]  # of the operands
    torch: Callable[..., Any]
    triton: str  # of the operands {a}, {b} and {c}, which have {bits} bits
    special: dict[Any, str] = {}  # noqa: RUF012  (what replaces `triton` for some dtypes)
    compares: bool = False


def _division(divide: Callable[[Any, Any], Any], by_minus_one: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    def guarded(a: Any, b: Any) -> Any:
        if type(b) is Tensor and b.ndim == 0 and b.is_cpu and b.item() > 0:
            return divide(a, b)
        # The least integer over -1 traps on x86.
        return torch.where(b == -1, by_minus_one(a), divide(a, torch.where((b == 0) | (b == -1), 1, b)))

    return guarded


def look_up(table: Any, indices: tuple[Any, ...]) -> Any:
    """`table[indices]`, where an index that is out of range names the nearest end."""
    return table[tuple(index.clamp(-size, size - 1) for index, size in zip(indices, table.shape, strict=True))]


def _truncated(a: Any, b: Any) -> Any:
    return torch.div(a, b, rounding_mode="trunc")


# Triton's `//` and `%` truncate.
_DIVISOR = "tl.where(({b} == 0) | ({b} == -1), 1, {b})"
_REST = f"({{a}} % {_DIVISOR})"
_QUOTIENT = f"tl.where({{b}} == -1, 0 - {{a}}, {{a}} // {_DIVISOR})"
_ROUNDED_UP = f"(({_REST} != 0) & (({_REST} ^ {{b}}) < 0))"
_SHIFTS = "({b} >= 0) & ({b} < {bits})"
# A product plus a zero that the compiler cannot see is not fused with the sum that follows it.
_PRODUCT = dict.fromkeys(FLOATS, "tl.fma({a}, {b}, minus_zero.to({a}.dtype))")
_FRACTION = "({a} - tl.floor({a}))"
_ODD = "(tl.floor(tl.floor({a}) * 0.5) * 2 != tl.floor({a}))"
_ROUND = f"tl.where(({_FRACTION} > 0.5) | (({_FRACTION} == 0.5) & {_ODD}), tl.ceil({{a}}), tl.floor({{a}}))"
_TANH = (
    "tl.where(tl.abs({a}) < {small}, {a} - {a} * {a} * {a} * (5 - 2 * {a} * {a}) / 15, 1 - 2 / (tl.exp(2 * {a}) + 1))"
)


def _extreme(name: str) -> tuple[str, dict[Any, str]]:
    return f"tl.{name}({{a}}, {{b}})", dict.fromkeys(FLOATS, f"tl.{name}({{a}}, {{b}}, tl.PropagateNan.ALL)")


OPERATIONS = {
    "add": Operation(16, 2, NUMBERS, operator.add, "{a} + {b}"),
    "sub": Operation(17, 2, NUMBERS, operator.sub, "{a} - {b}"),
    "mul": Operation(18, 2, NUMBERS, operator.mul, "{a} * {b}", _PRODUCT),
    "div": Operation(19, 2, FLOATS, torch.div, "{a} / {b}", {torch.float32: "tl.div_rn({a}, {b})"}),
    "floor_divide": Operation(
        20, 2, INTEGERS, _division(torch.floor_divide, torch.neg), f"{_QUOTIENT} - {_ROUNDED_UP}.to({{a}}.dtype)"
    ),
    "remainder": Operation(
        21, 2, INTEGERS, _division(torch.remainder, torch.zeros_like), f"{_REST} + tl.where({_ROUNDED_UP}, {{b}}, 0)"
    ),
    "trunc_divide": Operation(22, 2, INTEGERS, _division(_truncated, torch.neg), _QUOTIENT),
    "fmod": Operation(23, 2, INTEGERS, _division(torch.fmod, torch.zeros_like), _REST),
    "lshift": Operation(24, 2, INTEGERS, operator.lshift, f"tl.where({_SHIFTS}, {{a}} << ({{b}} & ({{bits}} - 1)), 0)"),
    "rshift": Operation(25, 2, INTEGERS, operator.rshift, f"{{a}} >> tl.where({_SHIFTS}, {{b}}, {{bits}} - 1)"),
    "and": Operation(26, 2, BITS, operator.and_, "{a} & {b}"),
    "or": Operation(27, 2, BITS, operator.or_, "{a} | {b}"),
    "xor": Operation(28, 2, BITS, operator.xor, "{a} ^ {b}"),
    "invert": Operation(29, 1, BITS, operator.invert, "~{a}"),
    "eq": Operation(30, 2, NUMBERS, operator.eq, "{a} == {b}", compares=True),
    "ne": Operation(31, 2, NUMBERS, operator.ne, "{a} != {b}", compares=True),
    "lt": Operation(32, 2, NUMBERS, operator.lt, "{a} < {b}", compares=True),
    "le": Operation(33, 2, NUMBERS, operator.le, "{a} <= {b}", compares=True),
    "where": Operation(34, 3, (torch.bool, *NUMBERS), torch.where, "tl.where({a}, {b}, {c})"),  # `a` is a bool
    "minimum": Operation(35, 2, NUMBERS, torch.minimum, *_extreme("minimum")),
    "maximum": Operation(36, 2, NUMBERS, torch.maximum, *_extreme("maximum")),
    "abs": Operation(37, 1, NUMBERS, torch.abs, "tl.abs({a})"),
    "floor": Operation(38, 1, FLOATS, torch.floor, "tl.floor({a})"),
    "ceil": Operation(39, 1, FLOATS, torch.ceil, "tl.ceil({a})"),
    "round": Operation(40, 1, FLOATS, torch.round, _ROUND),
    "sqrt": Operation(41, 1, FLOATS, torch.sqrt, "tl.sqrt({a})", {torch.float32: "tl.sqrt_rn({a})"}),
    "exp": Operation(42, 1, FLOATS, torch.exp, "tl.exp({a})"),
    "exp2": Operation(43, 1, FLOATS, torch.exp2, "tl.exp2({a})"),
    "log": Operation(44, 1, FLOATS, torch.log, "tl.log({a})"),
    "log2": Operation(45, 1, FLOATS, torch.log2, "tl.log2({a})"),
    "tanh": Operation(
        46, 1, FLOATS, torch.tanh, _TANH.replace("{small}", "0.125"), {torch.float64: _TANH.replace("{small}", "0.005")}
    ),
    "erf": Operation(47, 1, FLOATS, torch.erf, "tl.erf({a})"),
    "sin": Operation(48, 1, FLOATS, torch.sin, "tl.sin({a})"),
    "cos": Operation(49, 1, FLOATS, torch.cos, "tl.cos({a})"),
}

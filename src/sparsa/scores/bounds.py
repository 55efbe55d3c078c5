"""Interval arithmetic: from an expression, the nodes that bound it over a rectangle of queries and keys.

They are nodes of the same language, so the host and the GPU run the same rules. Bounds may be loose, but are never
wrong. An interval that says nothing is the whole dtype, or a pair of NaN for floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from sparsa.scores.expression import Expression, Node
from sparsa.scores.operations import OPERATIONS

# Libraries differ in the last bits of these functions, and need not be monotonic in them.
_APPROXIMATE = ("exp", "exp2", "log", "log2", "tanh", "erf", "sin", "cos")
_SLACK = 2.0**-14


class Bounds(NamedTuple):
    """Two more leaves occur here. A `constant` is its slot. A `bound` with the slot `(n, 0 or 1)` is the least or the
    greatest value of the expression's node `n`, which the caller supplies."""

    nodes: tuple[Node, ...]
    some: int  # whether the result may be true in the rectangle
    every: int  # whether it surely is throughout


class _Symbol:
    """A node of the bounds, with Python's operators. Equal nodes are one object."""

    def __init__(self, known: dict[Any, _Symbol], node: Node) -> None:
        self.known, self.node, self.dtype, self.index = known, node, node.dtype, len(known)

    def constant(self, value: Any) -> _Symbol:
        return value if isinstance(value, _Symbol) else _symbol(self.known, Node("constant", self.dtype, (), value))

    def to(self, dtype: torch.dtype) -> _Symbol:
        return self if dtype is self.dtype else _symbol(self.known, Node("cast", dtype, (self.index,)))

    def __call__(self, op: str, *others: Any) -> _Symbol:
        args = self.index, *(self.constant(x).index for x in others)
        return _symbol(self.known, Node(op, torch.bool if OPERATIONS[op].compares else self.dtype, args))

    def __and__(self, other: Any) -> _Symbol:
        return self("and", other)

    def __or__(self, other: Any) -> _Symbol:
        return self("or", other)

    def __invert__(self) -> _Symbol:
        return self("invert")

    def __lt__(self, other: Any) -> _Symbol:
        return self("lt", other)

    def __le__(self, other: Any) -> _Symbol:
        return self("le", other)

    def __gt__(self, other: Any) -> _Symbol:
        return self.constant(other) < self

    def __ge__(self, other: Any) -> _Symbol:
        return self.constant(other) <= self


Interval = tuple[_Symbol, _Symbol]


def _symbol(known: dict[Any, _Symbol], node: Node) -> _Symbol:
    return known.get(node) or known.setdefault(node, _Symbol(known, node))


def _where(condition: _Symbol, a: _Symbol, b: Any) -> _Symbol:
    return _symbol(a.known, Node("where", a.dtype, (condition.index, a.index, a.constant(b).index)))


def _limits(dtype: torch.dtype) -> tuple[Any, Any]:
    if dtype.is_floating_point:
        return math.nan, math.nan
    return (False, True) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _provided(condition: _Symbol, interval: Interval) -> Interval:
    """The interval where the condition holds, and elsewhere the one that says nothing."""
    least, greatest = _limits(interval[0].dtype)
    return _where(condition, interval[0], least), _where(condition, interval[1], greatest)


def _all(conditions: Iterable[_Symbol]) -> _Symbol:
    return functools.reduce(_Symbol.__and__, dict.fromkeys(conditions))


def _finite(*intervals: Interval) -> _Symbol:
    return _all(end("abs") < math.inf for interval in intervals for end in interval)


def _hull(values: Iterable[_Symbol]) -> Interval:
    values = list(dict.fromkeys(values))
    if values[0].dtype is torch.bool:
        return _all(values), functools.reduce(_Symbol.__or__, values)
    lo, hi = (functools.reduce(lambda x, y, op=op: x(op, y), values) for op in ("minimum", "maximum"))  # type: ignore[misc]
    return lo, hi


def _corners(op: str, a: Interval, b: Interval) -> Interval:
    return _hull(x(op, y) for x in a for y in b)


def _rising(op: str, *operands: Interval) -> Interval:
    lo, hi = (ends[0](op, *ends[1:]) for ends in zip(*operands, strict=True))
    return lo, hi


def _sum(op: str, a: Interval, b: Interval) -> Interval:
    b = b if op == "add" else (b[1], b[0])
    result = _rising(op, a, b)
    if a[0].dtype.is_floating_point:  # Rounding is monotonic.
        return _provided(_finite(a, b), result)
    ends = zip(a, b, result, strict=True)
    wraps = [(total < x if op == "add" else total > x)("xor", y < 0) for x, y, total in ends]
    return _provided(~(wraps[0] | wraps[1]), result)


def _product(op: str, a: Interval, b: Interval) -> Interval:
    if a[0].dtype.is_floating_point:
        return _provided(_finite(a, b), _corners(op, a, b))
    x, y = (_hull(end.to(torch.float32)("abs") for end in interval)[1] for interval in (a, b))
    return _provided(x("mul", y) < 0.99 * _limits(a[0].dtype)[1], _corners(op, a, b))


def _quotient(op: str, a: Interval, b: Interval) -> Interval:
    valid = _finite(a, b) & ((b[0] > 0) | (b[1] < 0)) if op == "div" else (b[0] > 0) | (b[1] < -1)
    return _provided(valid, _corners(op, a, b))


def _remainder(op: str, a: Interval, b: Interval) -> Interval:
    one_period = b[0]("eq", b[1]) & a[0]("floor_divide", b[0])("eq", a[1]("floor_divide", b[0]))
    lo, hi = _where(one_period, a[0](op, b[0]), 0), _where(one_period, a[1](op, b[0]), b[1]("sub", 1))
    return _provided(b[0] > 0 if op == "remainder" else (b[0] > 0) & (a[0] >= 0), (lo, hi))


def _shift(op: str, a: Interval, b: Interval) -> Interval:
    fits = [end(op, b[1])("rshift", b[1])("eq", end) for end in a] if op == "lshift" else []
    return _provided(_all([b[0] >= 0, *fits]), _corners(op, a, b))


def _varying_bits(a: Interval) -> _Symbol:
    """All bits from the highest one in which the ends differ."""
    if a[0] is a[1]:
        return a[0].constant(0)
    bits = a[0]("xor", a[1])
    for shift in (1, 2, 4, 8, 16, 32)[: 5 if bits.dtype is torch.int32 else 6]:
        bits = bits | bits("rshift", shift)
    return bits


def _bitwise(op: str, a: Interval, b: Interval) -> Interval:
    if a[0].dtype is torch.bool:
        return _corners(op, a, b) if op == "xor" else _rising(op, a, b)
    of_a, of_b = _varying_bits(a), _varying_bits(b)
    varying = of_a | of_b
    if op == "xor":
        return _provided(varying >= 0, (a[0](op, b[0]) & ~varying, a[0](op, b[0]) | varying))
    return _provided(varying >= 0, _rising(op, (a[0] & ~of_a, a[0] | of_a), (b[0] & ~of_b, b[0] | of_b)))


def _comparison(op: str, a: Interval, b: Interval) -> Interval:
    # Each test that decides a rectangle is false for NaN.
    if op in ("lt", "le"):
        return a[1](op, b[0]), ~b[1]("le" if op == "lt" else "lt", a[0])
    same, apart = (a[1] <= b[0]) & (b[1] <= a[0]), (a[1] < b[0]) | (b[1] < a[0])
    return (same, ~apart) if op == "eq" else (apart, ~same)


def _choice(op: str, condition: Interval, a: Interval, b: Interval) -> Interval:
    lo, hi = (
        _where(condition[0], a[end], _where(condition[1], _hull([a[end], b[end]])[end], b[end])) for end in (0, 1)
    )
    return lo, hi


def _magnitude(op: str, a: Interval) -> Interval:
    lo, hi = _hull(end(op) for end in a)
    return _provided(lo >= 0, (_where(~((a[0] < 0) & (a[1] > 0)), lo, 0), hi))  # The least integer stays negative.


def _function(op: str, a: Interval) -> Interval:
    if op in ("sin", "cos"):
        return _provided(_finite(a), (a[0].constant(-1 - _SLACK), a[0].constant(1 + _SLACK)))
    lo, hi = _rising(op, a)
    if op in _APPROXIMATE:
        below, above = (end("abs")("mul", _SLACK)("add", 1e-30) for end in (lo, hi))
        lo, hi = lo("sub", below), hi("add", above)
    return _provided(lo <= hi, (lo, hi))


def _cast(a: Interval, dtype: torch.dtype) -> Interval:
    source, result = a[0].dtype, (a[0].to(dtype), a[1].to(dtype))
    if dtype.is_floating_point or source is torch.bool:
        return result
    least, greatest = _limits(dtype)
    if source.is_floating_point:
        return _provided((a[0].to(torch.float32) > least) & (a[1].to(torch.float32) < greatest), result)
    if least <= _limits(source)[0] and _limits(source)[1] <= greatest:
        return result
    return _provided((a[0].to(torch.int64) >= least) & (a[1].to(torch.int64) <= greatest), result)


_RULES: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("add", "sub"), _sum),
    "mul": _product,
    **dict.fromkeys(("div", "floor_divide", "trunc_divide"), _quotient),
    **dict.fromkeys(("remainder", "fmod"), _remainder),
    **dict.fromkeys(("lshift", "rshift"), _shift),
    **dict.fromkeys(("and", "or", "xor"), _bitwise),
    "invert": lambda op, a: (~a[1], ~a[0]),
    **dict.fromkeys(("eq", "ne", "lt", "le"), _comparison),
    "where": _choice,
    **dict.fromkeys(("minimum", "maximum", "floor", "ceil", "round"), _rising),
    "abs": _magnitude,
    **dict.fromkeys(("sqrt", *_APPROXIMATE), _function),
}


@functools.lru_cache(256)
def bounds_of(expression: Expression, supplied: frozenset[int] = frozenset()) -> Bounds:
    """The caller supplies the bounds of the raw indices, of the terms, and of the nodes `supplied`."""
    known: dict[Any, _Symbol] = {}
    intervals: list[Interval] = []
    for n, node in enumerate(expression.nodes):
        operands = [intervals[arg] for arg in node.args]
        at_lowest = node._replace(args=tuple(lo.index for lo, _ in operands))
        if n in supplied or node.op in ("i", "j", "query", "key"):
            lo, hi = (_symbol(known, Node("bound", node.dtype, (), (n, end))) for end in (0, 1))
        elif node.op not in _APPROXIMATE and all(lo is hi for lo, hi in operands):
            lo = hi = _symbol(known, at_lowest)
        elif node.op == "lookup":
            value = _symbol(known, at_lowest)
            lo, hi = _provided(_all(lo("eq", hi) for lo, hi in operands if lo is not hi), (value, value))
        elif node.op == "cast":
            lo, hi = _cast(operands[0], node.dtype)
        else:
            lo, hi = _RULES[node.op](node.op, *operands)
        intervals.append((lo, hi))
    return Bounds(tuple(known), intervals[-1][1].index, intervals[-1][0].index)

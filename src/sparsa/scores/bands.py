"""Finds the factors of a traced function that only bound `j - i`."""

import functools
import math
from typing import Any

from sparsa.scores.operations import INTEGERS
from sparsa.scores.scalars import BOOL, Scalar, operate


def without_band(result: Scalar) -> tuple[Any, Any, Scalar | None]:
    """`(lo, hi, rest)`, such that the result is `lo <= j - i <= hi` and `rest`. An end may be infinite."""
    lo, hi, rest, pending, seen = -math.inf, math.inf, [], [result], set()
    while pending:
        if (factor := pending.pop()) in seen:
            continue
        seen.add(factor)
        if factor.op == "and":
            pending += factor.args[::-1]
        elif (band := _band(factor)) is None:
            rest.append(factor)
        else:
            lo, hi = max(lo, band[0]), min(hi, band[1])
    return lo, hi, functools.reduce(functools.partial(operate, "and", BOOL), rest) if rest else None


def _band(factor: Scalar) -> tuple[Any, Any] | None:
    if factor.op == "number":
        return (-math.inf, math.inf) if factor.source else (0, -1)
    negated = factor.op == "invert"
    factor = factor.args[0] if negated else factor
    if factor.op not in ("lt", "le", "eq") or factor.args[0].dtype not in INTEGERS or (negated and factor.op == "eq"):
        return None
    small, large = factor.args[::-1] if negated else factor.args
    gap, both_ways = int((factor.op == "lt") != negated), factor.op == "eq"
    if (right := _linear(large)) is None:
        return None
    if small.op == "cast" and not small.wraps and small.args[0].dtype in INTEGERS:
        small = small.args[0]
    if small.op == "abs" and not small.wraps and not both_ways and right[:2] == (0, 0):
        left, least, most = _linear(small.args[0]), gap - right[2], right[2] - gap
        right = 0, 0, 0
    else:
        left, least, most = _linear(small), 0 if both_ways else -math.inf, -gap
    if left is None:
        return None
    of_i, of_j, constant = (x - y for x, y in zip(left, right, strict=True))
    if (of_i, of_j) == (-1, 1):
        return least - constant, most - constant
    return (constant - most, constant - least) if (of_i, of_j) == (1, -1) else None


def _linear(x: Scalar, depth: int = 6) -> Any:
    """The factors of `i` and `j` and the constant, if `x` is their exact sum."""
    if x.op in ("i", "j", "number"):
        return (1, 0, 0) if x.op == "i" else (0, 1, 0) if x.op == "j" else (0, 0, x.source)
    if x.op not in ("add", "sub", "cast") or x.wraps or x.args[0].dtype not in INTEGERS or depth == 0:
        return None
    a, b = _linear(x.args[0], depth - 1), (0, 0, 0) if x.op == "cast" else _linear(x.args[1], depth - 1)
    sign = -1 if x.op == "sub" else 1
    return a and b and (a[0] + sign * b[0], a[1] + sign * b[1], a[2] + sign * b[2])

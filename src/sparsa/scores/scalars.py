"""Nodes while a function is traced, with the range of each integer.

A value of one of PyTorch's dtypes is held in a dtype that operations take: half precision in float32, and an integer in
int32 wherever its range fits. So the expression's shape changes with its numbers only when something outgrows int32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sparsa.scores.operations import DTYPES, OPERATIONS

BOOL, INT32, INT64, FLOAT32, FLOAT64 = torch.bool, torch.int32, torch.int64, torch.float32, torch.float64
HALVES = (torch.float16, torch.bfloat16)
LIMITS = {x: (torch.iinfo(x).min, torch.iinfo(x).max) for x in DTYPES if x is not BOOL and not x.is_floating_point}
_LEAST, _GREATEST = LIMITS[INT32]
_ANY = (-(2**64), 2**64)


class Untraceable(Exception):
    """The expression language cannot say what a function does. The message names the operation."""


class Scalar:
    """A node that holds its arguments, and in `source` its number or its tensor.

    An integer lies in `lo..hi`. `wraps` says that it may differ from the result in unbounded integers.
    """

    __slots__ = ("args", "dtype", "hi", "lo", "op", "source", "wraps")
    lo: int
    hi: int

    def __init__(self, op: str, dtype: torch.dtype, args: Any = (), source: Any = None, span: Any = None) -> None:
        self.op, self.dtype, self.args, self.source, self.wraps = op, dtype, args, source, span is None
        self.lo, self.hi = span or LIMITS.get(dtype, (0, 1))


def number(value: Any, dtype: torch.dtype) -> Scalar:
    """A Python number, converted to `dtype` as PyTorch converts it."""
    if dtype in LIMITS:
        (least, greatest), value = LIMITS[dtype], int(value)
        value = (value - least) % (greatest - least + 1) + least
        return Scalar("number", INT32 if _LEAST <= value <= _GREATEST else INT64, (), value, (value, value))
    if dtype is BOOL or dtype is FLOAT64:
        return Scalar("number", dtype, (), int(bool(value)) if dtype is BOOL else float(value))
    if dtype is FLOAT32 and abs(value) < 1e38:
        return Scalar("number", FLOAT32, (), float(np.float32(value)))
    return Scalar("number", FLOAT32, (), torch.tensor(value, dtype=FLOAT64, device="cpu").to(dtype).item())


def widened(x: Scalar) -> Scalar:
    """A leaf, or the result of a cast, in a dtype that operations take."""
    if x.dtype not in DTYPES:
        raise Untraceable(f"a tensor of {x.dtype}")
    return x if x.dtype is BOOL or x.dtype.itemsize >= 4 else _held_as(x, FLOAT32 if x.dtype in HALVES else INT32)


def _held_as(x: Scalar, dtype: torch.dtype) -> Scalar:
    """For a dtype that has all of an integer's values."""
    if x.dtype is dtype:
        return x
    if x.op == "number" and dtype in LIMITS:
        return Scalar("number", dtype, (), x.source, (x.source, x.source))
    return Scalar("cast", dtype, (x,), None, (x.lo, x.hi))


def converted(x: Scalar, dtype: torch.dtype) -> Scalar:
    """`x.to(dtype)`."""
    if dtype not in DTYPES:
        raise Untraceable(f"a conversion to {dtype}")
    if x.op == "number":
        return number(x.source, dtype)
    if dtype is BOOL:
        return x if x.dtype is BOOL else operate("ne", x.dtype, x, number(0, x.dtype))
    if dtype.is_floating_point:
        x = _held_as(x, FLOAT64 if dtype is FLOAT64 else FLOAT32)
        return widened(Scalar("cast", dtype, (x,))) if dtype in HALVES else x
    if x.dtype.is_floating_point:
        x = Scalar("cast", INT64 if dtype is INT64 else INT32, (x,))
    if LIMITS[dtype][0] <= x.lo and x.hi <= LIMITS[dtype][1]:
        return x if dtype is INT64 and x.dtype is INT64 else _held_as(x, INT32)
    return widened(Scalar("cast", dtype, (x,)))


def _corners(function: Callable[[int, int], int], a: Scalar, b: Scalar) -> tuple[int, int]:
    values = function(a.lo, b.lo), function(a.lo, b.hi), function(a.hi, b.lo), function(a.hi, b.hi)
    return min(values), max(values)


def _magnitude(x: Scalar) -> int:
    return max(-x.lo, x.hi)


def _symmetric(x: Scalar) -> tuple[int, int]:
    return -_magnitude(x), _magnitude(x)


def _bits(a: Scalar, b: Scalar) -> tuple[int, int]:
    reach = 1 << max(a.hi, b.hi, ~a.lo, ~b.lo).bit_length()
    return 0 if min(a.lo, b.lo) >= 0 else -reach, reach - 1


_RANGES: dict[str, Callable[..., tuple[int, int]]] = {
    "add": lambda a, b: (a.lo + b.lo, a.hi + b.hi),
    "sub": lambda a, b: (a.lo - b.hi, a.hi - b.lo),
    "mul": lambda a, b: _corners(operator.mul, a, b),
    "floor_divide": lambda a, b: _corners(operator.floordiv, a, b) if b.lo > 0 else _symmetric(a),
    "trunc_divide": lambda a, b: (min(a.lo, 0), max(a.hi, 0)) if b.lo > 0 else _symmetric(a),
    "remainder": lambda a, b: (0, b.hi - 1) if b.lo > 0 else _symmetric(b),
    "fmod": lambda a, b: _symmetric(b),
    "lshift": lambda a, b: _corners(operator.lshift, a, b) if b.lo >= 0 and b.hi < 64 else _ANY,
    "rshift": lambda a, b: _corners(operator.rshift, a, b) if b.lo >= 0 else (min(a.lo, 0), max(a.hi, 0)),
    "and": lambda a, b: (0, min(x.hi for x in (a, b) if x.lo >= 0)) if max(a.lo, b.lo) >= 0 else _bits(a, b),
    "or": _bits,
    "xor": _bits,
    "invert": lambda a: (~a.hi, ~a.lo),
    "minimum": lambda a, b: (min(a.lo, b.lo), min(a.hi, b.hi)),
    "maximum": lambda a, b: (max(a.lo, b.lo), max(a.hi, b.hi)),
    "where": lambda a, b: (min(a.lo, b.lo), max(a.hi, b.hi)),
    "abs": lambda a: (0, _magnitude(a)),
}
_ON_BOOLS = {"add": "or", "mul": "and", "minimum": "and", "maximum": "or", "ne": "xor"}


def operate(op: str, dtype: torch.dtype, *args: Scalar) -> Scalar:
    """An operation on values of `dtype`. The first operand of `where` is a bool."""
    if dtype is BOOL:
        op = _ON_BOOLS.get(op, op)
        if OPERATIONS[op].compares:
            return operate(op, INT32, *(_held_as(x, INT32) for x in args))
        if op == "and" or op == "or":
            for constant, other in args, args[::-1]:
                if constant.op == "number":
                    return other if constant.source == (op == "and") else constant
    operation, held = OPERATIONS[op], args[-1].dtype
    if held not in operation.dtypes:
        raise Untraceable(f"{op} of {dtype}")
    if dtype not in LIMITS:
        result = Scalar(op, BOOL if operation.compares else held, args)
        return converted(result, dtype) if dtype in HALVES and not operation.compares else result
    condition, args = (args[:1], args[1:]) if op == "where" else ((), args)
    lo, hi = (0, 1) if operation.compares else _RANGES[op](*args)
    narrow = min(lo, args[0].lo, args[-1].lo) >= _LEAST and max(hi, args[0].hi, args[-1].hi) <= _GREATEST
    held = INT32 if narrow or dtype is not INT64 else INT64
    if args[0].dtype is not held or args[-1].dtype is not held:
        args = tuple(_held_as(x, held) for x in args)
    if LIMITS[dtype][0] <= lo and hi <= LIMITS[dtype][1]:
        return Scalar(op, BOOL if operation.compares else held, condition + args, None, (lo, hi))
    result = Scalar(op, held, condition + args)
    return result if held is dtype else converted(result, dtype)

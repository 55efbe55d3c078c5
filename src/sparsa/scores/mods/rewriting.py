"""Exact replacements for nodes that would cost a kernel many instructions for each score."""

from sparsa.scores.mods.program import reciprocal_of
from sparsa.scores.scalars import FLOAT32, INT32, Scalar, number

_EXACT_IN_FLOAT32 = 2**24


def _fits_float(x: Scalar) -> bool:
    return x.dtype is INT32 and x.lo >= -_EXACT_IN_FLOAT32 and x.hi <= _EXACT_IN_FLOAT32


def _as_float(x: Scalar) -> Scalar:
    """Converts the positions, once for each row and column, in place of their difference."""
    if x.op in ("add", "sub", "abs", "minimum", "maximum") and _fits_float(x) and all(map(_fits_float, x.args)):
        return Scalar(x.op, FLOAT32, tuple(map(_as_float, x.args)))
    return Scalar("cast", FLOAT32, (x,))


def rewritten(x: Scalar) -> Scalar:
    if x.op == "cast":
        return _as_float(x.args[0]) if x.dtype is FLOAT32 and _fits_float(x.args[0]) else x
    dividend, divisor = x.args
    if x.dtype is not INT32 or divisor.op != "number" or divisor.source <= 0:
        return x
    quotient = Scalar("quotient", INT32, (dividend, *(number(n, INT32) for n in reciprocal_of(divisor.source))))
    if x.op == "floor_divide":
        return quotient
    return Scalar("sub", INT32, (dividend, Scalar("mul", INT32, (quotient, divisor))))


REWRITTEN = frozenset(("cast", "floor_divide", "remainder"))

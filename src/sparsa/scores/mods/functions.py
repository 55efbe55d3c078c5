"""What a score function may call beyond a mask function: a score need not be rounded just as PyTorch rounds it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sparsa.scores import functions
from sparsa.scores.expression import BOTH
from sparsa.scores.scalars import FLOAT64, Scalar, number
from sparsa.scores.values import Value

_EXACT = functions.FUNCTIONS
_where, _to = _EXACT["where"], _EXACT["to"]


def _call(name: str, *args: Any) -> Any:
    """As nodes, even for a value of one side."""
    return FUNCTIONS[name](*args)


def _has_floats(*operands: Any) -> bool:
    return any(x.dtype.is_floating_point if type(x) is Value else type(x) is float for x in operands)


def _detach(input: Any) -> Value:
    def detached(x: Scalar) -> Scalar:
        return Scalar("detach", x.dtype, (x,)) if x.dtype.is_floating_point else x

    scalars = input.trace.leaves_of(input)
    return Value(input.trace, input.dtype, input.shape, input.side, np.frompyfunc(detached, 1, 1)(scalars))


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """Unlike `maximum`, it passes the whole gradient at a bound."""
    if not _has_floats(input):
        return _EXACT["clamp"](input, min, max)
    input = input if min is None else _where(_call("lt", input, min), min, input)
    return input if max is None else _where(_call("gt", input, max), max, input)


def _widely(function: Callable[[Any, Any], Any], exact: str) -> Callable[[Any, Any], Any]:
    """In float32, a quotient just under a whole number would round up to it."""

    def widened(input: Any, other: Any) -> Any:
        if not _has_floats(input, other):
            return _EXACT[exact](input, other)
        dtype = functions.common_dtype(input, other)
        wide = [_to(_to(x, dtype), FLOAT64) if type(x) is Value else number(x, dtype).source for x in (input, other)]
        return _to(function(*wide), dtype)

    return widened


def _rest(rounding: str, input: Any, other: Any) -> Any:
    return _call("sub", input, _call("mul", _call(rounding, _call("div", input, other)), other))


_floor_divide = _widely(lambda input, other: _call("floor", _call("div", input, other)), "floor_divide")


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    if rounding_mode is None or not _has_floats(input, other):
        return _EXACT["div"](input, other, rounding_mode=rounding_mode)
    return _call(rounding_mode, _call("div", input, other))


def _root(x: Any) -> Any:
    """As in PyTorch, a norm of 0 has the gradient 0."""
    is_zero = _call("eq", x, 0)
    return _where(is_zero, 0, _call("sqrt", _where(is_zero, 1, x)))


def _power(input: Any, exponent: Any) -> Any:
    if type(exponent) is int and 0 <= exponent <= 16:
        result = _to(input) if exponent else _call("add", _call("mul", input, 0), 1)
        for _ in range(exponent - 1):
            result = _call("mul", result, input)
        return result
    if type(input) is int and input == -1 and not _has_floats(exponent):
        return 1 - 2 * (exponent & 1)
    if not _has_floats(input, exponent) or (type(exponent) is not Value and exponent in (1, 2, 3, 0.5, -0.5, -1)):
        return _EXACT["pow"](input, exponent)
    if isinstance(input, int | float):
        if input > 0:
            return _call("exp2", _call("mul", exponent, math.log2(input)))
        dtype = functions.common_dtype(input, exponent)
        input = Value(exponent.trace, dtype, (), BOTH, number(input, dtype))
    # The logarithm of 0 would make gradients NaN.
    is_zero = input == 0
    size = (_where(is_zero, 1, input.abs()).log2() * exponent).exp2()
    sign = _where(input < 0, 1.0, 0.0) * exponent
    signed = _where(sign.floor() != sign, math.nan, size * (1 - 2 * (sign % 2)))
    at_zero = _where(is_zero, 1.0, 0.0) * exponent
    return _where(is_zero & (at_zero != 0), _where(at_zero > 0, 0.0, math.inf), signed)


def _log1p(x: Any) -> Any:
    """The second term puts back what the sum rounded away."""
    total = x + 1
    return total.log() + _where(total.isfinite() & (total > 0), (x - (total - 1)) / total, 0).detach()


def _softplus(x: Any, beta: float = 1, threshold: float = 20) -> Any:
    scaled = x * beta
    return _where(scaled > threshold, x, _log1p(scaled.clamp(max=threshold).exp()) / beta)


def _sigmoid(x: Any) -> Any:
    """No exponential overflows, so that the gradient stays finite."""
    small = _where(x < 0, x, -x).exp()
    return _where(x < 0, small, 1) / (1 + small)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * 0.5 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


def _expm1(x: Any) -> Any:
    return _where(x.abs() < 0.5, (x.clamp(-1, 1) * 0.5).tanh() * (x.exp() + 1), x.exp() - 1)


def _erfc(x: Any) -> Any:
    """From 2 on, `1 - erf` has few digits left, and Laplace's continued fraction is short."""
    far = fraction = x.clamp(min=2)
    for n in range(56 if x.dtype is FLOAT64 else 14, 0, -1):
        fraction = far + _call("div", n / 2, fraction)
    return _where(x > 2, (-far * far).exp() / (fraction * math.sqrt(math.pi)), 1 - x.erf())


def _with_alpha(name: str) -> Callable[..., Any]:
    exact = _EXACT[name]
    return lambda input, other, *, alpha=1: exact(input, other if alpha == 1 else other * alpha)


# These are written with a value's own operators, so they serve only what depends on both sides.
COMPOSED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("sigmoid", "special_expit"), _sigmoid),
    "pow": _power,
    "log1p": _log1p,
    "log10": lambda x: x.log2() * math.log10(2),
    "expm1": _expm1,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "logaddexp": lambda a, b: torch.maximum(a, b) + _log1p((-_where(a == b, 0, a - b).abs()).exp()),
    "gelu": _gelu,
    "silu": lambda x, inplace=False: x * _sigmoid(x),
    "elu": lambda x, alpha=1.0, inplace=False: _where(x > 0, x, alpha * _expm1(x.clamp(max=0))),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: _where(x > 0, x, x * negative_slope),
    "tan": lambda x: x.sin() / x.cos(),
    "sinh": lambda x: (_expm1(x) - _expm1(-x)) * 0.5,
    "cosh": lambda x: (x.exp() + (-x).exp()) * 0.5,
    "erfc": _erfc,
    "lerp": lambda start, end, weight: start + weight * (end - start),
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **_EXACT,
    **{name: _with_alpha(name) for name in ("add", "sub")},
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("floor_divide", "floordiv"), _floor_divide),
    **dict.fromkeys(("remainder", "mod"), _widely(functools.partial(_rest, "floor"), "remainder")),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(functions.NORMS, functools.partial(functions.norm, _root)),
    "fmod": _widely(functools.partial(_rest, "trunc"), "fmod"),
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input, inplace=False: _where(_call("le", input, 0), 0, input),
    "detach": _detach,
}

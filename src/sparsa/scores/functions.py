"""PyTorch's functions as nodes, with its rules for dtypes. Elements of trailing dimensions each get their own nodes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.runtime.torch_private.subclass import outside_tracing
from sparsa.scores.expression import MOST_NODES
from sparsa.scores.operations import FLOATS, OPERATIONS
from sparsa.scores.scalars import BOOL, FLOAT32, HALVES, INT64, Scalar, Untraceable, converted, number, operate
from sparsa.scores.values import Value, replaced, values_in

_PYTHON_DTYPES = {bool: BOOL, int: INT64, float: FLOAT32}
_NUMBER, _NO_DIMENSIONS, _DIMENSIONS = range(3)


@functools.cache
def _promoted(kinds: tuple[tuple[torch.dtype, int], ...], default: torch.dtype) -> torch.dtype:
    with outside_tracing():
        examples: list[Any] = [
            torch.zeros((1,) * (rank == _DIMENSIONS), dtype=dtype, device="cpu") for dtype, rank in kinds
        ]
        operands = [x.item() if kind[1] == _NUMBER else x for x, kind in zip(examples, kinds, strict=True)]
        return torch.result_type(*operands)


def _kind(x: Any) -> tuple[torch.dtype, int]:
    if type(x) is Value:
        return x.dtype, _DIMENSIONS if x.shape else _NO_DIMENSIONS
    if type(x) not in _PYTHON_DTYPES:
        raise Untraceable(f"an operand of type {type(x).__name__}")
    return _PYTHON_DTYPES[type(x)], _NUMBER


def common_dtype(a: Any, b: Any) -> torch.dtype:
    return _promoted((_kind(a), _kind(b)), torch.get_default_dtype())


def _floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def _as(x: Any, dtype: torch.dtype) -> Any:
    """The scalar or the array of scalars of an operand."""
    if type(x) is not Value:
        return number(x, dtype)
    scalars = x.scalars if x.scalars is not None else x.trace.leaves_of(x)
    if x.dtype is dtype:
        return scalars
    return np.frompyfunc(lambda one: converted(one, dtype), 1, 1)(scalars) if x.shape else converted(scalars, dtype)


def _value(scalars: Any, dtype: torch.dtype, operands: Any) -> Value:
    trace, side = None, 0
    for x in operands:
        if type(x) is Value:
            trace, side = x.trace, side | x.side
    if type(scalars) is not Scalar and not scalars.shape:
        scalars = scalars.item()
    return Value(trace, dtype, () if type(scalars) is Scalar else scalars.shape, side, scalars)


def _elementwise(op: str, dtype: torch.dtype, operands: Any, *scalars: Any) -> Value:
    if all(type(x) is Scalar for x in scalars):
        result = operate(op, dtype, *scalars)
    elif (count := np.broadcast(*scalars).size) > MOST_NODES:
        raise Untraceable(f"{op} of {count} elements")
    else:
        result = np.frompyfunc(functools.partial(operate, op, dtype), len(scalars), 1)(*scalars)
    return _value(result, BOOL if OPERATIONS[op].compares else dtype, operands)


def _binary(op: str, input: Any, other: Any) -> Value:
    dtype = _floating(common_dtype(input, other)) if op == "div" else common_dtype(input, other)
    # PyTorch scales half precision by a number that it has not rounded.
    second = FLOAT32 if dtype in HALVES and op in ("mul", "div") and type(other) is not Value else dtype
    a, b = _as(input, dtype), _as(other, second)
    result = _elementwise(op, dtype, (input, other), a, b)
    if op in ("floor_divide", "remainder", "trunc_divide", "fmod"):
        result.trace.doubts += [(x, None) for x in ([b] if type(b) is Scalar else b.flat) if x.lo <= 0 <= x.hi]
    return result


def _unary(op: str, input: Value) -> Value:
    if op in ("floor", "ceil", "round") and not input.dtype.is_floating_point:
        return _to(input, input.dtype)
    dtype = _floating(input.dtype) if OPERATIONS[op].dtypes == FLOATS else input.dtype
    return _elementwise(op, dtype, (input,), _as(input, dtype))


def _to(input: Value, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Value:
    """A value is on the mask's device, wherever the function sends it."""
    dtype = dtype or next((getattr(x, "dtype", x) for x in args if isinstance(x, torch.dtype | Value)), input.dtype)
    if any(isinstance(x, type | str) and "Tensor" in str(x) for x in args):
        raise Untraceable(f"a conversion to {args[0]}")
    return _value(_as(input, dtype), dtype, (input,))


def _where(condition: Value, input: Any, other: Any) -> Value:
    if condition.dtype is not BOOL:
        raise Untraceable(f"where with a condition of {condition.dtype}")
    dtype = common_dtype(input, other)
    scalars = _as(condition, BOOL), _as(input, dtype), _as(other, dtype)
    return _elementwise("where", dtype, (condition, input, other), *scalars)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else _binary("maximum", input, min)
    return input if max is None else _binary("minimum", input, max)


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Value:
    return _binary({None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], input, other)


def _in_one_rounding(function: Callable[[Any], Any]) -> Callable[[Value], Value]:
    def rounded(input: Value) -> Value:
        dtype = _floating(input.dtype)
        return _to(function(_to(input, FLOAT32 if dtype in HALVES else dtype)), dtype)

    return rounded


def _power(input: Any, exponent: Any) -> Value:
    dtype = common_dtype(input, exponent)
    if type(input) is not Value and input == 2:
        power: Any = _to(exponent, dtype)
        return power.exp2() if dtype.is_floating_point else 1 << power
    if type(exponent) is not Value and dtype not in HALVES:
        base: Any = _to(input, dtype)
        if exponent in (1, 2, 3):
            return functools.reduce(torch.mul, [base] * int(exponent))
        if dtype.is_floating_point and exponent in (0.5, -0.5, -1):
            return base.sqrt() if exponent == 0.5 else base.rsqrt() if exponent == -0.5 else base.reciprocal()
    raise Untraceable("pow, other than of 2 or to 1, 2, 3, 0.5, -0.5 or -1")


def _logical(op: str, input: Any, other: Any) -> Value:
    return _binary(op, _to(input, BOOL), _to(other, BOOL))


def _reduce(op: str, input: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    if op in ("and", "or"):
        dtype = BOOL
    elif dtype is None:
        dtype = INT64 if op in ("add", "mul") and not input.dtype.is_floating_point else input.dtype
    if not input.shape:
        return _to(input, dtype)
    working = FLOAT32 if dtype in HALVES else dtype
    combine = np.frompyfunc(functools.partial(operate, op, working), 2, 1)
    scalars = _as(_to(input, dtype), working)
    dims = [dim] if isinstance(dim, int) else dim or range(input.ndim)
    for one in sorted((one % input.ndim for one in dims), reverse=True):
        if not -input.ndim <= min(dims) <= max(dims) < input.ndim:
            raise IndexError(f"no dimension {dim} in the shape {input.shape}")
        scalars = combine.reduce(scalars, one, keepdims=keepdim)
    return _to(_value(scalars, working, (input,)), dtype)


def _extreme(op: str, input: Value, other: Any = None) -> Value:
    if other is not None and type(other) is not Value:
        raise Untraceable(f"{op[:3]} along a dimension (use a{op[:3]})")
    return _reduce(op, input) if other is None else _binary(op, input, other)


def _mean(input: Value, dim: Any = None, keepdim: bool = False) -> Value:
    total = _reduce("add", input, dim, keepdim)
    return _binary("div", total, input.numel() // total.numel())


def norm(
    root: Callable[..., Value], input: Any, p: Any = None, dim: Any = None, keepdim: bool = False, **others: Any
) -> Value:
    p = next((x for x in (p, others.pop("ord", None)) if x not in (None, "fro")), 2)
    if p not in (1, 2, math.inf) or input.ndim > 1 or any(x is not None for x in others.values()):
        raise Untraceable("norm, other than the 1, 2 or infinity norm of a vector")
    if p == 2:
        return root(_reduce("add", input * input, dim, keepdim))
    return _reduce("add" if p == 1 else "maximum", input.abs(), dim, keepdim)


def _dot(input: Value, other: Value) -> Value:
    if input.ndim != 1 or other.shape != input.shape:
        raise Untraceable("matmul, other than of two vectors")
    return _reduce("add", _binary("mul", input, other), dtype=input.dtype)


def moved(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For a function that only rearranges elements: it runs on their serial numbers."""
    values, scalars = values_in(args), list[Scalar]()
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in values))

    def numbered(x: Value) -> Tensor:
        scalars.extend(np.asarray(_as(x, dtype)).flat)
        return torch.arange(len(scalars) - x.numel(), len(scalars), device="cpu").view(x.shape)

    def chosen(serial: Tensor) -> Value:
        if serial.dtype is not INT64:
            raise Untraceable("view as another dtype")
        return _value(np.array(scalars, object)[serial.numpy()], dtype, values)

    return replaced(function(*replaced(args, numbered), **kwargs), chosen)


MOVES = frozenset(
    "getitem view reshape flatten unflatten squeeze unsqueeze expand expand_as broadcast_to repeat stack cat concat "  # noqa: SIM905
    "unbind split chunk select narrow flip roll transpose permute movedim T mT t diagonal".split()
)
CASTS = {"bool": BOOL, "byte": torch.uint8, "char": torch.int8, "short": torch.int16, "int": torch.int32, "long": INT64}
CASTS |= {"half": torch.float16, "bfloat16": torch.bfloat16, "float": FLOAT32, "double": torch.float64}

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{op: functools.partial(_binary if x.arity == 2 else _unary, op) for op, x in OPERATIONS.items()},
    **{f"logical_{op}": functools.partial(_logical, op) for op in ("and", "or", "xor")},
    **{name: functools.partial(_to, dtype=dtype) for name, dtype in CASTS.items()},
    **dict.fromkeys(("clone", "detach", "pos"), lambda input: _to(input)),
    "logical_not": lambda input: _unary("invert", _to(input, BOOL)),
    "gt": lambda input, other: _binary("lt", other, input),
    "ge": lambda input, other: _binary("le", other, input),
    "neg": lambda input: _binary("mul", input, -1) if input.dtype.is_floating_point else _binary("sub", 0, input),
    "rsub": lambda input, other: _binary("sub", other, input),
    "div": _divide,
    "where": _where,
    "masked_fill": lambda input, mask, value: _to(_where(mask, value, input), input.dtype),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input, inplace=False: _clamp(input, 0),
    "sign": lambda input: _to(_to(input > 0, INT64) - _to(input < 0, INT64), input.dtype),  # type: ignore[operator]
    "trunc": lambda input: _where(input < 0, _unary("ceil", input), _unary("floor", input)),
    "square": lambda input: _binary("mul", input, input),
    "pow": _power,
    "reciprocal": _in_one_rounding(lambda x: _binary("div", 1, x)),
    "rsqrt": _in_one_rounding(lambda x: x.sqrt().reciprocal()),
    "sigmoid": _in_one_rounding(lambda x: ((-x).exp() + 1).reciprocal()),
    "isnan": lambda input: input != input,
    "isinf": lambda input: input.abs() == math.inf,
    "isfinite": lambda input: input.abs() < math.inf,
}
_SYNONYMS = {
    **{f"bitwise_{op}": op for op in ("and", "or", "xor")},
    **{"bitwise_not": "invert", "bitwise_left_shift": "lshift", "bitwise_right_shift": "rshift"},
    **{"truediv": "div", "true_divide": "div", "divide": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"subtract": "sub", "multiply": "mul", "negative": "neg", "absolute": "abs", "clip": "clamp"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
}
ELEMENTWISE |= {name: ELEMENTWISE[other] for name, other in _SYNONYMS.items()}

NORMS = "norm", "linalg_norm", "linalg_vector_norm"
_REDUCTIONS = {"sum": "add", "prod": "mul", "all": "and", "any": "or", "amin": "minimum", "amax": "maximum"}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **ELEMENTWISE,
    **{name: functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
    **dict.fromkeys(("to", "type", "type_as"), _to),
    **dict.fromkeys(NORMS, functools.partial(norm, ELEMENTWISE["sqrt"])),
    **dict.fromkeys(("dot", "matmul"), _dot),
    "min": functools.partial(_extreme, "minimum"),
    "max": functools.partial(_extreme, "maximum"),
    "mean": _mean,
    "isin": lambda elements, test_elements: (elements.unsqueeze(-1) == test_elements.flatten()).any(-1),
}

"""What a traced function gets in place of a tensor. Its trace gives each operation a meaning."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparsa.scores.scalars import Untraceable

BINARY = "add sub mul truediv floordiv mod pow lshift rshift and or xor matmul".split()  # noqa: SIM905
OTHERS = "eq ne lt le gt ge neg pos abs invert getitem".split()  # noqa: SIM905
_TRANSPOSES = "T", "mT", "t", "transpose", "swapaxes", "permute"
_IN_PLACE = {f"__i{name}__" for name in BINARY} | {"__setitem__"}


class NeedsBroadcasting(Untraceable):
    """The function takes its indices for a column and a row."""


class Value:
    """A tensor that depends on the indices, with the `shape` that it has when they are scalars.

    It has `scalars`, one for each element, or a `tensor` `(B or 1, H or 1, length or 1, *shape)` of its values along
    one side. `recipe` is how to compute the tensor of a value that has no need of one so far.
    """

    __slots__ = ("axis", "dtype", "recipe", "scalars", "shape", "side", "stale", "tensor", "trace")
    __array_ufunc__ = None  # NumPy's scalars then leave an operator to this class.
    __hash__ = object.__hash__

    def __init__(
        self, trace: Any, dtype: torch.dtype, shape: tuple[int, ...], side: int, scalars: Any, tensor: Any = None,
        recipe: Any = None, axis: int | None = None,
    ) -> None:  # fmt: skip
        self.trace, self.dtype, self.shape = trace, dtype, shape
        self.side, self.scalars, self.tensor = side, scalars, tensor
        self.recipe, self.stale = recipe, False
        self.axis = axis  # 0 to 3 for b, h, i and j themselves

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "__getitem__" and type(args[1]) is tuple and args[1] and type(args[1][0]) is Value:
            return args[1][0].trace.apply("getitem", func, args, kwargs)
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("out") is not None:
            raise Untraceable(f"{name}, which writes to a tensor")
        if kwargs.get("inplace"):
            return args[0]._replaced_by(func(*args, **{**kwargs, "inplace": False}))
        return values_in((*args, *kwargs.values()))[0].trace.apply(name.strip("_"), func, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _TRANSPOSES and len(self.shape) < 2:
            raise NeedsBroadcasting(f"{name} of a scalar")
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_"):
            return lambda *args, **kwargs: self._replaced_by(getattr(self, name[:-1])(*args, **kwargs))
        if not callable(method := getattr(Tensor, name)):
            return self.trace.apply(name, operator.attrgetter(name), (self,), {})
        if name == "where":
            return lambda condition, other: torch.where(condition, self, other)  # type: ignore[call-overload]
        if name in _TRANSPOSES:
            return lambda *args, **kwargs: self.trace.apply(name, method, (self, *args), kwargs)
        setattr(Value, name, lambda *args, **kwargs: args[0].trace.apply(name, method, args, kwargs))  # for next time
        return getattr(self, name)

    def _replaced_by(self, result: Value) -> Value:
        """A write makes a new value. Whoever still holds the old one would not see it, and so may not use it."""
        result = result if result.dtype is self.dtype else result.to(self.dtype)
        self.stale = result is not self
        return result

    device = property(lambda self: self.trace.device)
    is_cuda = property(lambda self: self.device.type == "cuda")
    ndim = property(lambda self: len(self.shape))

    def contiguous(self) -> Value:
        return self

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    # There is no `__len__`, with which PyTorch would take an index for a tuple of indices.
    def __iter__(self) -> Iterator[Value]:
        return iter([self.trace.apply("getitem", operator.getitem, (self, n), {}) for n in range(self.shape[0])])

    def __bool__(self) -> NoReturn:
        raise Untraceable("`if`, `and`, `or` or `not` on an index")

    def item(self) -> NoReturn:
        raise Untraceable("an index as a Python number")

    tolist = __int__ = __float__ = item


def values_in(items: Any) -> list[Value]:
    found = []
    for item in items:
        if type(item) is Value:
            found.append(item)
        elif isinstance(item, tuple | list):
            found += values_in(item)
    return found


def replaced(item: Any, change: Callable[[Any], Any]) -> Any:
    """Nested tuples, lists and dicts, with each value and each tensor changed."""
    if isinstance(item, Value | Tensor):
        return change(item)
    if isinstance(item, dict):
        return {key: replaced(x, change) for key, x in item.items()}
    if isinstance(item, tuple | list):
        return getattr(item, "_make", type(item))([replaced(x, change) for x in item])
    return item


def _define(name: str) -> None:
    function = getattr(operator, f"__{name}__")

    def forward(*args: Any) -> Any:
        return args[0].trace.apply(name, function, args, {})

    def reflected(self: Value, other: Any) -> Any:
        if name == "truediv":  # PyTorch rounds it so.
            return self.reciprocal() * other
        return self.trace.apply(name, function, (other, self), {})

    setattr(Value, f"__{name}__", forward)
    if name in BINARY:
        setattr(Value, f"__r{name}__", reflected)
        setattr(Value, f"__i{name}__", lambda self, other: self._replaced_by(forward(self, other)))


for _name in BINARY + OTHERS:
    _define(_name)

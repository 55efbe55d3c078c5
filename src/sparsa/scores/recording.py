"""A mask or score function as plain data, for a compiled graph.

Dynamo cannot follow the tracer, but it can follow a function whose indices only note the calls made on them. The graph
holds those notes, and each of its runs plays them to the tracer, with that run's tensors and numbers.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsa.runtime.torch_private.subclass import run_while_tracing
from sparsa.scores.values import BINARY, OTHERS

_OPERATORS = {f"__{name}__" for name in (*BINARY, *OTHERS, *(f"i{name}" for name in BINARY))}
_PROPERTIES = ("dtype", "shape", "ndim", "T", "mT")


class _Tape:
    """Each call is `[kind, name, args, keywords, their values]`. Results are numbered after the arguments."""

    def __init__(self, device: torch.device, arity: int) -> None:
        self.device, self.arity = device, arity
        self.calls, self.tensors = [], []  # type: ignore[var-annotated]

    def note(self, kind: str, name: str, args: Any, kwargs: Any) -> "_Noted":
        args, values = [self.listed(x) for x in args], [self.listed(x) for x in kwargs.values()]
        self.calls.append([kind, name, args, list(kwargs.keys()), values])
        return _Noted(self, len(self.calls) + self.arity - 1)

    def listed(self, x: Any) -> Any:
        if isinstance(x, _Noted):
            return ["result", x.number]
        if isinstance(x, Tensor):
            self.tensors.append(x)
            return ["tensor", len(self.tensors) - 1]
        if isinstance(x, tuple | list):
            return ["list" if isinstance(x, list) else "tuple", *[self.listed(item) for item in x]]
        if isinstance(x, slice):
            return ["slice", self.listed(x.start), self.listed(x.stop), self.listed(x.step)]
        if isinstance(x, torch.dtype | torch.device):
            return ["dtype" if isinstance(x, torch.dtype) else "device", str(x)]
        return ["ellipsis"] if x is ... else x


class _Noted:
    __hash__ = object.__hash__

    def __init__(self, tape: _Tape, number: int) -> None:
        self.tape, self.number, self.device = tape, number, tape.device

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _PROPERTIES:
            return self.tape.note("property", name, (self,), {})
        return lambda *args, **kwargs: self.tape.note("method", name, (self, *args), kwargs)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "in a compiled graph, a mask or score function cannot branch on its arguments or loop over them"
        )

    __iter__ = __bool__


def _define(name: str) -> None:
    def forward(self: _Noted, *others: Any) -> _Noted:
        return self.tape.note("operator", name, (self, *others), {})

    def reflected(self: _Noted, other: Any) -> _Noted:
        return self.tape.note("operator", name, (other, self), {})

    setattr(_Noted, name, forward)
    if name[2:-2] in BINARY:
        setattr(_Noted, f"__r{name[2:]}", reflected)


for _name in _OPERATORS:
    _define(_name)


class _Noting(TorchFunctionMode):
    """A mode, because Dynamo does not look for a `__torch_function__` inside a tuple, as in `ids[b, i]`."""

    def __init__(self, tape: _Tape) -> None:
        self.tape = tape

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The compiler would try to fold a mask whose only tensors are constants.
        if func is torch.tensor or _has_noted([*args, *kwargs.values()]):
            return self.tape.note("function", _name_of(func), args, kwargs)
        return func(*args, **kwargs)


def _has_noted(items: Any) -> bool:
    return any(isinstance(x, _Noted) or (isinstance(x, tuple | list) and _has_noted(x)) for x in items)


@run_while_tracing
def _name_of(function: Callable[..., Any]) -> str:
    return torch.overrides.resolve_name(function) or f"{function.__module__}.{function.__name__}"


def recorded(fn: Callable[..., Any], device: torch.device, arity: int = 4) -> tuple[list[Any], list[Tensor]]:
    """Nested lists of strings and numbers, and the tensors that they name."""
    tape = _Tape(device, arity)
    with _Noting(tape):
        result = fn(*[_Noted(tape, number) for number in range(arity)])
    return [tape.calls, tape.listed(result)], tape.tensors


def played(record: Sequence[Any], tensors: Sequence[Tensor], *indices: Any) -> Any:
    """What the recorded function returns for these indices."""
    results = list(indices)

    def value(x: Any) -> Any:
        if not isinstance(x, list):
            return x
        kind, *items = x
        if kind in ("result", "tensor"):
            return (results if kind == "result" else tensors)[items[0]]
        if kind in ("dtype", "device"):
            return _in_torch(items[0]) if kind == "dtype" else torch.device(items[0])
        items = [value(item) for item in items]
        return items if kind == "list" else tuple(items) if kind == "tuple" else slice(*items) if items else ...

    for kind, name, args, keywords, values in record[0]:
        args = [value(x) for x in args]
        if kind in ("method", "property") or (name.startswith("torch.Tensor.") and not isinstance(args[0], Tensor)):
            found = getattr(args.pop(0), name.rpartition(".")[2])
        else:
            found = getattr(operator, name) if kind == "operator" else _in_torch(name)
        results.append(
            found if kind == "property" else found(*args, **dict(zip(keywords, map(value, values), strict=True)))
        )
    return value(record[1])


def _in_torch(name: str) -> Any:
    return functools.reduce(getattr, name.split(".")[1:], torch)

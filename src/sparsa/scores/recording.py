"""A mask function as plain data, for a compiled graph.

Dynamo cannot follow the tracer, but it can follow a function whose indices only note the calls made on them. The graph
holds those notes, and each of its runs plays them to the tracer, with that run's tensors and numbers.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsa.runtime.torch_private.subclass import outside_tracing, run_while_tracing

_OLD_NAMES = {"__rdiv__": "__rtruediv__", "__idiv__": "__itruediv__"}
_READS = "__bool__", "__int__", "__float__", "__index__", "__iter__", "__len__", "item", "tolist"


class _Tape:
    """Each call is `[name, args, keywords, their values]`. Its result is numbered after the function's arguments."""

    def __init__(self, device: torch.device, dtypes: list[torch.dtype]) -> None:
        self.device, self.dtypes, self.calls, self.tensors = device, dtypes, [], []  # type: ignore[var-annotated]

    def note(self, name: str, args: Any, kwargs: Any) -> Any:
        if name == "torch.Tensor.device.__get__":
            return self.device
        if name == "torch.Tensor.dtype.__get__" and hasattr(args[0], "number") and args[0].number < len(self.dtypes):
            return self.dtypes[args[0].number]
        if name.rpartition(".")[2] in _READS:
            raise TypeError("in a compiled graph, a traced function cannot branch on its indices or loop over them")
        args, values = [self.listed(x) for x in args], [self.listed(x) for x in kwargs.values()]
        self.calls.append([name, args, list(kwargs.keys()), values])
        return _noted(self, len(self.calls) + len(self.dtypes) - 1)

    def listed(self, x: Any) -> Any:
        if isinstance(x, _Noted) and hasattr(x, "number"):
            return ["result", x.number]
        if isinstance(x, _Noted) or (isinstance(x, Tensor) and x.is_meta):  # Dynamo computed it from a stand-in.
            raise TypeError("in a compiled graph, a traced function cannot loop over a tensor, or use abs() or pow()")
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


class _Noted(Tensor):
    """Stands for a result. Dynamo would not pass a symbolic number to an object of any other class."""

    number: int
    tape: _Tape

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Dynamo comes here for an attribute."""
        return args[0].tape.note(_name_of(func), args, {})


def _noted(tape: _Tape, number: int) -> _Noted:
    with contextlib.nullcontext() if torch.compiler.is_dynamo_compiling() else outside_tracing():
        # With one element, unpacking ends Dynamo's graph. With no dimension it would crash.
        result = torch.zeros(1, device="meta").as_subclass(_Noted)
    result.tape, result.number = tape, number
    return result


class _Noting(TorchFunctionMode):
    """A mode, because Dynamo does not look for a `__torch_function__` inside a tuple, as in `ids[b, i]`."""

    def __init__(self, tape: _Tape) -> None:
        self.tape = tape

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _has_noted([*args, *kwargs.values()]):
            return self.tape.note(_name_of(func), args, kwargs)
        return func(*args, **kwargs)


def _has_noted(items: Any) -> bool:
    return any(isinstance(x, _Noted) or (isinstance(x, tuple | list) and _has_noted(x)) for x in items)


@run_while_tracing
def _name_of(function: Callable[..., Any]) -> str:
    return torch.overrides.resolve_name(function) or f"{function.__module__}.{function.__name__}"


def recorded(fn: Callable[..., Any], device: torch.device, *scores: torch.dtype) -> tuple[list[Any], list[Tensor]]:
    """Nested lists of strings and numbers, and the tensors that they name. Any `scores` come before the indices."""
    tape = _Tape(device, [*scores, *[torch.int64] * 4])
    indices = [_noted(tape, number) for number in range(len(tape.dtypes))]
    with _Noting(tape):
        result = fn(*indices)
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

    for name, args, keywords, values in record[0]:
        args, (owner, _, last) = [value(x) for x in args], name.removesuffix(".__get__").rpartition(".")
        found = getattr(args.pop(0), _OLD_NAMES.get(last, last)) if owner == "torch.Tensor" else _in_torch(name)
        kwargs = dict(zip(keywords, map(value, values), strict=True))
        results.append(found if name.endswith(".__get__") else found(*args, **kwargs))
    return value(record[1])


def _in_torch(name: str) -> Any:
    return functools.reduce(getattr, name.split(".")[1:], torch)

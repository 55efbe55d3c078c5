"""Follows `score_mod(score, b, h, i, j)`. Unlike a mask, a score reads the function's tensors where they lie.

PyTorch computes, and differentiates, what a function makes of tensors along one side. The rest becomes a program.
"""

import functools
import math
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.runtime.torch_private.shortcuts import may_skip_dispatcher
from sparsa.scores.expression import BOTH, KEYS, QUERIES
from sparsa.scores.functions import ELEMENTWISE
from sparsa.scores.indexing import leading
from sparsa.scores.mods.functions import COMPOSED, FUNCTIONS
from sparsa.scores.mods.numbering import numbered
from sparsa.scores.mods.program import INDICES, MOST_DIMENSIONS, MOST_NODES, ScoreFunction
from sparsa.scores.operations import DTYPES
from sparsa.scores.scalars import INT32, INT64, Scalar, Untraceable, number, widened
from sparsa.scores.tracer import Trace
from sparsa.scores.values import Value, replaced

# Ranges come from one of these, and not from the lengths, so that a new length finds the old program.
USUAL_LENGTH = 2**22
_USUAL, _LONGEST = (0, USUAL_LENGTH), (0, 2**31 - 1)
_CONSTANTS, _DTYPES = frozenset((int, float, bool, torch.dtype, type(None))), frozenset(DTYPES)
_OWN_GRADIENT = (
    "sparsa: score_mod uses a torch.autograd.Function or torch.no_grad(), and both are ignored: the operations inside "
    "are differentiated. To stop a gradient, use detach()"
)
# Nodes hold no tensor, so each operation's result is remembered, and a new closure of an old function costs little.
_MOST_REMEMBERED = 4096
_remembered: dict[tuple[Any, ...], tuple[torch.dtype, int, Scalar]] = {}
_LIBRARIES = str(Path(__file__).parents[2]), str(Path(torch.__file__).parent)


class ScoreTrace(Trace):
    """A function's run for scores of `dtype`, with these numbers of items, heads, queries and keys."""

    functions, elementwise = FUNCTIONS, frozenset({*ELEMENTWISE, *COMPOSED})

    def __init__(self, counts: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.counts, self.device, self.doubts = tuple(counts), device, []  # type: ignore[assignment]
        self._looked_up: dict[Value, tuple[Tensor, list[Any]]] = {}
        self._span = _USUAL
        for count in counts:
            if _may_be_long(count):
                self._span = _LONGEST
        self._tables: dict[int, tuple[int, Tensor]] = {}
        self._extents: dict[Value, int] = {}  # of positions, where they are known
        self._computations = 0
        score, b, h, i, j = _arguments(dtype, self._span, torch.get_default_dtype())
        self.score = Value(self, dtype, (), BOTH, score)
        self.indices = (
            Value(self, INT64, (), 0, b, None, (), 0),
            Value(self, INT64, (), 0, h, None, (), 1),
            Value(self, INT64, (), QUERIES, i, None, (), 2),
            Value(self, INT64, (), KEYS, j, None, (), 3),
        )

    _records_gradients = False
    addend = property(lambda self: Value(self, self.score.dtype, (), BOTH, Scalar("addend", self.score.dtype)))

    def unknown(self, name: str, dtype: torch.dtype) -> Any:
        """A number whose slot holds this name. An integer must be the difference of two lengths."""
        span = None if dtype.is_floating_point else (-self._span[1], self._span[1])
        value = Value(self, dtype, (), 0, Scalar("number", INT32 if span else dtype, (), name, span))
        value.recipe = ()
        return value

    def position(self, table: Tensor, axis: int) -> Value:
        """An index that an int32 vector gives for each query or key. It lies in the range of the raw indices."""
        value = self.indexed(table, (self.indices[axis],))
        value.dtype, value.scalars = INT64, self._lookup(table, (self.indices[axis].scalars,), self._span)
        if table.is_cpu and may_skip_dispatcher((table,)) and len(table):
            self._extents[value] = int(table.max()) + 1
        return value

    def run(self, fn: Callable[..., Any], *indices: Value) -> ScoreFunction:
        self._records_gradients = torch.is_grad_enabled()
        try:
            result = fn(self.score, *(indices or self.indices))
            if isinstance(result, Tensor):
                result = self.wrapped(result)
            if type(result) is not Value or result.shape.count(1) != len(result.shape):
                found = f"shape {result.shape}" if type(result) is Value else type(result).__name__
                raise TypeError(f"score_mod must return a tensor of one element, got {found}")
            if result.stale:
                raise Untraceable("a tensor that was written through another name")
            scalars = self.leaves_of(result)
            program, numbers, slots = numbered(scalars.item() if result.shape else scalars, self.score.dtype)
            tables = list(self._tables.values())
            return ScoreFunction(program, numbers, tuple([tables[slot][1] for slot in slots]))
        except Untraceable as error:
            frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(_LIBRARIES)]
            place = "".join(f", at {x.filename}:{x.lineno}: {x.line}" for x in frames[-1:])
            raise NotImplementedError(f"score_mod cannot use {error}{place}") from None
        finally:
            vars(self).clear()  # Its values refer to it, and would keep the tensors until a collection.

    def apply(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._records_gradients and not torch.is_grad_enabled():
            self._records_gradients = False
            warnings.warn(_OWN_GRADIENT, stacklevel=3)
        if name == "getitem" and type(args[0]) is not Value and type(args[1]) is tuple:
            for x in args[1]:  # The usual lookup needs none of the general checks.
                if type(x) is not Value or x.trace is not self or x.shape or x.stale or x.dtype is not INT64:
                    break
            else:
                if len(args[1]) == args[0].ndim:
                    return self._element(self.captured(args[0]), list(args[1]), 0)
        key: tuple[Any, ...] = (name, *kwargs) if kwargs else (name,)
        for x in (*args, *kwargs.values()) if kwargs else args:
            if (kind := type(x)) is Value and x.trace is self and not (x.shape or x.stale) and x.dtype in _DTYPES:
                key += x.scalars or self.leaves_of(x), x.dtype, x.side, x.recipe is None
            elif kind in _CONSTANTS:
                key += kind, x
            else:
                return Trace.apply(self, name, function, args, kwargs)
        if (known := _remembered.get(key)) is not None:
            dtype, side, scalar = known
            return Value(self, dtype, (), side, scalar, None, None if side == BOTH else (name, function, args, kwargs))
        before, result = self._computations, Trace.apply(self, name, function, args, kwargs)
        is_node = type(result) is Value and type(result.scalars) is Scalar and before == self._computations
        if is_node and (result.side == BOTH or type(result.recipe) is tuple):
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            _remembered[key] = result.dtype, result.side, result.scalars
        return result

    def _computed(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._computations += 1
        return Trace._computed(self, name, function, args, kwargs)

    def _operands(self, args: Any, kwargs: Any) -> Any:
        """A number that a compiled graph varies becomes a tensor, so that no guard fixes it."""

        def held(x: Any) -> Any:
            if not isinstance(x, torch.SymInt | torch.SymFloat):
                return x
            dtype = INT64 if isinstance(x, torch.SymInt) else None
            return torch.full((), x, dtype=dtype, device=self.device)  # type: ignore[call-overload]

        return Trace._operands(self, list(map(held, args)), {key: held(x) for key, x in kwargs.items()})

    def _as_nodes(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name not in COMPOSED or not _joins((*args, *kwargs.values())):
            return Trace._as_nodes(self, name, function, args, kwargs)
        # PyTorch could not compute the steps on one side alone, which have no recipe.
        args, kwargs = replaced((args, kwargs), lambda x: Value(self, x.dtype, x.shape, BOTH, self.leaves_of(x)))
        try:
            return COMPOSED[name](*args, **kwargs)
        except TypeError:
            raise Untraceable(f"{name} with these arguments") from None

    def captured(self, tensor: Tensor, may_stay: bool = False) -> Tensor:
        if tensor.layout is not torch.strided or tensor.is_nested or hasattr(tensor, "to_torch"):
            raise Untraceable("a tensor that is sparse or nested")
        if tensor.device == self.device:
            return tensor
        if tensor.ndim or not tensor.is_cpu:
            raise ValueError(f"score_mod reads a tensor on {tensor.device}, but q is on {self.device}")
        return tensor if may_stay else tensor.to(self.device)

    def wrapped(self, tensor: Tensor) -> Value:
        value = Value(self, tensor.dtype, tuple(tensor.shape), 0, None)
        is_number = tensor.is_cpu and not tensor.ndim and not tensor.requires_grad and tensor.dtype in DTYPES
        if is_number and may_skip_dispatcher((tensor,)):
            value.scalars, value.recipe = number(tensor.item(), tensor.dtype), tensor
        else:
            self._looked_up[value] = self.captured(tensor), []
        return value

    def _filled(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Value | None:
        fills = (*args[2 if name == "new_full" else 1 :], kwargs.get("fill_value"))
        fill = fills[0] if "full" in name else int("ones" in name)
        if (
            type(fill) not in (int, float, bool)
            or args[0].shape
            or (name.startswith("new") and tuple(args[1:2]) != ((),))
        ):
            return None
        dtype = kwargs.get("dtype") or args[0].dtype
        value = Value(self, dtype, (), 0, number(fill, dtype))
        value.recipe = fill
        return value

    def indexed(self, container: Any, index: tuple[Any, ...]) -> Value:
        if type(container) is Value:
            table, first = self._source_of(container)
            index = *first, *index
        else:
            table = self.captured(container)
        indices = [self.wrapped(x) if isinstance(x, Tensor) else x for x in index]
        if len(indices) > table.ndim or not all(type(x) is Value or type(x) is int for x in indices):
            table, indices = leading(table, tuple(indices))
        return self._element(table, indices, getattr(container, "side", 0))

    def _element(self, table: Tensor, indices: list[Any], side: int) -> Value:
        sizes = tuple(table.shape)
        for x, size in zip(indices, sizes, strict=False):
            if type(x) is int:
                least = x + 1 if x >= 0 else -x
            else:
                side, least = side | x.side, self._extents.get(x, 1) if x.axis is None else self.counts[x.axis]
            if size < least:
                raise IndexError(
                    f"index {x if type(x) is int else size} is out of bounds for a dimension with size {size}"
                )
        value = Value(self, table.dtype, sizes[len(indices) :], side, None)
        self._looked_up[value] = table, indices
        if side == BOTH:
            self.leaves_of(value)
        return value

    def _source_of(self, value: Value) -> tuple[Tensor, list[Any]]:
        """A tensor, and the indices that give the value."""
        if value in self._looked_up:
            return self._looked_up[value]
        tensor = self.tensor_of(value)
        raw = *self.indices[:2], self.indices[1 + max(value.side, 1)]
        return tensor, [0 if size == 1 else x for x, size in zip(raw, tensor.shape, strict=False)]

    def tensor_of(self, value: Value) -> Tensor:
        if value.tensor is not None:
            return value.tensor
        if value.axis is not None:
            sizes = [-1 if dim == min(value.axis, 2) else 1 for dim in range(3)]
            value.tensor = torch.arange(self.counts[value.axis], device=self.device).view(sizes)
        elif value in self._looked_up:
            value.tensor = self._gathered(*self._looked_up[value]).to(value.dtype)
        elif type(value.recipe) is tuple:
            value.tensor = self._computed(*value.recipe).tensor
        else:
            fill = value.recipe.item() if isinstance(value.recipe, Tensor) else value.recipe
            value.tensor = torch.full((1, 1, 1), fill, dtype=value.dtype, device=self.device)
        return value.tensor

    def _gathered(self, table: Tensor, indices: list[Any]) -> Tensor:
        axes = [x.axis if type(x) is Value else None for x in indices]
        if None not in axes and axes == sorted(set(axes)):  # type: ignore[type-var]
            parts = {min(axis, 2): slice(self.counts[axis]) for axis in axes}  # type: ignore[type-var, index]
            return table[tuple(parts.get(dim) for dim in range(3))]
        places = [
            x if type(x) is int else self.tensor_of(x).clamp(-size, size - 1)
            for x, size in zip(indices, table.shape, strict=False)
        ]
        return table[tuple(places)][(None,) * 3 * all(type(x) is int for x in indices)]

    def leaves_of(self, value: Value) -> Any:
        if value.scalars is None:
            if math.prod(value.shape) > MOST_NODES // 4:
                raise Untraceable(f"a tensor of {math.prod(value.shape)} elements for each score")
            table, indices = self._source_of(value)
            if table.ndim > MOST_DIMENSIONS:
                raise Untraceable(f"a tensor of {table.ndim} dimensions")
            args = tuple([x if type(x) is int else self.leaves_of(x) for x in indices])
            if not value.shape:
                value.scalars = self._lookup(table, args)
                return value.scalars
            value.scalars = np.empty(shape := tuple(map(int, value.shape)), object)
            for place in np.ndindex(shape):
                rest = (Scalar("constant", INT32, (), n, (n, n)) for n in place)
                value.scalars[place] = self._lookup(table, (*args, *rest))
        return value.scalars

    def _lookup(self, table: Tensor, args: tuple[Any, ...], span: Any = None) -> Scalar:
        slot = self._tables.setdefault(id(table), (len(self._tables), table))[0]
        return _lookup(slot, table.dtype, args, span)


@functools.lru_cache(64)
def _arguments(dtype: torch.dtype, span: tuple[int, int], default: torch.dtype) -> list[Scalar]:
    """The default dtype decides what operations make of them."""
    return [Scalar("score", dtype), *(Scalar(op, INT32, (), None, span) for op in INDICES)]


@functools.lru_cache(_MOST_REMEMBERED)
def _lookup(slot: int, dtype: torch.dtype, args: tuple[Any, ...], span: Any) -> Scalar:
    indices = tuple(number(x, INT32) if type(x) is int else x for x in args)
    return widened(Scalar("lookup", dtype, indices, slot, span))


def _may_be_long(count: int) -> bool:
    """A compiled graph may guard on a length, but an exported one must serve all that its range has."""
    if type(count) is int or not torch.compiler.is_exporting():
        return count > USUAL_LENGTH
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It is slow to import.

    return not statically_known_true(count <= USUAL_LENGTH)


def _joins(args: Sequence[Any]) -> bool:
    side = 0
    for x in args:
        side |= getattr(x, "side", 0)
    return side == BOTH

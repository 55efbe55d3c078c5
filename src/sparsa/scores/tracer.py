"""Follows a function of the scalar indices `(b, h, i, j)`, and splits it by what each part depends on.

What needs tensors and depends on one side alone is computed by PyTorch, as a vector, and becomes a term. What joins the
two sides, and plain arithmetic on the indices, becomes nodes. Nothing here waits for a GPU.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.runtime.tables import keep_if_capturing
from sparsa.scores.encoding import float_bits
from sparsa.scores.evaluation import evaluate
from sparsa.scores.expression import BOTH, KEYS, MOST_NODES, MOST_TENSORS, QUERIES, Traced, interned
from sparsa.scores.functions import ELEMENTWISE, FUNCTIONS, MOVES, moved
from sparsa.scores.indexing import indexed, is_simple
from sparsa.scores.operations import DTYPES
from sparsa.scores.scalars import BOOL, FLOAT64, INT32, INT64, Scalar, Untraceable, number, widened
from sparsa.scores.values import NeedsBroadcasting, Value, replaced, values_in

_CPU = torch.device("cpu")
_FILLS = {"new_ones": 1, "new_zeros": 0, "new_full": None, "ones_like": 1, "zeros_like": 0, "full_like": None}
_INPUT_OF = {"query": 0, "key": 1, "scalar": 2, "lookup": 2}


class _Moved(BaseException):
    """A function has shown its device, and must start again there. It cannot catch this by accident."""


class Trace:
    """A function's run for a mask of `shape`, which has entries. With `device` None, the trace is on the device of the
    function's first tensor off the CPU."""

    functions: Mapping[str, Callable[..., Any]] = FUNCTIONS
    elementwise: Collection[str] = ELEMENTWISE

    def __init__(self, shape: Sequence[int], device: torch.device | None) -> None:
        self.counts = math.prod(shape[:-3]), shape[-3] if len(shape) > 2 else 1, shape[-2], shape[-1]
        self.device, self._is_placed = device or _CPU, device is not None
        self._start()

    def _start(self) -> None:
        # Indices that may be out of range, each with its table's size, and divisors that may be 0, each with None.
        self.doubts: list[tuple[Scalar, int | None]] = []
        self._borrowed: dict[int, Tensor] = {}  # the function's own tensors, by their storage's address
        self._owned: dict[Any, tuple[Tensor, Tensor]] = {}
        self._ranges: dict[int, Tensor] = {}
        i, j = (Scalar(op, INT32, (), None, (0, count - 1)) for op, count in zip("ij", self.counts[2:], strict=True))
        self.indices = tuple(Value(self, INT64, (), *x) for x in ((0, None), (0, None), (QUERIES, i), (KEYS, j)))
        for axis, index in enumerate(self.indices):
            index.axis, index.recipe = axis, () if axis > 1 else None

    def follow(self, fn: Callable[..., Any]) -> Scalar:
        """The result of `fn(b, h, i, j)`. Raises `Untraceable`, or what the function raises."""
        try:
            return self._result(fn(*self.indices))
        except _Moved:
            self._start()
            return self._result(fn(*self.indices))

    def _result(self, result: Any) -> Scalar:
        if not isinstance(result, Value | Tensor) or result.dtype is not BOOL or result.numel() != 1:
            raise Untraceable("a result that is not one bool")
        if result.ndim == 2:  # Its sizes may have come from those of the indices.
            raise NeedsBroadcasting("its indices as a column and a row")
        result = self.wrapped(result) if isinstance(result, Tensor) else result
        if result.stale:
            raise Untraceable("a tensor that was written through another name")
        scalars = self.leaves_of(result) if result.scalars is None else result.scalars
        return scalars.item() if result.shape else scalars

    def apply(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What a PyTorch function gives, with at least one value among its arguments."""
        side, any_lazy, all_lazy, plain = 0, False, True, not kwargs
        for x in args:
            plain = plain and type(x) in (Value, int, float, bool)
        values = [x for x in args if type(x) is Value] if plain else values_in((*args, *kwargs.values()))
        for x in values:
            if x.stale or x.trace is not self:
                raise Untraceable("a tensor that was written through another name, or kept from another call")
            side |= x.side
            any_lazy = any_lazy or x.recipe is not None
            all_lazy = all_lazy and not x.shape and (x.recipe is not None or not x.side)
        if name == "getitem":
            index = args[1] if type(args[1]) is tuple else (args[1],)
            if is_simple(index) and getattr(args[0], "side", 0) != BOTH:
                return self.indexed(args[0], index)
            if side == BOTH and not all(x is None or x is ... or type(x) in (int, slice, list) for x in index):
                raise Untraceable("indexing by a tensor with dimensions, or of what depends on both i and j")
        elif name in _FILLS and (filled := self._filled(name, function, args, kwargs)) is not None:
            return filled
        if side == BOTH or (any_lazy and all_lazy and name in self.functions):
            try:
                result = self._as_nodes(name, function, *((args, kwargs) if plain else self._operands(args, kwargs)))
            except Untraceable:
                if side == BOTH:
                    raise
            else:
                if side == BOTH:
                    return result
                if not result.shape:
                    result.recipe = name, function, args, kwargs
                    return result
        return self._computed(name, function, args, kwargs)

    def indexed(self, container: Any, index: tuple[Any, ...]) -> Value:
        return indexed(self, container, index)

    def _operands(self, args: Any, kwargs: Any) -> Any:
        args = [x.item() if isinstance(x, np.generic) else x for x in args]
        return replaced((args, kwargs), lambda x: x if type(x) is Value else self.wrapped(x))

    def _as_nodes(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if name in MOVES:
            return moved(function, args, kwargs)
        if name not in self.functions:
            raise Untraceable(f"{name} of what depends on both i and j")
        try:
            return self.functions[name](*args, **kwargs)
        except TypeError:
            raise Untraceable(f"{name} with these arguments") from None

    def _filled(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Value | None:
        """A constant, which `and_masks` starts from, needs no tensor."""
        if len(values_in((*args, *kwargs.values()))) > 1 or not args or type(args[0]) is not Value:
            return None
        example = torch.zeros(args[0].shape, dtype=args[0].dtype, device=_CPU)
        constant = function(example, *args[1:], **{**kwargs, "device": _CPU})
        result = self.wrapped(constant)
        if not constant.ndim:
            self.leaves_of(result)
            result.tensor, result.recipe = None, constant
        return result

    def _computed(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a function for all indices of one side."""
        values, side = values_in((*args, *kwargs.values())), 0
        for x in values:
            side |= x.side
        tensors = [self.tensor_of(x) for x in values]

        def call(*tensors: Tensor) -> Any:
            given = iter(tensors)
            filled = replaced((args, kwargs), lambda x: next(given) if type(x) is Value else self.captured(x, True))
            return function(*filled[0], **filled[1])

        operands = *args, *kwargs.values()
        direct = name in self.elementwise or (name == "to" and not kwargs and type(args[-1]) is torch.dtype)
        # Among tensors that all have dimensions, dtypes combine as they do among scalars.
        if direct and not any(x.shape for x in values) and not any(isinstance(x, Tensor) for x in operands):
            result = call(*tensors)
        else:
            result = _mapped(call, tensors)
        return replaced(result, lambda x: Value(self, x.dtype, tuple(x.shape[3:]), side, None, x))

    def captured(self, tensor: Tensor, may_stay: bool = False) -> Tensor:
        """One of the function's own tensors, on the trace's device. A scalar that `may_stay` on the CPU does."""
        if not self._is_placed and not tensor.is_cpu:
            self.device, self._is_placed = tensor.device, True
            raise _Moved
        self._borrowed[tensor.untyped_storage().data_ptr()] = tensor
        tensor = tensor.detach() if tensor.requires_grad else tensor
        return tensor if may_stay and not tensor.ndim and tensor.is_cpu else self._placed(tensor)

    def _placed(self, tensor: Tensor) -> Tensor:
        if tensor.device == self.device:
            return tensor
        if not tensor.is_cpu or self.device.type != "cuda":
            return tensor.to(self.device)
        # The copy is not done when this returns, and the tensor's owner might write it.
        staging = torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU, pin_memory=True).copy_(tensor)
        keep_if_capturing(staging)
        return staging.to(self.device, non_blocking=True)

    def wrapped(self, tensor: Tensor) -> Value:
        tensor = tensor.detach() if tensor.is_cpu else self.captured(tensor)
        self._borrowed[tensor.untyped_storage().data_ptr()] = tensor
        result = Value(self, tensor.dtype, tuple(tensor.shape), 0, None, tensor[None, None, None])
        if tensor.is_cpu and tensor.dtype in DTYPES and tensor.numel() <= MOST_NODES:
            numbers = np.array([number(x, tensor.dtype) for x in tensor.flatten().tolist()], object)
            result.scalars = numbers.reshape(result.shape) if result.shape else numbers[0]
        return result

    def _range(self, count: int) -> Tensor:
        if count not in self._ranges:
            self._ranges[count] = torch.arange(count, device=self.device)
        return self._ranges[count]

    def entry(self) -> Value:
        """`b * H + h`."""
        count = self.counts[0] * self.counts[1]
        leaf = Scalar("scalar", INT64, (), self._range(count).view(*self.counts[:2], 1), (0, count - 1))
        return Value(self, INT64, (), 0, leaf)

    def counts_of(self, value: Value) -> float:
        """How many values an index takes, counting from 0."""
        return math.inf if value.axis is None else self.counts[value.axis]

    def tensor_of(self, value: Value) -> Tensor:
        """For a value that depends on one side at most."""
        if value.tensor is None:
            if value.axis is not None:
                sizes = [-1 if dim == min(value.axis, 2) else 1 for dim in range(3)]
                value.tensor = self._range(self.counts[value.axis]).view(sizes)
            elif isinstance(value.recipe, Tensor):
                value.tensor = torch.full((1, 1, 1), value.recipe.item(), dtype=value.dtype, device=self.device)
            else:
                value.tensor = self._computed(*value.recipe).tensor
        return self._placed(value.tensor)

    def leaves_of(self, value: Value) -> Any:
        """Makes each element of a computed value a term, or a scalar if it depends on neither side."""
        if value.scalars is None:
            if value.numel() > MOST_TENSORS:
                raise Untraceable(f"a tensor of {value.numel()} elements for each index")
            op, tensor = ("scalar", "query", "key")[value.side], self.tensor_of(value)
            span = None if value.axis is None else (0, self.counts[value.axis] - 1)
            parts = tensor.flatten(3).unbind(3) if value.shape else (tensor,)
            leaves = [widened(Scalar(op, value.dtype, (), part, span)) for part in parts]
            value.scalars = np.array(leaves, object).reshape(value.shape) if value.shape else leaves[0]
        return value.scalars

    def _own(self, leaf: Scalar) -> Tensor:
        """The leaf's tensor as kernels read it. Leaves that view the same memory get the same one."""
        source, is_table = leaf.source, leaf.op == "lookup"
        length = 1 if leaf.op == "scalar" else self.counts[2 if leaf.op == "query" else 3]
        key = source.data_ptr(), source.dtype, source.shape, source.stride(), is_table or (leaf.op == "scalar", length)
        if key not in self._owned:
            tensor = self._placed(source)
            if not is_table:
                tensor = tensor.expand(*((1, 1) if tensor.shape[:2] == (1, 1) else self.counts[:2]), length)
            if not tensor.is_contiguous() or tensor.untyped_storage().data_ptr() in self._borrowed:
                tensor = tensor.clone(memory_format=torch.contiguous_format)
            self._owned[key] = (
                source,
                tensor if is_table else tensor.view((-1,) if leaf.op == "scalar" else (-1, length)),
            )
        return self._owned[key][1]

    def finish(self, result: Scalar) -> Traced:
        """Numbers the nodes that the result needs, and takes its inputs."""
        nodes: dict[tuple[Any, ...], int] = {}
        places: dict[Scalar, int] = {}
        inputs: tuple[dict[Tensor, int], ...] = {}, {}, {}
        numbers, pending = list[Any](), [result]
        while pending:
            x = pending.pop()
            if x in places:
                continue
            if missing := [arg for arg in x.args if arg not in places]:
                pending += x, *missing[::-1]
                continue
            slot = 0
            if x.op == "number":
                slot = len(numbers)
                numbers.append(float_bits(x.source) if x.dtype is FLOAT64 else x.source)
            elif x.op in _INPUT_OF:
                slots = inputs[_INPUT_OF[x.op]]
                slot = slots.setdefault(self._own(x), len(slots))
                if sum(map(len, inputs)) > MOST_TENSORS:
                    raise Untraceable(f"more than {MOST_TENSORS} tensors")
            places[x] = nodes.setdefault((x.op, x.dtype, tuple([places[arg] for arg in x.args]), slot), len(nodes))
            if len(nodes) > MOST_NODES:
                raise Untraceable(f"more than {MOST_NODES} operations")
        return Traced(interned(tuple(nodes)), tuple(inputs[0]), tuple(inputs[1]), tuple(inputs[2]), tuple(numbers))

    def check(self) -> None:
        """Raises as PyTorch would for a bad index or divisor in the first or the last row or column, on the CPU."""
        for scalar, size in self.doubts:
            if self.device != _CPU and scalar.op != "number":
                continue
            traced, (batch, heads, rows, columns) = self.finish(scalar), self.counts
            entry = torch.arange(batch * heads, device=_CPU)[:, None, None]
            i, j = (torch.arange(count, device=_CPU) for count in (rows, columns))
            for at in (i[:, None], j[[0, -1]]), (i[[0, -1], None], j):
                values = evaluate(traced, entry, *at)
                if size is None and not values.all():
                    raise RuntimeError("ZeroDivisionError")
                if size is not None and (outside := values[(values < -size) | (values >= size)]).numel():
                    raise IndexError(f"index {outside[0]} is out of bounds for a dimension with size {size}")


def _mapped(function: Callable[..., Any], tensors: list[Tensor]) -> Any:
    """`vmap` over the three leading dimensions, in which tensors and results have all indices or one."""
    varying = [dim for dim in range(3) if any(x.shape[dim] != 1 for x in tensors)] or [2]
    squeezed = [[dim for dim in range(3) if x.shape[dim] == 1] for x in tensors]
    if all(len(dims) == 3 for dims in squeezed):
        squeezed = [[0, 1]] * len(tensors)
    for dim in reversed(varying):
        function = torch.vmap(function, tuple(None if dim in dims else 0 for dims in squeezed))
    result = function(*(x.squeeze(dims) if dims else x for x, dims in zip(tensors, squeezed, strict=True)))
    return replaced(result, lambda x: x[tuple(slice(None) if dim in varying else None for dim in range(3))])

"""`tensor[indices]` in a traced function: a view or a gather along one side, and else a lookup node."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from sparsa.scores.expression import BOTH, MOST_NODES
from sparsa.scores.operations import INTEGERS
from sparsa.scores.scalars import INT64, Scalar, Untraceable, number, widened
from sparsa.scores.values import Value


def is_simple(index: tuple[Any, ...]) -> bool:
    """Whether each item is an integer or a slice, which leaves the other dimensions in their order."""
    return all(
        (not x.shape and x.dtype in INTEGERS)
        if isinstance(x, Value | Tensor)
        else x is None or x is ... or type(x) in (int, slice)
        for x in index
    )


def indexed(trace: Any, container: Any, index: tuple[Any, ...]) -> Value:
    """An index out of range is an error where that can be seen without waiting for a GPU."""
    if type(container) is Value:
        table, first = trace.tensor_of(container), (*trace.indices[:2], trace.indices[1 + max(container.side, 1)])
        index = *(0 if size == 1 else x for x, size in zip(first, table.shape, strict=False)), *index
    else:
        table = trace.captured(container)
    index = tuple((int(x) if x.is_cpu else trace.wrapped(x)) if isinstance(x, Tensor) else x for x in index)
    table, indices = leading(table, index)
    side = getattr(container, "side", 0)
    for x in indices:
        side |= x.side
    axes = [x.axis for x in indices]
    for axis, size in zip(axes, table.shape, strict=False):
        if size == 0 or (axis is not None and size < trace.counts[axis]):
            raise IndexError(f"index {size} is out of bounds for a dimension with size {size}")
    shape = tuple(table.shape[len(indices) :])
    if side == BOTH:
        return Value(trace, table.dtype, shape, side, _lookups(trace, table, indices, shape))
    if None in axes or len(set(axes)) < len(axes) or any(map(int.__lt__, table.shape, (trace.counts[x] for x in axes))):
        gathered = table[tuple(_safe(trace, x, size) for x, size in zip(indices, table.shape, strict=False))]
        return Value(trace, table.dtype, shape, side, None, gathered)
    sizes, strides = [1, 1, 1], [0, 0, 0]
    for axis, stride in zip(axes, table.stride(), strict=False):
        sizes[min(axis, 2)], strides[min(axis, 2)] = trace.counts[axis], stride
    view = table.as_strided((*sizes, *shape), (*strides, *table.stride()[len(indices) :]))
    return Value(trace, table.dtype, shape, side, None, view)


def leading(table: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, list[Any]]:
    """Applies the plain items of an index, and moves the dimensions of the others to the front."""
    indices = [x for x in index if type(x) is Value]
    if len(indices) == len(index) <= table.ndim:
        return table, indices
    dims, dim = [], 0
    for x in index:
        dims += [dim] * (type(x) is Value)
        dim += table.ndim + 1 - sum(y is not None for y in index) if x is ... else type(x) is not int
    table = table[tuple(slice(None) if type(x) is Value else x for x in index)]
    return table.movedim(dims, list(range(len(dims)))), indices


def _fits(x: Scalar | None, size: int) -> bool:
    return x is not None and -size <= x.lo and x.hi < size


def _safe(trace: Any, index: Value, size: int) -> Tensor:
    tensor = trace.tensor_of(index)
    if tensor.is_cpu or _fits(index.scalars, size) or trace.counts_of(index) <= size:
        return tensor
    return tensor.clamp(-size, size - 1)


def _lookups(trace: Any, table: Tensor, indices: list[Any], shape: tuple[int, ...]) -> Any:
    if math.prod(shape) > MOST_NODES:
        raise Untraceable(f"a lookup of {math.prod(shape)} elements")
    if [x.axis for x in indices[:2]] == [0, 1] and table.shape[:2] == trace.counts[:2]:
        table, indices = table.flatten(0, 1), [trace.entry(), *indices[2:]]  # One small table then serves for both.
    args = [x.scalars or trace.leaves_of(x) for x in indices]
    trace.doubts += [(x, size) for x, size in zip(args, table.shape, strict=False) if not _fits(x, size)]
    # What an expanded tensor repeats is stored once. Clamping then finds it.
    table = table[tuple(slice(1) if stride == 0 else slice(None) for stride in table.stride())]
    scalars = np.empty(shape, object)
    for place in np.ndindex(shape):
        scalars[place] = widened(Scalar("lookup", table.dtype, (*args, *(number(n, INT64) for n in place)), table))
    return scalars if shape else scalars.item()

"""What a planner gets in place of a tensor: its dtype, sizes and strides, and no data.

A `Spec` answers to a tensor's names, so back ends are annotated and written as if on tensors. Its sizes are `Number`s.
A view costs nothing when the plan runs. An allocation becomes a buffer of the plan, and a copy or a fill a step.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparsa.runtime.symbols import Number, larger, smaller

Sizes = tuple[Any, ...]


def contiguous_strides(shape: Sequence[Any]) -> Sizes:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return tuple(strides[: len(shape)])


def _sizes(given: Sizes) -> Sizes:
    return tuple(given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given)


def low_bits(x: Any) -> Any:
    """A number that is congruent to the address of `x` modulo 64."""
    return x.base.address + x.offset * x.element_size() if isinstance(x.base, Given) else x.offset * x.element_size()


def starts_with(x: Any, part: Any) -> bool:
    """Whether `part` is a view of `x` with the same first element and strides."""
    if not (isinstance(x.base, Given) and isinstance(part.base, Given)) or low_bits(x) != low_bits(part):
        return False
    return x._has_strides(part.shape, part.strides, x.strides)


def first_spec(x: Any) -> Any:
    """In nested tuples, or None."""
    return next(filter(None, map(first_spec, x)), None) if isinstance(x, tuple) else x if isinstance(x, Spec) else None


class Spec:
    """A view of `base`, which is `Given` or a `Buffer`."""

    viewed_as: torch.dtype | None = None

    def __init__(self, base: Any, shape: Sequence[Any], strides: Sequence[Any], offset: Any, viewed_as: Any) -> None:
        self.base, self.shape, self.strides, self.offset = base, tuple(shape), tuple(strides), offset
        self.viewed_as = viewed_as

    dtype = property(lambda self: self.viewed_as or self.base.dtype)
    device = property(lambda self: self.base.device)
    ndim = property(lambda self: len(self.shape))
    is_cpu = property(lambda self: self.device.type == "cpu")
    is_cuda = property(lambda self: self.device.type == "cuda")
    mT = property(lambda self: self.transpose(-2, -1))

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        return self._has_strides(self.shape, self.strides, contiguous_strides(self.shape))

    @staticmethod
    def _has_strides(shape: Sizes, strides: Sizes, wanted: Sequence[Any]) -> bool:
        return all(stride == other or size <= 1 for size, stride, other in zip(shape, strides, wanted, strict=True))

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any], offset: Any = None) -> Spec:
        return Spec(self.base, shape, strides, self.offset if offset is None else offset, self.viewed_as)

    def storage_offset(self) -> Any:
        """Counted from the start of `base`."""
        return self.offset

    def transpose(self, first: int, second: int) -> Spec:
        shape, strides = list(self.shape), list(self.strides)
        shape[first], shape[second] = shape[second], shape[first]
        strides[first], strides[second] = strides[second], strides[first]
        return self.as_strided(shape, strides)

    def expand(self, *sizes: Any) -> Spec:
        """Unlike a tensor's, it takes no -1."""
        shape = _sizes(sizes)
        padded = self[(None,) * (len(shape) - self.ndim)]
        pairs = zip(padded.shape, padded.strides, shape, strict=True)
        return self.as_strided(shape, [stride if size == wanted else 0 for size, stride, wanted in pairs])

    def __getitem__(self, index: Any) -> Spec:
        """By None, an ellipsis, and ints and slices that are not negative."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(part is ... for part in parts):
            parts.append(...)
        at = next(place for place, part in enumerate(parts) if part is ...)
        parts[at : at + 1] = [slice(None)] * (self.ndim + 1 - sum(part is not None for part in parts))
        dims, offset, kept = zip(self.shape, self.strides, strict=True), self.offset, []
        for part in parts:
            size, stride = (1, 0) if part is None else next(dims)
            if isinstance(part, slice):
                start, stop = 0 if part.start is None else part.start, size if part.stop is None else part.stop
                if part.stop is not None or part.start is not None:
                    size = larger(smaller(stop, size) - start, 0)
                offset += start * stride
            elif part is not None:
                offset += part * stride
                continue
            kept.append((size, stride))
        return self.as_strided([size for size, _ in kept], [stride for _, stride in kept], offset)

    def view(self, *sizes: Any) -> Spec:
        """Of a contiguous spec. See `flatten` and `unflatten` for others. Or of any, as a dtype of the same size."""
        shape = list(_sizes(sizes))
        if shape and isinstance(shape[0], torch.dtype):
            assert shape[0].itemsize == self.element_size()
            return Spec(self.base, self.shape, self.strides, self.offset, shape[0])
        assert self.is_contiguous(), "only a contiguous spec has views of any shape"
        for at in [at for at, size in enumerate(shape) if type(size) is int and size == -1]:
            shape[at] = self.numel() // math.prod(shape[:at] + shape[at + 1 :])
        return self.as_strided(shape, contiguous_strides(shape))

    def flatten(self, first: int = 0, last: int = -1) -> Spec:
        """A view if the strides allow one, and else of a copy."""
        first, stop = first % self.ndim, last % self.ndim + 1
        shape, strides = self.shape[first:stop], self.strides[first:stop]
        while len(shape) > 1 and shape[-1] == 1:
            shape, strides = shape[:-1], strides[:-1]
        if not self._has_strides(shape, strides, [step * strides[-1] for step in contiguous_strides(shape)]):
            return self.new_empty(self.shape).copy_(self).flatten(first, last)
        return self.as_strided(
            (*self.shape[:first], math.prod(shape), *self.shape[stop:]),
            (*self.strides[:first], strides[-1], *self.strides[stop:]),
        )

    def unflatten(self, dim: int, sizes: Sequence[Any]) -> Spec:
        dim %= self.ndim
        strides = [step * self.strides[dim] for step in contiguous_strides(sizes)]
        return self.as_strided(
            (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]),
            (*self.strides[:dim], *strides, *self.strides[dim + 1 :]),
        )

    def new_empty_strided(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype | None = None) -> Spec:
        return Buffer(self.base.draft, shape, strides, dtype or self.dtype, self.device)

    def new_empty(self, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Spec:
        return self.new_empty_strided(shape, contiguous_strides(shape), dtype)

    def new_zeros(self, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Spec:
        return self.new_empty(shape, dtype).zero_()

    def contiguous(self) -> Spec:
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def to(self, dtype: torch.dtype) -> Spec:
        """Itself, or a contiguous copy."""
        return self if dtype is self.dtype else self.new_empty(self.shape, dtype).copy_(self)

    def copy_(self, source: Spec) -> Spec:
        self.base.draft.call(Tensor.copy_, self, source)
        return self

    def fill_(self, value: float) -> Spec:
        self.base.draft.call(Tensor.fill_, self, value)
        return self

    def zero_(self) -> Spec:
        self.base.draft.call(Tensor.zero_, self)
        return self


class Buffer(Spec):
    """Memory that each run allocates. `name` is its tensor's variable, and `pointer` its address's."""

    base = property(lambda self: self)
    dtype: Any = None
    device: Any = None

    def __init__(self, draft: Any, shape: Sequence[Any], strides: Sequence[Any], dtype: Any, device: Any) -> None:
        self.shape, self.strides, self.offset = tuple(shape), tuple(strides), 0
        self.draft, self.name, self.pointer = draft, draft.fresh(), draft.fresh()
        self.dtype, self.device = dtype, device
        draft.buffers.append(self)


class Given(Spec):
    """An argument or a table. The plan comes to depend on just what the planner looks at."""

    base = property(lambda self: self)

    def __init__(self, draft: Any, name: str, tensor: Tensor) -> None:
        self.offset, self.draft, self.name, self._tensor = 0, draft, name, tensor

    @functools.cached_property
    def shape(self) -> Sizes:  # type: ignore[override]
        return self._numbers(f"{self.name}.shape", self._tensor.shape)

    @functools.cached_property
    def strides(self) -> Sizes:  # type: ignore[override]
        return self._numbers(f"{self.name}.stride()", self._tensor.stride())

    def _numbers(self, expression: str, values: Sequence[int]) -> Sizes:
        names = self.draft.assign(expression, len(values))
        return tuple(Number(self.draft, name, value) for name, value in zip(names, values, strict=True))

    @functools.cached_property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        self.draft.require(f"{self.name}.dtype is {self.draft.constant(self._tensor.dtype)}")
        return self._tensor.dtype

    @functools.cached_property
    def device(self) -> torch.device:  # type: ignore[override]
        device = self._tensor.device
        self.draft.require(f"{self.name}.device == {self.draft.constant(device)}")
        return device

    @functools.cached_property
    def address(self) -> Number:
        return Number(self.draft, self.draft.assign(f"{self.name}.data_ptr()")[0], self._tensor.data_ptr())

    def is_contiguous(self) -> bool:
        return bool(Number(self.draft, f"{self.name}.is_contiguous()", self._tensor.is_contiguous()))

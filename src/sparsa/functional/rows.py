"""Functions of whole rows, in which absent entries count as zeros, sampled back on the pattern."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.indexed import unshared
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.pattern import Pattern
from sparsa.pattern.pattern import offsets_of
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor, entries, traced, unwrap, wrap
from sparsa.tensor.checks import check_dense
from sparsa.tensor.tracing import untraced

__all__ = ["map_rows", "outer_add"]

_BYTES_AT_ONCE = 256 * 10**6


@traced
def outer_add(x: Tensor, y: Tensor, pattern: Pattern) -> Tensor:
    """The sparse tensor of `x[..., i] + y[..., j]` on `pattern`. Leading dimensions broadcast."""
    check_dense("x", x)
    check_dense("y", y)
    pattern = getattr(pattern, "pattern", pattern)
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern, a Mask or a sparse tensor, got {type(pattern).__name__}")
    try:
        leading = torch.broadcast_shapes(x.shape[:-1], y.shape[:-1], pattern.shape[:-2])
    except RuntimeError:
        leading = None
    if leading is None or (*x.shape[-1:], *y.shape[-1:]) != pattern.shape[-2:] or x.device != y.device:
        raise ValueError(
            f"x {tuple(x.shape)} on {x.device} and y {tuple(y.shape)} on {y.device} do not give the rows and columns "
            f"of a pattern of shape {tuple(pattern.shape)}"
        )
    pattern = entries.broadcast_pattern(pattern.to(x.device), leading)[0]
    sums = entries.gather(x[..., None], pattern) + entries.gather(y[..., None, :], pattern)
    batch = leading[: len(leading) + 2 - len(pattern.shape)]
    return wrap(entries.fill_absent(sums.expand(*batch, *entries.entry_shape(pattern)), pattern).contiguous(), pattern)


@untraced
def map_rows(fn: Callable[[Tensor], Tensor], s: SparseTensor) -> SparseTensor:
    """Applies `fn` to the rows of `s` that store an entry, and keeps the results on its pattern.

    `fn` takes a dense `(rows, N)` tensor, with zeros for absent entries, and returns one of that shape. It is called
    once for every 256 MB of rows.
    """
    if not isinstance(s, SparseTensor) or not callable(fn):
        raise TypeError(
            f"map_rows takes a function and a sparse tensor, got {type(fn).__name__} and {type(s).__name__}"
        )
    (blocks, pattern), own = unshared(s), s.pattern
    size, width, present = pattern.block_size, pattern.shape[-1], pattern._present()
    occupied, rows = pattern._rows().unique_consecutive(return_inverse=True)
    offsets, step = offsets_of(rows, len(occupied)), max(1, _BYTES_AT_ONCE // max(1, size * width * s.element_size()))
    results = []
    for top in range(0, len(occupied), step):
        part = offsets[top : top + step + 1]
        span = slice(int(part[0]), int(part[-1]))
        strip = Pattern._from_csr(part - part[0], pattern.column_indices[span], ((len(part) - 1) * size, width), size)
        dense = entries.scatter(entries.from_blocks(blocks[span], strip), strip)
        if present is None:
            mapped = _checked_call(fn, dense)
        else:
            counts = rows.new_zeros(len(part) - 1, size).index_add_(0, rows[span] - top, present[span].sum(-1))
            used = counts.flatten().nonzero()[:, 0]
            mapped = _checked_call(fn, dense[used])
            mapped = mapped.new_zeros(dense.shape).index_put((used,), mapped)
        results.append(entries.sample(mapped, strip))
    values = torch.cat(results) if results else entries.from_blocks(blocks, pattern).clone()
    return wrap(entries.fill_absent(values.view(*s.shape[: -len(own.shape)], *entries.entry_shape(own)), own), own)


def _checked_call(fn: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    result = fn(rows)
    check_dense("the result of fn", result)
    if result.shape != rows.shape:
        raise ValueError(f"fn must keep the shape of its rows, {tuple(rows.shape)}, got {tuple(result.shape)}")
    return result


def _normalise(x: SparseTensor, shape: Sequence[int], weight: Any, bias: Any, eps: float, centred: bool) -> Tensor:
    shape = tuple(shape)
    for name, given in (("normalized_shape", shape), ("weight", weight), ("bias", bias)):
        given = given.shape if isinstance(given, Tensor) else given
        if given is not None and (not shape or given != x.shape[-len(shape) :]):
            raise ValueError(f"{name} must be the last dimensions of the input, {tuple(x.shape)}, got {tuple(given)}")
    if not x.is_floating_point():
        raise TypeError(f"normalising needs floating-point values, got {x.dtype}")
    dims, count = tuple(range(-len(shape), 0)), math.prod(shape)
    values, pattern = unwrap(x, clean_gradient=True)
    values = values.to(wide_dtype(x.dtype))

    def total(terms: Tensor) -> Tensor:
        return wrap(entries.fill_absent(terms, pattern), pattern).sum(dims, keepdim=True)

    absent_squares: Any = 0
    if centred:
        mean = total(values) / count
        values, absent_squares = (
            values - entries.gather(mean, pattern),
            (count - total(torch.ones_like(values))) * mean**2,
        )
    values = values * entries.gather(((total(values**2) + absent_squares) / count + eps).rsqrt(), pattern)
    if weight is not None:
        values = values * entries.gather(entries.widened(weight), pattern)
    if bias is not None:
        values = values + entries.gather(entries.widened(bias), pattern)
    return wrap(entries.fill_absent(values, pattern).to(x.dtype), pattern)


def _is_ours(name: str, input: Tensor, *parameters: Any) -> bool:
    for x in parameters:
        if isinstance(x, SparseTensor):
            raise unsupported(f"{name} with a sparse weight or bias")
        if x is not None:
            check_dense(f"the weight or bias of {name}", x)
    return isinstance(input, SparseTensor)


@implements(F.layer_norm, torch.layer_norm)
def _layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    if not _is_ours("layer_norm", input, weight, bias):
        return NotImplemented
    return _normalise(input, normalized_shape, weight, bias, eps, centred=True)


@implements(F.rms_norm, torch.rms_norm)
def _rms_norm(input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Any:
    if not _is_ours("rms_norm", input, weight):
        return NotImplemented
    if eps is None and input.is_floating_point():
        eps = torch.finfo(wide_dtype(input.dtype)).eps
    return _normalise(input, normalized_shape, weight, None, eps or 0.0, centred=False)

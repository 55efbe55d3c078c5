"""The greatest and least stored entries, and their places. Where there is no entry, the place is -1."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.dimensions import checked_dimension
from sparsa.functional.lookups import listed
from sparsa.kernels.lines.reference import neutral_of
from sparsa.runtime.dispatch import implements
from sparsa.tensor import SparseTensor, entries, unwrap_stored, wrap

__all__: list[str] = []


def _reversed(x: Tensor) -> Tensor:
    """Turns the order round, and never overflows."""
    if x.is_complex():
        raise TypeError(f"complex values have no order, got {x.dtype}")
    return -x if x.is_floating_point() else ~x


@implements(torch.amin, Tensor.amin)
def _amin(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    values, pattern, transposed = unwrap_stored(input)
    return _reversed(wrap(entries.fill_absent(_reversed(values), pattern), pattern, transposed).amax(dim, keepdim))


def _by_line(sparse: SparseTensor, dim: int | None) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each entry's value, its line along `dim` and its place in that, and the number of lines."""
    if sparse.is_complex():
        raise TypeError(f"complex values have no order, got {sparse.dtype}")
    (values, flat), shape = listed(sparse), sparse.shape
    if dim is None:
        return values, torch.zeros_like(flat), flat, 1
    inner, size = max(1, math.prod(shape[dim:][1:])), max(1, shape[dim])
    lines = flat // (inner * size) * inner + flat % inner
    return values, lines, flat // inner % size, math.prod(shape[:dim]) * math.prod(shape[dim:][1:])


def _chosen(values: Tensor, places: Tensor, numbers: Tensor, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and places of these entries. The number after the last stands for none."""
    nothing = values.new_full((1,), neutral_of("amax", values.dtype) if values.dtype != torch.bool else False)
    return torch.cat([values, nothing if largest else _reversed(nothing)])[numbers], F.pad(places, (0, 1), value=-1)[
        numbers
    ]


def _extreme(sparse: SparseTensor, dim: Any, keepdim: bool, largest: bool) -> tuple[Tensor, Tensor]:
    """As in PyTorch, NaN wins, and of equal entries the first."""
    dim = None if dim is None else checked_dimension(dim, sparse.dim())
    values, lines, places, count = _by_line(sparse, dim)
    keys, numbers = values.detach(), torch.arange(values.shape[0], device=values.device)
    keys = keys.byte() if keys.dtype == torch.bool else keys
    best = keys.new_zeros(count).scatter_reduce(0, lines, keys, "amax" if largest else "amin", include_self=False)
    numbers = numbers.masked_fill((keys != best[lines]) & (keys == keys), values.shape[0])
    winners = lines.new_full((count,), values.shape[0]).scatter_reduce(0, lines, numbers, "amin")
    reduced = range(-sparse.dim(), 0) if dim is None else (dim,)
    sizes = [
        1 if at in reduced else size
        for at, size in enumerate(sparse.shape, -sparse.dim())
        if keepdim or at not in reduced
    ]
    return _chosen(values, places, winners.view(sizes), largest)


def _register(name: str, largest: bool, pointwise: Callable[..., Tensor]) -> None:
    @implements(getattr(torch, name), getattr(Tensor, name))
    def extreme(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None, out: Any = None) -> Any:
        other = dim if isinstance(dim, Tensor) else other
        if out is not None or not (isinstance(input, SparseTensor) or isinstance(other, SparseTensor)):
            return NotImplemented
        if other is not None:
            return pointwise(input, other)
        if dim is None:
            return getattr(input, f"a{name}")()
        return getattr(torch.return_types, name)(_extreme(input, dim, keepdim, largest))  # type: ignore[arg-type]

    @implements(getattr(torch, f"arg{name}"), getattr(Tensor, f"arg{name}"))
    def place(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        return _extreme(input, dim, keepdim, largest)[1] if isinstance(input, SparseTensor) else NotImplemented


_register("max", True, torch.maximum)
_register("min", False, torch.minimum)


@implements(torch.topk, Tensor.topk)
def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    dim = checked_dimension(dim, input.dim())
    if not 0 <= k <= input.shape[dim]:
        raise ValueError(f"k must lie between 0 and the dimension's size, {input.shape[dim]}, got {k}")
    values, lines, places, count = _by_line(input, dim)
    by_value = values.detach().argsort(descending=largest, stable=True)
    lines, by_line = lines[by_value].sort(stable=True)
    starts = torch.searchsorted(lines, torch.arange(count + 1, device=lines.device))[:, None]
    ranks = starts[:-1] + torch.arange(k, device=lines.device)
    order = F.pad(by_value[by_line], (0, 1), value=values.shape[0])
    numbers = order[ranks.masked_fill(ranks >= starts[1:], values.shape[0])]
    numbers = numbers.view(*input.shape[:dim], *input.shape[dim:][1:], k).movedim(-1, dim)
    return torch.return_types.topk(_chosen(values, places, numbers.contiguous(), largest))

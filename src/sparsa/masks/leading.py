"""Indexing and reshaping a mask's leading dimensions, and slicing and expanding its last two.

An operation is applied to the flat indices of the leading entries, and its result says which entries to take.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.masks.mask import Mask
from sparsa.masks.operations import broadcast, on_masks, selected, sliced
from sparsa.masks.tracing import CPU
from sparsa.runtime.dispatch import unsupported


def _entries(mask: Mask) -> Tensor:
    lead = mask.shape[:-2]
    return torch.arange(math.prod(lead), device=CPU).view(lead)


def _refusal(name: str) -> NotImplementedError:
    return unsupported(f"{name} over the last two dimensions", "masks")


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index.start is None and index.stop is None and index.step is None


def _dimensions_taken(index: Any) -> int:
    if index is None or index is Ellipsis or isinstance(index, bool):
        return 0
    return index.dim() if isinstance(index, Tensor) and index.dtype == torch.bool else 1


@on_masks(Tensor.__getitem__)
def _index(mask: Mask, index: Any) -> Mask:
    parts = [part.cpu() if isinstance(part, Tensor) else part for part in (index if type(index) is tuple else (index,))]
    spare = mask.dim() - sum(map(_dimensions_taken, parts))
    if spare < 0:
        raise IndexError(f"too many indices for a mask of shape {tuple(mask.shape)}")
    at = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
    parts[at : at + 1] = [slice(None)] * spare
    if not all(isinstance(part, slice) for part in parts[-2:]):
        raise _refusal("indexing by anything but slices")
    if not all(map(_is_whole, parts[:-2])):
        mask = selected(mask, _entries(mask)[tuple(parts[:-2])])
    rows, columns = (_run(_lines(mask, dim)[parts[dim]]) for dim in (-2, -1))
    return sliced(mask, rows, columns)


def _lines(mask: Mask, dim: int) -> Tensor:
    """A tensor with no memory, whose views say which rows or columns to take."""
    return torch.empty(mask.shape[dim], dtype=torch.bool, device="meta")


def _run(lines: Tensor) -> list[Any]:
    return [lines.storage_offset(), lines.stride(0), lines.shape[0]]


def _cut(function: Callable[..., Any], mask: Mask, *args: Any, **kwargs: Any) -> Any:
    """For operations that give slices along one dimension."""
    dim = kwargs.get("dim", (*args, 0, 0)[function.__name__ != "narrow"])
    pieces = function(torch.empty(mask.shape, dtype=torch.bool, device="meta"), *args, **kwargs)

    def same_part(piece: Tensor) -> Mask:
        start = piece.storage_offset() // piece.stride(dim)
        return _index(mask, (*[slice(None)] * (dim % mask.dim()), slice(start, start + piece.shape[dim])))

    return same_part(pieces) if isinstance(pieces, Tensor) else tuple(map(same_part, pieces))


@on_masks(Tensor.unbind, torch.unbind)
def _unbind(mask: Mask, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(_by_dimension(Tensor.select, mask, dim, index) for index in range(mask.shape[dim]))


def _by_dimension(function: Callable[..., Tensor], mask: Mask, *args: Any, **kwargs: Any) -> Mask:
    """For operations that name dimensions. The last two get sizes that no leading dimension has, to recognise them."""
    entries = _entries(mask)
    marks = entries.numel() + 2, entries.numel() + 3
    result = function(entries[..., None, None].expand(*entries.shape, *marks), *args, **kwargs)
    if result.shape[-2:] == marks:
        return selected(mask, result[..., 0, 0])
    if result.shape[-2:] == marks[::-1]:
        return selected(mask, result[..., 0, 0], transpose=True)
    raise _refusal(function.__name__)


def _by_shape(function: Callable[..., Tensor], mask: Mask, *args: Any, **kwargs: Any) -> Mask:
    """For operations that name the new shape, which a tensor with no memory works out."""
    shape = function(torch.empty(mask.shape, dtype=torch.bool, device="meta"), *args, **kwargs).shape
    entries, expands = _entries(mask), function.__name__ in ("expand", "broadcast_to")
    if shape[-2:] != mask.shape[-2:]:
        if not expands:
            raise _refusal(function.__name__)
        mask = broadcast(mask, *shape[-2:])
    return selected(mask, entries.expand(shape[:-2]) if expands else entries.reshape(shape[:-2]))


for _handler, _names in (
    (_by_dimension, ("unsqueeze", "squeeze", "select", "transpose", "permute", "movedim")),
    (_cut, ("narrow", "split", "chunk")),
    (_by_shape, ("expand", "broadcast_to", "view", "reshape", "flatten", "unflatten")),
):
    for _function in (getattr(owner, name) for owner in (torch, Tensor) for name in _names if hasattr(owner, name)):
        on_masks(_function)(functools.partial(_handler, _function))
# Dynamo's guards read `mT` with `__torch_function__` off.
on_masks(torch.ops.aten.transpose.int)(functools.partial(_by_dimension, torch.transpose))

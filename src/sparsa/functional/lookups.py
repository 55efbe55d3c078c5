"""Single entries, as dense results: `nonzero`, diagonals, and `a[rows, columns]`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.dimensions import check_in_range, checked_dimension
from sparsa.pattern.algebra import find
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor, entries, unwrap
from sparsa.tensor.tracing import require_indices

__all__: list[str] = []


def listed(sparse: SparseTensor) -> tuple[Tensor, Tensor]:
    """The stored entries' values, and their ascending places in the flattened dense tensor."""
    values, pattern = unwrap(sparse, clean_gradient=True)
    if pattern.block_size > 1:
        require_indices(sparse, "listing the entries of blocks")
        values, pattern = entries.resample(values, pattern, pattern.reblock(1)), pattern.reblock(1)
    copies = torch.arange(math.prod(values.shape[:-1]), device=values.device)[:, None]
    return values.flatten(), (copies * math.prod(pattern.shape) + pattern._keys()).flatten()


def entries_at(sparse: SparseTensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`(*leading, *indices' shape)`, for int64 indices that are in range."""
    values, pattern = unwrap(sparse, clean_gradient=True)
    size, (height, width), (rows, columns) = pattern.block_size, pattern._grid, torch.broadcast_tensors(rows, columns)
    leading = pattern.shape[:-2]
    lead = torch.arange(math.prod(leading), device=values.device).view(leading + (1,) * rows.dim())
    blocks = find(pattern._keys(), (lead * height + rows // size) * width + columns // size)
    places = torch.where(blocks < 0, 0, (blocks * size + rows % size) * size + columns % size + 1)
    return F.pad(entries.widened(values).flatten(entries.block_dimension(pattern)), (1, 0))[..., places].to(
        values.dtype
    )


def paired(sparse: SparseTensor, rows: Any, columns: Any) -> Tensor:
    """`sparse[..., rows, columns]` for two lists, or a list and a number."""
    require_indices(sparse, "indexing by rows and columns")
    indices = []
    for dim, index in (-2, torch.as_tensor(rows)), (-1, torch.as_tensor(columns)):
        extent = sparse.shape[dim]
        if index.dtype == torch.bool and index.shape == (extent,):
            index = index.nonzero()[:, 0]
        if index.dtype not in (torch.int32, torch.int64):
            raise unsupported(f"an index of shape {tuple(index.shape)} and {index.dtype} for {extent} rows or columns")
        check_in_range(index, dim, extent)
        indices.append(index.to(sparse.device, torch.int64) % max(1, extent))
    return entries_at(sparse, *indices)


@implements(torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere)
def _nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    require_indices(input, "nonzero")
    values, flat = listed(input.detach())
    flat = flat[values != 0]
    coordinates: list[Tensor] = []
    for size in reversed(input.shape):
        coordinates.insert(0, flat % max(1, size))
        flat = flat // max(1, size)
    return tuple(coordinates) if as_tuple else torch.stack(coordinates, 1)


@implements(torch.where)
def _where(condition: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if args or kwargs else _nonzero(condition, as_tuple=True)


@implements(torch.diagonal, Tensor.diagonal)
def _diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    dims = checked_dimension(dim1, input.dim()), checked_dimension(dim2, input.dim())
    if sorted(dims) != [-2, -1]:
        raise unsupported(f"a diagonal of dimensions {dim1} and {dim2}, which are not the last two,")
    offset = offset if dims[0] == -2 else -offset
    top, left = max(0, -offset), max(0, offset)
    steps = torch.arange(max(0, min(input.shape[-2] - top, input.shape[-1] - left)), device=input.device)
    return entries_at(input, steps + top, steps + left)


@implements(torch.linalg.diagonal)
def _last_diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Any:
    return _diagonal(A, offset, dim1, dim2)


@implements(torch.diag, Tensor.diag)
def _diag(input: Tensor, diagonal: int = 0) -> Any:
    if isinstance(input, SparseTensor) and input.dim() != 2:
        raise ValueError(f"diag and trace take a matrix, got shape {tuple(input.shape)}")
    return _diagonal(input, diagonal)


@implements(torch.trace, Tensor.trace)
def _trace(input: Tensor) -> Any:
    return _diag(input).sum() if isinstance(input, SparseTensor) else NotImplemented

"""Conversions from `torch.sparse`, SciPy and edge lists."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsa.pattern import Pattern, compiled, gpu, validate
from sparsa.tensor import entries
from sparsa.tensor.base import SparseTensor, wrap
from sparsa.tensor.checks import as_indices, check_dense, check_values
from sparsa.tensor.tracing import untraced

# By NumPy's character. PyTorch has almost no operations for the wide unsigned types.
SIGNED_TYPES = {"H": "i4", "I": "i8", "L": "i8", "Q": "i8"}
_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)


def _summed(values: Tensor, places: Tensor, count: int) -> Tensor:
    wide = values.float() if values.dtype in entries.HALF_TYPES else values
    return wide.new_zeros(*values.shape[:-1], count).index_add_(-1, places, wide).to(values.dtype)


def _at_places(values: Tensor, places: Tensor, count: int) -> Tensor:
    """Without repeats nothing is added, because a sum would lose the sign of -0."""
    return _summed(values, places, count) if count < len(places) else entries.placed(values, places.long(), count)


def _read_if_in_range(number: Tensor, indices: Sequence[Tensor], shape: Sequence[int]) -> int:
    """`number`, read together with the indices' bounds, so that a GPU is waited for once. There are some indices."""
    *bounds, found = torch.hstack([*(bound for index in indices for bound in torch.aminmax(index)), number]).tolist()
    for dim, (size, least, most) in enumerate(zip(shape, bounds[::2], bounds[1::2], strict=True)):
        validate.check_bounds(f"the indices of dimension {dim} of shape {tuple(shape)}", least, most, 0, size)
    return int(found)


def from_coordinates(indices: Sequence[Tensor], values: Tensor, shape: Sequence[int]) -> SparseTensor:
    """A CSR tensor in new memory, from one untrusted index vector for each dimension. Duplicates are summed."""
    shape = validate.checked_shape(shape, 1)
    check_values(values, indices[0].shape)
    in_cpp = len(shape) == 2 and indices[0].shape[0] <= validate.INDEX_LIMIT and compiled.serves(*indices)
    if in_cpp and (built := compiled.from_coordinates(indices[0], indices[1], *shape)):  # Or the check below raises.
        offsets, columns, places = built
        return wrap(_at_places(values, places, columns.shape[0]), Pattern._from_csr(offsets, columns, shape, 1))
    if len(shape) == 2 and gpu.serves(*indices) and (found := gpu.from_coordinates(indices[0], indices[1], *shape)):
        return wrap(_at_places(values, found.places, found.columns.shape[0]), Pattern._from_built(found, shape, 1))
    keys = indices[0].long()
    for index, size in zip(indices[1:], shape[1:], strict=True):
        keys = torch.add(index, keys, alpha=size)
    keys, order = keys.sort(stable=True)
    ranks = torch.ne(keys, keys.roll(1)).cumsum(0)  # From 1, unless all keys are equal.
    ranks = ranks - ranks[:1]
    count = 1 + _read_if_in_range(ranks[-1:], indices, shape) if len(keys) else 0
    places = torch.empty_like(ranks).scatter_(0, order, ranks)
    if count < len(keys):
        keys = keys.new_empty(count).scatter_(0, ranks, keys)
    values = _at_places(values, places, count)
    width = max(1, shape[-1])
    return wrap(values, Pattern._from_blocks(keys // width, keys % width, shape, 1))


@untraced
def from_edge_index(
    edge_index: Tensor, values: Tensor | None = None, shape: Sequence[int] | None = None, *, return_order: bool = False
) -> Any:
    """The CSR matrix with an entry at `(edge_index[0, e], edge_index[1, e])` for each edge. Differentiable.

    `values` is `(*batch, edges)`, is copied, and defaults to ones; repeated edges are summed. `shape` defaults to the
    smallest square. Row `i` of `a @ x` gathers from the columns of its edges, so flip a (source, target) list first.
    With `return_order`, it also returns the place of each edge's entry in `values()`.
    """
    if values is not None:
        check_dense("values", values)
    edges = torch.as_tensor(edge_index) if values is None else as_indices(edge_index, values.device)
    validate.check_index_tensor("edge_index", edges, 2)
    if edges.shape[0] != 2:
        raise ValueError(f"edge_index must have shape (2, edges), got {tuple(edges.shape)}")
    if shape is None:
        shape = (max(0, int(edges.max()) + 1) if edges.numel() else 0,) * 2
    if len(validate.checked_shape(shape, 1)) != 2:
        raise ValueError(f"shape must be (rows, columns), got {tuple(shape)}")
    if values is None:
        values = torch.ones(edges.shape[1], device=edges.device)
    matrix = from_coordinates(edges.unbind(), values, shape)
    if not return_order:
        return matrix
    return matrix, torch.searchsorted(matrix.pattern._keys(), edges[0].long() * shape[1] + edges[1])


def _from_compressed(t: Tensor) -> SparseTensor:
    by_rows = t.layout in _BY_ROWS
    offsets, indices = (t.crow_indices(), t.col_indices()) if by_rows else (t.ccol_indices(), t.row_indices())
    lead, count = t.shape[:-2], indices.shape[-1]
    values = t.values() if t.layout in (torch.sparse_bsr, torch.sparse_bsc) else t.values()[..., None, None]
    values = (values if by_rows else values.mT).flatten(0, -3)
    height, width = values.shape[-2:]
    rows, columns = t.shape[-2:] if by_rows else (t.shape[-1], t.shape[-2])

    offsets, copies = offsets.reshape(lead.numel(), offsets.shape[-1]).long(), lead.numel()
    if bool((offsets[:, -1] != count).any()):
        raise ValueError(f"offsets must end at the {count} indices, got {offsets[:, -1].tolist()}")
    starts = offsets[:, :-1] + count * torch.arange(copies, device=t.device)[:, None]
    stacked = torch.cat([starts.flatten(), offsets.new_full((1,), copies * count)])
    grid, order = Pattern._checked(stacked, indices.flatten(), (*lead, rows // height, columns // width), 1, sort=True)
    values = values if order is None else values[order]

    # Oblong blocks, and those of a size that sparsa lacks, are cut into the largest squares that it has.
    size = math.gcd(height, width, validate.BLOCK_SIZES[-1])
    shape, down, across = validate.checked_shape((*lead, rows, columns), size), height // size, width // size
    if down == across == 1:
        pattern = Pattern._from_csr(grid.row_offsets, grid.column_indices, shape, size)
    else:
        first_rows = grid._rows()[:, None, None] * down + torch.arange(down, device=t.device)[:, None]
        first_columns = grid.column_indices.long()[:, None, None] * across + torch.arange(across, device=t.device)
        keys, order = (first_rows * (columns // size) + first_columns).flatten().sort()
        values = values.reshape(-1, down, size, across, size).transpose(2, 3).flatten(0, 2)[order]
        pattern = Pattern._from_blocks(keys // max(1, columns // size), keys % max(1, columns // size), shape, size)
    values = entries.from_blocks(values, pattern).clone(memory_format=torch.contiguous_format)
    return wrap(values, pattern) if by_rows else wrap(*entries.transpose(values, pattern))


@untraced
def from_torch(t: Tensor) -> SparseTensor:
    """A copy of a `torch.sparse` tensor: COO, CSR and CSC as a `SparseCSRTensor`, BSR and BSC in blocks."""
    if not isinstance(t, Tensor) or t.layout not in (torch.sparse_coo, *_BY_ROWS, *_BY_COLUMNS):
        found = f"a {type(t).__name__} with layout {t.layout}" if isinstance(t, Tensor) else type(t).__name__
        raise TypeError(f"from_torch takes a torch.sparse tensor, got {found}; for a dense one use from_dense")
    if t.dense_dim() or t.sparse_dim() < 2:
        raise ValueError(
            f"from_torch needs at least two sparse dimensions and no dense one, "
            f"got {t.sparse_dim()} and {t.dense_dim()}"
        )
    if t.layout != torch.sparse_coo:
        return _from_compressed(t)
    # PyTorch does not check indices, and coalescing would wrap one that is out of range into another entry.
    for dim, size in enumerate(t.shape):
        validate.check_range(f"the indices of dimension {dim} of shape {tuple(t.shape)}", t._indices()[dim], 0, size)
    if not t.requires_grad:
        return from_coordinates(t._indices().unbind(), t._values(), t.shape)
    t = t.coalesce()
    return from_coordinates(t.indices().unbind(), t.values(), t.shape)


def as_ours(x: Any) -> Any:
    """A `torch.sparse` operand as one of sparsa's, and anything else as it is."""
    is_theirs = isinstance(x, Tensor) and not isinstance(x, SparseTensor) and x.layout != torch.strided
    return from_torch(x) if is_theirs else x


def _tensor_from_array(array: Any) -> Tensor:
    if array.dtype.kind not in "biufc" or array.dtype in (np.longdouble, np.clongdouble):
        raise TypeError(f"PyTorch has no dtype for {array.dtype} values")
    if array.dtype.kind == "u" and array.itemsize == 8 and array.size and array.max() >= 2**63:
        raise ValueError(f"the value {array.max()} does not fit int64")
    return torch.from_numpy(np.array(array, dtype=SIGNED_TYPES.get(array.dtype.char, array.dtype.char), order="C"))


@untraced
def from_scipy(m: Any) -> SparseTensor:
    """A copy of a SciPy sparse matrix or array of any format, as a `SparseCSRTensor`. Duplicates are summed.

    uint16 values become int32, and uint32 and uint64 become int64.
    """
    import scipy.sparse

    if not scipy.sparse.issparse(m):
        raise TypeError(f"from_scipy takes a scipy.sparse matrix or array, got {type(m).__name__}")
    shape = validate.checked_shape(m.shape, 1)
    if m.format in ("csr", "csc", "bsr"):
        # SciPy's conversions trust the offsets.
        offsets, indices = _tensor_from_array(m.indptr), _tensor_from_array(m.indices)
        height, width = m.blocksize if m.format == "bsr" else (1, 1)
        grid = (shape[1], shape[0]) if m.format == "csc" else (shape[0] // height, shape[1] // width)
        validate.check_structure(offsets, indices[: m.nnz // (height * width)], torch.Size(grid), 1)
    coo = m.tocoo()
    coordinates = getattr(coo, "coords", None) or (coo.row, coo.col)
    return from_coordinates([_tensor_from_array(index) for index in coordinates], _tensor_from_array(coo.data), shape)

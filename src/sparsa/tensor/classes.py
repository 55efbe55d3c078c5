"""`BlockSparseTensor` and `SparseCSRTensor`: their constructors, which check what they are given."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sparsa.pattern import Pattern, validate
from sparsa.tensor import entries
from sparsa.tensor.base import SparseTensor, leading_shape, watch, wrap
from sparsa.tensor.checks import as_indices, check_dense, check_values
from sparsa.tensor.interop import from_torch
from sparsa.tensor.tracing import traced, untraced


@traced
def sample(pattern: Pattern, dense: Tensor) -> SparseTensor:
    """The body of `Pattern.sample`."""
    check_dense("the tensor to sample", dense)
    sizes = (1, 1, *dense.shape)[-2:]
    fitted = [own if size == 1 else size for size, own in zip(sizes, pattern.shape[-2:], strict=True)]
    leading = leading_shape(pattern, (*dense.shape[:-2], *fitted))
    target = entries.broadcast_pattern(pattern.to(dense.device), leading)[0]
    return wrap(entries.sample(dense, target), target)


@untraced
def _from_dense(dense: Tensor, block_size: int, shared: bool) -> SparseTensor:
    check_dense("x", dense)
    validate.checked_shape(dense.shape, block_size)
    present = dense != 0
    if shared and dense.dim() > 2:
        present = present.flatten(0, -3).any(0)
    return sample(Pattern._from_dense(present, block_size, whole_blocks=True), dense)


def _sharing(values: Tensor, pattern: Pattern) -> SparseTensor:
    # `wrap` takes a Parameter itself to be a layer's.
    sparse = wrap(values.view_as(values) if isinstance(values, nn.Parameter) else values, pattern)
    watch(sparse, values)
    return sparse


@traced
def _from_pattern(values: Tensor, pattern: Pattern) -> SparseTensor:
    check_dense("values", values)
    pattern = pattern.to(values.device)
    if pattern.block_size == 1 and values.shape[-3:] == (pattern.nnz, 1, 1):
        values = entries.from_blocks(values, pattern)
    check_values(values, entries.entry_shape(pattern))
    return _sharing(entries.fill_absent(values, pattern), pattern)


class BlockSparseTensor(SparseTensor):
    """A sparse tensor of square blocks: `values` `(*batch, nnz, b, b)` on a `Pattern` or a 0/1 layout `(*lead, R, C)`.

    It shares memory with `values`, unless some blocks are partial: it then holds a copy with 0 at absent entries.
    Block size 1 gives a `SparseCSRTensor`.
    """

    def __new__(cls, values: Tensor, pattern: Pattern | Tensor) -> SparseTensor:  # type: ignore[misc]
        if not isinstance(pattern, Pattern):
            check_dense("values", values)
            if values.dim() < 3 or values.shape[-1] != values.shape[-2]:
                raise ValueError(f"values must have shape (*batch, nnz, b, b), got {tuple(values.shape)}")
            pattern = Pattern.from_layout(pattern, values.shape[-1])
        return _from_pattern(values, pattern)

    @staticmethod
    def from_dense(x: Tensor, block_size: int, *, shared: bool = False) -> SparseTensor:
        """Every block of `x` that holds a non-zero, whole. Differentiable.

        Each leading entry gets its own pattern. With `shared`, their union is stored once.
        """
        return _from_dense(x, block_size, shared)


class SparseCSRTensor(SparseTensor):
    """A sparse tensor of single entries: `values` `(*batch, nnz)` on one CSR structure.

    `shape` is `(*lead, M, N)`, and `row_offsets` runs over the rows of all its leading entries stacked. The batch
    dimensions of `values` may be included in it. Unsorted columns are sorted, with a copy of their values.
    """

    @untraced
    def __new__(cls, row_offsets: Tensor, column_indices: Tensor, values: Tensor, shape: Sequence[int]) -> SparseTensor:  # type: ignore[misc]
        check_dense("values", values)
        offsets, columns = as_indices(row_offsets, values.device), as_indices(column_indices, values.device)
        shape, batch = validate.checked_shape(shape, 1), values.shape[:-1]
        if shape[:-2][: len(batch)] == batch and offsets.numel() == shape[len(batch) : -1].numel() + 1:
            shape = shape[len(batch) :]
        pattern, order = Pattern._checked(offsets, columns, shape, 1, sort=True)
        check_values(values, (pattern.nnz,))
        return _sharing(values if order is None else values.index_select(-1, order), pattern)

    @staticmethod
    def from_dense(x: Tensor, *, shared: bool = False) -> SparseTensor:
        """The non-zeros of `x`. Differentiable.

        Each leading entry gets its own pattern. With `shared`, their union is stored once.
        """
        return _from_dense(x, 1, shared)

    @staticmethod
    def from_sparse_coo(t: Tensor) -> SparseTensor:
        """The entries of a `torch.sparse_coo` tensor, with duplicates summed."""
        if not isinstance(t, Tensor) or t.layout != torch.sparse_coo:
            raise TypeError(f"expected a torch.sparse_coo tensor, got {getattr(t, 'layout', type(t).__name__)}")
        return from_torch(t)


SparseTensor._block_class, SparseTensor._csr_class = BlockSparseTensor, SparseCSRTensor
Pattern._sampler = sample

# Saved files name the public paths, which stay when modules move.
SparseTensor.__module__ = BlockSparseTensor.__module__ = SparseCSRTensor.__module__ = "sparsa"
torch.serialization.add_safe_globals([SparseTensor])

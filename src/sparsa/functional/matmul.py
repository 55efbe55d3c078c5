"""Products of a sparse and a dense tensor: `sparsa.matmul`, and PyTorch's spellings of it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.sparse_product import sparse_product
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.kernels.matmul.amax_op import sparse_matmul_amax
from sparsa.kernels.matmul.linear import try_linear
from sparsa.kernels.matmul.op import sparse_matmul
from sparsa.pattern import Pattern
from sparsa.runtime.autocast import autocast
from sparsa.runtime.backend import forced_backend
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor, entries, traced, unwrap_stored
from sparsa.tensor.checks import check_dense

__all__ = ["matmul"]

REDUCTIONS = ("sum", "mean", "amax", "amin")
# A batch of narrower dense operands is quicker as one wide operand, even at the cost of a copy.
_NARROW = 16


@traced
def matmul(a: Tensor, b: Tensor, *, reduce: str = "sum", pattern: Pattern | None = None) -> Tensor:
    """`a @ b`, which is dense if one operand is sparse, and sparse if both are. Shapes broadcast as in `torch.matmul`.

    Two sparse operands give every entry that their patterns can reach, or those of `pattern`.

    With a sparse `a` and a dense `b`, `reduce` says how a row's terms `a[i, j] * b[j, k]` are combined over its
    stored entries: "sum", "mean", "amax" or "amin". A row with none gives 0.
    """
    if reduce not in REDUCTIONS:
        raise ValueError(f"reduce must be one of {', '.join(REDUCTIONS)}, got {reduce!r}")
    if pattern is not None and not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern, got {type(pattern).__name__}")
    if isinstance(a, SparseTensor) and isinstance(b, SparseTensor):
        if reduce != "sum":
            raise unsupported(f"reduce={reduce!r} in a product of two sparse tensors")
        _check_shapes(a.shape, b.shape)
        return sparse_product(a, b, pattern)
    if pattern is not None:
        raise TypeError("pattern= needs two sparse operands; for two dense ones, use masked_matmul")
    if isinstance(a, SparseTensor):
        return _sparse_dense(a, b, reduce)
    if reduce != "sum":
        raise TypeError(f"reduce={reduce!r} needs a sparse first operand, got {type(a).__name__}")
    return _dense_sparse(a, b) if isinstance(b, SparseTensor) else torch.matmul(a, b)


def cast_operands(values: Tensor, dense: Tensor) -> tuple[Tensor, Tensor]:
    """Both operands after autocast, which must leave them alike."""
    if values.device != dense.device:
        raise ValueError(f"the sparse operand is on {values.device}, and the dense one is on {dense.device}")
    values, dense = autocast(values, dense)
    if values.dtype != dense.dtype or dense.dtype == torch.bool:
        raise TypeError(
            f"a product needs one numeric dtype; the sparse operand is {values.dtype}, and the dense one {dense.dtype}"
        )
    return values, dense


def _check_shapes(a: torch.Size, b: torch.Size) -> None:
    fits = len(a) > 0 and len(b) > 0 and a[-1] == b[-2 if len(b) > 1 else 0]
    if not fits or not all(x == y or x == 1 or y == 1 for x, y in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"cannot multiply shapes {tuple(a)} and {tuple(b)}")


def _sparse_dense(sparse: SparseTensor, dense: Tensor, reduce: str) -> Tensor:
    check_dense("the other operand", dense)
    _check_shapes(sparse.shape, dense.shape)
    values, pattern, transposed = unwrap_stored(sparse)
    values, dense = cast_operands(values, dense)
    is_token = reduce == "sum" and dense.ndim == 1  # A layer's plan spares the host the views below.
    if is_token and (out := try_linear(dense, values, pattern, None, None, None, transposed)) is not None:
        return out
    columns = dense if dense.ndim > 1 else dense.unsqueeze(-1)
    if reduce == "sum":
        out = _sum(values, pattern, transposed, columns)
    elif reduce == "amin":
        if not dense.dtype.is_signed:
            raise TypeError(f"reduce='amin' needs a signed dtype, got {dense.dtype}")
        out = 0 - _amax(-values, pattern, transposed, columns)
    else:
        out = (_mean if reduce == "mean" else _amax)(values, pattern, transposed, columns)
    return (out if dense.ndim > 1 else out.squeeze(-1)).contiguous()


def _dense_sparse(dense: Tensor, sparse: SparseTensor) -> Tensor:
    check_dense("the other operand", dense)
    _check_shapes(dense.shape, sparse.shape)
    values, pattern, transposed = unwrap_stored(sparse)
    values, dense = cast_operands(values, dense)
    out = _sum(values, pattern, not transposed, dense.mT if dense.ndim > 1 else dense.unsqueeze(-1), column_major=True)
    return (out.mT if dense.ndim > 1 else out.squeeze(-1)).contiguous()


def _sum(values: Tensor, pattern: Pattern, transposed: bool, dense: Tensor, column_major: bool = False) -> Tensor:
    def product(blocks: Tensor, columns: Tensor) -> Tensor:
        return sparse_matmul(blocks, pattern, columns, transposed, forced_backend(), column_major=column_major)

    return _broadcasting(product, entries.to_blocks(values, pattern), pattern, dense)


def _mean(values: Tensor, pattern: Pattern, transposed: bool, dense: Tensor) -> Tensor:
    dtype = dense.dtype
    if not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"reduce='mean' needs floating-point or complex operands, got {dtype}")
    if dtype == torch.float16:  # A long row's sum would overflow where its mean does not.
        values, dense = values.float(), dense.float()
    counts = _row_counts(pattern.mT if transposed else pattern).clamp(min=1).to(wide_dtype(dtype))
    return (_sum(values, pattern, transposed, dense) / counts.unsqueeze(-1)).to(dtype)


def _row_counts(pattern: Pattern) -> Tensor:
    """The number of stored entries in each row, `(*lead, M)`."""
    size, counts = pattern.block_size, pattern.row_offsets.diff()
    if size == 1:
        return counts.view(pattern.shape[:-1])
    counts = (counts * size).unsqueeze(-1).expand(-1, size)
    if (absent := entries.absent_entries(pattern)) is not None:
        counts = counts.index_add(0, pattern._rows(), absent.sum(-1, dtype=counts.dtype), alpha=-1)
    return counts.reshape(*pattern.shape[:-2], pattern._grid[0] * size)[..., : pattern.shape[-2]]


def _amax(values: Tensor, pattern: Pattern, transposed: bool, dense: Tensor) -> Tensor:
    if dense.is_complex():
        raise TypeError(f"reduce='amax' or 'amin' needs real operands, got {dense.dtype}")
    if pattern.block_size > 1:
        values, pattern = entries.resample(values, pattern, pattern.reblock(1)), pattern.reblock(1)
    if transposed:
        values, pattern = entries.transpose(values, pattern)

    def product(blocks: Tensor, columns: Tensor) -> Tensor:
        return sparse_matmul_amax(blocks, pattern, columns, forced_backend())

    return _broadcasting(product, entries.to_blocks(values, pattern), pattern, dense)


def _broadcasting(
    product: Callable[[Tensor, Tensor], Tensor], blocks: Tensor, pattern: Pattern, dense: Tensor
) -> Tensor:
    """Call `product`, which needs equal leading dimensions, without copying the sparse operand or its gradient."""
    own = (*blocks.shape[:-3], *pattern.shape[:-2])
    if own == dense.shape[:-2]:
        return product(blocks, dense)
    leading = torch.broadcast_shapes(own, dense.shape[:-2])
    dense, padded = dense.expand(*leading, -1, -1), (*[1] * (len(leading) - len(own)), *own)
    shared = [dim for dim, size in enumerate(leading) if padded[dim] != size]
    batch = leading[: len(leading) - len(pattern.shape) + 2]
    learns = blocks.requires_grad and torch.is_grad_enabled()
    foldable_in_place = not own and dense.mT.is_contiguous()
    expandable = blocks.ndim == 3 and all(dim < len(batch) for dim in shared)
    if not shared or (expandable and not (learns or foldable_in_place or dense.shape[-1] < _NARROW)):
        return product(blocks.expand(*batch, -1, -1, -1), dense)

    # The dense matrices that meet one sparse matrix become more columns of a single operand.
    places = list(range(-1 - len(shared), -1))
    folded = dense.movedim(shared, places)
    width, kept = folded.shape[places[0] :], folded.shape[: places[0]]
    out = product(blocks, folded.reshape(*own, kept[-1], math.prod(width)))
    return out.reshape(*kept[:-1], out.shape[-2], *width).movedim(places, shared)


def _is_ours(name: str, out: Tensor | None, *operands: Any) -> bool:
    if not any(isinstance(operand, SparseTensor) for operand in operands):
        return False
    if out is not None:
        raise unsupported(f"{name} with out=")
    return True


def _check_dimensions(name: str, operands: tuple[Any, Any], counts: tuple[int, int]) -> None:
    shapes = [tuple(getattr(operand, "shape", ())) for operand in operands]
    if tuple(map(len, shapes)) != counts or shapes[0][:-2] != shapes[1][:-2]:
        raise ValueError(
            f"{name} takes {counts[0]} and {counts[1]} dimensions and does not broadcast, "
            f"got shapes {shapes[0]} and {shapes[1]}; use matmul"
        )


@implements(torch.matmul, torch.linalg.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Any:
    return matmul(input, other) if _is_ours("matmul", out, input, other) else NotImplemented


@implements(Tensor.__rmatmul__)
def _reflected_matmul(input: Tensor, other: Tensor) -> Any:
    return _matmul(other, input)


def _register_fixed(name: str, counts: tuple[int, int], *aliases: Callable[..., Any]) -> None:
    """A product that fixes its operands' numbers of dimensions."""

    @implements(getattr(torch, name), getattr(Tensor, name), *aliases)
    def product(input: Tensor, mat2: Any = None, *, vec: Any = None, out: Tensor | None = None) -> Any:
        other = vec if mat2 is None else mat2
        if not _is_ours(name, out, input, other):
            return NotImplemented
        _check_dimensions(name, (input, other), counts)
        return matmul(input, other)


_register_fixed("mm", (2, 2), torch.spmm)
_register_fixed("bmm", (3, 3))
_register_fixed("mv", (2, 1))


@implements(torch.sparse.mm)
def _sparse_mm(sparse: Tensor, dense: Tensor, reduce: str = "sum") -> Any:
    if not _is_ours("mm", None, sparse, dense):
        return NotImplemented
    _check_dimensions("mm", (sparse, dense), (2, 2))
    return matmul(sparse, dense, reduce=reduce)


@implements(torch.addmm, Tensor.addmm, torch.sparse.addmm)
def _addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> Any:
    if not _is_ours("addmm", out, mat1, mat2):
        return NotImplemented
    if not all(isinstance(x, SparseTensor) for x in (input, mat1, mat2)):
        check_dense("the input of addmm", input)
    _check_dimensions("addmm", (mat1, mat2), (2, 2))
    product = matmul(mat1, mat2)
    if beta == 0:  # As in PyTorch, even NaN in the input is then ignored.
        return product * alpha
    (input,) = autocast(input)
    addend = (input if beta == 1 else input * beta).expand(product.shape)
    return torch.add(addend, product if isinstance(input, SparseTensor) else product.to_dense(), alpha=alpha)

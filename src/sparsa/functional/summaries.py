"""Comparisons, counts and norms of a sparse tensor, which are those of its dense copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.alignment import Join, align
from sparsa.functional.dimensions import checked_dimensions
from sparsa.kernels.common.dtypes import wide_dtype
from sparsa.masks import Mask
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.runtime.torch_private.testing import compare_through
from sparsa.tensor import SparseTensor, entries, unwrap_stored, wrap

__all__: list[str] = []


def _has_sparse(*operands: Any) -> bool:
    return any(isinstance(x, SparseTensor) for x in operands)


@implements(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> Any:
    if not _has_sparse(input, other):
        return NotImplemented
    if input.shape != other.shape:
        return False
    sparse, other = (input, other) if isinstance(input, SparseTensor) else (other, input)
    with torch.no_grad():
        (left, right), pattern, _ = align("equal", (sparse, other), Join.UNION)
        if isinstance(other, SparseTensor | Mask):
            return torch.equal(left, right)
        right = entries.fill_absent(right.expand_as(left), pattern)
        return torch.equal(left, right) and bool(right.count_nonzero() == other.count_nonzero())


@implements(torch.allclose, Tensor.allclose)
def _allclose(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(input, SparseTensor) and isinstance(other, SparseTensor)):
        return NotImplemented
    with torch.no_grad():
        return torch.allclose(*align("allclose", (input, other), Join.UNION).operands, *args, **kwargs)


@torch.no_grad()
def _compared(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """For `torch.testing.assert_close`. Beside a dense tensor, a dense copy costs nothing new."""
    if isinstance(actual, SparseTensor) and isinstance(expected, SparseTensor):
        first, second = align("assert_close", (actual, expected), Join.UNION).operands
        return torch.broadcast_tensors(first, second)
    return actual.to_dense(), expected.to_dense()


compare_through(SparseTensor, _compared)


def _is_whole(sparse: SparseTensor, dim: Any) -> bool:
    return len(checked_dimensions(dim, sparse.dim())) == sparse.dim()


def _all_values(sparse: SparseTensor) -> Tensor:
    return unwrap_stored(sparse, clean_gradient=True)[0]


def _kept(result: Tensor, sparse: Tensor, keepdim: bool) -> Tensor:
    return result.view([1] * sparse.dim()) if keepdim else result


@implements(torch.any, Tensor.any)
def _any(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    if _is_whole(input, dim):
        return _kept(_all_values(input).any(), input, keepdim)
    return (input != 0).sum(dim, keepdim) > 0


@implements(torch.count_nonzero, Tensor.count_nonzero)
def _count_nonzero(input: Tensor, dim: Any = None) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    return _all_values(input).count_nonzero() if _is_whole(input, dim) else (input != 0).sum(dim)


@implements(torch.linalg.vector_norm)
def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if not isinstance(x, SparseTensor):
        return NotImplemented
    if ord < 0:
        raise unsupported(f"a norm of order {ord}")
    if not _is_whole(x, dim):
        return _norm_along(x, ord, dim, keepdim, **kwargs)
    values = _all_values(x)
    if ord == torch.inf:
        values = F.pad(values.flatten(), (0, 1))  # The largest of no values is that of the absent entries.
    return _kept(torch.linalg.vector_norm(values, ord, **kwargs), x, keepdim)


def _norm_along(x: SparseTensor, ord: float, dim: Any, keepdim: bool, dtype: Any = None, out: Any = None) -> Tensor:
    if out is not None:
        raise unsupported("a norm with out=")
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"a norm needs floating-point or complex values, got {x.dtype}")
    values, pattern, transposed = unwrap_stored(x)
    dtype = dtype or x.dtype
    sizes = values.to(wide_dtype(dtype)).abs()
    if ord == torch.inf:
        return wrap(sizes, pattern, transposed).amax(dim, keepdim).clamp(min=0).to(dtype.to_real())
    powers = (sizes != 0).to(sizes.dtype) if ord == 0 else _power(sizes, ord)
    sums = wrap(powers, pattern, transposed).sum(dim, keepdim)
    return (sums if ord == 0 else _power(sums, 1 / ord)).to(dtype.to_real())


def _power(sizes: Tensor, exponent: float) -> Tensor:
    """Its gradient at 0 is 0, as in PyTorch's norms."""
    return (
        sizes**exponent if exponent >= 1 else (sizes.masked_fill(sizes == 0, 1) ** exponent).masked_fill(sizes == 0, 0)
    )


@implements(F.normalize)
def _normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None) -> Any:
    if not isinstance(input, SparseTensor) or out is not None:
        return NotImplemented
    norms = _vector_norm(input, p, dim, True).clamp(min=eps)
    return input / norms


@implements(torch.norm, Tensor.norm)
def _norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if not isinstance(input, SparseTensor) or p == "nuc":
        return NotImplemented
    return _vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, **kwargs)


@implements(torch.linalg.matrix_norm)
def _matrix_norm(A: Tensor, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **kwargs: Any) -> Any:
    if not isinstance(A, SparseTensor):
        return NotImplemented
    if len(dim) != 2:
        raise ValueError(f"a matrix norm takes two dimensions, got {dim}")
    if ord == "fro":
        return _vector_norm(A, 2, dim, keepdim, **kwargs)
    if ord not in (1, torch.inf):
        raise unsupported(f"a matrix norm of order {ord!r}")
    summed, compared = dim if ord == 1 else dim[::-1]
    norms = _vector_norm(A, 1, summed, True, **kwargs).amax(compared, True)
    return norms if keepdim else norms.squeeze(dim)


@implements(torch.linalg.norm)
def _either_norm(input: Tensor, ord: Any = None, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    if ord is None or len(checked_dimensions(dim, input.dim())) == 1:
        return _vector_norm(input, 2 if ord is None else ord, dim, keepdim, **kwargs)
    return _matrix_norm(input, ord, tuple(range(input.dim())) if dim is None else dim, keepdim, **kwargs)

"""One answer about a whole sparse tensor, the same as about its dense copy."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.functional.alignment import Join, align
from sparsa.masks import Mask
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor, entries, unwrap_stored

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


def _all_values(name: str, sparse: SparseTensor, dim: Any) -> Tensor:
    dims = [dim] if isinstance(dim, int) else dim
    if dims is not None and sorted(d + sparse.dim() if d < 0 else d for d in dims) != list(range(sparse.dim())):
        raise unsupported(f"{name} along a dimension")
    return unwrap_stored(sparse, clean_gradient=True)[0]


def _kept(result: Tensor, sparse: Tensor, keepdim: bool) -> Tensor:
    return result.view([1] * sparse.dim()) if keepdim else result


@implements(torch.any, Tensor.any)
def _any(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    return _kept(_all_values("any", input, dim).any(), input, keepdim)


@implements(torch.count_nonzero, Tensor.count_nonzero)
def _count_nonzero(input: Tensor, dim: Any = None) -> Any:
    if not isinstance(input, SparseTensor):
        return NotImplemented
    return _all_values("count_nonzero", input, dim).count_nonzero()


@implements(torch.linalg.vector_norm)
def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if not isinstance(x, SparseTensor):
        return NotImplemented
    if ord < 0:
        raise unsupported(f"a norm of order {ord}")
    values = _all_values("a norm", x, dim)
    if ord == torch.inf:
        values = F.pad(values.flatten(), (0, 1))  # The largest of no values is that of the absent entries.
    return _kept(torch.linalg.vector_norm(values, ord, **kwargs), x, keepdim)


@implements(torch.norm, Tensor.norm)
def _norm(input: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, **kwargs: Any) -> Any:
    if not isinstance(input, SparseTensor) or p == "nuc":
        return NotImplemented
    return _vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, **kwargs)

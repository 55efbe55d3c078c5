"""`eig`, `eigvals` and `eig_ex`."""

from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.kernels.eig import op
from sparsa.linalg._block_diagonal import solve_blocks
from sparsa.runtime.backend import forced_backend
from sparsa.tensor import SparseTensor, traced

_solve_dense = traced(op.eig)  # Dynamo would call the library op, which drops tangents and refuses `torch.func`.


class EigResult(NamedTuple):
    """What `eig` returns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class EigExResult(NamedTuple):
    """What `eig_ex` returns."""

    eigenvalues: Tensor
    eigenvectors: Tensor
    info: Tensor


EigResult.__module__ = EigExResult.__module__ = "sparsa.linalg"  # The path that a pickle names.


def eig(A: Tensor) -> EigResult:
    """The complex eigenvalues `(..., n)` and eigenvectors `(..., n, n)` of square matrices, as `torch.linalg.eig`.

    Each eigenvector is a column of unit norm whose largest component is real and positive. A block-diagonal
    `BlockSparseTensor` gives block-diagonal eigenvectors. Raises `torch.linalg.LinAlgError`, naming the first matrix
    that is not finite or did not converge; that check waits for the GPU.
    """
    values, vectors, _ = _solve(A, with_vectors=True, check_errors=True)
    return EigResult(values, vectors)


def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues of `eig`, in less time and memory unless their gradient is needed."""
    return _solve(A, with_vectors=False, check_errors=True)[0]


def eig_ex(A: Tensor, *, check_errors: bool = False) -> EigExResult:
    """`eig` with a status for each matrix in place of the error, and so without waiting for the GPU.

    `info` is 0 for success, 1 for a NaN or an infinity in the input, and 2 if the iteration did not converge. The
    results of a matrix that failed are NaN.
    """
    return EigExResult(*_solve(A, with_vectors=True, check_errors=check_errors))


def _solve(matrices: Tensor, with_vectors: bool, check_errors: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(matrices, Tensor):
        raise TypeError(f"eig needs a tensor, got {type(matrices).__name__}")
    op.check_matrices(matrices)
    if isinstance(matrices, SparseTensor):
        return solve_blocks(matrices, with_vectors, check_errors, forced_backend())
    if matrices.layout != torch.strided:
        raise TypeError(f"eig needs a dense tensor or a block-diagonal BlockSparseTensor, got {matrices.layout}")
    return _solve_dense(matrices, with_vectors, check_errors, forced_backend())

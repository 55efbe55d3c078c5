"""PyTorch's own solver, with the kernels' statuses and normalisation."""

import torch
from torch import Tensor

from sparsa.kernels.eig.problem import NOT_CONVERGED, NOT_FINITE, SOLVED, Problem

_NAN = complex(torch.nan, torch.nan)


def solve(problem: Problem) -> None:
    matrices, values, vectors, info = problem
    is_finite = matrices.isfinite().flatten(1).all(1)
    info.copy_(torch.where(is_finite, SOLVED, NOT_FINITE))
    # LAPACK may crash on a NaN.
    _solve_finite(problem._replace(matrices=torch.where(is_finite[:, None, None], matrices, 0)))
    values.masked_fill_((info != SOLVED)[:, None], _NAN)
    if vectors is not None:
        vectors.copy_(_anchored(vectors)).masked_fill_((info != SOLVED)[:, None, None], _NAN)


def _solve_finite(problem: Problem) -> None:
    matrices, values, vectors, info = problem
    try:
        if vectors is None:
            values.copy_(torch.linalg.eigvals(matrices))
        else:
            for output, result in zip((values, vectors), torch.linalg.eig(matrices), strict=True):
                output.copy_(result)
    except torch.linalg.LinAlgError:
        if len(matrices) == 1:
            info.fill_(NOT_CONVERGED)
            return
        for half in (slice(len(matrices) // 2), slice(len(matrices) // 2, None)):
            _solve_finite(Problem(matrices[half], values[half], None if vectors is None else vectors[half], info[half]))


def _anchored(vectors: Tensor) -> Tensor:
    """Each column turned so that its largest component is real and positive."""
    # In real arithmetic, because PyTorch's complex product does not round conjugates alike.
    re, im = vectors.real, vectors.imag
    sizes, rows = (re * re + im * im).sqrt().max(-2, keepdim=True)
    cos, sin = re.gather(-2, rows) / sizes, im.gather(-2, rows) / sizes
    return torch.complex(re * cos + im * sin, im * cos - re * sin).scatter(-2, rows, sizes.to(vectors.dtype))

"""Derivatives of eigenvalues and of unit eigenvectors whose largest component is real.

With ``E[i, j] = w[j] - w[i]`` and ``P = V^-1 dA V``, the eigenvalues move by ``diag(P)`` and the vectors by
``V (P / E)``, less whatever would change their norm or turn their largest component off the real axis.
"""

import torch
from torch import Tensor


def pull_back(values: Tensor, vectors: Tensor, grad_values: Tensor | None, grad_vectors: Tensor | None) -> Tensor:
    """The complex gradient of the matrices."""
    inner = torch.diag_embed(torch.zeros_like(values) if grad_values is None else grad_values)
    if grad_vectors is not None:
        along = (vectors.conj() * grad_vectors).sum(-2, keepdim=True)
        tangent = grad_vectors - vectors * along.real - _anchors(vectors) * (along - along.real)
        inner = inner + _over_gaps(vectors.mH @ tangent, values.conj())
    return _solve(vectors.mH, inner @ vectors.mH)


def push_forward(values: Tensor, vectors: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """How the eigenvalues and the eigenvectors move when the matrices move by `change`."""
    projected = _solve(vectors, change.to(vectors.dtype) @ vectors)
    moved = vectors @ _over_gaps(projected, values)
    stretch = (vectors.conj() * moved).real.sum(-2, keepdim=True)
    turn = (_anchors(vectors) * moved.imag).sum(-2, keepdim=True)
    return projected.diagonal(dim1=-2, dim2=-1).clone(), moved - vectors * torch.complex(stretch, turn)


def _anchors(vectors: Tensor) -> Tensor:
    """In each column, the reciprocal of the largest component in its place, and zeros elsewhere."""
    largest, rows = vectors.real.max(-2, keepdim=True)
    return (torch.arange(vectors.shape[-1], device=vectors.device)[:, None] == rows) / largest


def _over_gaps(numerators: Tensor, values: Tensor) -> Tensor:
    """``numerators / E`` off the diagonal. 0 / 0 is 0: it stands for a repeated eigenvalue that nothing depends on."""
    gaps = values[..., None, :] - values[..., :, None]
    diagonal = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    skipped = diagonal | ((gaps == 0) & (numerators == 0))
    return torch.where(skipped, 0, numerators / torch.where(skipped, 1, gaps))


def _solve(matrices: Tensor, right: Tensor) -> Tensor:
    # One singular or failed matrix must not raise for the batch, and checking would wait for the GPU.
    return torch.linalg.solve_ex(matrices, right).result

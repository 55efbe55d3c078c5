"""Derivatives of eigenvalues and of unit eigenvectors whose largest component is real.

With ``E[i, j] = w[j] - w[i]`` and ``P = V^-1 dA V``, the eigenvalues move by ``diag(P)`` and the vectors by
``V (P / E)``, less whatever would change their norm or turn their largest component off the real axis.

``V^-1`` is only as accurate as the worst eigenvalue is conditioned, and a defective one makes ``V`` singular. Where
that would spoil the derivative of a simple eigenvalue, its own equation ``(A - w) dv - v dw = -dA v`` is solved.
"""

import torch
from torch import Tensor

from sparsa.runtime.torch_private.interception import is_literal
from sparsa.runtime.torch_private.readable import is_readable


def pull_back(
    matrices: Tensor, values: Tensor, vectors: Tensor, grad_values: Tensor | None, grad_vectors: Tensor | None
) -> Tensor:
    """The complex gradient of the matrices."""
    if grad_values is None:
        grad_values = torch.zeros_like(values)
    used, inner, tangent = grad_values != 0, torch.diag_embed(grad_values), values.new_zeros(())
    if grad_vectors is not None:
        used = used | (grad_vectors != 0).any(-2)
        along = (vectors.conj() * grad_vectors).sum(-2, keepdim=True)
        tangent = grad_vectors - vectors * along.real - _anchors(vectors) * (along - along.real)
        inner = inner + _over_gaps(vectors.mH @ tangent, values.conj())
    inverse, spoiled = _invert(values, vectors, used)
    columns = inverse.mH @ inner
    if spoiled is not None:
        right = torch.where(_anchors(vectors) != 0, grad_values[..., None, :], tangent)
        solved = _solve_each(matrices, values, vectors, right, spoiled, adjoint=True)
        columns = torch.where(spoiled[..., None, :], solved, columns)
    return columns @ vectors.mH


def push_forward(matrices: Tensor, values: Tensor, vectors: Tensor, change: Tensor) -> tuple[Tensor, Tensor]:
    """How the eigenvalues and the eigenvectors move when the matrices move by `change`."""
    inverse, spoiled = _invert(values, vectors, None)
    right = change.to(vectors.dtype) @ vectors
    projected = inverse @ right
    shifts, moved = projected.diagonal(dim1=-2, dim2=-1).clone(), vectors @ _over_gaps(projected, values)
    if spoiled is not None:
        solved = _solve_each(matrices, values, vectors, right, spoiled, adjoint=False)
        is_anchor = _anchors(vectors) != 0
        shifts = torch.where(spoiled, (solved * is_anchor).sum(-2), shifts)
        moved = torch.where(spoiled[..., None, :], solved * ~is_anchor, moved)
    stretch = (vectors.conj() * moved).real.sum(-2, keepdim=True)
    turn = (_anchors(vectors) * moved.imag).sum(-2, keepdim=True)
    return shifts, moved - vectors * torch.complex(stretch, turn)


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


def _invert(values: Tensor, vectors: Tensor, used: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """``V^-1``, and the simple eigenvalues among those `used` for which it is too inaccurate, if there may be any."""
    # One singular or failed matrix must not raise for the batch.
    inverse, info = torch.linalg.inv_ex(vectors)
    if values.numel() == 0:
        return inverse, None
    n, eps = values.shape[-1], torch.finfo(values.dtype).eps
    conditions = torch.maximum(inverse.real.abs(), inverse.imag.abs()).amax(-1)
    worst = conditions.amax(-1, keepdim=True)
    singular = ~worst.isfinite() | (info[..., None] != 0)
    limit = eps ** (-1 / 3)
    if _places(singular | (worst > limit)) is None:
        return inverse, None
    if used is None:
        used = torch.ones_like(singular)
    else:  # A gradient is a sum, which need only be accurate beside its largest term.
        conditions = torch.where(used, conditions, 1).amax(-1, keepdim=True)
    spoiled = used & (singular | (worst > conditions * limit))
    if _places(spoiled | singular) is None:
        return inverse, None

    # Inverting again keeps infinities out of the eigenvalues that are not used, and out of second derivatives.
    eye = torch.eye(n, dtype=torch.bool, device=values.device)
    inverse = torch.linalg.inv_ex(torch.where(singular[..., None], eye, vectors)).inverse
    sizes = values.abs()
    gaps = (values[..., None, :] - values[..., :, None]).abs().masked_fill(eye, torch.inf).amin(-1)
    simple = gaps > eps**0.5 * sizes + n * eps * sizes.amax(-1, keepdim=True)
    undefined = singular & used & ~simple
    return inverse.masked_fill(undefined[..., None], torch.nan), spoiled & simple


def _solve_each(
    matrices: Tensor, values: Tensor, vectors: Tensor, right: Tensor, wanted: Tensor, adjoint: bool
) -> Tensor:
    """Solves ``M x = right[:, k]``, or the adjoint, for each `wanted` eigenvalue k. Other columns mean nothing.

    M is ``w - A`` with v in the column of v's largest component: there dv is held at 0, and x is dw.
    """
    shape, n = right.shape, values.shape[-1]
    matrices, vectors, right = (x.reshape(-1, n, n) for x in (matrices, vectors, right))
    values, wanted, is_anchor = values.reshape(-1, n), wanted.reshape(-1, n), _anchors(vectors) != 0
    eye = torch.eye(n, dtype=torch.bool, device=values.device)
    columns = list(right.unbind(-1))
    for k in range(n):
        if (rows := _places(wanted[:, k])) is not None:
            shifted = values[rows, k, None, None] * eye - matrices[rows]
            system = torch.where(is_anchor[rows, None, :, k], vectors[rows, :, k, None], shifted)
            system = torch.where(wanted[rows, k, None, None], system, eye)
            solution = torch.linalg.solve_ex(system.mH if adjoint else system, columns[k][rows, :, None]).result
            columns[k] = columns[k].index_put((rows,), solution[..., 0])
    return torch.stack(columns, -1).reshape(shape)


def _places(flags: Tensor) -> Tensor | None:
    """Flat indices that include every set flag, or None if none is set. All of them where flags cannot be read."""
    if is_readable(flags) and not (flags.is_cuda and torch.cuda.is_current_stream_capturing()):
        plain = torch.func.debug_unwrap(flags)  # Under vmap, the flags of the whole batch.
        if is_literal(plain) and not plain.any():
            return None
        if is_literal(plain) and plain.shape == flags.shape:
            return plain.flatten().nonzero()[:, 0]
    return torch.arange(flags.numel(), device=flags.device)

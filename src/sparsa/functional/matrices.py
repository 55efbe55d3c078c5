"""Sparse matrices of a given form: identities, diagonals, triangles, block diagonals and Kronecker products."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from sparsa.functional.lookups import listed
from sparsa.functional.shapes import moved
from sparsa.pattern import Pattern, bitmaps, relocation
from sparsa.pattern.validate import check_block_count, checked_shape
from sparsa.runtime.dispatch import implements, unsupported
from sparsa.tensor import SparseTensor, entries, unwrap, wrap
from sparsa.tensor.checks import check_dense
from sparsa.tensor.interop import as_ours, from_coordinates
from sparsa.tensor.tracing import require_indices, untraced

__all__ = ["diag", "eye"]


@untraced
def diag(vector: Tensor) -> SparseTensor:
    """The CSR matrix with a copy of `vector`, `(*batch, n)`, on its diagonal. Differentiable."""
    check_dense("vector", vector)
    if vector.dim() == 0:
        raise ValueError("vector needs at least one dimension, got a scalar")
    shape = checked_shape((vector.shape[-1],) * 2, 1)
    offsets = torch.arange(shape[0] + 1, dtype=torch.int32, device=vector.device)
    return wrap(
        vector.clone(memory_format=torch.contiguous_format), Pattern._from_csr(offsets, offsets[:-1].clone(), shape, 1)
    )


@untraced
def eye(n: int, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None) -> SparseTensor:
    """The `n x n` identity, as a CSR matrix."""
    return diag(torch.ones(checked_shape((n, n), 1)[0], dtype=dtype, device=device))


def _triangle(pattern: Pattern, diagonal: int, is_upper: bool) -> Pattern:
    size, (_, rows, columns) = pattern.block_size, pattern._coordinates()
    # How far each block's own diagonal lies inside the triangle.
    depth = ((columns - rows) * size - diagonal) * (1 if is_upper else -1)
    kept, steps = (depth > -size).nonzero()[:, 0], torch.arange(size, device=pattern.device)
    offsets = (steps - steps[:, None]) * (1 if is_upper else -1)

    def words(part: slice) -> Tensor:
        return pattern._words()(kept[part]) & bitmaps.pack(depth[kept[part], None, None] + offsets >= 0)

    return Pattern._from_blocks(pattern._rows()[kept], columns[kept], pattern.shape, size, words if size > 1 else None)


def _register_triangle(name: str) -> None:
    @implements(getattr(torch, name), getattr(Tensor, name))
    def triangle(input: Tensor, diagonal: int = 0) -> Any:
        if not isinstance(input, SparseTensor):
            return NotImplemented
        require_indices(input, name)
        diagonal = max(-input.shape[-2], min(operator.index(diagonal), input.shape[-1]))
        pattern = input.pattern
        return input.with_pattern(pattern._cached((name, diagonal), _triangle, pattern, diagonal, name == "triu"))


_register_triangle("triu")
_register_triangle("tril")


def _check_matrices(name: str, tensors: Any) -> None:
    if any(x.dim() != 2 or x.device != tensors[0].device for x in tensors):
        found = ", ".join(f"{tuple(x.shape)} on {x.device}" for x in tensors)
        raise ValueError(f"{name} takes matrices on one device, got {found}")


@implements(torch.block_diag)
def _block_diag(*tensors: Tensor) -> Any:
    if not any(isinstance(x, SparseTensor) for x in tensors):
        return NotImplemented
    matrices = [as_ours(x) for x in tensors]
    if not all(isinstance(x, SparseTensor) for x in matrices):
        raise unsupported("block_diag of sparse and dense tensors")
    _check_matrices("block_diag", matrices)
    require_indices(matrices[0], "block_diag")
    parts = [unwrap(x, clean_gradient=True) for x in matrices]
    tops, lefts = ([0, *itertools.accumulate(x.shape[dim] for x in matrices)] for dim in (0, 1))
    size = min(pattern.block_size for _, pattern in parts)
    grain = math.gcd(size, *tops[:-1], *lefts[:-1])
    fine = [pattern.reblock(grain) for _, pattern in parts]
    placed = [
        own._replace(rows=own.rows + top // grain, columns=own.columns + left // grain)
        for own, top, left in zip(map(relocation.in_place, fine), tops, lefts, strict=False)
    ]
    values = torch.cat([entries.resample(*part, pattern) for part, pattern in zip(parts, fine, strict=True)])
    return moved(values, relocation.relocate(fine, placed, (tops[-1], lefts[-1])), size)


@implements(torch.kron, Tensor.kron)
def _kron(input: Tensor, other: Tensor) -> Any:
    """All entries of a dense factor count as stored."""
    sparse = next((x for x in (input, other) if isinstance(x, SparseTensor)), None)
    if sparse is None:
        return NotImplemented
    _check_matrices("kron", (input, other))
    require_indices(sparse, "kron")
    (first, outer), (second, inner) = (
        listed(x) if isinstance(x, SparseTensor) else (x.flatten(), torch.arange(x.numel(), device=x.device))
        for x in (as_ours(input), as_ours(other))
    )
    check_block_count(len(first) * len(second))
    (height, width), outer, across = other.shape, outer[:, None], max(1, input.shape[1])
    rows, columns = outer // across * height + inner // max(1, width), outer % across * width + inner % max(1, width)
    shape = input.shape[0] * height, input.shape[1] * width
    return from_coordinates([rows.flatten(), columns.flatten()], torch.outer(first, second).flatten(), shape)

"""`eig` of a block-diagonal sparse tensor, whose blocks are solved as a batch."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sparsa.kernels.common.patterns import PATTERN_SCHEMA, pattern_arguments, pattern_from
from sparsa.kernels.eig import op
from sparsa.pattern import Pattern
from sparsa.runtime.ops import OUTSIDE_GRAPHS, Operator
from sparsa.runtime.tables import derived
from sparsa.tensor import SparseTensor, traced, unwrap, wrap


@traced
def solve_blocks(
    sparse: SparseTensor, with_vectors: bool, check_errors: bool, backend: str | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Eigenvalues `(..., N)`, block-diagonal eigenvectors, and a status for each diagonal block, `(..., blocks)`."""
    stored, pattern = unwrap(sparse, clean_gradient=True)
    size, count, lead = pattern.block_size, pattern._grid[0], pattern.shape[:-2]
    if size == 1:
        stored = stored[..., None, None]
    batch, total = stored.shape[:-3], math.prod(lead) * count
    rows = _block_rows(_Indices(*pattern_arguments(pattern)))
    # An absent block is a block of zeros.
    blocks = stored.new_zeros(*batch, total, size, size).index_copy(-3, rows, stored).unflatten(-3, (*lead, count))

    whole, rest = divmod(pattern.shape[-1], size)
    values, vectors, info = op.eig(blocks[..., :whole, :, :], with_vectors, check_errors, backend)
    values = values.flatten(-2)
    if rest:
        last = op.eig(blocks[..., whole:, :rest, :rest], with_vectors, check_errors, backend, whole)
        values, info = torch.cat([values, last[0].flatten(-2)], -1), torch.cat([info, last[2]], -1)
        if with_vectors:
            vectors = torch.cat([vectors, F.pad(last[1], (0, size - rest, 0, size - rest))], -3)
    if with_vectors:
        vectors = wrap(vectors.reshape(*batch, total, *([size, size] if size > 1 else [])), _whole_diagonal(pattern))
    return values, vectors, info


@derived
def _whole_diagonal(pattern: Pattern) -> Pattern:
    count = pattern._grid[0]
    offsets = torch.arange(math.prod(pattern.shape[:-2]) * count + 1, device=pattern.device)
    return Pattern._from_csr(offsets, offsets[:-1] % max(count, 1), pattern.shape, pattern.block_size)


@derived
def _checked_rows(pattern: Pattern) -> Tensor:
    _, rows, columns = pattern._coordinates()
    strays = (rows != columns).nonzero().flatten()
    if len(strays):
        raise ValueError(
            f"eig of a sparse tensor needs a block-diagonal pattern, got {len(strays)} blocks of size "
            f"{pattern.block_size} off the diagonal, the first at {int(rows[strays[0]]), int(columns[strays[0]])}; "
            "call reblock() with the size of the diagonal blocks, or to_dense()"
        )
    return pattern._rows()


class _Indices(NamedTuple):
    row_offsets: Tensor
    column_indices: Tensor
    bitmap_ids: Tensor
    bitmaps: Tensor
    shape: list[int]
    block_size: int


# Each block's row. It is an op so that the check survives compilation.
_block_rows = Operator(
    f"diagonal_block_rows({PATTERN_SCHEMA}) -> Tensor",
    _Indices,
    lambda call: _checked_rows(pattern_from(*call)).clone(),  # A compiled graph reuses the memory of results.
    lambda call: torch.empty_like(call.column_indices, dtype=torch.int64),
    tags=OUTSIDE_GRAPHS,
)

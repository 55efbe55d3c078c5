"""A tensor's values and pattern in the formats of `torch.sparse` and SciPy."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from sparsa.pattern import Pattern
from sparsa.tensor import entries

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def _single_entries(values: Tensor, pattern: Pattern, shape: torch.Size) -> tuple[Tensor, Pattern]:
    """The stored entries in row-major order, in new memory, on a pattern of the tensor's whole shape."""
    values, pattern = entries.broadcast(values, pattern, shape[:-2], len(shape) - 2)
    single = pattern.reblock(1)
    return values.clone() if single is pattern else entries.resample(values, pattern, single), single


def to_torch(values: Tensor, pattern: Pattern, shape: torch.Size, layout: torch.layout | None) -> Tensor:
    layout = layout or (torch.sparse_csr if len(shape) == 2 else torch.sparse_coo)
    if layout == torch.sparse_coo:
        values, pattern = _single_entries(values, pattern, shape)
        indices = torch.stack([*torch.unravel_index(pattern._rows(), shape[:-1]), pattern.column_indices.long()])
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)
    if layout not in (torch.sparse_csr, torch.sparse_bsr) or len(shape) != 2:
        raise ValueError(
            "to_torch gives torch.sparse_coo, and for a matrix torch.sparse_csr or torch.sparse_bsr; "
            f"got {layout} for shape {tuple(shape)}"
        )
    if layout == torch.sparse_csr:
        values, pattern = _single_entries(values, pattern, shape)
    elif any(size % pattern.block_size for size in shape):
        raise ValueError(f"torch.sparse_bsr needs a shape that {pattern.block_size} divides, got {tuple(shape)}")
    else:
        values = entries.to_blocks(values, pattern).clone(memory_format=torch.contiguous_format)
    offsets, columns = pattern.row_offsets.long(), pattern.column_indices.long()
    return torch.sparse_compressed_tensor(
        offsets, columns, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def to_scipy(values: Tensor, pattern: Pattern, shape: torch.Size) -> csr_array:
    import scipy.sparse

    if len(shape) != 2:
        raise ValueError(f"to_scipy takes a matrix, got shape {tuple(shape)}; index its leading dimensions")
    values, pattern = _single_entries(values, pattern, shape)
    if values.dtype in entries.HALF_TYPES:
        values = values.float()
    columns, offsets = (index.cpu().numpy().copy() for index in (pattern.column_indices, pattern.row_offsets))
    return scipy.sparse.csr_array((values.numpy(force=True), columns, offsets), shape=tuple(shape))

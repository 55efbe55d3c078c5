"""Following a sparse index in plain PyTorch."""

import math

import torch
from torch import Tensor

from sparsa.kernels.indexed.problem import MISSED, OUT_OF_RANGE, Lookup, corners
from sparsa.pattern import Pattern
from sparsa.pattern.algebra import find


def named_entries(index: Tensor, pattern: Pattern, dim: int, shape: torch.Size) -> tuple[Tensor, Tensor, Tensor]:
    """The flat leading entry, row and column, in a tensor of `shape`, that each element of `index` names."""
    lead, rows, columns = corners(pattern, dim, shape[:-2]).long()[:, :, None, None].unbind(1)
    within = torch.arange(pattern.block_size, device=index.device)
    rows, columns = rows * pattern.block_size + within[:, None], columns * pattern.block_size + within
    if dim < -2:
        lead = lead + index.long() * math.prod(shape[dim + 1 : -2])
    lead, rows, columns = torch.broadcast_tensors(lead, index if dim == -2 else rows, index if dim == -1 else columns)
    return lead, rows.long(), columns.long()


def follow(lookup: Lookup, out: Tensor) -> None:
    index, pattern, dim, table, _, _, flags, _ = lookup
    size, (block_rows, block_columns), present = table.block_size, table._grid, pattern._present()
    lead, rows, columns = named_entries(index, pattern, dim, table.shape)
    blocks = find(table._keys(), (lead * block_rows + rows // size) * block_columns + columns // size)
    inside = (index >= 0) & (index < table.shape[dim])
    stored = torch.ones_like(inside) if present is None else present
    out.copy_(torch.where(stored & inside & (blocks >= 0), (blocks * size + rows % size) * size + columns % size, -1))
    if flags is not None:
        flags[OUT_OF_RANGE] |= bool((stored & ~inside).any())
        flags[MISSED] |= bool((stored & (out < 0)).any())

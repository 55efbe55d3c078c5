"""What every back end of gather and scatter is given.

A back end is a module with these functions.

    locate(lookup, flags) -> positions          # int64, like the index: an offset into the table's values, or -1
    pick(lookup, table, flags) -> values        # 0 where the table has no block
    add(lookup, values, table, flags) -> None   # `table` is of the accumulating type

The last two are optional. All tensors are contiguous, and no size is zero. `flags` is None, or int32 zeros in host
memory that the device can write to. By the time that its stream is done, the places below hold 1 if they apply.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparsa.pattern import Pattern

OUT_OF_RANGE = 0
MISSED = 1  # Some stored entry of the index names a place where the table has no block.


class Lookup(NamedTuple):
    """Each stored entry of an index names the entry of `table` that has its coordinates but along `dim` its value.

    Both patterns span all the leading dimensions, and have as many of them.
    """

    indices: Tensor  # int32 or int64 (nnz, b, b)
    pattern: Pattern
    dim: int  # counted from the end
    table: Pattern

    @property
    def axis(self) -> int:
        """Which of (leading entry, row, column) the index replaces."""
        return max(0, self.dim + 3)

    @property
    def lead_stride(self) -> int:
        return math.prod(self.table.shape[self.dim + 1 : -2]) if self.axis == 0 else 0

    def corners(self) -> Tensor:
        """int32 (nnz, 3): each block's leading entry (in the table's numbering, 0 along `dim`), row and column."""
        return self.pattern._cached(
            ("corners", self.dim, self.table.shape[:-2]), lambda: corners(self.pattern, self.dim, self.table.shape)
        )

    def layout(self) -> Tensor | None:
        """The table's block at each place of its grid, or -1. None where that would outweigh the values."""
        table = self.table
        places = math.prod(table.shape[:-2]) * math.prod(table._grid)
        if 4 * places > table.nnz * table.block_size**2:
            return None

        def build() -> Tensor:
            numbers = torch.arange(table.nnz, dtype=torch.int32, device=table.device)
            return numbers.new_full((places,), -1).index_put_((table._keys(),), numbers)

        return table._cached("block numbers", build)


def corners(pattern: Pattern, dim: int, shape: torch.Size) -> Tensor:
    lead, rows, columns = pattern._coordinates()
    renumbered, stride = torch.zeros_like(lead), 1
    for at in range(-3, -len(shape) - 1, -1):
        if at != dim:
            renumbered += lead % pattern.shape[at] * stride
        lead, stride = lead // pattern.shape[at], stride * shape[at]
    return torch.stack([renumbered, rows, columns], 1).int()
